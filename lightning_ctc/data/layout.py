"""Gives a target batch the source's layout, so that the user's step can take it."""

import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lightning_ctc._batches import Path, children, entries, is_graph, map_entries, names_labels, refilled


class LaidOut(NamedTuple):
    """``placeholders`` are the entries that hold the source's values, repeated or cut to the target's rows."""

    batch: Any
    placeholders: set[Path]


def lay_out(source: Any, target: Any, withheld: Collection[Path] = ()) -> LaidOut:
    """The source's containers, filled with the target's entries except for those ``withheld``."""
    spread = _one_a_source(source, target)
    supplied = _match(source, spread or target, ()) or _match_main_inputs(source, target)
    graphs = _graphs(source, target, ())
    sizes = {getattr(own, "num_graphs", 1): getattr(other, "num_graphs", 1) for own, other in graphs.values()}
    placeholders: set[Path] = set()
    for own, other in sorted(supplied.values(), key=lambda pair: not isinstance(pair[0], Tensor)):
        for size, other_size in zip(_shape(own), _shape(other), strict=False):
            sizes.setdefault(size, other_size)

    def placeholder(path: Path, entry: Any) -> Any:
        placeholders.add(path)
        return _resized(entry, sizes.get(len(entry), len(entry))) if _shape(entry) else entry

    around_labels = {label[:end] for label in withheld for end in range(len(label) + 1)}
    given = {path: other for path, (_, other) in supplied.items() if path not in around_labels}
    return LaidOut(_filled(source, (), given, {path: x for path, (_, x) in graphs.items()}, placeholder), placeholders)


def with_other_values(batch: Any, paths: Collection[Path]) -> Any:
    """Changes those entries, to show whether a step reads them. Values of their own keep them valid."""

    def changed(path: Path, entry: Any) -> Any:
        if path not in paths:
            return entry
        if isinstance(entry, Tensor):
            rolled = entry.roll(1, 0) if entry.ndim else entry
            return (entry == 0).to(entry.dtype) if rolled.equal(entry) else rolled
        if isinstance(entry, list | tuple):
            rolled_items = type(entry)([*entry[1:], *entry[:1]])
            is_constant = all(isinstance(item, str | int | float) for item in entry) and rolled_items == entry
            return type(entry)(changed(path, item) for item in entry) if is_constant else rolled_items
        if isinstance(entry, int | float):
            return type(entry)(entry == 0)
        return entry + "?" if isinstance(entry, str) else entry[::-1] if _shape(entry) else entry

    return map_entries(batch, changed)


def _filled(
    node: Any, path: Path, given: dict[Path, Any], graphs: dict[Path, Any], placeholder: Callable[[Path, Any], Any]
) -> Any:
    # As a closure it would refer to itself, and keep both batches alive until the next garbage collection.
    if path in given:
        return given[path]
    held = children(node)
    if held is None:
        return placeholder(path, node)
    held = {key: _filled(value, (*path, key), given, graphs, placeholder) for key, value in held.items()}
    return refilled(graphs.get(path, node), held)


def _graphs(source: Any, target: Any, path: Path) -> dict[Path, tuple[Any, Any]]:
    """A batch of graphs knows where each one ends, so there the target's own container is kept."""
    if is_graph(source) or type(source) is Tensor:
        return {path: (source, target)} if is_graph(source) and is_graph(target) else {}
    own, other = children(source) or {}, children(target) or {}
    return {
        place: pair
        for key in own
        if key in other
        for place, pair in _graphs(own[key], other[key], (*path, key)).items()
    }


def _one_a_source(source: Any, target: Any) -> Any:
    """Where the batch has a like part from each of several loaders, the target's batch in the place of each."""
    parts = [] if type(source) not in (dict, list, tuple) else [children(x) for x in (children(source) or {}).values()]
    if len(parts) < 2 or any(part is None or part.keys() != parts[0].keys() or len(part) < 2 for part in parts):  # type: ignore[union-attr]
        return None
    if any(children(x) is not None for x in (children(target) or {}).values()):
        return None
    return refilled(source, dict.fromkeys(children(source) or {}, target))


def _match(source: Any, target: Any, path: Path) -> dict[Path, tuple[Any, Any]]:
    """The source's entries that have a counterpart in the target, with it."""
    own, other = children(source), children(target)
    if own is None or (path and _is_one_a_row(source) and _is_one_a_row(target) and len(source) != len(target)):
        return {} if target is None or (own is None and other is not None) else {path: (source, target)}
    if isinstance(source, list | tuple):
        if other is not None and not isinstance(target, list | tuple):
            return {}
        items = [target] if other is None else list(target)
        other = dict(zip(_places(source, items), items, strict=False))
    elif other is None or isinstance(target, list | tuple):
        return {}
    shared = (_match(own[key], other[key], (*path, key)) for key in own if key in other)
    return {place: pair for pairs in shared for place, pair in pairs.items()}


def _places(source: Any, items: list[Any]) -> tuple[int, ...]:
    """Where a shorter tuple's items belong: in their own places, unless only other places fit their kinds."""
    fitting = (
        places
        for places in itertools.combinations(range(len(source)), len(items))
        if all(_kind(source[place]) == _kind(item) for place, item in zip(places, items, strict=True))
    )
    return next(fitting, tuple(range(len(items))))


def _match_main_inputs(source: Any, target: Any) -> dict[Path, tuple[Any, Any]]:
    """For a target that is laid out in another way, such as a bare tensor beside the source's dict."""
    (path, own), (_, other) = (_main_input(batch) for batch in (source, target))
    return {path: (own, other)}


def _main_input(batch: Any) -> tuple[Path, Any]:
    found = [(path, entry) for path, entry in entries(batch) if not names_labels(path)] or list(entries(batch))
    return next(((path, entry) for path, entry in found if len(_shape(entry)) > 1), found[0])


def _kind(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.is_floating_point(), item.ndim
    return "dict" if isinstance(item, Mapping) else "entry" if children(item) is None else "tuple"


def _is_one_a_row(items: Any) -> bool:
    """Such as pictures of unequal sizes, which no collate function can stack."""
    return isinstance(items, list | tuple) and len({_kind(item) for item in items}) == 1


def _shape(entry: Any) -> tuple[int, ...]:
    return (len(entry),) if isinstance(entry, list | tuple) else tuple(getattr(entry, "shape", ()))


def _resized(entry: Any, rows: int) -> Any:
    if len(entry) in (0, rows):
        return entry.clone() if isinstance(entry, Tensor) else entry
    copies = -(-rows // len(entry))
    if isinstance(entry, Tensor):
        return entry.repeat(copies, *[1] * (entry.ndim - 1)).narrow(0, 0, rows)
    if isinstance(entry, list | tuple):
        return (entry * copies)[:rows]
    return entry[[row % len(entry) for row in range(rows)]]
