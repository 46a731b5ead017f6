"""A target that cannot be read twice alike, such as a queue. Rows that a sample takes from it are still trained on."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_ctc._batches import tensors
from lightning_ctc._isolation import seeded

#: At most about this many rows wait in memory.
MOST_WAITING = 2048


class Lookahead(IterableDataset[Any]):
    """The loader's batches, of which ``waiting`` have been read already."""

    def __init__(self, loader: DataLoader[Any], batches: Iterator[Any], waiting: list[Any]) -> None:
        self._loader, self._batches, self._waiting = loader, batches, deque(waiting)
        self._most = -(-MOST_WAITING // (loader.batch_size or 32))
        # For a sample of a stream that has ended.
        self._used: deque[Any] = deque(maxlen=-(-self._most // 4))
        self._pass = 0

    def __iter__(self) -> Iterator[Any]:
        while self._waiting or self._read_one():
            self._used.append(self._waiting.popleft())
            yield self._used[-1]
        self._pass += 1
        if hasattr(self._loader.dataset, "set_epoch"):
            self._loader.dataset.set_epoch(self._pass)
        self._batches = iter(self._loader)

    def peek(self) -> Iterator[Any]:
        """The next batches, and then the latest. None is used up."""
        for index in range(self._most):
            if index == len(self._waiting) and not self._read_one():
                break
            yield self._waiting[index]
        yield from self._used

    def _read_one(self) -> bool:
        batch = next(self._batches, None)
        self._waiting.extend([] if batch is None else [batch])
        return batch is not None


def with_lookahead(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The loader itself, unless it is a stream whose first batch is another each time."""
    if not isinstance(loader.dataset, IterableDataset) or isinstance(loader.dataset, Lookahead):
        return loader
    firsts = []
    for _ in range(2):
        with seeded(0):
            batches = iter(loader)
            firsts.append(next(batches, None))
    first, second = map(tensors, firsts)
    if len(first) == len(second) and all(
        a.nan_to_num().equal(b.nan_to_num()) for a, b in zip(first, second, strict=True)
    ):
        return loader
    waiting = [batch for batch in firsts if batch is not None]
    return DataLoader(Lookahead(loader, batches, waiting), None, collate_fn=_as_it_is)


def _as_it_is(batch: Any) -> Any:
    return batch
