"""Finds the labels and the inputs in a loader's batch."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

LABEL_KEYS = ("labels", "label", "y", "target", "targets", "label_ids", "class")

Path = tuple[Any, ...]


def entries(batch: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every tensor, and every other value that is not a container of tensors, with the keys that lead to it."""
    if dataclasses.is_dataclass(batch) and not isinstance(batch, Mapping):
        batch = vars(batch)
    if isinstance(batch, Mapping):
        for key, value in batch.items():
            yield from entries(value, (*path, key))
    elif isinstance(batch, list | tuple) and any(isinstance(x, Tensor | Mapping | list | tuple) for x in batch):
        for index, value in enumerate(batch):
            yield from entries(value, (*path, index))
    else:
        yield path, batch


def find_labels(batch: Any) -> Tensor | None:
    """The entry with a label's name; in a tuple, the first vector after the inputs, or else the second entry."""
    tensors = {path: value for path, value in entries(batch) if path and isinstance(value, Tensor)}
    for key in LABEL_KEYS:
        for path, value in tensors.items():
            if path[-1] == key:
                return value
    later = [value for path, value in tensors.items() if len(path) == 1 and isinstance(path[0], int) and path[0] > 0]
    return next((value for value in later if value.ndim == 1), later[0] if later else None)


def pair_inputs(source: Any, target: Any, labels: Tensor | None) -> list[tuple[Any, Any]]:
    """Each source entry with its counterpart in the target batch, or with ``None``. Labels never have one."""
    available = {path: value for path, value in entries(target) if not _names_labels(path)}
    inputs, pairs = {}, []
    for path, value in entries(source):
        if _names_labels(path) or (isinstance(value, Tensor) and labels is not None and _same_memory(value, labels)):
            pairs.append((value, None))
        else:
            inputs[path] = value
    if inputs and available and not inputs.keys() & available.keys():
        # The target's batches are laid out differently, for example as a bare tensor.
        available = {_main_path(inputs): available[_main_path(available)]}
    return [(value, available.get(path)) for path, value in inputs.items()] + pairs


def call_on_inputs(model: Any, batch: Any) -> Any:
    """``model(x)`` for a tuple's first entry or a dict's only input, and ``model(**inputs)`` for several."""
    if isinstance(batch, list | tuple) and not isinstance(batch[0], str):
        return model(batch[0])
    if not isinstance(batch, Mapping):
        return model(batch)
    inputs = {key: value for key, value in batch.items() if key not in LABEL_KEYS and isinstance(value, Tensor)}
    return model(*inputs.values()) if len(inputs) == 1 else model(**inputs)


def describe(batch: Any) -> str:
    shapes = [f"{tuple(x.shape)} {str(x.dtype)[6:]}" for _, x in entries(batch) if isinstance(x, Tensor)]
    return ", ".join(shapes) or type(batch).__name__


def _main_path(values: dict[Path, Any]) -> Path:
    return next((path for path, x in values.items() if isinstance(x, Tensor) and x.ndim > 1), next(iter(values)))


def _names_labels(path: Path) -> bool:
    return bool(path) and path[-1] in LABEL_KEYS


def _same_memory(first: Tensor, second: Tensor) -> bool:
    return first is second or (
        not first.is_sparse and first.shape == second.shape and first.data_ptr() == second.data_ptr()
    )
