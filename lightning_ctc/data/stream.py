"""An endless stream of this rank's target batches, which can be resumed."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from lightning_ctc._batches import entries
from lightning_ctc._isolation import derive_seed, seeded
from lightning_ctc.data.sample import holds_plain_tensors, plain_batch

#: The pass over the target, and how many of its rows (an iterable's batches) all ranks together have used.
Position = tuple[int, int]

_EMPTY = "The target is empty. Check the path or the filter that builds its dataset."


def as_loader(target: Any, batch_size: int | None) -> DataLoader[Any]:
    if isinstance(target, DataLoader):
        if batch_size is not None and batch_size != target.batch_size:
            raise ValueError("`batch_size` is for a Dataset, and this target is a DataLoader with its own. Drop one.")
        loader = target
    elif isinstance(target, str | Mapping) or not (isinstance(target, Dataset) or hasattr(target, "__getitem__")):
        raise TypeError(f"`target` must be a DataLoader or a Dataset, but got {type(target).__name__}.")
    elif batch_size is None:
        raise ValueError("`target` is a Dataset, so pass `batch_size=` too, or pass a DataLoader.")
    else:
        loader = DataLoader(target, batch_size)
    if isinstance(loader.dataset, Sized) and len(loader.dataset) == 0:
        raise ValueError(_EMPTY)
    return loader


class TargetStream:
    """Each batch is a function of the seed, the position and the rank, and leaves the global generators alone."""

    def __init__(self, loader: DataLoader[Any], seed: int, rank: int, ranks: int, position: Position) -> None:
        self.position = position
        self.loader, self.seed, self._rank, self._ranks = loader, seed, rank, ranks
        self._batches = self._iterate() if isinstance(loader.dataset, IterableDataset) else self._index()
        # Saving numpy's and Python's generators costs more than fetching plain tensors, which cannot use them.
        self._torch_only = holds_plain_tensors(loader)
        self._is_indexing = self._torch_only and loader.batch_sampler is not None

    def __next__(self) -> Any:
        # Plain tensors draw no random numbers, and their order has a seed of its own.
        with (
            nullcontext()
            if self._is_indexing
            else seeded(derive_seed(self.seed, self._rank, *self.position), torch_only=self._torch_only)
        ):
            try:
                batch, self.position = next(self._batches)
            except StopIteration as error:
                # Lightning would take this for the end of the epoch.
                raise RuntimeError(
                    "The target's dataset or collate function raised StopIteration, as `next` does on an empty"
                    " iterator. Mend that row, or leave it out."
                ) from error
        return batch

    def continued_on(self, loader: DataLoader[Any], first_pass: int | None = None) -> "TargetStream":
        """The same stream on a loader that was made anew. It begins a new pass, as the rows may be others."""
        self.close()
        return TargetStream(
            loader, self.seed, self._rank, self._ranks, (self.position[0] + 1 if first_pass is None else first_pass, 0)
        )

    def close(self) -> None:
        """Let go of the loader's worker processes."""
        self._batches = iter(())

    def _index(self) -> Iterator[tuple[Any, Position]]:
        loader = self.loader
        if self._is_indexing:
            for rows, position in self._deal_indices():
                yield plain_batch(loader, rows), position
        # Workers read ahead, so the position after each batch waits here until that batch is used.
        positions: deque[Position] = deque()
        indices = _record_positions(self._deal_indices(), positions)
        batching: dict[str, Any] = {"batch_sampler": indices}
        if loader.batch_sampler is None:
            batching = {"sampler": indices, "batch_size": None}
        endless = DataLoader(
            loader.dataset,
            num_workers=loader.num_workers,
            collate_fn=loader.collate_fn,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            generator=torch.Generator().manual_seed(derive_seed(self.seed, self._rank, *self.position)),
            **batching,
        )
        for batch in endless:
            yield batch, positions.popleft()

    def _deal_indices(self) -> Iterator[tuple[Any, Position]]:
        loader, (first_pass, used) = self.loader, self.position
        sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
        # A DistributedSampler has already picked this rank's rows.
        rank, ranks = (0, 1) if isinstance(sampler, DistributedSampler) else (self._rank, self._ranks)
        batch_sampler = loader.batch_sampler
        by_rows = type(batch_sampler) is BatchSampler
        for pass_index in itertools.count(first_pass):
            order = self._order(pass_index, sampler if by_rows or batch_sampler is None else batch_sampler, sampler)
            if len(order) < ranks:
                raise ValueError(
                    f"The target has {len(order)} rows or batches, too few for {ranks} ranks. Use fewer."
                    if order
                    else _EMPTY
                )
            size = min(len(order), ranks * (batch_sampler.batch_size if by_rows else 1))  # type: ignore[union-attr]
            # A short last batch would give noisy statistics; its rows get their turn after the next shuffle.
            for start in range(used, len(order) - size + 1, size):
                share = order[start + rank : start + size : ranks]
                yield share if by_rows else share[0], (pass_index, start + size)
            used = 0

    def _order(self, pass_index: int, source: Any, sampler: Any) -> list[Any]:
        """One pass's indices, or batches of them: the same on every rank."""
        with seeded(derive_seed(self.seed, pass_index), torch_only=self._torch_only):
            plain = type(source) is SequentialSampler or (
                type(source) is RandomSampler and not source.replacement and len(source) == len(source.data_source)
            )
            if plain:
                # Even with shuffle=False: folders sorted by class would give batches of one class.
                return torch.randperm(len(source)).tolist()
            for owner in (source, sampler):
                if hasattr(owner, "set_epoch"):
                    owner.set_epoch(pass_index)
            generator = getattr(sampler, "generator", None)
            if isinstance(generator, torch.Generator):
                state = generator.get_state()
                generator.manual_seed(derive_seed(self.seed, pass_index))
                order = list(source)
                generator.set_state(state)
                return order
            return list(source)

    def _iterate(self) -> Iterator[tuple[Any, Position]]:
        first_pass, used = self.position
        for pass_index in itertools.count(first_pass):
            if hasattr(self.loader.dataset, "set_epoch"):
                self.loader.dataset.set_epoch(pass_index)
            count = 0
            for count, batch in enumerate(self._one_pass(pass_index), 1):
                # The turns rotate, so that a dataset which shards itself still shows each rank all of its rows.
                if count > used and (count - 1 + pass_index) % self._ranks == self._rank:
                    yield batch, (pass_index, -(-count // self._ranks) * self._ranks)
            if count == 0:
                raise ValueError(
                    "The iterable target gave no batch of two or more rows: it is empty, or it can be iterated only"
                    " once. Make its `__iter__` start again each time."
                )
            used = 0

    def _one_pass(self, pass_index: int) -> Iterator[Any]:
        """Every rank draws the same random numbers here, so that they take turns in one and the same order."""
        batches = None
        for index in itertools.count():
            with seeded(derive_seed(self.seed, pass_index, index)):
                batches = iter(self.loader) if batches is None else batches
                batch = next(batches, None)
            if batch is None:
                return
            # BatchNorm cannot train on a last batch of one row.
            if not any(isinstance(x, Tensor) and x.shape[:1] == (1,) for _, x in entries(batch)[:1]):
                yield batch


def _record_positions(dealt: Iterator[tuple[Any, Position]], positions: deque[Position]) -> Iterator[Any]:
    for indices, position in dealt:
        positions.append(position)
        yield indices
