"""Any number of labels a sample, with one logit a label."""

from dataclasses import dataclass, field

from torch import Tensor

from lightning_ctc.functional._labels import as_label_sets, labels_are_valid
from lightning_ctc.tasks.base import FirstBatch, Task


@dataclass
class Multilabel(Task):
    multilabel: bool = field(default=True, kw_only=True)

    kind = "multilabel"

    @classmethod
    def is_evident(cls, batch: FirstBatch) -> bool:
        """Models with one class a row are trained through sigmoids too, so some row must have none, or several."""
        labels = batch.labels
        if not batch.has_sigmoid or not 1 < batch.width == labels.shape[1]:
            return False
        return not bool(labels_are_valid(labels, batch.width) & labels.any(1).all())

    @classmethod
    def from_first_batch(cls, batch: FirstBatch) -> Task:
        if batch.width < 2:
            raise cls._misfit(batch.width)
        return cls(batch.width)

    def encode(self, labels: Tensor) -> Tensor:
        return as_label_sets(labels, self.num_classes)
