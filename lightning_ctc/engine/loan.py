"""A run trains the user's own loss objects, so that they can be read. The next run finds them as they first were."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_ctc._batches import tensors
from lightning_ctc.tap.snapshot import Snapshot


class _Loan:
    def __init__(self, loss: nn.Module, model_parts: set[Any]) -> None:
        # A loss may hold a reference to the model, which is not its own to reset.
        self._snapshot = Snapshot(loss, skip=model_parts.__contains__)
        self._values = [(x, x.detach().clone()) for x in self._snapshot.tensors() if x not in model_parts]
        self._returned: tuple[dict[str, Any], list[Tensor]] | None = None

    def give_back(self, loss: nn.Module) -> None:
        self._returned = dict(vars(loss)), _state(loss)

    def undo(self, loss: nn.Module) -> None:
        """What the user changed since the run stays: a new option, or state that they loaded."""
        attributes, state = self._returned or (dict(vars(loss)), _state(loss))
        now = _state(loss)
        if len(now) != len(state) or not all(map(torch.equal, now, state)):
            return
        edited = {name: value for name, value in vars(loss).items() if attributes.get(name, self) is not value}
        self._snapshot.restore()
        for tensor, value in self._values:
            tensor.data, tensor.grad = value, None
        vars(loss).update({name: value for name, value in edited.items() if not isinstance(value, Tensor | dict)})


_loans: "WeakKeyDictionary[nn.Module, _Loan]" = WeakKeyDictionary()


def borrow(losses: Iterable[nn.Module], model: nn.Module) -> None:
    model_parts = {*model.modules(), *model.parameters(), *model.buffers()}
    for loss in losses:
        if loss in _loans:
            _loans.pop(loss).undo(loss)
        _loans[loss] = _Loan(loss, model_parts)


def give_back(losses: Iterable[nn.Module]) -> None:
    for loss in losses:
        if loss in _loans:
            _loans[loss].give_back(loss)


def _state(loss: nn.Module) -> list[Tensor]:
    return [x.cpu().to(torch.float64, copy=True) for x in tensors(loss.state_dict()) if not nn.parameter.is_lazy(x)]
