"""Black-box shift estimation (Lipton et al. 2018)."""

from torch import Tensor

from lightning_ctc.functional._label_shift import match_predictions
from lightning_ctc.priors.base import PriorEstimator


class BBSE(PriorEstimator):
    """``prior="bbse"``: the shares that, through the source's confusion matrix, best explain the target's predictions.

    It reads only each row's top class, so calibration does not matter.
    Lipton et al., "Detecting and Correcting for Label Shift with Black Box Predictors", ICML 2018.

    Example:
        >>> import torch
        >>> from lightning_ctc import Domain
        >>> logits = torch.eye(2)
        >>> estimator = BBSE()
        >>> estimator.update(Domain(logits, logits, torch.arange(2)), Domain(*[logits[[0, 0, 0, 1]]] * 2))
        >>> estimator.compute()
        tensor([0.7500, 0.2500])
    """

    def _solve(self) -> Tensor:
        # The ridge only breaks ties, in favour of the source prior.
        return match_predictions(*self._means(), self._source_prior(), 1e-6 / len(self.class_rows) ** 2)
