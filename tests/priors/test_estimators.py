import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from lightning_ctc import Domain
from lightning_ctc.priors import BBSE, MLLS, RLLS, KernelQP
from lightning_ctc.priors.running import RunningPrior
from tests.helpers import blobs, dense_kernel, median_sigma, scipy_simplex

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
