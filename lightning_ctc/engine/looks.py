"""Samples of both domains as the model sees them now, gathered from all ranks, on the CPU."""

import itertools
import math
from collections.abc import Callable, Iterable, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_ctc._batches import cloned
from lightning_ctc._isolation import derive_seed
from lightning_ctc.data.sample import is_indexed, sample_batches
from lightning_ctc.distributed import gather_objects, rank, world_size
from lightning_ctc.engine.view import raw_rows
from lightning_ctc.functional._labels import as_class_logits, memberships
from lightning_ctc.tap.tap import Tap
from lightning_ctc.tasks.base import Draw, Seen, Task

#: A source that cannot be read a second time lends its first batches, until they hold this many samples.
KEPT_ROWS = 512
#: A look at pixels or tokens passes about this many through the model, in a number of samples within these limits.
MOST_POSITIONS, FEWEST_GRIDS, MOST_GRIDS = 2**24, 32, 2048


class Look(NamedTuple):
    """One row a sample, pixel or token.

    Attributes:
        features: With no columns, unless they were asked for.
        labels: Memberships, or a multi-label task's labels. The target's have no columns.
        inputs: The raw inputs, with no columns unless they were asked for and lie row by row beside the logits.
        samples: The number of the sample that each row is from.
    """

    features: Tensor
    logits: Tensor
    labels: Tensor
    inputs: Tensor
    samples: Tensor

    def only(self, rows: Tensor) -> "Look":
        return Look(*(column[rows] for column in self))


class Looks:
    """``source()`` and ``target()`` give the loaders that are in use. Rows that are not finite are left out."""

    def __init__(self, tap: Tap, source: Callable[[], Any], target: Callable[[], DataLoader[Any]], seed: int) -> None:
        self._tap, self._source, self._target, self._seed = tap, source, target, seed
        self._kept: list[Any] = []
        self._kept_samples, self._positions = 0, 1

    @property
    def has_enough_source(self) -> bool:
        return is_indexed(self._source()) or self._kept_samples >= min(KEPT_ROWS, _grids(self._positions))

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

    def count(self, global_samples: int, positions: int) -> None:
        """Of one step: the source's samples, and the positions in one of them."""
        self._kept_samples, self._positions = self._kept_samples + global_samples, positions

    def source(self, task: Task, rows: int, *, features: bool = True, inputs: bool = False) -> Look | None:
        """Rows that have no class are left out."""
        loader, (samples, draw) = self._source(), self._drawing(task, rows, self.source_rows)
        batches = self._sample(loader, samples, is_shared=False) if is_indexed(loader) else self._kept
        found = self._gather(batches, task, samples, draw, of_source=True, features=features, inputs=inputs)
        if found is None:
            return None
        is_known = (found.labels >= 0).any(1) if task.multilabel else found.labels.sum(1) > 0
        return found.only(is_known) if is_known.any() else None

    def target(self, task: Task, rows: int, *, features: bool = True, inputs: bool = False) -> Look | None:
        samples, draw = self._drawing(task, rows, self.target_rows)
        batches = self._sample(self._target(), samples, is_shared=True)
        return self._gather(batches, task, samples, draw, of_source=False, features=features, inputs=inputs)

    def target_batches(self, task: Task, rows: int) -> Iterable[Any]:
        """This rank's part of a look."""
        samples, loader = self._drawing(task, rows, self.target_rows)[0], self._target()
        batches = self._sample(loader, samples, is_shared=True)
        return itertools.islice(batches, math.ceil(samples / ((loader.batch_size or 32) * world_size())))

    def pictures(self, task: Task) -> list[tuple[Tensor, Tensor]]:
        """The same on every rank, as each makes the same calls."""
        loader, surveyor = self._target(), self._tap.surveyor
        for batch in sample_batches(loader, loader.batch_size or 1, self._seed, 0, 1, is_shared=True):
            inputs, seen = surveyor.main_input(batch, of_source=False), surveyor.target(batch)
            return [] if seen is None or inputs is None else task.pictures(inputs, seen)
        return []

    def _drawing(self, task: Task, rows: int, available: float) -> tuple[int, Draw]:
        """How many samples give that many rows, and how."""
        if not task.has_positions:
            return rows, Draw(1, self._seed)
        samples = _grids(max(gather_objects(self._positions)))
        return samples, Draw(math.ceil(rows / min(samples, available)), self._seed, by_class=False)

    def _sample(self, loader: DataLoader[Any], rows: int, *, is_shared: bool) -> Iterable[Any]:
        seed = derive_seed(self._seed, is_shared)
        return sample_batches(loader, rows, seed, rank(), world_size(), is_shared=is_shared)

    def _gather(
        self,
        batches: Iterable[Any],
        task: Task,
        samples: int,
        draw: Draw,
        *,
        of_source: bool,
        features: bool,
        inputs: bool,
    ) -> Look | None:
        surveyor, parts, count = self._tap.surveyor, list[Look](), 0
        inputs = inputs and not surveyor.reader.plan.moves_inputs
        with self._tap.shards.in_step(surveyor.source if of_source else surveyor.target) as look:
            for index, batch in enumerate(batches):
                raw = raw_rows(surveyor.main_input(batch, of_source=of_source)) if inputs else None
                seen = look(batch, derive_seed(self._seed, index))
                count += 1 if seen is None else len(seen.features)
                parts += [] if seen is None else [_as_look(seen, raw, task, draw, features)]
                if count >= samples / world_size():
                    break
        parts = [Look(*part) for held in gather_objects(list(map(tuple, parts))) for part in held]
        if not parts:
            return None
        has_inputs, first = len({part.inputs.shape[1] for part in parts}) == 1, 0
        for index, part in enumerate(parts):
            parts[index] = part._replace(
                inputs=part.inputs if has_inputs else part.inputs[:, :0], samples=part.samples + first
            )
            first += int(part.samples.max()) + 1
        whole = Look(*(torch.cat(column) for column in zip(*parts, strict=True)))
        whole = whole._replace(logits=whole.logits.clamp_min(-1e4))
        is_finite = torch.cat(whole[:3], 1).isfinite().all(1)
        return whole.only(is_finite) if is_finite.any() else None


def _grids(positions: int) -> int:
    return min(max(MOST_POSITIONS // positions, FEWEST_GRIDS), MOST_GRIDS)


def _as_look(seen: Seen, raw: Tensor | None, task: Task, draw: Draw, features: bool) -> Look:
    rows = task.rows(seen, draw)[0]
    assert rows.logits is not None
    # The samples' numbers are drawn as the features would be.
    numbers = torch.arange(len(seen.logits), device=seen.logits.device).view(-1, *[1] * (seen.logits.ndim - 1))
    samples = task.rows(seen._replace(features=numbers), draw)[0].features[:, 0].cpu()
    nothing = torch.empty(len(samples), 0)
    return Look(
        rows.features.float().cpu() if features else nothing,
        as_class_logits(rows.logits).float().cpu(),
        nothing if rows.labels is None else memberships(rows.labels, task.num_classes).float().cpu(),
        raw[samples] if raw is not None and len(raw) == len(seen.logits) else nothing,
        samples,
    )


def _rows_of(loader: Any) -> float:
    """Infinite where it is unknown."""
    if not is_indexed(loader) or loader.batch_sampler is None:
        return math.inf
    sampler = getattr(loader.batch_sampler, "sampler", None)
    is_whole = not isinstance(sampler, Sized) or hasattr(sampler, "num_replicas")
    return len(loader.dataset) if is_whole else min(len(loader.dataset), len(sampler))  # type: ignore[arg-type]
