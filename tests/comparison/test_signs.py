import pytest
import torch
from sklearn.metrics import calinski_harabasz_score

from lightning_ctc.comparison import compare
from lightning_ctc.comparison.signs import measure_signs


def logits(noise, classes=5, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.eye(classes).repeat(120, 1) + noise * torch.randn(120 * classes, classes, generator=generator)


def shifted():
    """A model whose boundaries cut through the groups that it sees."""
    return logits(0.25, seed=1) + torch.tensor([0.8, 0.4, 0, 0, -0.4])


def test_a_model_that_follows_the_groups_wins_from_either_side():
    assert compare(shifted(), logits(0.15)).verdict == "better"
    assert compare(logits(0.15), shifted()).verdict == "worse"
    assert compare(shifted().softmax(1), logits(0.15).softmax(1)).reasons == compare(shifted(), logits(0.15)).reasons


def test_confidence_earns_nothing():
    assert compare(logits(0.15), 100 * shifted()).reasons == compare(logits(0.15), shifted()).reasons


@pytest.mark.parametrize(
    "renaming", [[0, 0, 0, 0, 0], [0, 0, 2, 2, 4], [0, 0, 2, 3, 4], [1, 2, 3, 4, 0]], ids=lambda x: str(x)
)
def test_a_sure_model_that_merges_or_renames_classes_is_not_better(renaming):
    before = logits(0.2)
    assert compare(before, 20 * torch.eye(5)[renaming][before.argmax(1)]).verdict != "better"


def test_a_sure_model_that_guesses_is_not_better():
    assert compare(logits(0.4), 20 * torch.eye(5)[logits(100, seed=1).argmax(1)]).verdict != "better"


def test_two_classes_are_never_judged_without_labels():
    found = compare(logits(0.5, 2), logits(0.1, 2, seed=1))
    assert found.verdict == "unsure" and "two classes" in str(found)


def test_tightness_is_the_share_of_variance_between_classes():
    values = logits(0.5).double()
    values = values - values.mean(1, keepdim=True)
    ratio = calinski_harabasz_score(torch.nn.functional.normalize(values - values.mean(0)), values.argmax(1)) * 4 / 595
    assert measure_signs(values, values, torch.arange(600)).tightness[0] == pytest.approx(ratio / (1 + ratio))
