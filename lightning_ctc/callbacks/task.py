"""What kind of prediction the model makes, and its labels as classes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_ctc.distributed import gather_domains
from lightning_ctc.domain import Domain
from lightning_ctc.functional._labels import IGNORED, check_label_shape, check_label_values, quantile_edges
from lightning_ctc.functional._tensors import full_precision, is_free_to_read

TASKS = ("auto", "multiclass", "binary", "regression")
MOST_BINS, ROWS_PER_BIN = 10, 6


@dataclass
class Task:
    """``edges`` are a regression's bin edges: the quantiles of the first global batch's labels."""

    kind: str
    num_classes: int
    edges: Tensor | None = None

    @classmethod
    def infer(cls, kind: str, width: int, labels: Tensor) -> "Task":
        """From the head's width and the first batch. Every rank sees all ranks' labels, so they agree."""
        rows = full_precision(labels.detach()).reshape(len(labels), -1)
        values = gather_domains(Domain(rows), Domain(rows[:0]))[0].features
        if kind == "auto":
            kind = "multiclass" if width > 1 else _one_output_kind(values, labels.is_floating_point())
        if kind != "regression":
            if (kind == "binary") != (width == 1) and (kind, width) != ("binary", 2):
                raise ValueError(f"task={kind!r} does not fit a head with {width} outputs. Change `task` or `head`.")
            return cls(kind, max(2, width))
        if values.shape[1] != 1:
            raise ValueError(f"Regression needs one label a row, but got labels of shape {tuple(labels.shape)}.")
        edges = quantile_edges(values[:, 0], min(MOST_BINS, max(2, len(values) // ROWS_PER_BIN)))
        return cls(kind, len(edges) + 1, edges)

    def encode(self, labels: Tensor) -> Tensor:
        """Class indices or probabilities. On an accelerator their values are checked later."""
        if self.edges is not None:
            values = labels.detach().flatten().to(self.edges.dtype)
            self.edges = self.edges.to(values.device)
            return torch.bucketize(values, self.edges).where(values.isfinite(), IGNORED)
        labels = check_label_shape(labels, len(labels), self.num_classes)
        if is_free_to_read(labels):
            check_label_values(labels, self.num_classes)
        return labels


def _one_output_kind(values: Tensor, are_floats: bool) -> str:
    values = values[values != IGNORED]
    if ((values == 0) | (values == 1)).all():
        return "binary"
    if are_floats and ((values < 0) | (values > 1)).any() and (values != values.round()).any():
        return "regression"
    raise ValueError(
        f"The head has one output and the labels run from {float(values.min()):g} to {float(values.max()):g}, so the"
        ' task is unclear. Pass task="regression", or task="binary" with labels from 0 to 1.'
    )
