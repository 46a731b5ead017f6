"""One of two classes a sample, usually with a single logit."""

from torch import Tensor

from lightning_ctc.tasks.base import Task


class Binary(Task):
    kind = "binary"

    @classmethod
    def is_evident(cls, width: int, labels: Tensor) -> bool:
        return width == 1 and bool(((labels == 0) | (labels == 1)).all())

    @classmethod
    def from_first_batch(cls, width: int, labels: Tensor) -> Task:
        if width > 2:
            raise cls._misfit(width)
        return cls(2)
