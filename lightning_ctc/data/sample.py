"""A sample of a loader's rows, each at most once, that disturbs neither the loader nor the global generators."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    TensorDataset,
    default_collate,
)

from lightning_ctc._isolation import derive_seed, seeded
from lightning_ctc.data.lookahead import Lookahead

#: A sampler may never end.
MOST_INDICES = 1_000_000
#: Fewer rows than this are read in the main process, as starting workers would take longer.
ROWS_FOR_WORKERS = 2048
#: A stream may never end either, so a sample is spread over at most this many of its rows.
MOST_STREAMED = 32_768


def is_indexed(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def holds_plain_tensors(loader: Any) -> bool:
    return type(loader.dataset) is TensorDataset and loader.collate_fn is default_collate


def plain_batch(loader: Any, rows: Any) -> list[torch.Tensor]:
    """Of plain tensors: one indexing operation, where a loader would take each row apart and stack them again."""
    index = torch.from_numpy(np.array(rows, dtype=np.int64))
    return [tensor[index] for tensor in loader.dataset.tensors]


def sample_batches(
    loader: DataLoader[Any],
    rows: int,
    seed: int,
    rank: int,
    ranks: int,
    *,
    is_shared: bool,
    view: int = 0,
    among: int = 0,
) -> Iterator[Any]:
    """This rank's part of about ``rows`` rows. For a loader whose batches' sizes are unknown, the caller must stop.

    Args:
        is_shared: Whether all ranks hold the same loader, unless its sampler says otherwise.
        view: Changes the random numbers of the dataset's transforms, and not which rows are drawn.
        among: Of a stream, take batches evenly from among this many, and not only the first.
    """
    options = {name: getattr(loader, name) for name in ("collate_fn", "worker_init_fn", "timeout")}
    if rows >= ROWS_FOR_WORKERS or not is_indexed(loader):
        options |= {"num_workers": loader.num_workers, "multiprocessing_context": loader.multiprocessing_context}
    else:
        options["timeout"] = 0
    if is_indexed(loader):
        with seeded(seed):
            options |= _batching(loader, rows, rank, ranks, is_shared)
        if holds_plain_tensors(loader) and "batch_sampler" in options:
            yield from (plain_batch(loader, batch) for batch in options["batch_sampler"])
            return
        rank, ranks = 0, 1
    else:
        options["batch_size"] = loader.batch_size
    stride, taken = max(1.0, among / -(-rows // (loader.batch_size or 32))), 0
    batches = loader.dataset.peek() if isinstance(loader.dataset, Lookahead) else None
    for index in itertools.count():
        with seeded(derive_seed(seed + view, index)):
            batches = iter(DataLoader(loader.dataset, **options)) if batches is None else batches
            batch = next(batches, None)
        if batch is None:
            return
        if index == int((taken + 0.5) * stride):
            if taken % ranks == rank:
                yield batch
            taken += 1


def sampled_rows(loader: DataLoader[Any], rows: int, seed: int, rank: int, ranks: int) -> list[list[int]] | None:
    """The dataset's indices of each batch of that sample of a shared loader; ``None`` if its rows have none."""
    if not is_indexed(loader) or loader.batch_sampler is None:
        return None
    with seeded(seed):
        batches = _batching(loader, rows, rank, ranks, True)["batch_sampler"]
    return [[int(row) for row in batch] for batch in batches] if all(_are_indices(x) for x in batches) else None


def stream_length(loader: DataLoader[Any], seed: int) -> tuple[int, bool]:
    """The number of a stream's batches over which to spread a sample, and whether those are all."""
    if isinstance(loader.dataset, Lookahead):
        return 0, False
    most = MOST_STREAMED // (loader.batch_size or 32)
    count = sum(1 for _ in itertools.islice(sample_batches(loader, 1, seed, 0, 1, is_shared=True), most + 1))
    return count, count <= most


def _are_indices(batch: Any) -> bool:
    return all(hasattr(row, "__index__") for row in batch)


def _batching(loader: DataLoader[Any], rows: int, rank: int, ranks: int, is_shared: bool) -> dict[str, Any]:
    by_rows = type(loader.batch_sampler) is BatchSampler
    sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
    drawn = sampler if by_rows or loader.batch_sampler is None else loader.batch_sampler
    if type(drawn) in (SequentialSampler, RandomSampler, DistributedSampler):
        items: Any = range(len(loader.dataset))  # type: ignore[arg-type]
        is_shared = is_shared or type(drawn) is DistributedSampler
    else:
        items = _drawn_from(drawn)
        items = list(dict.fromkeys(items)) if by_rows else items
        is_shared = is_shared and not isinstance(sampler, DistributedSampler)
    order = torch.randperm(len(items))[: rows if is_shared else -(-rows // ranks)]
    own = order[rank::ranks] if is_shared else order
    if not by_rows:
        chosen = [items[index] for index in own.tolist()]
        return {"sampler": chosen, "batch_size": None} if loader.batch_sampler is None else {"batch_sampler": chosen}
    # The same number of batches on every rank, for a step that communicates.
    count = -(-len(order) // (loader.batch_sampler.batch_size * (ranks if is_shared else 1)))  # type: ignore[union-attr]
    return {"batch_sampler": [[items[i] for i in part.tolist()] for part in own.tensor_split(count) if len(part)]}


def _drawn_from(sampler: Any) -> list[Any]:
    """From a copy, since the training loop may be halfway through the original."""
    inner = getattr(sampler, "sampler", None)
    found = (getattr(owner, "generator", None) for owner in (sampler, inner))
    states = [(generator, generator.get_state()) for generator in found if isinstance(generator, torch.Generator)]
    drawn = list(itertools.islice(copy.copy(sampler), MOST_INDICES))
    for generator, state in states:
        generator.set_state(state)
    if set(map(type, drawn)) == {int}:
        return drawn
    return [item.item() if isinstance(item, torch.Tensor) and not item.ndim else item for item in drawn]
