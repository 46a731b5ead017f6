import pytest
import torch
from torch import nn

from lightning_ctc import PriorCorrection
from lightning_ctc.capture.outputs import Outputs
from lightning_ctc.correction.classes import estimate_classes
from lightning_ctc.policy.config import Config
from lightning_ctc.policy.diagnosis import Evidence
from lightning_ctc.priors import MLLS
from tests.helpers import Model, blobs, loader, without_verdicts


def test_correcting_a_trained_model_raises_its_accuracy_and_folds_into_the_bias():
    (x, y), (target, truth) = blobs([400, 400, 400], spread=2.5), blobs([1700, 250, 50], seed=1, spread=2.5)
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(6, 3))
    model[1].weight.data, model[1].bias.data = 3 * torch.eye(3, 6) / 2.5**2, torch.zeros(3)
    correction = PriorCorrection.from_model(model, loader(x, y, batch_size=500), loader(target, batch_size=500))
    assert model.training and model[0].training
    torch.testing.assert_close(correction.target_prior, torch.tensor([0.85, 0.125, 0.025]), atol=0.05, rtol=0)
    before = model.eval()(target)
    adjusted = correction.adjust_logits(before)
    assert (adjusted.argmax(1) == truth).float().mean() > (before.argmax(1) == truth).float().mean() + 0.1
    correction.fold_into(model[1])
    torch.testing.assert_close(model(target), adjusted)


def test_a_one_logit_head_moves_by_the_change_in_log_odds():
    correction = PriorCorrection(torch.tensor([0.5, 0.5]), torch.tensor([0.2, 0.8]))
    for logits in (torch.zeros(2), torch.zeros(3, 1)):
        torch.testing.assert_close(correction.adjust_logits(logits).sigmoid(), torch.full_like(logits, 0.8))
    with pytest.raises(ValueError, match="no bias"):
        correction.fold_into(nn.Linear(2, 1, bias=False))


def test_correction_warns_on_weak_evidence_and_names_missing_classes():
    with pytest.warns(UserWarning, match="unreliable"):
        PriorCorrection.from_logits(torch.randn(30, 3), torch.arange(30) % 3, torch.randn(30, 3))
    with pytest.raises(ValueError, match=r"lack the classes \[2\]"):
        PriorCorrection.from_model(Model(), loader(*blobs([9, 9])), loader(blobs([9])[0]))


@pytest.mark.parametrize("estimator", ["mlls", "bbse", "rlls", "mmd"])
def test_a_model_that_predicts_one_class_gives_the_source_prior_and_no_confidence(estimator):
    logits, labels = torch.tensor([50.0, 0, 0]).expand(90, 3), torch.arange(90) % 3
    with pytest.warns(UserWarning, match="unreliable"):
        correction = PriorCorrection.from_logits(logits, labels, logits, estimator=estimator)
    torch.testing.assert_close(correction.target_prior, torch.ones(3) / 3)
    assert correction.interval.tolist() == [[0, 1]] * 3


def test_probabilities_in_place_of_logits_are_named():
    labels = torch.arange(200) % 2
    shares = (4 * labels - 2 + torch.randn(200)).sigmoid()
    with pytest.warns(UserWarning) as caught:
        assert PriorCorrection.from_logits(shares, labels, shares[:50]).target_prior.isfinite().all()
    assert "before the sigmoid" in str(caught[0].message)


def test_a_model_that_was_trained_with_class_weights_is_not_corrected_twice():
    (x, y), (target, _) = blobs([1800, 200], spread=2.5), blobs([1000, 1000], spread=2.5, seed=1)
    balanced = [3 * rows[:, :2] / 2.5**2 for rows in (x, target)]
    correction = PriorCorrection.from_logits(balanced[0], y, balanced[1])
    assert correction.adjust_logits(torch.zeros(1, 2)).diff().abs() < 0.3


@pytest.mark.parametrize("estimator", ["mlls", "bbse"])
def test_a_shift_that_passes_for_a_balance_is_diagnosed_and_changes_few_rows(estimator):
    (x, y), (target, truth) = blobs([600] * 2, spread=1.5), blobs([600] * 2, spread=1.5, seed=1)
    drifted = target[:, :2] + truth[:, None] * torch.tensor([1.5, -1.5]) + 2
    with without_verdicts():
        correction = PriorCorrection.from_logits(x[:, :2], y, drifted, estimator=estimator)
    assert correction.diagnosis.shift == "inputs" and "only so far that 3%" in correction.diagnosis.reason
    assert 0 < (correction.adjust_logits(drifted).argmax(1) != drifted.argmax(1)).float().mean() <= 0.03


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(
    ("means", "source", "target", "least_mean_gain"),
    [
        pytest.param([0.0, 0.3], [950, 50], [57, 3], -0.01, id="a weak model, and no change"),
        pytest.param([0.0, 6.0, 6.3], [900, 70, 30], [5, 42, 18], -0.02, id="two confused classes that grow alike"),
        pytest.param([0.0, 0.6], [500, 500], [10, 90], 0.15, id="a weak model, and a large change"),
    ],
)
def test_slight_evidence_does_not_give_one_class_all_rows(means, source, target, least_mean_gain, is_named):
    """The logits are Bayes' own. Followed in full, an estimate can lose over 35 points in the first two cases."""

    def draw(counts):
        labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        values = torch.tensor(means)[labels] + torch.randn(len(labels), generator=generator)
        logits = torch.tensor(source).log() - (values[:, None] - torch.tensor(means)).square() / 2
        return Outputs.from_logits(logits, labels), labels

    generator, gains = torch.Generator(), []
    for seed in range(16):
        generator.manual_seed(seed)
        (own, _), (other, truth) = draw(source), draw(target)
        evidence, prior = Evidence(basis="residual", shift="balance"), MLLS() if is_named else None
        offsets = estimate_classes(own, other, torch.tensor(source), prior, evidence, Config()).offsets
        gains.append(float(((other.logits + offsets).argmax(1) == truth).float().mean()))
        gains[-1] -= float((other.logits.argmax(1) == truth).float().mean())
    assert min(gains) > -0.15 and sum(gains) / len(gains) > least_mean_gain
