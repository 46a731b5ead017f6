"""One of several classes a sample, with one logit a class."""

from torch import Tensor

from lightning_ctc.tasks.base import Task


class Multiclass(Task):
    kind = "multiclass"

    @classmethod
    def is_evident(cls, width: int, labels: Tensor) -> bool:
        return width > 1

    @classmethod
    def from_first_batch(cls, width: int, labels: Tensor) -> Task:
        if width < 2:
            raise cls._misfit(width)
        return cls(width)
