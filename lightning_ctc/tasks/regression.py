"""One or more numbers a sample. Its classes are bins of the first."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_ctc.functional._labels import IGNORED, quantile_edges
from lightning_ctc.functional._tensors import full_precision
from lightning_ctc.tasks.base import Draw, FirstBatch, Seen, Task

MOST_BINS, ROWS_PER_BIN = 10, 6


@dataclass
class Regression(Task):
    """``edges`` lie between the bins, at the quantiles of a sample of the source's labels."""

    edges: Tensor
    outputs: int = 1

    kind = "regression"
    has_logits = False

    @classmethod
    def is_evident(cls, batch: FirstBatch) -> bool:
        labels = batch.labels[batch.labels != IGNORED]
        is_continuous = (labels != labels.round()).any() and ((labels < 0) | (labels > 1)).any()
        return batch.width == batch.labels.shape[1] and bool(is_continuous)

    @classmethod
    def from_first_batch(cls, batch: FirstBatch) -> "Regression":
        return cls.from_labels(batch.labels, batch.width)

    @classmethod
    def from_labels(cls, labels: Tensor, outputs: int) -> "Regression":
        values = full_precision(labels).reshape(len(labels), -1)[:, 0]
        if not values.isfinite().any():
            raise ValueError("The source's labels are all NaN or infinite. Check what builds them.")
        edges = quantile_edges(values[values.isfinite()], min(MOST_BINS, max(2, len(values) // ROWS_PER_BIN)))
        return cls(len(edges) + 1, edges, outputs)

    @property
    def width(self) -> int:
        return self.outputs

    def encode(self, labels: Tensor) -> Tensor:
        values = labels.detach().reshape(len(labels), -1)[:, 0].to(self.edges.dtype).contiguous()
        self.edges = self.edges.to(values.device)
        return torch.bucketize(values, self.edges).where(values.isfinite(), IGNORED)

    def values(self, seen: Seen) -> tuple[Tensor | None, Tensor | None]:
        labels = None if seen.labels is None else full_precision(seen.labels.detach())
        kept = full_precision(self.columns(seen, Draw(1, 0)))
        return kept, labels if labels is None or seen.mask is None else labels[seen.mask.to(labels.device)]

    def columns(self, seen: Seen, draw: Draw) -> Tensor:
        return self.rows(seen._replace(features=seen.logits, labels=None), draw)[0].features
