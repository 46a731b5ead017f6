"""A run trains the user's own loss objects, so that they can be read. The next run finds them as they first were."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_ctc._batches import tensors
from lightning_ctc.capture.snapshot import Snapshot


class _FirstState:
    def __init__(self, loss: nn.Module, model_parts: set[Any]) -> None:
        # A loss may hold a reference to the model, which is not its own to reset.
        self._snapshot = Snapshot(loss, skip=model_parts.__contains__)
        self._values = [(x, x.detach().clone()) for x in self._snapshot.tensors() if x not in model_parts]
        self._final: tuple[dict[str, Any], list[Tensor]] | None = None

    def note_final(self, loss: nn.Module) -> None:
        self._final = dict(vars(loss)), _state(loss)

    def undo(self, loss: nn.Module) -> None:
        """What the user changed since the run stays: a new option, or state that they loaded."""
        attributes, state = self._final or (dict(vars(loss)), _state(loss))
        now = _state(loss)
        if len(now) != len(state) or not all(map(torch.equal, now, state)):
            return
        edited = {name: value for name, value in vars(loss).items() if attributes.get(name, self) is not value}
        self._snapshot.restore()
        for tensor, value in self._values:
            tensor.data, tensor.grad = value, None
        vars(loss).update({name: value for name, value in edited.items() if not isinstance(value, Tensor | dict)})


_first_states: "WeakKeyDictionary[nn.Module, _FirstState]" = WeakKeyDictionary()


def reset_losses(losses: Iterable[nn.Module], model: nn.Module) -> None:
    """Undo an earlier run's training, and remember the state from which this run starts."""
    model_parts = {*model.modules(), *model.parameters(), *model.buffers()}
    for loss in losses:
        if loss in _first_states:
            _first_states.pop(loss).undo(loss)
        _first_states[loss] = _FirstState(loss, model_parts)


def note_final_state(losses: Iterable[nn.Module]) -> None:
    """When a run ends, so that the user's later changes can be told from the run's."""
    for loss in losses:
        if loss in _first_states:
            _first_states[loss].note_final(loss)


def _state(loss: nn.Module) -> list[Tensor]:
    return [x.cpu().to(torch.float64, copy=True) for x in tensors(loss.state_dict()) if not nn.parameter.is_lazy(x)]
