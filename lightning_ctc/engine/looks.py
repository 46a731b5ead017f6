"""Samples of both domains as the model sees them now, gathered from all ranks, on the CPU."""

import math
from collections.abc import Callable, Iterable, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_ctc._batches import cloned
from lightning_ctc._isolation import derive_seed
from lightning_ctc.data.sample import is_indexed, sample_batches
from lightning_ctc.distributed import gather_objects, rank, world_size
from lightning_ctc.domain import Domain
from lightning_ctc.functional._labels import as_class_logits, memberships
from lightning_ctc.tap.survey import Surveyor
from lightning_ctc.tasks.base import Task

#: A source that cannot be read a second time lends its first batches, until they hold this many rows.
KEPT_ROWS = 512


class Looks:
    """``source()`` and ``target()`` give the loaders that are in use. Rows that are not finite are left out."""

    def __init__(self, source: Callable[[], Any], target: Callable[[], DataLoader[Any]], seed: int) -> None:
        self._source, self._target, self._seed = source, target, seed
        self._kept: list[Any] = []
        self._kept_rows = 0

    @property
    def has_enough_source(self) -> bool:
        return is_indexed(self._source()) or self._kept_rows >= KEPT_ROWS

    @property
    def source_rows(self) -> float:
        loader = self._source()
        # Without a distributed sampler, each rank holds a source of its own.
        is_shared = hasattr(getattr(loader, "sampler", None), "num_replicas")
        return _rows_of(loader) * (1 if is_shared else world_size())

    @property
    def target_rows(self) -> float:
        return _rows_of(self._target())

    def offer(self, source_batch: Any) -> None:
        if not self.has_enough_source:
            self._kept.append(cloned(source_batch))

    def count(self, global_rows: int) -> None:
        self._kept_rows += global_rows

    def source(self, surveyor: Surveyor, task: Task, rows: int, *, features: bool = True) -> Domain | None:
        """Its labels are memberships, and rows that have no class are left out."""
        loader = self._source()
        batches = self._sample(loader, rows, is_shared=False) if is_indexed(loader) else self._kept
        found = self._gather(surveyor.source, batches, task, rows, features)
        if found is None or found.labels is None or not found.labels.any():
            return None
        return Domain(*(x[found.labels.sum(1) > 0] for x in found if x is not None))

    def target(self, surveyor: Surveyor, task: Task, rows: int, *, features: bool = True) -> Domain | None:
        return self._gather(surveyor.target, self._sample(self._target(), rows, is_shared=True), task, rows, features)

    def _sample(self, loader: DataLoader[Any], rows: int, *, is_shared: bool) -> Iterable[Any]:
        seed = derive_seed(self._seed, is_shared)
        return sample_batches(loader, rows, seed, rank(), world_size(), is_shared=is_shared)

    def _gather(
        self, look: Callable[[Any, int], Domain | None], batches: Iterable[Any], task: Task, rows: int, features: bool
    ) -> Domain | None:
        parts, count = [], 0
        for index, batch in enumerate(batches):
            found = look(batch, derive_seed(self._seed, index))
            count += 1 if found is None else len(found.features)
            if found is not None and found.logits is not None:
                columns = [found.features if features else found.features[:, :0], as_class_logits(found.logits)]
                if found.labels is not None:
                    columns.append(memberships(task.encode(found.labels), task.num_classes))
                parts.append([column.float().cpu() for column in columns])
            if count >= rows / world_size():
                break
        parts = [part for held in gather_objects(parts) for part in held]
        if not parts:
            return None
        whole = [torch.cat(column) for column in zip(*parts, strict=True)]
        whole[1] = whole[1].clamp_min(-1e4)
        is_finite = torch.cat(whole, 1).isfinite().all(1)
        return Domain(*(column[is_finite] for column in whole)) if is_finite.any() else None


def _rows_of(loader: Any) -> float:
    """Infinite where it is unknown."""
    if not is_indexed(loader) or loader.batch_sampler is None:
        return math.inf
    sampler = getattr(loader.batch_sampler, "sampler", None)
    is_whole = not isinstance(sampler, Sized) or hasattr(sampler, "num_replicas")
    return len(loader.dataset) if is_whole else min(len(loader.dataset), len(sampler))  # type: ignore[arg-type]
