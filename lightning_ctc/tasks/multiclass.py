"""One of several classes a sample, with one logit a class."""

from lightning_ctc.tasks.base import Evidence, Task


class Multiclass(Task):
    kind = "multiclass"

    @classmethod
    def is_evident(cls, evidence: Evidence) -> bool:
        return evidence.width > 1

    @classmethod
    def from_first_batch(cls, evidence: Evidence) -> Task:
        if evidence.width < 2:
            raise cls._misfit(evidence.width)
        return cls(evidence.width)
