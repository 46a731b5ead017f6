"""The squared maximum mean discrepancy."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_ctc.functional._kernel import GaussianKernel, median_distance
from lightning_ctc.functional._tensors import TINY, full_precision, is_free_to_read, no_autocast, normalize


def mmd2(
    source: Tensor,
    target: Tensor,
    *,
    source_weights: Tensor | None = None,
    bandwidth: float | Sequence[float] | Tensor | None = None,
    unbiased: bool = False,
) -> Tensor:
    """The squared MMD ``v' K v``, where v is the weights on source rows and ``-1 / m`` on target rows.

    The kernel is ``exp(-|a - b|^2 / (2 sigma^2))``. Memory grows linearly with the rows, and the result is
    float32 at least.

    Args:
        source: ``(n, features)``.
        target: ``(m, features)``.
        source_weights: ``(n,)``, not negative; they are normalised to sum 1.
        bandwidth: Sigma; several sigmas, for the mean of their kernels; or ``None`` for the median distance
            between source rows. It is a constant: no gradient flows through it.
        unbiased: Drop self-pairs, and divide each domain's block by ``1 - sum(w^2)``. The result can be negative.

    Example:
        >>> mmd2(torch.tensor([[0.0]]), torch.tensor([[1.0]]), bandwidth=1.0)  # 2 - 2 exp(-1/2)
        tensor(0.7869)
    """
    check_samples(source, target)
    sigmas = None if bandwidth is None else as_sigmas(bandwidth)
    n, m = source.shape[0], target.shape[0]
    if unbiased and min(n, m) < 2:
        raise ValueError(f"`unbiased=True` needs at least 2 rows in each domain, but got {n} and {m}.")
    with no_autocast(source.device):
        source, target = full_precision(source), full_precision(target)
        if source.dtype != target.dtype:
            source, target = source.double(), target.double()
        weights = source.new_full((n,), 1 / n) if source_weights is None else _normalized(source_weights, n).to(source)
        sigma, scales = (median_distance(source), (1.0,)) if sigmas is None else (1.0, sigmas)
        value = GaussianKernel([source, target], sigma, scales).quadratic_form(signed_weights(weights, m))
        if not unbiased:
            return value
        for part, w in ((source, weights), (target, source.new_full((m,), 1 / m))):
            block, self_pairs = GaussianKernel([part], sigma, scales).quadratic_form(w), w.square().sum()
            value = value - block + (block - self_pairs) / (1 - self_pairs).clamp_min(TINY)
        return value


def signed_weights(source_weights: Tensor, target_rows: int) -> Tensor:
    return torch.constant_pad_nd(source_weights, (0, target_rows), -1 / target_rows)


def check_samples(source: Tensor, target: Tensor) -> None:
    if source.ndim != 2 or target.ndim != 2 or source.shape[1] != target.shape[1]:
        raise ValueError(
            "Source and target features must be (rows, features) matrices of the same width, but got"
            f" {tuple(source.shape)} and {tuple(target.shape)}. Pool or flatten any further dimensions."
        )
    if not source.shape[0] or not target.shape[0]:
        raise ValueError(f"Each domain needs a row, but the source has {len(source)} and the target {len(target)}.")


def as_sigmas(bandwidth: float | Sequence[float] | Tensor) -> list[float]:
    values = bandwidth.tolist() if hasattr(bandwidth, "tolist") else bandwidth
    sigmas = [float(sigma) for sigma in values] if isinstance(values, Sequence) else [float(values)]
    if not sigmas or not all(0 < sigma < math.inf for sigma in sigmas):
        raise ValueError(f"`bandwidth` must be one or more positive numbers, or None, but got {bandwidth!r}.")
    return sigmas


def _normalized(weights: Tensor, rows: int) -> Tensor:
    if weights.shape != (rows,):
        raise ValueError(f"`source_weights` must have shape ({rows},), one a row, but got {tuple(weights.shape)}.")
    if is_free_to_read(weights) and not (weights.isfinite().all() and weights.min() >= 0 and weights.max() > 0):
        raise ValueError("`source_weights` must be finite and not negative, and at least one must be positive.")
    return normalize(full_precision(weights) / weights.detach().max())
