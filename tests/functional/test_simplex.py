import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_ctc.functional import _simplex, estimate_prior, mmd2
from lightning_ctc.functional._simplex import minimize_on_simplex
from tests.helpers import blobs, median_sigma, scipy_prior, scipy_simplex


@given(st.integers(2, 12), st.integers(1, 14), st.integers(0, 999), st.sampled_from([1e-4, 1.0, 1e3]))
def test_the_qp_is_as_good_as_scipy_even_when_singular(size, rank, seed, scale):
    generator = torch.Generator().manual_seed(seed)
    factor = torch.randn(size, rank, dtype=torch.float64, generator=generator)
    a, b = factor @ factor.T, factor @ torch.randn(rank, dtype=torch.float64, generator=generator)
    x = minimize_on_simplex(scale * a, scale * b)
    reference = scipy_simplex(lambda x: x @ a.numpy() @ x - 2 * b.numpy() @ x, size)
    assert x.min() >= 0 and x.sum().item() == pytest.approx(1)
    assert x @ a @ x - 2 * b @ x <= reference.fun + 1e-6


@pytest.mark.parametrize("counts", [[60, 30, 10], [70, 30, 0]])
def test_estimate_prior_equals_scipy_and_recovers_the_shares(counts):
    (source, labels), (target, _) = blobs([200, 200, 200]), blobs([4 * count for count in counts], seed=1)
    prior = estimate_prior(source.double(), labels, target.double())
    torch.testing.assert_close(
        prior, scipy_prior(source.double(), labels, target.double(), [median_sigma(source)]), atol=1e-5, rtol=0
    )
    assert (prior - torch.tensor(counts) / 100).abs().max() < 0.04


def test_the_fixed_pivots_of_an_accelerator_reach_the_optimum_on_batches(monkeypatch):
    for seed in range(40):
        (source, labels), (target, _) = blobs([10] * 6, seed=seed, spread=2), blobs([40, 15, 5], shift=1, seed=seed + 1)
        exact = estimate_prior(source, labels, target)
        with monkeypatch.context() as patch:
            patch.setattr(_simplex, "is_free_to_read", lambda _: False)
            patch.setattr(
                "lightning_ctc.functional._prior.minimize_on_simplex", lambda *a, exact: minimize_on_simplex(*a)
            )
            torch.testing.assert_close(estimate_prior(source, labels, target), exact)


def test_absent_classes_and_ignored_rows_get_no_share():
    (source, labels), (target, _) = blobs([20, 20, 20]), blobs([10, 0, 30], seed=1)
    prior = estimate_prior(source, labels.where(labels != 1, -100), target)
    assert prior[1] == 0
    torch.testing.assert_close(prior, estimate_prior(source[labels != 1], labels[labels != 1], target))


def test_float_labels_are_never_cast():
    source, labels = blobs([5, 5, 5])
    with pytest.raises(ValueError, match="never cast"):
        estimate_prior(source, labels + 0.5, source)


def test_figure_2_plain_mmd_prefers_the_wrong_feature_and_cic_the_right_one():
    labels, target_labels = torch.arange(500) % 2, (torch.arange(500) >= 400).long()
    source = torch.tensor([[1.0, 3], [4, 6]])[labels] + 0.75 * torch.randn(500, 2)
    target = torch.tensor([[1.0, 4], [4, 6]])[target_labels] + 0.75 * torch.randn(500, 2)
    plain, conditional, sigma = [], [], median_sigma(source)
    for s, t in zip(source.T[:, :, None], target.T[:, :, None], strict=True):
        plain.append(mmd2(s, t, bandwidth=sigma))
        conditional.append(mmd2(s, t, source_weights=estimate_prior(s, labels, t)[labels], bandwidth=sigma))
    assert plain[0] > 2 * plain[1]
    assert conditional[1] > 10 * conditional[0]
    assert estimate_prior(source[:, :1], labels, target[:, :1])[0].item() == pytest.approx(0.8, abs=0.03)
