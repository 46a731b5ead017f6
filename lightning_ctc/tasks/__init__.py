"""What a model predicts: one file for each kind of task."""

from torch import Tensor

from lightning_ctc.distributed import gather_domains
from lightning_ctc.domain import Domain
from lightning_ctc.functional._labels import IGNORED
from lightning_ctc.functional._tensors import full_precision
from lightning_ctc.tasks.base import Task
from lightning_ctc.tasks.binary import Binary
from lightning_ctc.tasks.multiclass import Multiclass
from lightning_ctc.tasks.regression import Regression

__all__: list[str] = []

TASKS: dict[str, type[Task]] = {task.kind: task for task in (Multiclass, Binary, Regression)}


def infer_task(kind: str, width: int, labels: Tensor) -> Task:
    """From the number of logits and the first batch. Every rank sees all ranks' labels, so they agree."""
    rows = full_precision(labels.detach()).reshape(len(labels), -1)
    values = gather_domains(Domain(rows), Domain(rows[:0]))[0].features
    if kind != "auto":
        return TASKS[kind].from_first_batch(width, values)
    used = values[values != IGNORED]
    for task in TASKS.values():
        if task.is_evident(width, used if labels.is_floating_point() else used.long()):
            return task.from_first_batch(width, values)
    raise ValueError(
        f"The head has one output and the labels run from {float(used.min()):g} to {float(used.max()):g}, so the"
        ' task is unclear. Pass task="regression", or task="binary" with labels from 0 to 1.'
    )
