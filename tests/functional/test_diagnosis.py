import pytest
import torch
import torch.nn.functional as F
from scipy.stats import binomtest, multivariate_normal
from sklearn.neighbors import NearestNeighbors

from lightning_ctc.functional._clusters import cluster_head
from lightning_ctc.functional._diagnosis import neighbor_disagreement, residual_shift
from lightning_ctc.functional._final_prior import centring_offsets, limited_offsets, share_bounds
from lightning_ctc.functional._label_shift import maximize_likelihood
from tests.helpers import blobs, scipy_simplex


def residuals(shift):
    pairs = ((blobs([60] * 3, seed=seed), blobs([140, 30, 10], shift=shift, seed=100 + seed)) for seed in range(30))
    return torch.tensor([residual_shift(x, F.one_hot(y).float(), target)[0] for (x, y), (target, _) in pairs])


def test_the_residual_is_on_the_scale_of_chance_when_only_the_balance_differs():
    alike = residuals(0.0)
    assert alike.max() < 2 and -1 < alike.mean() < 0.3 and 0.3 < alike.std() < 1.3
    assert residuals(0.6).min() > 2


def test_constant_features_and_single_rows_leave_a_finite_residual():
    classes = torch.eye(3)[[0, 0, 1]]
    assert abs(residual_shift(torch.ones(3, 2), classes, torch.ones(4, 2))[0]) < 2
    assert torch.tensor(residual_shift(torch.randn(3, 2), classes, torch.randn(1, 2))).isfinite().all()


def test_neighbor_disagreement_equals_a_plain_search():
    x, y = blobs([50, 30, 20], spread=2)
    nearest = NearestNeighbors(n_neighbors=5, metric="cosine").fit(x - x.mean(0)).kneighbors(return_distance=False)
    expected = ((y[nearest] != y[:, None]).float().mean() + 0.01) / (1 - 0.25 - 0.09 - 0.04 + 0.01)
    assert neighbor_disagreement(x, y) == pytest.approx(expected.item())


@pytest.mark.parametrize("width", [6, 40])
def test_the_cluster_head_equals_em_on_gaussian_densities(width):
    x, y = blobs([15, 10, 5], spread=2)
    x, start = (x @ torch.randn(6, width)).double(), (F.one_hot(y) + torch.randn(30, 3)).double().softmax(1)
    shares = start
    for _ in range(3):
        means = shares.T @ x / shares.sum(0)[:, None]
        within = sum((shares[:, c] * (x - means[c]).T) @ (x - means[c]) for c in range(3)) / 30
        within = within + 0.5 * within.diagonal().mean() * torch.eye(width)
        densities = torch.stack([torch.tensor(multivariate_normal(mean, within).logpdf(x)) for mean in means], 1)
        shares = (densities + shares.sum(0).log1p()).softmax(1)
    weight, bias = cluster_head(F.pad(x, (0, 0, 0, 4), value=9.0), F.pad(start, (0, 0, 0, 4)))
    torch.testing.assert_close((x @ weight + bias).softmax(1), shares, atol=1e-4, rtol=0)


def test_em_reaches_scipys_posterior_mode():
    x, _ = blobs([200, 70, 30], spread=1.5)
    shares, source_prior = (3 * x[:, :3].double() / 1.5**2).softmax(1), torch.ones(3).double() / 3

    def cost(alpha):
        alpha = torch.tensor(alpha).clamp_min(1e-9)
        return -float((shares @ alpha).log().sum() + source_prior @ alpha.log()) / 300

    torch.testing.assert_close(
        maximize_likelihood(shares, source_prior, source_rows=1),
        torch.tensor(scipy_simplex(cost, 3).x),
        atol=1e-4,
        rtol=0,
    )


def test_centring_undoes_a_planted_offset():
    x, y = blobs([2000] * 3, spread=2)
    offsets = centring_offsets(3 * x[:, :3] / 4 + torch.tensor([1.0, 0, -1]), F.one_hot(y).float(), torch.ones(3) / 3)
    torch.testing.assert_close(offsets - offsets.mean(), torch.tensor([-1.0, 0, 1]), atol=0.1, rtol=0)


def test_the_bounds_are_wilsons_and_widen_under_a_shift():
    prior = torch.tensor([0.15, 0.85])
    bounds = share_bounds(prior, 40, inputs_differ=False)
    assert bounds[0].tolist() == pytest.approx(list(binomtest(6, 40).proportion_ci(method="wilson")), abs=1e-4)
    assert (share_bounds(prior, 40, inputs_differ=True).diff() > 2 * bounds.diff()).all()


@pytest.mark.parametrize("classes", [2, 7])
def test_limited_offsets_change_as_many_rows_as_they_may_and_no_more(classes):
    logits, offsets = torch.randn(1000, classes), torch.linspace(-2, 2, classes)
    limited = limited_offsets(logits, offsets, 0.03)
    assert 29 <= ((logits + limited).argmax(1) != logits.argmax(1)).sum() <= 30
    assert torch.cosine_similarity(limited, offsets, 0) > 0.9999
    assert limited_offsets(1000 * logits, offsets, 0.03).equal(offsets)
