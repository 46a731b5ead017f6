import pytest
import torch
import torch.nn.functional as F
from scipy.stats import norm

from lightning_ctc.functional._probe import shift_size
from lightning_ctc.functional._two_classes import weigh_two_classes, widened

HALF = torch.tensor(0.5)


def scores(counts, apart, location=0.0):
    """Exact normal quantiles, with a deviation of 1."""
    parts = [torch.tensor(norm.ppf((torch.arange(n) + 0.5) / n)).float() for n in counts]
    is_second = torch.repeat_interleave(torch.tensor(counts)) == 1
    return torch.cat(parts) + apart * (is_second.float() - 0.5) + location, is_second


def weigh(counts, apart, location, shift):
    """The verdict, and the accuracy at the model's own threshold, at the verdict's, and at Bayes's."""
    target, truth = scores(counts, apart, location)
    verdict = weigh_two_classes(*scores([1000, 1000], apart), target, target > 0, HALF, shift)
    bayes = location + torch.tensor(counts[0] / counts[1]).log() / apart
    return verdict, *(((target > x) == truth).float().mean() for x in (0, verdict.threshold, bayes))


def test_a_small_shift_is_corrected_as_a_change_of_balance():
    verdict, before, after, best = weigh([100, 900], 1.5, 0.0, shift=0.1)
    assert after > best - 0.03 > before + 0.1
    # Part of the rise is put down to a move, so the share falls short.
    assert 0.78 < verdict.share < 0.92 and verdict.bounds[0] < 0.9 < verdict.bounds[1]


def test_a_large_shift_is_undone_where_the_scores_show_both_classes():
    verdict, before, after, best = weigh([500, 500], 3.0, 3.0, shift=2.5)
    assert after > best - 0.03 > before + 0.3 and verdict.share.item() == pytest.approx(0.5, abs=0.15)


def test_a_large_shift_of_overlapping_classes_is_not_believed():
    trusting, wary = (weigh([700, 300], 1.0, 0.7, shift) for shift in (0.0, 2.0))
    assert trusting[2] < trusting[1] - 0.1 and wary[2] > wary[1] - 0.03
    assert wary[0].bounds.diff() > 0.9


def test_the_verdict_follows_the_scores_units_and_not_their_order_or_which_class_is_second():
    (source, labels), (target, _) = scores([300, 700], 2.0), scores([500, 140], 2.0, 0.3)
    first = weigh_two_classes(source, labels, target, target > 0, torch.tensor(0.7), 0.5)
    target = target[torch.randperm(640)]
    second = weigh_two_classes(5 - 3 * source, ~labels, 5 - 3 * target, target <= 0, torch.tensor(0.3), 0.5)
    expected = 1 - first.share, 1 - first.bounds.flip(0), 5 - 3 * first.threshold, first.slope / 3
    torch.testing.assert_close(tuple(second), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("target", [[0.3], [1.0] * 9, [-1e4, 0.0, 1e4]])
@pytest.mark.parametrize("source", [[-1.0, -1, 1, 1], [-2.0, 0.5, 0, 3]])
def test_few_or_equal_scores_give_a_finite_verdict(source, target):
    labels, target = torch.tensor([False, False, True, True]), torch.tensor(target)
    verdict = weigh_two_classes(torch.tensor(source), labels, target, target > 0, HALF, 0.0)
    assert all(part.isfinite().all() for part in verdict)


def test_scores_that_do_not_part_the_source_give_no_verdict():
    source, labels = scores([50, 50], 2.0)
    for own, classes in ((-source, labels), (0 * source, labels), (source, torch.arange(100) == 99)):
        assert weigh_two_classes(own, classes, source, labels, HALF, 0.0) is None


def test_the_bounds_reach_the_sources_share_as_the_shift_grows():
    found = torch.stack([widened(torch.tensor([0.0, 0.1]), HALF, distance, 0.05) for distance in (0, 0.5, 3)])
    torch.testing.assert_close(found[:, 1], torch.tensor([[0, 0.15], [0, 0.35], [0, 0.55]]))
    torch.testing.assert_close(found[0, 0], torch.tensor([0.85, 1]))


@pytest.mark.parametrize(("along", "off"), [(0.0, 0.0), (2.0, 0.0), (2.0, 1.5)])
def test_the_shifts_size_is_what_lies_off_the_line_between_the_classes(along, off):
    labels, source, target = torch.arange(4000) % 2, torch.randn(4000, 9), torch.randn(4000, 9)
    source[:, 0] += 2 * labels
    target[:, :2] += torch.tensor([along, off])
    assert shift_size(source, F.one_hot(labels).float(), target) == pytest.approx(off / 9**0.5, abs=0.04)
