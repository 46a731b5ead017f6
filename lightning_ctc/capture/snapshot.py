"""What a model holds besides its weights, saved so that a pass can be undone."""

import copy
import operator
import random
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, filterfalse
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_ctc._sharding import is_managed

#: Larger tensors, and parameters, are copied only when the step is seen to write to them.
MOST_COPIED = 65_536
#: Longer lists and dicts are saved, but their items are not searched.
MOST_SEARCHED = 64

_PLUMBING = frozenset(vars(nn.Module()))
_SCALARS: frozenset[type] = frozenset({bool, int, float, str, bytes, type(None)})
#: These hold nothing that a step could change.
_LEAVES = _SCALARS | {torch.dtype, torch.device, FunctionType, MethodType}
#: Between two containers, so that an item cannot move from one to the next unnoticed.
_BORDER = (object(),)
_DATA: tuple[type, ...] = (Tensor, np.ndarray, np.generic, list, tuple, dict, set, deque, *_SCALARS)


class Snapshot:
    """Every attribute of every module, with the containers, plain objects and generators among them.

    Containers are later refilled in place, because a hook's closure may hold the same one.
    """

    def __init__(self, model: nn.Module, skip: Callable[[nn.Module], bool] = lambda _: False) -> None:
        # Each tensor that is no cached activation, with the container and the key under which it lies.
        self._slots: list[tuple[Any, Any, Tensor]] = []
        self._skip, self._seen = skip, set[int]()
        self._containers: list[tuple[Any, Any]] = []
        self._states: list[tuple[Callable[[], Any], Callable[[Any], Any], Any]] = []
        # What the search went by: the keys and items that it read, and the attributes of the objects that it left out.
        self._read: list[Iterable[Any]] = []
        self._left_out: list[Any] = []
        self._unsearched: list[int] = []
        #: Whether it holds no activation, and so may be kept for :meth:`catch_up`.
        self.can_be_kept = True
        self._visit(model)
        self._found = list(chain.from_iterable(self._read))

    def tensors(self) -> list[Tensor]:
        return [tensor for _, _, tensor in self._slots]

    def catch_up(self) -> bool:
        """Become a snapshot of the present, far faster than a new search. It fails if that could find other things."""
        found, containers = list(chain.from_iterable(self._read)), self._containers
        if len(found) != len(self._found) or any(map(operator.is_not, found, self._found)):
            return False
        if any(map(_is_plain_data, self._left_out)) or any(x.grad_fn is not None for _, _, x in self._slots):
            return False
        for index in self._unsearched:
            container = containers[index][0]
            if _is_searched(container):
                return False
            containers[index] = container, _contents(container)
        self._states = [(read, write, read()) for read, write, _ in self._states]
        return True

    def retaken(self) -> "Snapshot":
        """What the same containers and generators hold now."""
        other = copy.copy(self)
        other._containers = [(container, _contents(container)) for container, _ in self._containers]
        other._states = [(read, write, read()) for read, write, _ in self._states]
        return other

    def lend_copies(self, value_for: Callable[[Tensor], Tensor | None]) -> list[tuple[Tensor, Tensor]]:
        """Put copies in the tensors' places: undoing a write with ``copy_`` would break a graph that holds one."""
        copies: dict[int, tuple[Tensor, Tensor]] = {}
        for container, key, tensor in self._slots:
            if id(tensor) not in copies and (value := value_for(tensor)) is not None:
                copies[id(tensor)] = tensor, value.clone()
            if id(tensor) in copies:
                container[key] = copies[id(tensor)][1]
        return list(copies.values())

    def differs(self) -> bool:
        return any(_differs(container, saved) for container, saved in self._containers)

    def restore(self) -> None:
        for container, saved in self._containers:
            if _differs(container, saved):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(saved)
        for _, write, state in self._states:
            write(state)

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, (dict, list, deque, set)):
            if _is_searched(value):
                self._save(value, value if isinstance(value, dict) else range(len(value)))
            else:
                self._unsearched.append(len(self._containers))
                self._containers.append((value, _contents(value)))
        elif isinstance(value, tuple):
            for item in value[:MOST_SEARCHED]:
                if type(item) not in _LEAVES:
                    self._visit(item)
        elif isinstance(value, np.ndarray):
            if value.size <= MOST_COPIED and value.flags.writeable:
                self._keep(value.copy, partial(np.copyto, value))
        elif type(value) in (torch.Generator, np.random.RandomState):
            self._keep(value.get_state, value.set_state)
        elif isinstance(value, np.random.Generator):
            self._keep(partial(getattr, value.bit_generator, "state"), partial(setattr, value.bit_generator, "state"))
        elif type(value) is random.Random:
            self._keep(value.getstate, value.setstate)
        elif not callable(value):
            attributes = getattr(value, "__dict__", None)
            if _is_plain_data(attributes):
                self._save(attributes, attributes)
            else:
                self._left_out.append(attributes)

    def _visit_module(self, module: nn.Module) -> None:
        if self._skip(module):
            return
        attributes = vars(module)
        self._save(attributes, filterfalse(_PLUMBING.__contains__, attributes))
        parameters, buffers = attributes["_parameters"], attributes["_buffers"]
        # A scripted module keeps these in C++.
        if isinstance(parameters, dict) and parameters and not is_managed(module):
            self._save(parameters, parameters)
        if isinstance(buffers, dict) and buffers:
            self._save(buffers, buffers)
        # An empty one may be filled later.
        self._read += [held for held in (parameters, buffers) if isinstance(held, dict)]
        self._read += attributes["_modules"].values(), _BORDER
        for child in attributes["_modules"].values():
            self._visit(child)

    def _keep(self, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        self._states.append((read, write, read()))

    def _save(self, container: Any, keys: Any) -> None:
        self._containers.append((container, _contents(container)))
        self._read += (container, container.values(), _BORDER) if isinstance(container, dict) else (container, _BORDER)
        for key in keys:
            item = container[key]
            if type(item) in _LEAVES:
                continue
            if not isinstance(item, Tensor):
                self._visit(item)
            elif type(item) is nn.Parameter or (item.grad_fn is None and not nn.parameter.is_lazy(item)):
                self._slots.append((container, key, item))
            else:
                self.can_be_kept = False


def is_cheap_state(tensor: Tensor) -> bool:
    return not tensor.requires_grad and not isinstance(tensor, nn.Parameter) and tensor.numel() <= MOST_COPIED


def _is_searched(container: Any) -> bool:
    return len(container) <= MOST_SEARCHED and not isinstance(container, set)


def _contents(container: Any) -> Any:
    if type(container) is dict:
        return container.copy()
    return dict(container) if isinstance(container, dict) else list(container)


def _differs(container: Any, saved: Any) -> bool:
    now, before = (container.values(), saved.values()) if isinstance(container, dict) else (container, saved)
    return len(now) != len(before) or any(map(operator.is_not, now, before))


def _is_plain_data(attributes: Any) -> bool:
    """Such as a running average. A Trainer, a logger or a loader holds other things, and is left alone."""
    return isinstance(attributes, dict) and all(isinstance(value, _DATA) for value in attributes.values())
