"""What a model predicts: one file for each kind of task."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_ctc.distributed import gather_objects
from lightning_ctc.functional._labels import IGNORED, memberships
from lightning_ctc.functional._tensors import full_precision
from lightning_ctc.tasks.base import FirstBatch, Seen, Task
from lightning_ctc.tasks.binary import Binary
from lightning_ctc.tasks.grids import labels_as_rows
from lightning_ctc.tasks.multiclass import Multiclass
from lightning_ctc.tasks.multilabel import Multilabel
from lightning_ctc.tasks.regression import Regression
from lightning_ctc.tasks.segmentation import Segmentation
from lightning_ctc.tasks.tagging import Tagging

__all__: list[str] = []

#: What `task=` can name: what a row's labels are. Whether a sample has many rows shows in the head's output.
ROW_TASKS: dict[str, type[Task]] = {task.kind: task for task in (Multilabel, Regression, Multiclass, Binary)}
TASKS: dict[str, type[Task]] = ROW_TASKS | {task.kind: task for task in (Segmentation, Tagging)}


def infer_task(kind: str, source: Seen, *, has_sigmoid: bool) -> Task:
    """From the first batch. Every rank sees all ranks' labels, so they agree."""
    assert source.labels is not None
    width, grid = source.logits.shape[1], source.logits.ndim - 2
    labels = labels_as_rows(source.labels, width) if grid else source.labels
    parts = gather_objects(full_precision(labels.detach()).reshape(len(labels), -1).cpu())
    # Only some ranks may have mixed their rows.
    is_soft = any(part.shape[1] > 1 for part in parts)
    rows = torch.cat([memberships(x[:, 0], width) if is_soft and x.shape[1] == 1 else x for x in parts])
    batch = FirstBatch(width, rows, grid, has_sigmoid)
    task = (_evident_task(batch) if kind == "auto" else ROW_TASKS[kind]).from_first_batch(batch)
    if not grid:
        return task
    if not task.has_logits:
        raise ValueError("Regression at each pixel or token is not supported, as it has no classes to balance.")
    return (Tagging if grid == 1 else Segmentation)(task.num_classes, multilabel=task.multilabel)


def restore_task(state: Mapping[str, Any]) -> Task:
    arguments = {name: value for name, value in state.items() if value is not None}
    return TASKS[arguments.pop("kind")](**arguments)


def _evident_task(batch: FirstBatch) -> type[Task]:
    for task in ROW_TASKS.values():
        if task.is_evident(batch):
            return task
    used = batch.labels[batch.labels != IGNORED]
    raise ValueError(
        f"The head has one output and the labels run from {float(used.min()):g} to {float(used.max()):g}, so the"
        ' task is unclear. Pass task="regression", or task="binary" with labels from 0 to 1.'
    )
