"""Several models' logits for the same target rows, in the dataset's order."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ctc._batches import PASS_FORWARD
from lightning_ctc._isolation import evaluating, seeded
from lightning_ctc.capture.outputs import Forward, module_logits
from lightning_ctc.data.order import in_order


def read_logits(
    models: list[nn.Module], target: Any, forward: Forward | None
) -> tuple[list[Tensor], Sequence[int] | None]:
    """Also the rows' indices in the dataset, where it has such. Every model sees the same random augmentations."""
    batches, rows = in_order(target, drops_labels=forward is None)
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
