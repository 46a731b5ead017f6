"""A target's batches in its dataset's order, so that a row can be found again."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SubsetRandomSampler, default_collate

from lightning_ctc._batches import LABEL_KEYS

BATCH_SIZE = 64


def in_order(target: Any, drops_labels: bool) -> tuple[Iterable[Any], Sequence[int] | None]:
    """Also the rows' indices in the dataset, where it has such."""
    if isinstance(target, Mapping | str) or not (isinstance(target, Iterable) or hasattr(target, "__getitem__")):
        raise TypeError(
            f"Two models need a `target` that is a DataLoader or a dataset, but got {type(target).__name__}."
        )
    if not isinstance(target, DataLoader):
        if not isinstance(target, IterableDataset) and not hasattr(target, "__getitem__"):
            return target, None
        target = DataLoader(target, BATCH_SIZE)
    collate = _collate_inputs if drops_labels and target.collate_fn is default_collate else target.collate_fn
    if isinstance(target.dataset, IterableDataset):
        # Workers would interleave their parts of the stream.
        return DataLoader(target.dataset, target.batch_size, collate_fn=collate), None
    options: dict[str, Any] = {
        name: getattr(target, name) for name in ("num_workers", "worker_init_fn", "multiprocessing_context", "timeout")
    }
    batching: Any = target.sampler if target.batch_sampler is None else target.batch_sampler
    if target.batch_sampler is None and not isinstance(batching, BatchSampler):  # Each item is a batch.
        return DataLoader(target.dataset, None, collate_fn=collate, **options), None
    rows = _rows_of(target.dataset, getattr(batching, "sampler", None))
    ordered = BatchSampler(rows, getattr(batching, "batch_size", None) or BATCH_SIZE, drop_last=False)
    options |= {"sampler": ordered, "batch_size": None} if target.batch_sampler is None else {"batch_sampler": ordered}
    return DataLoader(target.dataset, collate_fn=collate, **options), rows


def _rows_of(dataset: Any, sampler: Any) -> Sequence[int]:
    """A sampler that lists its rows may pick the target out of a dataset that holds the source too."""
    listed = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    if isinstance(listed, Sequence) or hasattr(listed, "tolist"):
        return sorted({int(row) for row in listed})
    return range(len(dataset))


def _collate_inputs(items: list[Any]) -> Any:
    """A target's labels may be ``None``, which torch cannot collate."""
    if isinstance(items[0], Mapping):
        items = [{key: value for key, value in item.items() if key not in LABEL_KEYS} for item in items]
    elif isinstance(items[0], tuple | list):
        items = [item[:1] for item in items]
    return default_collate(items)
