"""Domain adaptation for PyTorch Lightning that allows for a change in class balance."""

from lightning_ctc import functional, metrics, priors
from lightning_ctc.callbacks.adaptation import DomainAdaptation
from lightning_ctc.callbacks.adapted import AdaptedModel
from lightning_ctc.callbacks.loss_monitor import LossMonitor
from lightning_ctc.comparison import Comparison, compare
from lightning_ctc.correction.prior import PriorCorrection
from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.domain import Domain
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.losses.cdan import CDAN
from lightning_ctc.losses.cic import CIC
from lightning_ctc.losses.clusters import ClusterAgreement
from lightning_ctc.losses.context import Context
from lightning_ctc.losses.ctc import CTC
from lightning_ctc.losses.dann import DANN
from lightning_ctc.losses.discriminator import Discriminator
from lightning_ctc.losses.entropy import Entropy
from lightning_ctc.losses.mcc import MCC
from lightning_ctc.losses.mmd import MMD
from lightning_ctc.losses.multilinear import RandomizedMultilinearMap
from lightning_ctc.losses.neighbors import NeighborAgreement
from lightning_ctc.reporting.monitoring import PriorMonitor
from lightning_ctc.trained.adapting import adapt_model

__version__ = "0.1.0"

__all__ = [
    "CDAN",
    "CIC",
    "CTC",
    "DANN",
    "MCC",
    "MMD",
    "AdaptationLoss",
    "AdaptedModel",
    "ClusterAgreement",
    "Comparison",
    "Context",
    "Diagnosis",
    "Discriminator",
    "Domain",
    "DomainAdaptation",
    "Entropy",
    "LossMonitor",
    "NeighborAgreement",
    "PriorCorrection",
    "PriorMonitor",
    "RandomizedMultilinearMap",
    "adapt_model",
    "compare",
    "functional",
    "metrics",
    "priors",
]
