"""Plain MMD, the baseline."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_ctc.distributed import sum_over_ranks
from lightning_ctc.domain import Domain
from lightning_ctc.functional._kernel import BATCH_MEDIAN_ROWS, DEFAULT_SCALES, GaussianKernel, median_distance
from lightning_ctc.functional._mmd import as_sigmas, signed_weights
from lightning_ctc.functional._tensors import normalize
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.losses.context import Context, row_mass, shard_of


class MMD(AdaptationLoss):
    """The squared maximum mean discrepancy between the two domains' features.

    For n source rows, m target rows, and the kernel matrix K of all of them:

        mmd     = v' K v, where v is 1 / n on source rows and -1 / m on target rows
        K[i, j] = the mean over the sigmas of exp(-|z_i - z_j|^2 / (2 sigma^2))

    It ignores the class balance, so when that shifts it pulls classes onto each other. :class:`CIC` allows for it.

    Gretton et al., "A Kernel Two-Sample Test", JMLR 2012. As a loss: Long et al., "Learning Transferable Features with
    Deep Adaptation Networks", ICML 2015. The arguments not listed here are :class:`AdaptationLoss`'s.

    Args:
        bandwidth: Sigma, or several. By default, the median distance between source rows, a half and a quarter of it.
            The median reads at most 128 rows of a batch.

    Example:
        >>> loss = MMD(weight=1.0, bandwidth=1.0)
        >>> loss(Domain(torch.tensor([[0.0]])), Domain(torch.tensor([[1.0]])))  # 2 - 2 exp(-1/2)
        tensor(0.7869)
    """

    _ramps = True

    def __init__(
        self,
        *,
        weight: float = 10.0,
        bandwidth: float | Sequence[float] | None = None,
        ramp_steps: int | None = None,
        num_features: int | None = None,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(weight=weight, ramp_steps=ramp_steps, num_features=num_features, num_classes=num_classes)
        self.bandwidth = None if bandwidth is None else as_sigmas(bandwidth)
        self._build_if_sized()

    def compute(self, source: Domain, target: Domain, context: Context) -> dict[str, Tensor]:
        used = torch.ones_like(source.features[:, 0]) if context.classes is None else row_mass(context)
        sigma, scales = bandwidths(self.bandwidth, source.features, used)
        kernel = batch_kernel(source.features, target.features, sigma, scales, context)
        return {"mmd": discrepancy(kernel, used)}


def bandwidths(given: list[float] | None, source: Tensor, used: Tensor) -> tuple[Tensor | float, Sequence[float]]:
    """The widest sigma, and every sigma as a multiple of it."""
    if given is None:
        return median_distance(source, used > 0, BATCH_MEDIAN_ROWS), DEFAULT_SCALES
    return max(given), [sigma / max(given) for sigma in given]


def batch_kernel(
    source: Tensor, target: Tensor, sigma: Tensor | float, scales: Sequence[float], context: Context, **options: Any
) -> GaussianKernel:
    """The kernel of the global batch, of which this rank computes its own rows."""
    own = shard_of(context)
    return GaussianKernel([source, target], sigma, scales, own=own, total=sum_over_ranks if own else None, **options)


def discrepancy(kernel: GaussianKernel, source_weights: Tensor) -> Tensor:
    """The squared MMD, or 0 when no source row has weight."""
    weights = signed_weights(normalize(source_weights), kernel.size - len(source_weights))
    return kernel.quadratic_form(weights) * (source_weights.sum() > 0)
