"""Several sources, told apart by their loaders or by an entry of the batch, and the class counts of each."""

import zlib
from collections.abc import Callable, Mapping
from functools import reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_ctc._batches import Path, find_labels
from lightning_ctc.distributed import gather_objects
from lightning_ctc.functional._labels import memberships
from lightning_ctc.tasks.base import Task

#: More names than this are taken for the rows' own ids.
MOST_SOURCES = 1000


def loaders_in(given: Any, path: Path = ()) -> dict[Path, Any]:
    """What ``train_dataloader`` returned, by the path of each loader's part of a batch."""
    held = given if isinstance(given, Mapping) else dict(enumerate(given)) if isinstance(given, list | tuple) else {}
    found = {place: x for key, item in held.items() for place, x in loaders_in(item, (*path, key)).items()}
    return found if found and all(isinstance(x, DataLoader) for x in found.values()) else {path: given}


class Sources:
    """It reads the batches as their loaders give them, so it never waits for an accelerator.

    Args:
        name_rows: The user's ``source_domain``.
        counts: A checkpoint's rows of each class, by source.
    """

    def __init__(
        self, loaders: Callable[[], Any], name_rows: Callable[[Any], Any] | None, counts: Mapping[str, Tensor]
    ) -> None:
        self._name_rows, self.counts = name_rows, dict(counts)
        self._loaders = loaders
        self._pending: list[tuple[list[str], Tensor]] = []
        self._names: list[str] = []
        #: Of all sources' rows in the latest batch.
        self.labels: Tensor | None = None

    def receive(self, batch: Any, labels_in: Callable[[Any], Tensor | None]) -> None:
        paths, parts = list(loaders_in(self._loaders())), list[tuple[list[str], Tensor | None]]()
        if self._name_rows is not None:
            given = self._name_rows(batch)
            given = given.flatten().tolist() if hasattr(given, "tolist") else given
            if not isinstance(given, list | tuple):
                raise TypeError(f"`source_domain` must return one name or number a row, but returned {given!r}.")
            labels = labels_in(batch)
            parts = [([str(name) for name in given], find_labels(batch) if labels is None else labels)]
            if parts[0][1] is not None and len(parts[0][1]) != len(given):
                raise ValueError(
                    f"`source_domain` gave {len(given)} names for {len(parts[0][1])} rows. Give one a row."
                )
        elif len(paths) > 1:
            found = {"/".join(map(str, path)): find_labels(reduce(getitem, path, batch)) for path in paths}
            parts = [([name] * len(x), x) for name, x in found.items() if x is not None and x.ndim]
        self._names = [name for names, _ in parts for name in names]
        kept = [x for _, x in parts if x is not None]
        self.labels = torch.cat(kept) if len({x.shape[1:] for x in kept}) == 1 else None
        self._pending += [
            (names, x.detach().to("cpu", copy=True)) for names, x in parts if x is not None and x.ndim < 3
        ]

    def ids(self, rows: int) -> Tensor:
        """A number for each row's source, which is exact in float32. All are equal unless the step kept its rows."""
        names = self._names if len(self._names) == rows else [""] * rows
        return torch.tensor([zlib.crc32(name.encode(errors="replace")) % 2**24 for name in names], dtype=torch.float32)

    def count_now(self, task: Task) -> None:
        """Every rank must call it."""
        pending, self._pending, own = self._pending, [], dict[str, Tensor]()
        for names, labels in pending:
            labels, num_classes = labels if task.has_logits else task.encode(labels), task.num_classes
            labels = labels.flatten() if labels.numel() == len(labels) else labels
            if labels.shape[1:] in ((), (num_classes,)):
                for name, row in zip(names, memberships(labels, num_classes).float().clamp_min(0), strict=True):
                    own[name] = own[name] + row if name in own else row
        for name, counts in (item for held in gather_objects(own) for item in held.items()):
            self.counts[name] = self.counts.get(name, 0) + counts
        if len(self.counts) > MOST_SOURCES:
            raise ValueError(
                f"`source_domain` has given {len(self.counts):,} names, and the limit is {MOST_SOURCES:,}. Make it"
                " return each row's site or period, not the row's own id."
            )
