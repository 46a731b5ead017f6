"""One domain's batch."""

from typing import NamedTuple

from torch import Tensor


class Domain(NamedTuple):
    """What a model made of one domain's batch.

    Attributes:
        features: ``(rows, features)``, usually the input of the final classifier.
        logits: ``(rows, classes)``; for a binary head, ``(rows,)`` or ``(rows, 1)``.
        labels: Class indices ``(rows,)``, where -100 marks a row to ignore, or probabilities ``(rows, classes)``.
            The target's labels are never read.
    """

    features: Tensor
    logits: Tensor | None = None
    labels: Tensor | None = None
