import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from torch import nn

from lightning_ctc import Domain, PriorCorrection
from lightning_ctc.metrics import ImportanceWeightedAccuracy, InformationMaximization, NeighborhoodDensity
from lightning_ctc.priors import BBSE, MLLS, RLLS, KernelQP
from lightning_ctc.priors.running import RunningPrior
from tests.helpers import Model, blobs, dense_kernel, loader, median_sigma, scipy_simplex

every_estimator = pytest.mark.parametrize("kind", [KernelQP, BBSE, RLLS, MLLS])


def batch(counts, seed, spread=1.5, distort=False):
    """Its logits are the true log-likelihoods, unless distorted."""
    x, y = blobs(counts, seed=seed, spread=spread)
    logits = 3 * x[:, :3].double() / spread**2
    return Domain(x.double(), 6 * logits + torch.tensor([4.0, 0, -3]) if distort else logits, y)


def estimate(estimator, source, target):
    estimator.update(source, target)
    return estimator.compute()


def confusion_and_shares(source, target):
    predicted = F.one_hot(source.logits.argmax(1)).double()
    rows = torch.stack([predicted[source.labels == c].mean(0) for c in range(3)])
    return rows.numpy(), F.one_hot(target.logits.argmax(1)).double().mean(0).numpy()


def test_bbse_inverts_the_confusion_matrix():
    source, target = batch([200, 150, 100], 0), batch([60, 90, 150], 1)
    confusion, shares = confusion_and_shares(source, target)
    np.testing.assert_allclose(estimate(BBSE(), source, target), np.linalg.solve(confusion.T, shares), atol=1e-5)


@pytest.mark.parametrize("strength", [0.03, 1.0, 1.6, 10.0])
def test_rlls_reaches_scipys_minimum(strength):
    source, target = batch([200, 150, 100], 0), batch([0, 90, 210], 1)
    confusion, shares = confusion_and_shares(source, target)
    prior, rho = np.array([200, 150, 100]) / 450, strength * np.sqrt(2 * np.log(120) / 450)

    def objective(alpha):
        return np.linalg.norm(alpha @ confusion - shares) + rho * np.linalg.norm(alpha / prior - 1)

    ours = estimate(RLLS(strength=strength), source, target).numpy()
    assert objective(ours) <= scipy_simplex(objective, 3).fun + 1e-4


def test_mlls_equals_scipys_calibration_and_likelihood():
    source, target = batch([200, 150, 100], 0, distort=True), batch([30, 90, 180], 1, distort=True)
    logits, y = source.logits.numpy(), source.labels.numpy()
    fitted = minimize(
        lambda v: -log_softmax(np.exp(v[0]) * logits + v[1:], 1)[np.arange(450), y].sum() + v @ v / 2, np.zeros(4)
    ).x
    on_source, on_target = (softmax(np.exp(fitted[0]) * z + fitted[1:], 1) for z in (logits, target.logits.numpy()))
    reference = scipy_simplex(lambda alpha: -np.log(on_target @ (alpha / on_source.mean(0))).mean(), 3).x
    np.testing.assert_allclose(estimate(MLLS(), source, target), reference, atol=1e-3)


def test_the_kernel_qp_equals_scipy_on_means_without_self_pairs():
    source, target = batch([30, 25, 20], 0, 0.7), batch([10, 20, 40], 1, 0.7)
    sigmas = [median_sigma(source.features) * scale for scale in (1, 0.5, 0.25)]
    parts = [source.features[source.labels == c] for c in range(3)]
    a = np.array([[dense_kernel(p, q, sigmas).mean() for q in parts] for p in parts])
    np.fill_diagonal(a, [(len(p) * a[c, c] - 1) / (len(p) - 1) for c, p in enumerate(parts)])
    b = np.array([dense_kernel(p, target.features, sigmas).mean() for p in parts])
    reference = scipy_simplex(lambda x: x @ a @ x - 2 * b @ x, 3).x
    np.testing.assert_allclose(estimate(KernelQP(), source, target), reference, atol=1e-5)


@every_estimator
@pytest.mark.parametrize("counts", [[100, 100, 100], [200, 75, 25], [200, 100, 0]])
def test_a_badly_calibrated_classifier_still_gives_the_prior(kind, counts):
    estimator, truth = kind(), torch.tensor(counts).double() / 300
    for seed in range(8):
        estimator.update(batch([100, 100, 100], seed, distort=True), batch(counts, 100 + seed, distort=True))
    torch.testing.assert_close(estimator.compute(), truth, atol=0.03, rtol=0)
    lower, upper = estimator.interval().T
    assert ((lower <= truth) & (truth <= upper)).all() and (upper - lower).max() < 0.25


@every_estimator
def test_intervals_cover_the_truth_under_label_shift(kind):
    truth, covered = torch.tensor([0.6, 0.3, 0.1]), []
    for seed in range(40):
        estimator, counts = kind(), torch.multinomial(truth, 200, replacement=True).bincount().tolist()
        estimator.update(batch([70, 70, 70], seed), batch(counts, 100 + seed))
        lower, upper = estimator.interval().T
        covered.append((lower <= truth) & (truth <= upper))
    assert torch.stack(covered).float().mean() > 0.9


@every_estimator
def test_reset_and_decay_forget(kind):
    decaying, resetting, source = kind(decay=0.5), kind(), batch([50, 50, 50], 0, 0.7)
    with pytest.raises(RuntimeError, match="no estimate yet"), pytest.warns(UserWarning):
        resetting.compute()
    for estimator in (decaying, resetting):
        estimator.update(source, batch([90, 5, 5], 1, 0.7))
    resetting.reset()
    for _ in range(8):
        for estimator in (decaying, resetting):
            estimator.update(source, batch([5, 5, 90], 2, 0.7))
    assert decaying.compute()[2] > 0.85 and resetting.compute()[2] > 0.85


@pytest.mark.parametrize("kind", [BBSE, RLLS, MLLS])
def test_the_guard_keeps_a_guessing_classifiers_estimate_near_the_source_prior(kind):
    errors = []
    for _ in range(10):
        running, labels = RunningPrior(3, kind()), torch.arange(90) % 3
        source, target = (Domain(torch.zeros(90, 1), torch.randn(90, 3), labels) for _ in range(2))
        running.observe(source, target, F.one_hot(labels).float(), None, None)
        errors.append([(prior - 1 / 3).abs().sum() for prior in (running.solve()[0], running.estimator._solve())])
    guarded, raw = torch.tensor(errors).mean(0)
    assert guarded < 0.15 and guarded < raw / 2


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


def test_label_free_scores_equal_their_definitions():
    logits, labels = 2 * torch.randn(40, 3), torch.arange(40) % 3
    p = logits.softmax(1)
    information, density, weighted = (
        InformationMaximization(),
        NeighborhoodDensity(),
        ImportanceWeightedAccuracy([0.7, 0.2, 0.1]),
    )
    for part in (slice(0, 15), slice(15, 40)):
        information.update(logits[part])
        density.update(logits[part])
        weighted.update(logits[part], labels[part])
    torch.testing.assert_close(information.compute(), (p * (p / p.mean(0)).log()).sum(1).mean())
    others = [(F.cosine_similarity(p[i], torch.cat([p[:i], p[i + 1 :]])) / 0.05).softmax(0) for i in range(40)]
    torch.testing.assert_close(density.compute(), torch.stack([-(q * q.log()).sum() for q in others]).mean())
    recalls = torch.stack([(logits[labels == c].argmax(1) == c).float().mean() for c in range(3)])
    torch.testing.assert_close(weighted.compute(), recalls @ torch.tensor([0.7, 0.2, 0.1]))
