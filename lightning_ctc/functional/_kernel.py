"""Gaussian kernel sums, tile by tile, with a hand-written gradient."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_ctc.functional._tensors import every_nth

#: Rows in a tile: on a CPU its matrices stay in cache, and an accelerator wants few, large operations.
CPU_TILE, ACCELERATOR_TILE = 256, 4096
#: Up to this many kernel values are kept between the QP and the loss; beyond it they are computed twice.
MOST_KEPT = 2048**2
#: The median distance reads an even subsample of at most this many rows; a training step reads fewer.
MOST_MEDIAN_ROWS, BATCH_MEDIAN_ROWS = 1024, 128
#: Bandwidths of the losses and of the running prior, as multiples of the median distance.
DEFAULT_SCALES = (1.0, 0.5, 0.25)

Tile = tuple[slice, slice, Tensor, Tensor | None]


def squared_distances(first: Tensor, second: Tensor) -> Tensor:
    norms = first.square().sum(1, keepdim=True) + second.square().sum(1)
    return torch.addmm(norms, first, second.T, alpha=-2).clamp_min(0)


def median_distance(rows: Tensor, used: Tensor | None = None, most: int = MOST_MEDIAN_ROWS) -> Tensor:
    """The median distance between the used rows; their root mean square if most are duplicates; 1 if all are."""
    rows = every_nth(rows.detach(), most)
    first, second = torch.triu_indices(len(rows), len(rows), 1, device=rows.device)
    if len(rows) < 2:
        return rows.new_ones(())
    rows = rows - rows[:1]
    squares = squared_distances(rows, rows).flatten().index_select(0, first * len(rows) + second)
    if used is not None:
        used = every_nth(used, most)
        squares = squares.where(used.index_select(0, first) & used.index_select(0, second), torch.nan)
    # torch's median is the lower of the two middle values; negating gives the upper.
    median = (squares.nanmedian().sqrt() + squares.neg().nanmedian().neg().sqrt()) / 2
    typical = squares.nanmean().sqrt()
    return torch.where(median > 1e-2 * typical, median, torch.where(typical > 0, typical, 1.0))


class GaussianKernel:
    """The mean, over sigma = ``bandwidth * scale``, of ``exp(-|a - b|^2 / (2 sigma^2))`` between all rows.

    Args:
        rows: ``(n, features)``, in full precision.
        bandwidth: A constant: no gradient flows into it.
        scales: A step of sqrt(2) or 2 between neighbours saves an ``exp``, by squaring.
        own: The only rows to compute, when other ranks compute the rest.
        total: Sums a tensor over those ranks.
        keep: Whether more than one sum will be asked for.
    """

    def __init__(
        self,
        rows: Tensor,
        bandwidth: Tensor | float,
        scales: Sequence[float] = (1.0,),
        *,
        own: Sequence[slice] | None = None,
        total: Callable[[Tensor], Tensor] | None = None,
        keep: bool = False,
    ) -> None:
        self.rows = rows
        self._own, self._total = own, total
        widest = max(scales)
        self._powers = sorted((widest / scale) ** 2 for scale in scales)
        self._sigma = bandwidth * widest
        values = rows.detach()
        # Centring keeps |a|^2 + |b|^2 - 2ab from cancelling.
        self._points = (values - values.mean(0)).div_(self._sigma)
        self._offsets = self._points.square().sum(1).mul_(-0.5)
        self._needs_gradient = rows.requires_grad and torch.is_grad_enabled()
        self._kept = list(self._compute_tiles()) if keep and len(rows) ** 2 <= MOST_KEPT else None

    def times(self, weights: Tensor) -> Tensor:
        """``K @ weights`` for ``(n, groups)`` weights, without gradient; zero on the rows of other ranks."""
        product = torch.zeros_like(weights)
        for i, j, kernel, _ in self._tiles():
            product[i].addmm_(kernel, weights[j])
            if self._is_mirrored(i, j):
                product[j].addmm_(kernel.T, weights[i])
        return product.div_(len(self._powers))

    def group_sums(self, weights: Tensor) -> Tensor:
        """``weights' K weights`` over all ranks, without gradient."""
        return self.over_ranks(weights.T @ self.times(weights))

    def quadratic_form(self, weights: Tensor) -> Tensor:
        """``v' K v`` for ``(n,)`` weights, differentiable once in the rows and in the weights."""
        v = weights.detach()
        kernel_v = torch.zeros_like(v)
        gradient = None
        if self._needs_gradient:
            weighted = self._points * v[:, None]
            gradient, slope_v = torch.zeros_like(weighted), torch.zeros_like(v)
        for i, j, kernel, slope in self._tiles():
            sides = [(i, j, False), (j, i, True)] if self._is_mirrored(i, j) else [(i, j, False)]
            for into, other, mirrored in sides:
                kernel_v[into].addmv_(kernel.T if mirrored else kernel, v[other])
                if gradient is not None and slope is not None:
                    facing = slope.T if mirrored else slope
                    slope_v[into].addmv_(facing, v[other])
                    gradient[into].addmm_(facing, weighted[other])
        count = len(self._powers)
        if gradient is not None:
            gradient.addcmul_(self._points, slope_v[:, None], value=-1).mul_((v * (2 / count / self._sigma))[:, None])
        value = self.over_ranks(v.dot(kernel_v) / count)
        weight_gradient = kernel_v * (2 / count) if weights.requires_grad else None
        return _KnownGradient.apply(self.rows, weights, value, gradient, weight_gradient)

    def over_ranks(self, partial: Tensor) -> Tensor:
        return partial if self._total is None else self._total(partial)

    def _is_mirrored(self, i: slice, j: slice) -> bool:
        return self._own is None and i.start != j.start

    def _tiles(self) -> Iterator[Tile]:
        return self._compute_tiles() if self._kept is None else iter(self._kept)

    def _compute_tiles(self) -> Iterator[Tile]:
        size = CPU_TILE if self._points.device.type == "cpu" else ACCELERATOR_TILE
        columns = _split(slice(0, len(self._points)), size)
        if self._own is None:
            pairs = ((i, j) for index, i in enumerate(columns) for j in columns[index:])
        else:
            pairs = ((i, j) for own in self._own for i in _split(own, size) for j in columns)
        for i, j in pairs:
            exponent = (self._offsets[i, None] + self._offsets[j]).addmm_(self._points[i], self._points[j].T)
            if i.start < j.stop and j.start < i.stop:
                exponent.diagonal(i.start - j.start).zero_()
            yield i, j, *self._sum_over_bandwidths(exponent)

    def _sum_over_bandwidths(self, exponent: Tensor) -> tuple[Tensor, Tensor | None]:
        """The sum of ``exp(power * exponent)``, and its derivative in the exponent."""
        term = exponent.clamp_(_LOWEST_EXPONENT, 0).exp()
        if len(self._powers) == 1:
            return term, term
        kernel, slope = term.clone(), term.clone() if self._needs_gradient else None
        for previous, power in zip(self._powers, self._powers[1:], strict=False):
            squarings = round(math.log2(power / previous))
            if squarings <= 2 and abs(power / previous / 2**squarings - 1) < _LADDER_TOLERANCE[term.dtype]:
                if power > 16:
                    term.clamp_min_(math.exp(_LOWEST_EXPONENT / 2**squarings))
                for _ in range(squarings):
                    term.mul_(term)
            else:
                term = (exponent * power).clamp_min_(_LOWEST_EXPONENT).exp_()
            kernel.add_(term)
            if slope is not None:
                slope.add_(term, alpha=power)
        return kernel, slope


#: Smaller kernel values are rounded up to exp(-60): they add nothing, and as denormals they are slow.
_LOWEST_EXPONENT = -60.0
_LADDER_TOLERANCE = {torch.float32: 1e-6, torch.float64: 1e-13}


def _split(span: slice, size: int) -> list[slice]:
    return [slice(start, min(start + size, span.stop)) for start in range(span.start, span.stop, size)]


class _KnownGradient(torch.autograd.Function):
    """Attach gradients that the forward pass already found, so that no tile has to outlive it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, value: Tensor, *gradients: Tensor | None) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError("The MMD has no second derivative: call backward without `create_graph=True`.")
        rows, weights = (None if gradient is None else gradient * outer for gradient in ctx.saved_tensors)
        return rows, weights, None, None, None
