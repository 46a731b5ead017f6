"""A small summary of a loader's inputs, by which a resumed run notices that its target is another one."""

import itertools
import math
from typing import Any, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_ctc._batches import entries, names_labels
from lightning_ctc.data.sample import sample_batches

#: So many rows are summarised, each by the means of this many parts, and by their squares' means.
ROWS, PARTS = 256, 16
#: Samples that cannot be drawn twice alike differ when some mean does, by this many standard errors.
MOST_ERRORS = 4.5


class Signature(TypedDict):
    rows: int
    batch_size: int | None
    mean: Tensor
    variance: Tensor


def signature_of(loader: DataLoader[Any], seed: int) -> Signature | None:
    """``None`` if the batches hold neither a tensor nor text."""
    batches = sample_batches(loader, ROWS, seed, 0, 1, is_shared=True)
    parts = [_summary(batch) for batch in itertools.islice(batches, math.ceil(ROWS / (loader.batch_size or 32)))]
    rows = torch.cat([torch.empty(0, 2 * PARTS), *parts])
    if not len(rows):
        return None
    variance, mean = torch.var_mean(rows, 0, correction=0)
    return {"rows": len(rows), "batch_size": loader.batch_size, "mean": mean, "variance": variance}


def is_another(earlier: Signature, loader: DataLoader[Any], seed: int) -> bool:
    """Whether the loader holds other data than the one whose signature, by the same seed, was ``earlier``."""
    now = signature_of(loader, seed)
    if now is None or _are_equal(earlier, now):
        return False
    again = signature_of(loader, seed)
    if earlier["batch_size"] == now["batch_size"] and again is not None and _are_equal(now, again):
        return True
    # An augmentation with a generator of its own, or other batches, can change the sample of the same data.
    error = (earlier["variance"] / earlier["rows"] + now["variance"] / now["rows"]).sqrt()
    return bool(((now["mean"] - earlier["mean"]).abs() > MOST_ERRORS * error + 1e-4 * now["mean"].abs()).any())


def _are_equal(first: Signature, second: Signature) -> bool:
    return bool(
        ((first["mean"] - second["mean"]).abs() <= 1e-3 * (first["variance"].sqrt() + first["mean"].abs())).all()
    )


def _summary(batch: Any) -> Tensor:
    """Of the batch's largest input."""
    found = [_as_numbers(entry) for path, entry in entries(batch) if not names_labels(path)]
    inputs = max(found, key=Tensor.numel, default=torch.empty(0))
    if not inputs.numel():
        return torch.empty(0, 2 * PARTS)
    rows = inputs.detach().cpu().reshape(len(inputs), 1, -1).float().nan_to_num(0, 0, 0)
    return torch.cat([F.adaptive_avg_pool1d(values, PARTS)[:, 0] for values in (rows, rows.square())], 1)


def _as_numbers(entry: Any) -> Tensor:
    if isinstance(entry, list | tuple) and entry and all(isinstance(item, str) for item in entry):
        return torch.tensor([[len(text), text.count(" "), sum(map(ord, text)) / max(1, len(text))] for text in entry])
    is_rows = isinstance(entry, Tensor) and entry.ndim > 0 and entry.layout == torch.strided
    return entry.as_subclass(Tensor) if is_rows else torch.empty(0)
