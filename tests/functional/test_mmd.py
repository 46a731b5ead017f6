import math
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_ctc.functional import _kernel, mmd2
from tests.helpers import dense_kernel, loop_mmd, median_sigma
from tests.processes import apart

BANDWIDTHS = [[1.3], [0.5, 1.0, 2.0, 4.0, 8.0], [math.sqrt(2) ** k for k in range(5)], [0.7, 1.1, 1.1, 5.0]]
BANDWIDTHS += [[2.0, 2.0, 1.0], [1.0, 0.5, 0.25], [2.0, 1.0, 1.0]]


def sample(n, m, width=3, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    source, target = (torch.randn(rows, width, dtype=dtype, generator=generator) for rows in (n, m))
    return source, target + 0.5, torch.rand(n, dtype=dtype, generator=generator) + 0.1


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("sigmas", BANDWIDTHS)
def test_a_short_last_batch_equals_a_double_loop(sigmas, unbiased):
    source, target, weights = sample(20, 64)
    value = mmd2(source, target, source_weights=weights, bandwidth=sigmas, unbiased=unbiased)
    assert value.item() == pytest.approx(loop_mmd(source, target, sigmas, weights, unbiased), abs=1e-12)


@pytest.mark.parametrize("rows", [2, 8, 11])
def test_the_default_bandwidth_is_the_median_source_distance(rows):
    source, target, _ = sample(rows, 9)
    assert mmd2(source, target).item() == pytest.approx(loop_mmd(source, target, [median_sigma(source)]), abs=1e-10)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("sigmas", BANDWIDTHS)
def test_gradcheck(sigmas, unbiased):
    inputs = [x.requires_grad_() for x in sample(5, 4)]
    assert torch.autograd.gradcheck(
        lambda s, t, w: mmd2(s, t, source_weights=w, bandwidth=sigmas, unbiased=unbiased), inputs
    )


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 5), st.integers(2, 16), st.sampled_from(BANDWIDTHS))
def test_any_tiling_gives_the_dense_value_and_gradient(n, m, width, tile, sigmas):
    source, target, weights = sample(n, m, width, seed=n * m)
    rows = torch.cat([source, target]).requires_grad_()
    leaves = [rows, weights.requires_grad_()] if n % 2 else [rows]
    v = torch.cat([weights / weights.sum(), torch.full((m,), -1 / m, dtype=torch.float64)])
    dense = v @ dense_kernel(rows, rows, sigmas) @ v
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_kernel, "CPU_TILE", tile)
        tiled = mmd2(rows[:n], rows[n:], source_weights=weights, bandwidth=sigmas)
    torch.testing.assert_close(tiled, dense)
    torch.testing.assert_close(torch.autograd.grad(tiled, leaves), torch.autograd.grad(dense, leaves))


@given(st.integers(2, 20), st.integers(0, 99), st.floats(1e-3, 1e4), st.floats(-100, 100))
def test_with_the_median_bandwidth_units_do_not_matter(n, seed, scale, offset):
    source, target, _ = sample(n, 7, seed=seed)
    torch.testing.assert_close(mmd2(source * scale + offset, target * scale + offset), mmd2(source, target))


@given(st.integers(1, 40), st.integers(0, 99))
def test_identical_samples_give_zero_and_never_less(n, seed):
    source = sample(n, 1, seed=seed, dtype=torch.float32)[0]
    assert 0 <= mmd2(source, source.flip(0)) < 1e-6


def test_two_draws_of_one_distribution_average_zero_only_when_unbiased():
    draws = [(torch.randn(20, 3), torch.randn(20, 3)) for _ in range(400)]
    unbiased = torch.stack([mmd2(*draw, bandwidth=1.0, unbiased=True) for draw in draws])
    assert unbiased.mean().abs() < 3 * unbiased.std() / 20
    assert torch.stack([mmd2(*draw, bandwidth=1.0) for draw in draws]).mean() > 0.05


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_inputs_and_autocast_are_computed_in_float32(dtype):
    source, target = (300 * x.to(dtype) for x in sample(9, 7)[:2])
    with torch.autocast("cpu", dtype):
        value = mmd2(source, target)
    assert value.dtype == torch.float32
    assert value.item() == pytest.approx(loop_mmd(source, target, [median_sigma(source.double())]), abs=1e-5)


def test_a_second_derivative_is_refused_not_wrong():
    source, target, _ = sample(4, 4)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(mmd2(source.requires_grad_(), target), source, create_graph=True)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        (((4, 3), (4, 2)), {}, "same width"),
        (((4, 3, 2), (4, 3, 2)), {}, "Pool or flatten"),
        (((4, 3), (0, 3)), {}, "needs a row"),
        (((4, 3), (1, 3)), {"unbiased": True}, "at least 2 rows"),
        (((4, 3), (4, 3)), {"bandwidth": [1, 0]}, "positive"),
        (((4, 3), (4, 3)), {"source_weights": torch.ones(3)}, "one a row"),
        (((4, 3), (4, 3)), {"source_weights": -torch.ones(4)}, "not negative"),
    ],
)
def test_bad_input_names_the_cause(shapes, options, message):
    with pytest.raises(ValueError, match=message):
        mmd2(*(torch.randn(shape) for shape in shapes), **options)


def print_a_large_mmd():
    import resource

    source, target = torch.randn(3000, 2, requires_grad=True), torch.randn(37000, 2) + 1
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    value = mmd2(source, target, bandwidth=1.0)
    value.backward()
    print(value.item(), source.grad.sum(0)[0].item(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_a_kernel_matrix_of_6_gigabytes_needs_little_memory():
    value, slope, kilobytes = map(float, apart(print_a_large_mmd).split())
    # For unit Gaussians whose means are d apart, the squared MMD is 2/3 (1 - exp(-|d|^2 / 6)).
    assert value == pytest.approx(2 / 3 * (1 - math.exp(-1 / 3)), abs=0.01)
    assert slope == pytest.approx(-2 / 9 * math.exp(-1 / 3), abs=0.01)
    assert kilobytes < 200_000
