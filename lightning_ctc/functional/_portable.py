"""Operators that Apple's MPS lacks in the oldest torch that we allow. There they take a detour through the CPU."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

#: Kinds of device with no float64, and little linear algebra.
LIMITED = {"mps"}

F = TypeVar("F", bound=Callable[..., Any])


def upload(values: Tensor, device: torch.device) -> Tensor:
    """From the CPU, without waiting for the device's queue. Lightning does not trust MPS with that either."""
    if values.device == device:
        return values
    return values.to(device, non_blocking=values.is_cpu and device.type not in LIMITED)


def portable(function: F) -> F:
    """For a function of positional tensors, which returns a tensor or a tuple of them. Gradients pass."""

    @wraps(function)
    def anywhere(first: Tensor, *others: Any, **options: Any) -> Any:
        if first.device.type not in LIMITED:
            return function(first, *others, **options)
        result = function(*(x.cpu() if isinstance(x, Tensor) else x for x in (first, *others)), **options)
        if isinstance(result, Tensor):
            return result.to(first.device)
        return type(result)([part.to(first.device) for part in result])

    return cast(F, anywhere)


cholesky_ex = portable(torch.linalg.cholesky_ex)
nanmedian = portable(torch.nanmedian)
qr = portable(torch.linalg.qr)
solve_ex = portable(torch.linalg.solve_ex)
svd = portable(torch.linalg.svd)
