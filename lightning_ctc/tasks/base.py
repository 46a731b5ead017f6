"""What every task provides."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from lightning_ctc.domain import Domain
from lightning_ctc.functional._labels import check_label_shape, check_label_values
from lightning_ctc.functional._tensors import is_free_to_read


@dataclass
class Task:
    """Turns what the tap read into rows that losses and priors understand. The base is one class a row."""

    num_classes: int

    kind: ClassVar[str]
    #: Whether the head's outputs are logits of the classes that the prior is over.
    has_logits: ClassVar[bool] = True

    @classmethod
    def is_evident(cls, width: int, labels: Tensor) -> bool:
        """Whether a head of this width and these labels can only be this task."""
        raise NotImplementedError

    @classmethod
    def from_first_batch(cls, width: int, labels: Tensor) -> "Task":
        """``labels`` are the global batch's, as floats of shape ``(rows, -1)``."""
        raise NotImplementedError

    def encode(self, labels: Tensor) -> Tensor:
        """Class indices or probabilities. On an accelerator their values are checked later."""
        labels = check_label_shape(labels, len(labels), self.num_classes)
        if is_free_to_read(labels):
            check_label_values(labels, self.num_classes)
        return labels

    def rows(self, domain: Domain) -> Domain:
        labels = None if domain.labels is None else self.encode(domain.labels)
        return Domain(domain.features, domain.logits if self.has_logits else None, labels)

    def state(self) -> dict[str, Any]:
        """``kind`` and the constructor's arguments."""
        return {"kind": self.kind, **vars(self)}

    @classmethod
    def _misfit(cls, width: int) -> ValueError:
        return ValueError(f"task={cls.kind!r} does not fit a head with {width} outputs. Change `task` or `head`.")
