"""Source validation accuracy under the target's class balance."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_ctc.functional._labels import as_class_logits, as_prior, check_label_shape, memberships
from lightning_ctc.functional._tensors import TINY, normalize


class ImportanceWeightedAccuracy(Metric):
    """``sum_c alpha[c] recall[c]``, over the classes that have validation rows.

    Args:
        prior: Alpha. The attribute may be set again before ``compute``.

    Example:
        >>> ImportanceWeightedAccuracy([0.9, 0.1])(torch.tensor([[1.0, 0.0], [1.0, 0.0]]), torch.tensor([0, 1]))
        tensor(0.9000)
    """

    higher_is_better = True
    full_state_update = False

    correct: Tensor
    rows: Tensor

    def __init__(self, prior: Tensor | Sequence[float]) -> None:
        super().__init__()
        self.prior = as_prior(prior)
        for name in ("correct", "rows"):
            self.add_state(name, torch.zeros(len(self.prior), dtype=torch.float32), dist_reduce_fx="sum")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        """Add held-out source logits and their labels."""
        count = len(self.rows)
        classes = memberships(check_label_shape(labels, len(logits), count), count)
        self.correct += (classes * memberships(as_class_logits(logits).argmax(1), count)).sum(0)
        self.rows += classes.sum(0)

    def compute(self) -> Tensor:
        weights = normalize(as_prior(self.prior).to(self.rows) * (self.rows > 0))
        return (weights * self.correct / self.rows.clamp_min(TINY)).sum()
