"""What autograd's graph says of a step: which calls lead to a loss, and which rows to which."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_ctc.capture.recording import LayerCall

_LAYER_NODES = ("Mm", "Mv", "Addmm", "Bmm", "Baddbmm", "Linear", "Convolution", "Cdist", "EuclideanDist")


class Upstream:
    """Whatever reaches a tensor with no further layer in between. The graph is walked only as far as is asked."""

    def __init__(self, tensor: Tensor) -> None:
        self._edges: set[tuple[Any, int]] = set()
        self._pending: list[tuple[Any, int]] = [(tensor.grad_fn, tensor.output_nr)]

    def __contains__(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and self._reaches((tensor.grad_fn, tensor.output_nr))

    @property
    def is_opaque(self) -> bool:
        """A compiled graph is one node, so nothing inside it can be ruled out."""
        return self._holds("CompiledFunction")

    @property
    def is_squashed(self) -> bool:
        """Whether a sigmoid or a softmax has made probabilities of the layers' outputs."""
        return self._holds("Sigmoid", "Softmax", "Tanh", "Exp")

    def layers(self, calls: Sequence[LayerCall]) -> list[LayerCall]:
        found = [call for call in calls if call.passed_on in self or call.output in self]
        if found or not self.is_opaque:
            return found
        return [call for call in calls if getattr(call.output, "requires_grad", False)]

    def _holds(self, *kinds: str) -> bool:
        self._reaches(None)
        return any(node.name().startswith(kinds) for node, _ in self._edges)

    def _reaches(self, wanted: tuple[Any, int] | None) -> bool:
        edges, pending = self._edges, self._pending
        while pending and wanted not in edges:
            node, _ = edge = pending.pop()
            if node is not None and edge not in edges:
                edges.add(edge)
                if not type(node).__name__.startswith(_LAYER_NODES):
                    pending.extend(node.next_functions)
        return wanted in edges


def leaves(tensor: Tensor, stop: Sequence[Tensor]) -> list[Tensor]:
    """The trained tensors that reach it other than through those in ``stop``, nearest first."""
    pending: deque[Any] = deque([tensor.grad_fn])
    seen, found = {None, *(x.grad_fn for x in stop)}, []
    while pending:
        if (node := pending.popleft()) not in seen:
            seen.add(node)
            found += [node.variable] if hasattr(node, "variable") else []
            pending.extend(other for other, _ in node.next_functions)
    return found


def rows_fed(prediction: Tensor, calls: Sequence[LayerCall]) -> Tensor | None:
    """For each row of the layers' outputs, the row of ``prediction`` that it feeds, or -1.

    ``None`` if some row feeds several. Only whether a gradient is zero is read, one bit of the row's number at a
    time, so the answer is exact at any precision.
    """
    return _fed(prediction.reshape(len(prediction), -1), calls, lambda used: used.reshape(len(used), -1).any(1))


def positions_fed(rows: Tensor, call: LayerCall, axis: int) -> Tensor | None:
    """The same for each pixel or token of an output whose classes lie along ``axis``."""
    return _fed(rows, [call], lambda used: used.any(axis).flatten())


def _fed(scores: Tensor, calls: Sequence[LayerCall], by_row: Callable[[Tensor], Tensor]) -> Tensor | None:
    # Uneven, or a log-softmax would cancel it.
    direction = torch.linspace(1, 2, scores.shape[1], device=scores.device).square().to(scores.dtype)
    numbers = torch.arange(len(scores), device=scores.device)[:, None]

    def feeds(chosen: Tensor) -> Tensor:
        outputs = [call.output for call in calls]
        found = torch.autograd.grad(scores, outputs, chosen * direction, retain_graph=True, materialize_grads=True)
        return torch.cat([by_row(plain(own_rows(call, x)).ne(0)) for call, x in zip(calls, found, strict=True)])

    fed: Any = 0
    for bit in range(max(1, (len(scores) - 1).bit_length())):
        ones, zeros = (feeds((numbers >> bit) % 2 == value) for value in (1, 0))
        if (ones & zeros).any():
            return None
        fed = fed + ones * 2**bit
    return fed.where(ones | zeros, -1)


def plain(values: Tensor) -> Tensor:
    """A subclass, such as MONAI's, would follow into our state and the checkpoint."""
    return values if type(values) is Tensor else values.as_subclass(Tensor)


def own_rows(call: LayerCall, values: Tensor) -> Tensor:
    """This domain's part of a tensor that the layer took or gave."""
    return values if call.rows is None else values.narrow(0, call.rows[0].start or 0, own_count(call, values))


def own_count(call: LayerCall, values: Tensor) -> int:
    """The number of rows in that part."""
    if call.rows is None:
        return len(values)
    rows, total = call.rows
    if values.shape[0] != total:
        raise ValueError(
            f"The layer {call.name!r} has {len(values)} rows for a joint batch of {total}, so the domains cannot be"
            " told apart there. Pass batch_norm='target', which keeps their batches separate."
        )
    return rows.stop - (rows.start or 0)
