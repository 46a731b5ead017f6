"""Small tensor operations that several formulas share."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

TINY = 1e-12
#: A check that is known to have passed, so that ``is YES`` can spare the operators that would act on it.
YES = torch.tensor(True, device="cpu")


def full_precision(values: Tensor) -> Tensor:
    """Float32 at least; float64 stays."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


@cache
def kind_of(device: torch.device) -> str:
    """``device.type``, which takes as long as a small operator."""
    return device.type


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    kind = device.type if torch.compiler.is_compiling() else kind_of(device)
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()


def is_free_to_read(values: Tensor) -> bool:
    """Whether branching on the values neither waits for an accelerator nor breaks a compiled graph."""
    return values.is_cpu and not torch.compiler.is_compiling()


def both(first: Tensor, second: Tensor) -> Tensor:
    return first if second is YES else first & second


def are_finite(scalars: list[Tensor]) -> Tensor:
    if is_free_to_read(scalars[0]):
        return YES if all(math.isfinite(scalar.item()) for scalar in scalars) else ~YES
    # NaN fails every comparison.
    return torch.stack(scalars).abs().max() < math.inf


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


def remembered(*pairs: tuple[Tensor, Tensor]) -> list[Tensor]:
    """Each ``(memory, rows)`` pair's memory with the rows in front, at its old length.

    If any of the rows are not finite, every memory stays as it was, so that they stay in step.
    """
    healthy = torch.stack([rows.sum() for _, rows in pairs]).sum().isfinite()
    return [torch.cat([every_nth(rows, len(kept)), kept])[: len(kept)].where(healthy, kept) for kept, rows in pairs]
