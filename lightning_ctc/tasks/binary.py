"""One of two classes a sample, usually with a single logit."""

from lightning_ctc.functional._labels import IGNORED
from lightning_ctc.tasks.base import Evidence, Task


class Binary(Task):
    kind = "binary"

    @classmethod
    def is_evident(cls, evidence: Evidence) -> bool:
        labels = evidence.labels[evidence.labels != IGNORED]
        # A mask that was resized has soft edges.
        is_soft = evidence.has_sigmoid and evidence.grid > 0
        fits = (labels >= 0) & (labels <= 1) if is_soft else (labels == 0) | (labels == 1)
        return evidence.width == 1 and bool(fits.all())

    @classmethod
    def from_first_batch(cls, evidence: Evidence) -> Task:
        if evidence.width > 2:
            raise cls._misfit(evidence.width)
        return cls(2)
