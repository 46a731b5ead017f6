"""Reads a sample of either domain through the user's traced step, in eval mode, from all ranks."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.data import DataLoader

from lightning_ctc._batches import cloned
from lightning_ctc._isolation import derive_seed, seeded
from lightning_ctc.capture.outputs import Outputs
from lightning_ctc.capture.tap import Tap
from lightning_ctc.data.sample import is_indexed, sample_batches, sampled_rows, stream_length
from lightning_ctc.data.sources import loaders_in
from lightning_ctc.distributed import gather_objects, rank, world_size
from lightning_ctc.functional._labels import memberships
from lightning_ctc.tasks.base import Draw, Seen, Task

#: Of a source that cannot be read a second time, the first batches are kept, until they hold this many samples.
KEPT_SAMPLES = 512
#: For pixels or tokens, about this many go through the model, in a number of samples within these limits.
MOST_POSITIONS, FEWEST_GRIDS, MOST_GRIDS = 2**24, 32, 2048
#: This many rows are read in both orders, to see that the logits keep the rows' order.
ORDERED_ROWS = 8


class Reader:
    """Every rank must make the same calls, and gets the same rows. Reading changes nothing in the run.

    Args:
        source: Gives the source's loaders that are in use, and ``validation`` those that validate.
    """

    def __init__(
        self,
        tap: Tap,
        source: Callable[[], Any],
        validation: Callable[[], Any],
        seed: int,
    ) -> None:
        self._tap, self._source, self._validation, self._seed = tap, source, validation, seed
        self._target: Any = None
        self._kept: list[Any] = []
        self._kept_samples, self._positions = 0, 1
        #: Whether a sample of a stream must be spread over it. Once its order is known to be random, the first rows do.
        self.may_be_sorted = True
        # By the target's loader.
        self._lengths: dict[DataLoader[Any], tuple[int, bool]] = {}
        self._keeps_order: dict[DataLoader[Any], bool] = {}

    @property
    def has_enough_source(self) -> bool:
        return bool(self._indexed_sources()) or self._kept_samples >= min(KEPT_SAMPLES, _grids(self._positions))

    @property
    def source_rows(self) -> float:
        # Without a distributed sampler, each rank holds a source of its own.
        shared = {x: hasattr(getattr(x, "sampler", None), "num_replicas") for x in self._indexed_sources()}
        return sum(_rows_of(x) * (1 if is_shared else world_size()) for x, is_shared in shared.items()) or math.inf

    @property
    def target_rows(self) -> float:
        return _rows_of(self._target)

    @property
    def target_size(self) -> int:
        """The length of the target's dataset, or 0 for a stream."""
        return 0 if self.is_stream else len(self._target.dataset)  # type: ignore[arg-type]

    @property
    def is_stream(self) -> bool:
        return not is_indexed(self._target)

    @property
    def reaches_end(self) -> bool:
        """Whether a sample can be spread over the whole target."""
        return not self.is_stream or self._stream_length()[1]

    def aimed_at(self, target: DataLoader[Any], *, may_be_sorted: bool) -> "Reader":
        """One that reads this target. Use it at once, as it does not follow the run."""
        other = copy.copy(self)
        other._target, other.may_be_sorted = target, may_be_sorted
        return other

    def keep(self, source_batch: Any) -> None:
        self._kept.append(cloned(source_batch))

    def count(self, global_samples: int, positions: int) -> None:
        """Note a step's number of source samples, and the pixels or tokens in one sample."""
        self._kept_samples, self._positions = self._kept_samples + global_samples, positions

    def source(self, task: Task, rows: int, *, features: bool = False, view: int = 0) -> Outputs | None:
        """About that many rows, less those without a label. Another ``view`` has the same rows, augmented anew."""
        samples, draw = self._drawing(task, rows, self.source_rows)
        batches = self._source_sample(samples, view) if self._indexed_sources() else self._kept
        own = [_as_outputs(seen, task, draw, features) for _, seen in self._replay("source", batches, samples)]
        return _labelled(_gathered(own, "source"), task)

    def source_labels(self, rows: int) -> Tensor | None:
        """As the step's loss gets them. ``None`` for a source that cannot be sampled."""
        batches = self._source_sample(rows, 0) if self._indexed_sources() else []
        own = [
            x.labels.reshape(len(x.labels), -1).cpu()
            for _, x in self._replay("source", batches, rows)
            if x.labels is not None
        ]
        parts = [part for held in gather_objects(own) for part in held]
        return torch.cat(parts) if parts else None

    def validation(self, task: Task, rows: int) -> Outputs | None:
        """The first validation loader's rows, if ``training_step`` can take them."""
        own: list[Outputs] = []
        sources = list(loaders_in(self._source()).values())
        # The step keeps its activations, for which a validation batch may be too large.
        most = min(getattr(source, "batch_size", None) or rows for source in sources)
        # They were not made for that step, so it may fail in any way. That must not end the run.
        with suppress(Exception), seeded(self._seed):
            given = self._validation()
            loader = tree_leaves(getattr(given, "iterables", given))[0]
            if is_indexed(loader) and loader.batch_size:
                # Each source's place in a batch needs rows of its own.
                size = min(loader.batch_size, most, max(1, len(loader.dataset) // (len(sources) * world_size())))
                loader = DataLoader(loader.dataset, size, sampler=loader.sampler, collate_fn=loader.collate_fn)
            batches = self._as_source([self._sample(loader, rows, is_shared=True)] * len(sources))
            seen = self._replay("source", batches if is_indexed(loader) else [], rows)
            own = [_as_outputs(x, task, Draw(1, self._seed), True) for _, x in seen]
        return _labelled(_gathered(own, "source"), task)

    def target(self, task: Task, rows: int, *, features: bool = False, indexed: bool = False) -> Outputs | None:
        """If ``indexed``, its ``samples`` are the rows' indices in the dataset, or -1 where those are unknown."""
        (samples, draw), own = self._drawing(task, rows, self.target_rows), []
        indices = self._indices(samples) if indexed else None
        for place, seen in self._replay("target", self._target_sample(task, samples), samples):
            own.append(part := _as_outputs(seen, task, draw, features))
            if indexed:
                is_known = indices is not None and len(indices[place]) == len(part.samples)
                own[-1] = part._replace(
                    samples=torch.tensor(indices[place]) if indices and is_known else part.samples * 0 - 1
                )
        return _gathered(own, "target", renumbers=not indexed)

    def pass_target(self, task: Task, rows: int) -> None:
        """Only run this rank's part of a sample through the model, for the caller's hooks."""
        samples = self._drawing(task, rows, self.target_rows)[0]
        for _ in self._replay("target", self._target_sample(task, samples), samples):
            pass

    def target_batches(self, rows: int) -> Iterator[Any]:
        """About that many rows, the same on every rank and in every call."""
        loader = self._target
        batches = sample_batches(loader, rows, self._seed, 0, 1, is_shared=True, among=self._among())
        return itertools.islice(batches, -(-rows // (loader.batch_size or 32)))

    def pictures(self, task: Task) -> list[tuple[Tensor, Tensor]]:
        """A few of the target's, each with its predicted classes."""
        loader, replay = self._target, self._tap.replay
        for batch in sample_batches(loader, loader.batch_size or 1, self._seed, 0, 1, is_shared=True):
            inputs, seen = replay.target_input(batch), replay.target(batch)
            return [] if seen is None or inputs is None else task.pictures(inputs, seen)
        return []

    def step_mixes_rows(self) -> bool:
        """Whether the step applies mixup even in eval mode. Smoothed labels look the same, but are not random."""
        replay = self._tap.replay
        first, *others = (replay.source(replay.example, seed) for seed in range(3))
        return not all(gather_objects(all(_are_alike(first, other) for other in others)))

    def _drawing(self, task: Task, rows: int, available: float) -> tuple[int, Draw]:
        """How many samples give that many rows, and how to draw the rows from each."""
        if not task.has_positions:
            return rows, Draw(1, self._seed)
        samples = _grids(self._positions)
        return samples, Draw(math.ceil(rows / min(samples, available)), self._seed, by_class=False)

    def _sample(self, loader: DataLoader[Any], rows: int, *, is_shared: bool, **options: int) -> Iterable[Any]:
        seed = derive_seed(self._seed, is_shared)
        return sample_batches(loader, rows, seed, rank(), world_size(), is_shared=is_shared, **options)

    def _indexed_sources(self) -> list[DataLoader[Any]]:
        """None, unless all can be sampled."""
        loaders = list(loaders_in(self._source()).values())
        return loaders if all(map(is_indexed, loaders)) else []

    def _source_sample(self, samples: int, view: int) -> Iterable[Any]:
        return self._as_source([self._sample(x, samples, is_shared=False, view=view) for x in self._indexed_sources()])

    def _as_source(self, each: list[Iterable[Any]]) -> Iterable[Any]:
        """Several loaders give one batch each at a time, as in training."""
        given = self._source()
        if () in loaders_in(given):
            return each[0]
        layout = tree_flatten(given)[1]
        return (tree_unflatten(list(batches), layout) for batches in zip(*each, strict=False))

    def _target_sample(self, task: Task, samples: int) -> Iterable[Any]:
        among = 0 if task.has_positions or task.multilabel else self._among()
        return self._sample(self._target, samples, is_shared=True, among=among)

    def _among(self) -> int:
        return self._stream_length()[0] if self.is_stream and self.may_be_sorted else 0

    def _stream_length(self) -> tuple[int, bool]:
        loader = self._target
        if loader not in self._lengths:
            self._lengths[loader] = stream_length(loader, derive_seed(self._seed, True))
        return self._lengths[loader]

    def _indices(self, samples: int) -> list[list[int]] | None:
        """Of each batch of the target's sample, unless the collate function or the step reorders the rows."""
        loader = self._target
        indices = sampled_rows(loader, samples, derive_seed(self._seed, True), rank(), world_size())
        if loader not in self._keeps_order and all(gather_objects(indices is not None)):
            few = sampled_rows(loader, ORDERED_ROWS, self._seed, 0, 1) or [[]]
            with seeded(self._seed):
                items = next(iter(DataLoader(loader.dataset, batch_sampler=few[:1], collate_fn=list)))
                batches = [loader.collate_fn(rows) for rows in (copy.deepcopy(items), items[::-1])]
            first, second = (self._tap.replay.target(batch) for batch in batches)
            flipped = second and second._replace(features=second.features.flip(0))
            self._keeps_order[loader] = _are_alike(first, flipped)
        return indices if self._keeps_order.get(loader) else None

    def _replay(self, domain: str, batches: Iterable[Any], samples: int) -> Iterator[tuple[int, Seen]]:
        count = 0
        with self._tap.shards.in_step(getattr(self._tap.replay, domain)) as run:
            for index, batch in enumerate(batches):
                seen = run(batch, derive_seed(self._seed, index))
                count += 1 if seen is None else len(seen.features)
                if seen is not None:
                    yield index, seen
                if count >= samples / world_size():
                    break


def _gathered(own: list[Outputs], domain: str, *, renumbers: bool = True) -> Outputs | None:
    parts, first = [part for held in gather_objects(own) for part in held], 0
    if not parts:
        return None
    for index, part in enumerate(parts if renumbers else ()):
        parts[index] = part._replace(samples=part.samples + first)
        first += int(part.samples.max()) + 1
    whole = Outputs.joined(parts)
    # A masked class has a logit of minus infinity.
    whole = whole._replace(logits=whole.logits.nan_to_num(torch.nan, torch.inf, -1e4))
    is_finite = torch.cat(whole[:3], 1).isfinite().all(1)
    if not is_finite.any():
        return None
    if not is_finite.all():
        rank_zero_warn(
            f"Some of the {domain}'s rows give NaN or infinity, so DomainAdaptation left them out of its"
            f" estimates. Look for such values in the {domain}'s inputs."
        )
    return whole.only(is_finite)


def _labelled(found: Outputs | None, task: Task) -> Outputs | None:
    if found is None:
        return None
    is_known = (found.labels >= 0).any(1) if task.multilabel else found.labels.sum(1) > 0
    return found.only(is_known) if is_known.any() else None


def _grids(positions: int) -> int:
    return min(max(MOST_POSITIONS // positions, FEWEST_GRIDS), MOST_GRIDS)


def _as_outputs(seen: Seen, task: Task, draw: Draw, features: bool) -> Outputs:
    rows = task.rows(seen, draw)[0]
    # The samples' indices are drawn as the features would be.
    indices = torch.arange(len(seen.logits), device=seen.logits.device).view(-1, *[1] * (seen.logits.ndim - 1))
    samples = task.rows(seen._replace(features=indices), draw)[0].features[:, 0].cpu()
    nothing = torch.empty(len(samples), 0)
    return Outputs(
        rows.features.float().cpu() if features else nothing,
        task.columns(seen, draw).float().cpu(),
        nothing if rows.labels is None else memberships(rows.labels, task.num_classes).float().cpu(),
        samples,
    )


def _are_alike(first: Seen | None, second: Seen | None) -> bool:
    if first is None or second is None or first.features.shape != second.features.shape:
        return False
    own, other = (seen.features.float().nan_to_num(0, 0, 0) for seen in (first, second))
    return bool((own - other).norm() <= 0.05 * (own - own.mean(0)).norm() + 1e-3)


def _rows_of(loader: Any) -> float:
    """Infinite where it is unknown."""
    if not is_indexed(loader) or loader.batch_sampler is None:
        return math.inf
    sampler = getattr(loader.batch_sampler, "sampler", None)
    is_whole = not isinstance(sampler, Sized) or hasattr(sampler, "num_replicas")
    return len(loader.dataset) if is_whole else min(len(loader.dataset), len(sampler))  # type: ignore[arg-type]
