"""One of two classes a sample, usually with a single logit."""

from lightning_ctc.functional._labels import IGNORED
from lightning_ctc.tasks.base import FirstBatch, Task


class Binary(Task):
    kind = "binary"

    @classmethod
    def is_evident(cls, batch: FirstBatch) -> bool:
        labels = batch.labels[batch.labels != IGNORED]
        # A mask that was resized has soft edges.
        is_soft = batch.has_sigmoid and batch.grid > 0
        fits = (labels >= 0) & (labels <= 1) if is_soft else (labels == 0) | (labels == 1)
        return batch.width == 1 and bool(fits.all())

    @classmethod
    def from_first_batch(cls, batch: FirstBatch) -> Task:
        if batch.width > 2:
            raise cls._misfit(batch.width)
        return cls(2)
