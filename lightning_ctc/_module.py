"""A module that half precision does not reach."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class FullPrecisionModule(nn.Module):
    """Follows its owner to a device and to float64, but stays float32 under ``bf16-true`` and ``.half()``."""

    def _put(self, **values: Any) -> None:
        """Replace buffers and plain attributes, without the many checks that assigning to a module makes."""
        if torch.compiler.is_compiling():
            for name, value in values.items():
                setattr(self, name, value)
        else:
            for name, value in values.items():
                (self._buffers if name in self._buffers else vars(self))[name] = value

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        def never_half(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype in (torch.float16, torch.bfloat16):
                return tensor.to(converted.device, torch.float32)
            return converted

        return super()._apply(never_half, *args, **kwargs)
