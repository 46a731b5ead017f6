"""Estimators of the target's class balance, and correction of a trained model."""

from lightning_ctc.correction.prior import PriorCorrection
from lightning_ctc.priors.base import PriorEstimator
from lightning_ctc.priors.bbse import BBSE
from lightning_ctc.priors.kernel_qp import KernelQP
from lightning_ctc.priors.mlls import MLLS
from lightning_ctc.priors.rlls import RLLS

__all__ = ["BBSE", "MLLS", "RLLS", "KernelQP", "PriorCorrection", "PriorEstimator"]
