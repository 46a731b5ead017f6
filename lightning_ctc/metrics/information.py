"""Information maximisation."""

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_ctc.functional._labels import as_class_logits
from lightning_ctc.functional._predictions import entropy, information
from lightning_ctc.functional._tensors import full_precision


class InformationMaximization(Metric):
    """``H(mean p) - mean H(p)`` on the target: high when predictions are confident and spread over the classes.

    Example:
        >>> InformationMaximization()(100 * torch.eye(2))  # log 2
        tensor(0.6931)
    """

    higher_is_better = True
    full_state_update = True

    shares: Tensor
    entropy: Tensor
    rows: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("shares", "entropy", "rows"):
            self.add_state(name, torch.zeros((), dtype=torch.float32), dist_reduce_fx="sum")

    def update(self, logits: Tensor) -> None:
        """Add target logits."""
        logits = full_precision(as_class_logits(logits.detach()))
        self.shares = self.shares + logits.softmax(1).sum(0)
        self.entropy = self.entropy + entropy(logits).sum()
        self.rows = self.rows + len(logits)

    def compute(self) -> Tensor:
        return information(self.shares / self.rows, self.entropy / self.rows)
