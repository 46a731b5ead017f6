"""Any number of labels a sample, with one logit a label."""

from dataclasses import dataclass, field

from torch import Tensor

from lightning_ctc.functional._labels import as_label_sets, labels_are_valid
from lightning_ctc.tasks.base import Evidence, Task


@dataclass
class Multilabel(Task):
    multilabel: bool = field(default=True, kw_only=True)

    kind = "multilabel"

    @classmethod
    def is_evident(cls, evidence: Evidence) -> bool:
        """Models with one class a row are trained through sigmoids too, so some row must have none, or several."""
        labels = evidence.labels
        if not evidence.has_sigmoid or not 1 < evidence.width == labels.shape[1]:
            return False
        return not bool(labels_are_valid(labels, evidence.width) & labels.any(1).all())

    @classmethod
    def from_first_batch(cls, evidence: Evidence) -> Task:
        if evidence.width < 2:
            raise cls._misfit(evidence.width)
        return cls(evidence.width)

    def encode(self, labels: Tensor) -> Tensor:
        return as_label_sets(labels, self.num_classes)
