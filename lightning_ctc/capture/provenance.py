"""Which of a batch's entries each tensor was computed from. Only a run's first step pays for this."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_ctc._batches import Path, entries, tensors
from lightning_ctc.capture.mode import PausableMode

Origins = frozenset[Path]

_LEAVING_TORCH = {"tolist", "numpy", "item", "backward", "is_nonzero", "equal", "__array__", "__dlpack__"}
_LEAVING_TORCH |= {"__bool__", "__int__", "__float__", "__index__", "__contains__"}
_READING_ONLY_A_SHAPE = ("new_zeros", "new_ones", "new_full", "new_empty", "_like")
_MOVING_ROWS = {"flip", "roll", "index_select"}


class Provenance(PausableMode):
    """Sees every torch function that runs while it is entered.

    Attributes:
        escaped: Entries whose values became Python's or numpy's, where they cannot be followed.
        selecting: Entries that chose rows, as in ``x[labels >= 0]``. That does not make them part of those rows.
        moved: Entries whose rows were put in another order, or looked up in a table.
    """

    def __init__(self) -> None:
        super().__init__()
        self._origins = WeakTensorKeyDictionary()
        self._written: set[int] = set()
        self.escaped: set[Path] = set()
        self.selecting: set[Path] = set()
        self.moved: set[Path] = set()

    def start_from(self, batch: Any) -> None:
        for path, entry in entries(batch):
            if isinstance(entry, Tensor):
                self._set(entry, frozenset({path}))
            else:
                self.escaped.add(path)

    def of(self, value: Any) -> Origins:
        return frozenset().union(*(self._origins.get(x) or self._origins.get(_beneath(x), ()) for x in _flat(value)))

    def pass_on(self, origins: Origins, result: Any) -> None:
        """For code that cannot be seen into. What is already known of a result stands."""
        for tensor in tensors(result):
            self._origins.setdefault(tensor, origins)

    def was_written(self, tensor: Tensor) -> bool:
        """Unlike a version counter, this sees writes through ``.data``."""
        return _address(tensor) in self._written

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in _LEAVING_TORCH:
            self.escaped |= self.of(args)
        elif not name.endswith(_READING_ONLY_A_SHAPE):
            self._note(name, args, kwargs or {}, result)
        return result

    def _note(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        inputs = args[:1] if name == "to" or name.endswith("_as") else (args, list(kwargs.values()))
        if name == "__getitem__" and isinstance(args[1], Tensor) and args[1].ndim == 1:
            if args[1].dtype != torch.bool:
                self.moved |= self.of(args[0]) or self.of(args[1])
            if self.of(args[0]):
                self.selecting |= self.of(args[1])
                inputs = args[0]
        elif name in _MOVING_ROWS:
            self.moved |= self.of(args[:1])
        origins, changed = self.of(inputs), list(_flat(result))
        if name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__")):
            written = list(_flat(args[:1]))
            self._written.update(map(_address, written))
            changed += written + [x._base for x in written if x._base is not None]
        for tensor in changed if origins else ():
            self._set(tensor, origins | self.of(tensor))

    def _set(self, tensor: Tensor, origins: Origins) -> None:
        self._origins[tensor] = origins
        if type(tensor) is not Tensor:
            self._origins[_beneath(tensor)] = origins


def _beneath(tensor: Tensor) -> Tensor:
    """No mode sees ``as_subclass``, by which MONAI's tensors change their type. It gives a view of the whole."""
    with torch._C.DisableTorchFunction():
        base = tensor._base
        return base if base is not None and base.size() == tensor.size() else tensor


def _flat(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _flat(item)


def _address(tensor: Tensor) -> int:
    with suppress(RuntimeError, NotImplementedError, ValueError):  # Sparse and lazy tensors have no storage.
        return tensor.untyped_storage().data_ptr()
    return id(tensor)
