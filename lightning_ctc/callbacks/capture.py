"""Records what goes into and comes out of a layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_ctc._batches import entries
from lightning_ctc.callbacks.patches import Patches
from lightning_ctc.functional._tensors import scale_gradient


class Record(NamedTuple):
    """One call of a tapped layer. ``passed_on`` is the copy of ``output`` that the user's code received."""

    name: str
    input: Any
    output: Any
    passed_on: Any


class Capture:
    """Taps layers by name. It uses only operations that ``torch.compile`` can trace.

    Attributes:
        row_weights: Multiplies each row's gradient from the user's own loss into the head, leaving the values.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.records: list[Record] = []
        self.row_weights: Tensor | None = None

    def tap(self, patches: Patches, name: str, *, is_head: bool) -> None:
        patches.wrap_forward(self.model.get_submodule(name), self._recording, name, is_head)

    def first(self, name: str, start: int = 0) -> int | None:
        """The index of the layer's first record, preferring one that carries gradient."""
        found = [i for i in range(start, len(self.records)) if self.records[i].name == name]
        trained = (i for i in found if getattr(self.records[i].output, "requires_grad", False))
        return next(trained, found[0] if found else None)

    def _recording(self, forward: Callable[..., Any], name: str, is_head: bool) -> Callable[..., Any]:
        def recording_forward(*args: Any, **kwargs: Any) -> Any:
            output = passed_on = forward(*args, **kwargs)
            if isinstance(output, Tensor):
                if is_head and self.row_weights is not None:
                    # In a joint batch the target's rows follow, and the user's loss never sees them.
                    extra = output.shape[0] - self.row_weights.shape[0]
                    weights = nn.functional.pad(self.row_weights, (0, extra), value=1.0).to(output.dtype)
                    passed_on = scale_gradient(output, weights.view([-1] + [1] * (output.ndim - 1)))
                # The user's code may change its copy in place.
                passed_on = passed_on.clone()
            self.records.append(Record(name, args[0] if args else next(iter(kwargs.values()), None), output, passed_on))
            return passed_on

        return recording_forward


def as_rows(captured: Any, pool: Callable[[Any], Tensor] | None) -> Tensor:
    """``(rows, features)``: by the user's callable, or the mean over tokens (3-D) or over positions (4-D and up)."""
    if pool is not None:
        rows = pool(captured)
        if not isinstance(rows, Tensor) or rows.ndim != 2:
            got = tuple(rows.shape) if isinstance(rows, Tensor) else type(rows).__name__
            raise ValueError(f"`features` must return a (rows, features) tensor, but returned {got}.")
        return rows
    rows = next((value for _, value in entries(captured) if isinstance(value, Tensor)), torch.empty(0))
    if rows.ndim < 2:
        raise ValueError("The aligned layer gives no (rows, features) tensor. Name another layer in `features=`.")
    if rows.ndim == 3:
        return rows.flatten(1) if rows.shape[2] == 1 else rows.mean(1)
    return rows if rows.ndim == 2 else rows.flatten(2).mean(2)
