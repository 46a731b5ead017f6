"""Skips running the step on the target when the step only passes its batch to one module, and the output to its loss.

That module has then already run on both domains in a joint batch, so the target's logits are at hand.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_ctc._batches import entries, map_entries
from lightning_ctc.capture.joining import Share
from lightning_ctc.capture.recording import Recording
from lightning_ctc.capture.trace import Site, Trace


class Shortcut:
    """Made when a step begins, from the source's batch. Each method gives ``None`` where a pass is needed."""

    def __init__(self, trace: Trace, batch: Any) -> None:
        self._plan = trace
        found = ((path, x) for path, x in entries(batch) if path in trace.inputs and isinstance(x, Tensor))
        self._inputs = {id(x): (path, x, x._version) for path, x in found if not x.is_inference()}

    def arguments(self, own: Any, target_batch: Callable[[], Any]) -> Any:
        """The target's arguments for the call that the source makes with ``own``."""
        given = [x for _, x in entries(own) if x is not None]
        if not given or not all(id(x) in self._inputs and x._version == self._inputs[id(x)][2] for x in given):
            return None
        theirs = dict(entries(target_batch()))
        pairs = {id(x): (x, theirs.get(self._inputs[id(x)][0])) for x in given}
        # A step may treat other shapes or types in another way.
        if not all(
            isinstance(y, Tensor) and x.shape[1:] == y.shape[1:] and x.dtype == y.dtype for x, y in pairs.values()
        ):
            return None
        return map_entries(own, lambda _, x: x if x is None else pairs[id(x)][1])

    def recording(self, source: Recording, site: Site, shares: list[Share]) -> Recording | None:
        """What the target's pass would record."""
        if len(shares) != 1 or site.loss != 0 or not self._plan.is_aligned:
            return None
        call, (own, other, layers) = source.losses[0], shares[0]
        if not _is_all_of(call.prediction, own, other) or own._version or call.layers_before != len(layers):
            return None
        recording = Recording()
        recording.layers, recording.losses = layers, [dataclasses.replace(call, prediction=other)]
        return recording


def _is_all_of(prediction: Tensor, own: Any, other: Any) -> bool:
    """A slice that keeps every row of the source's would keep as many of the target's."""
    if not isinstance(own, Tensor) or prediction._base is not own:
        return prediction is own
    return prediction.shape == own.shape == other.shape and prediction.stride() == own.stride()
