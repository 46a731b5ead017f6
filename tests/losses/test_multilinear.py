import pytest
import torch

from lightning_ctc import CDAN, RandomizedMultilinearMap


@pytest.mark.parametrize(("distribution", "fourth_moment"), [("uniform", 1.8), ("gaussian", 3), ("bernoulli", 1)])
def test_inner_products_have_the_mean_and_variance_of_the_formulas(distribution, fourth_moment):
    f = torch.tensor([[2.0, 0.3, -0.2], [1.8, -0.4, 0.1]], dtype=torch.float64)
    g = torch.tensor([[0.9, 0.1], [0.8, 0.2]], dtype=torch.float64)
    width, repeats = 8, 100_000
    mapped = RandomizedMultilinearMap([3, 2], width * repeats, distribution=distribution, seed=0)(f, g)
    # Columns are independent, so one wide map is many narrow ones.
    estimates = (mapped[0] * mapped[1]).view(repeats, width).sum(1) * repeats

    mean = (f[0] @ f[1]) * (g[0] @ g[1])
    second = [(a @ a) * (b @ b) + 2 * (a @ b) ** 2 + (fourth_moment - 3) * (a**2 @ b**2) for a, b in (f, g)]
    assert estimates.mean().item() == pytest.approx(mean.item(), rel=0.01)
    assert estimates.var().item() == pytest.approx(((second[0] * second[1] - mean**2) / width).item(), rel=0.06)


def test_the_matrices_are_saved_untrained_and_follow_the_seed():
    f, g = torch.randn(4, 5), torch.randn(4, 2)
    first, other = RandomizedMultilinearMap([5, 2], seed=1), RandomizedMultilinearMap([5, 2], seed=2)
    assert torch.equal(first(f, g), RandomizedMultilinearMap([5, 2], seed=1)(f, g))
    assert not torch.equal(first(f, g), other(f, g))
    other.load_state_dict(first.state_dict())
    assert torch.equal(first(f, g), other(f, g))
    assert not list(first.parameters())


@pytest.mark.parametrize(("features", "classes", "width"), [(512, 8, 4096), (2048, 345, 1024), (2048, 1000, 1024)])
def test_auto_builds_the_outer_product_only_when_it_is_small(features, classes, width):
    assert CDAN(num_features=features, num_classes=classes).discriminator.in_features == width


def test_bad_options_and_widths_are_named():
    with pytest.raises(ValueError, match="'uniform', 'gaussian', 'bernoulli'"):
        RandomizedMultilinearMap([2, 2], distribution="normal")
    with pytest.raises(ValueError, match=r"widths \(2, 3\)"):
        RandomizedMultilinearMap([2, 3])(torch.ones(1, 3), torch.ones(1, 2))
