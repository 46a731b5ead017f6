"""Small tensor operations that several formulas share."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

TINY = 1e-12


def full_precision(values: Tensor) -> Tensor:
    """Float32 at least; float64 stays."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    kind = device.type
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()


def is_free_to_read(values: Tensor) -> bool:
    """Whether branching on the values neither waits for an accelerator nor breaks a compiled graph."""
    return values.is_cpu and not torch.compiler.is_compiling()


def normalize(weights: Tensor) -> Tensor:
    """Scale to sum 1 along the last dimension; all zeros stay zeros."""
    return weights / weights.sum(-1, keepdim=True).clamp_min(TINY)


def unit_rows(rows: Tensor) -> Tensor:
    """Scale each to length 1; all zeros stay zeros."""
    return rows / torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_min(TINY)


def every_nth(rows: Tensor, most: int) -> Tensor:
    """An even subsample that draws no random numbers."""
    count = rows.shape[0]
    return rows if count <= most else rows[:: -(-count // most)]


def top_columns(scores: Tensor, count: int) -> Tensor:
    """``(count, rows)``: where each row has its few largest scores, which must be finite. It may overwrite them."""
    if not is_free_to_read(scores):
        return scores.topk(count, sorted=False).indices.T
    # On the CPU torch's `topk` sorts row by row, which takes four times as long as numpy's vectorised maxima.
    left = scores.numpy()
    rows, found = np.arange(len(left)), np.empty((count, len(left)), np.int64)
    for columns in found:
        left[rows, left.argmax(1, out=columns)] = -np.inf
    return torch.from_numpy(found)


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, factor: Any) -> Tensor:
        ctx.factor = factor
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None


def scale_gradient(values: Tensor, factor: float | Tensor) -> Tensor:
    """Leave the values, and multiply their gradient; a negative factor reverses it."""
    return _ScaleGradient.apply(values, factor)
