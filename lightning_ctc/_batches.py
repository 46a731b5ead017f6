"""Batches as trees: their entries, copies of them, and where the labels usually are."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

LABEL_KEYS = ("labels", "label", "y", "target", "targets", "label_ids", "class")
PASS_FORWARD = "Pass `forward=lambda model, batch: ...`, which returns the logits."

#: The keys, indices and attribute names that lead from a batch to one of its entries.
Path = tuple[Any, ...]

_ENTRIES, _NESTED = (Tensor, str, int, float, type(None)), (Tensor, list, tuple, dict, Mapping)


def children(node: Any) -> dict[Any, Any] | None:
    """What a container holds, or ``None`` for an entry. A list of strings or numbers is one entry."""
    if isinstance(node, (list, tuple)):
        for item in node:
            if isinstance(item, _NESTED) or is_graph(item):
                return dict(enumerate(node))
        return None
    if type(node) is not dict and isinstance(node, _ENTRIES):
        return None
    if type(node) is dict or isinstance(node, Mapping):
        return dict(node)
    if is_graph(node):
        stores = node.stores
        return (
            node.to_dict()
            if len(stores) == 1
            else {x._key: x.to_dict() for x in stores if x._key} | stores[0].to_dict()
        )
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    attributes = {} if callable(node) else getattr(node, "__dict__", {})
    return dict(attributes) if any(isinstance(value, Tensor | Mapping) for value in attributes.values()) else None


def is_graph(node: Any) -> bool:
    """Whether it is PyTorch Geometric's ``Data`` or ``HeteroData``, or a batch of them."""
    return hasattr(type(node), "edge_stores")


def entries(batch: Any, path: Path = ()) -> list[tuple[Path, Any]]:
    held = children(batch)
    if held is None:
        return [(path, batch)]
    found: list[tuple[Path, Any]] = []
    for key, value in held.items():
        found += [((*path, key), value)] if type(value) is Tensor else entries(value, (*path, key))
    return found


def tensors(batch: Any) -> list[Tensor]:
    return [value for _, value in entries(batch) if isinstance(value, Tensor)]


def map_entries(batch: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """New containers of the same types, which hold ``change(path, entry)``."""
    held = None if type(batch) is Tensor else children(batch)
    if held is None:
        return change(path, batch)
    for key, value in held.items():
        held[key] = map_entries(value, change, (*path, key))
    return refilled(batch, held)


def refilled(container: Any, held: dict[Any, Any]) -> Any:
    kind: Any = type(container)
    if kind is dict:
        return held
    if isinstance(container, (list, tuple)):
        return kind(*held.values()) if hasattr(container, "_fields") else kind(list(held.values()))
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return held
    rebuilt = copy.copy(container)
    for key, value in held.items():
        if is_graph(container) and len(container.stores) > 1 and isinstance(value, dict):
            rebuilt[key].update(value)
        elif isinstance(container, Mapping) or is_graph(container):
            rebuilt[key] = value
        else:
            object.__setattr__(rebuilt, key, value)  # A dataclass may be frozen.
    return rebuilt


def cloned(batch: Any) -> Any:
    """A copy that a step may change in place."""
    return map_entries(batch, lambda _, entry: entry.clone() if isinstance(entry, Tensor) else entry)


def names_labels(path: Path) -> bool:
    return bool(path) and path[-1] in LABEL_KEYS


def find_labels(batch: Any) -> Tensor | None:
    """The entry with a label's name; in a tuple, the first vector after the inputs, or else the second entry."""
    found = {path: value for path, value in entries(batch) if path and isinstance(value, Tensor)}
    for key in LABEL_KEYS:
        for path, value in found.items():
            if path[-1] == key:
                return value
    later = [value for path, value in found.items() if len(path) == 1 and isinstance(path[0], int) and path[0] > 0]
    return next((value for value in later if value.ndim == 1), later[0] if later else None)


def call_on_inputs(model: Any, batch: Any) -> Any:
    """``model(x)`` for a tuple's first entry or a dict's only input, and ``model(**inputs)`` for several."""
    if isinstance(batch, list | tuple) and not isinstance(batch[0], str):
        return model(batch[0])
    if not isinstance(batch, Mapping):
        return model(batch)
    inputs = {key: value for key, value in batch.items() if key not in LABEL_KEYS and isinstance(value, Tensor)}
    return model(*inputs.values()) if len(inputs) == 1 else model(**inputs)


def logits_in(output: Any) -> Tensor:
    """A model's output itself, or its ``logits``, as Hugging Face names them, or its ``out``, as torchvision does."""
    named = (
        output.get("logits", output.get("out")) if isinstance(output, Mapping) else getattr(output, "logits", output)
    )
    if not isinstance(named, Tensor):
        raise TypeError(f"The model returned {type(output).__name__}, not logits. {PASS_FORWARD}")
    return named


def describe(batch: Any) -> str:
    return ", ".join(f"{tuple(x.shape)} {str(x.dtype)[6:]}" for x in tensors(batch)) or type(batch).__name__


def spelled(paths: Any) -> str:
    """As a user would index them: ``batch['mask'] and batch[2]``."""
    return " and ".join(sorted("batch" + "".join(f"[{key!r}]" for key in path) for path in paths))
