"""Regularized learning under label shift (Azizzadenesheli et al. 2019)."""

import math
from typing import Any

from torch import Tensor

from lightning_ctc._checks import check_non_negative
from lightning_ctc.functional._label_shift import match_predictions_sparsely
from lightning_ctc.priors.base import PriorEstimator


class RLLS(PriorEstimator):
    """``prior="rlls"``: BBSE with a penalty on moving away from the source prior.

    It minimises ``|C' alpha - q| + rho |alpha / p_S - 1|``, for the source's confusion matrix C and the
    target's predicted shares q.
    Azizzadenesheli et al., "Regularized Learning for Domain Adaptation under Label Shifts", ICLR 2019.

    Args:
        strength: ``rho = strength * sqrt(2 log(40 classes) / source rows)``, a multiple of a 95% bound on C's error.
    """

    def __init__(self, *, strength: float = 0.03, num_classes: int | None = None, decay: float | None = None) -> None:
        super().__init__(num_classes=num_classes, decay=decay)
        check_non_negative(strength=strength)
        self.strength = strength

    def _solve(self) -> Tensor:
        penalty = self.strength * (2 * math.log(40 * len(self.class_rows)) / self.class_rows.sum()).sqrt()
        return match_predictions_sparsely(*self._means(), self._source_prior(), penalty)

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"strength": self.strength}
