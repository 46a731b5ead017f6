"""Several models' logits for the same target rows, in the dataset's order."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    default_collate,
)

from lightning_ctc._batches import LABEL_KEYS, PASS_FORWARD
from lightning_ctc._isolation import evaluating, seeded
from lightning_ctc.capture.outputs import Forward, module_logits

BATCH_SIZE = 64


def read_logits(
    models: list[nn.Module], target: Any, forward: Forward | None
) -> tuple[list[Tensor], Sequence[int] | None]:
    """Also the rows' indices in the dataset, where it has such. Every model sees the same random augmentations."""
    batches, rows = _in_order(target, drops_labels=forward is None)
    with ExitStack() as stack:
        for context in (seeded(0), *map(evaluating, models)):
            stack.enter_context(context)
        parts = [[_logits(model, batch, forward) for model in models] for batch in batches]
    if not parts:
        raise ValueError("The target is empty. Check what builds its dataset.")
    logits = [_joined(own) for own in zip(*parts, strict=True)]
    if rows is not None and any(len(own) != len(rows) for own in logits):
        raise ValueError(
            f"The target has {len(rows)} rows, but the models gave {' and '.join(str(len(own)) for own in logits)} rows"
            f" of logits, so a row could not be found again. Each item of the dataset must be one row. {PASS_FORWARD}"
        )
    return logits, rows


def _in_order(target: Any, drops_labels: bool) -> tuple[Iterable[Any], Sequence[int] | None]:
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
    in_order = BatchSampler(rows, getattr(batching, "batch_size", None) or BATCH_SIZE, drop_last=False)
    options |= (
        {"sampler": in_order, "batch_size": None} if target.batch_sampler is None else {"batch_sampler": in_order}
    )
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


def _logits(model: nn.Module, batch: Any, forward: Forward | None) -> Tensor:
    logits = module_logits(model, batch, forward)
    if logits.ndim > 2:
        raise ValueError(
            f"Logits must be (rows, classes), but a batch gave {tuple(logits.shape)}. Per-token and per-pixel logits"
            " are not compared. If the target's items are whole batches, pass `DataLoader(target, batch_size=None)`."
        )
    return logits


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """A model that squeezes its output drops a dimension from a last batch of one row."""
    dimensions = max(1, parts[0].ndim)
    return torch.cat([part[None] if part.ndim < dimensions else part for part in parts])
