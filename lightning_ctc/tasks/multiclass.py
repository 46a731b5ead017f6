"""One of several classes a sample, with one logit a class."""

from lightning_ctc.tasks.base import FirstBatch, Task


class Multiclass(Task):
    kind = "multiclass"

    @classmethod
    def is_evident(cls, batch: FirstBatch) -> bool:
        return batch.width > 1

    @classmethod
    def from_first_batch(cls, batch: FirstBatch) -> Task:
        if batch.width < 2:
            raise cls._misfit(batch.width)
        return cls(batch.width)
