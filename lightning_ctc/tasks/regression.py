"""One number a sample. Its classes are bins."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_ctc.functional._labels import IGNORED, quantile_edges
from lightning_ctc.tasks.base import FirstBatch, Task

MOST_BINS, ROWS_PER_BIN = 10, 6


@dataclass
class Regression(Task):
    """``edges`` lie between the bins, at the quantiles of the first global batch's labels."""

    edges: Tensor

    kind = "regression"
    has_logits = False

    @classmethod
    def is_evident(cls, batch: FirstBatch) -> bool:
        labels = batch.labels[batch.labels != IGNORED]
        return batch.width == 1 and bool((labels != labels.round()).any() and ((labels < 0) | (labels > 1)).any())

    @classmethod
    def from_first_batch(cls, batch: FirstBatch) -> Task:
        labels = batch.labels
        if labels.shape[1] != 1:
            raise ValueError(f"Regression needs one label a row, but got {labels.shape[1]}.")
        edges = quantile_edges(labels[:, 0], min(MOST_BINS, max(2, len(labels) // ROWS_PER_BIN)))
        return cls(len(edges) + 1, edges)

    def encode(self, labels: Tensor) -> Tensor:
        values = labels.detach().flatten().to(self.edges.dtype)
        self.edges = self.edges.to(values.device)
        return torch.bucketize(values, self.edges).where(values.isfinite(), IGNORED)
