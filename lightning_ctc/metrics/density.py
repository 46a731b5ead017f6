"""Soft neighbourhood density (Saito et al. 2021)."""

from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightning_ctc.functional._labels import as_class_logits
from lightning_ctc.functional._predictions import neighborhood_density
from lightning_ctc.functional._tensors import every_nth, full_precision

MOST_ROWS = 4096


class NeighborhoodDensity(Metric):
    """High when the target's predictions form dense clusters, and highest when they collapse onto one class.

    It is quadratic in the rows, so it reads an even subsample of at most 4,096.
    """

    higher_is_better = True
    full_state_update = False

    logits: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("logits", [], dist_reduce_fx="cat")

    def update(self, logits: Tensor) -> None:
        """Add target logits."""
        self.logits.append(full_precision(as_class_logits(logits.detach())))

    def compute(self) -> Tensor:
        return neighborhood_density(every_nth(dim_zero_cat(self.logits), MOST_ROWS))
