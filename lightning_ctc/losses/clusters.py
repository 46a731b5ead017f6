"""Agreement with the target's own clusters. It is not public, and is kept for checkpoints of format 2."""

from typing import Any

import torch
from torch import Tensor

from lightning_ctc.domain import Domain
from lightning_ctc.functional._clusters import cluster_head
from lightning_ctc.functional._tensors import every_nth
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.losses.context import Context

MEMORY = 512
REFIT_PERIOD = 10


class ClusterAgreement(AdaptationLoss):
    """The cross-entropy from a Gaussian mixture of the latest target features to the model's predictions.

    The mixture has the target's own means and spread, so it moves boundaries that the source put in the wrong place.
    """

    _ramps = True
    _needs_logits = True

    rows: Tensor
    shares: Tensor
    coefficients: Tensor
    intercepts: Tensor

    def __init__(self, *, weight: float = 0.3, delay: float = 0.4) -> None:
        super().__init__(weight=weight)
        self.delay = delay
        # The host's copy of `calls`, which can be read without waiting for a GPU.
        self._calls = 0

    def compute(self, source: Domain, target: Domain, context: Context) -> dict[str, Tensor]:
        assert target.logits is not None
        features, logs = target.features.detach(), target.logits.log_softmax(1)
        healthy = (features.sum() + logs.detach().exp().sum()).isfinite()
        self.rows, self.shares = (
            torch.cat([every_nth(new, MEMORY), kept])[:MEMORY].where(healthy, kept)
            for kept, new in ((self.rows, features), (self.shares, logs.detach().exp()))
        )
        if self._calls % REFIT_PERIOD == 0:
            self.coefficients, self.intercepts = cluster_head(self.rows, self.shares)
        self._calls += 1
        posterior = torch.addmm(self.intercepts, features, self.coefficients).softmax(1)
        return {"clusters": -(posterior * logs.clamp_min(-1e4)).sum(1).mean()}

    def _build(self, num_features: int, num_classes: int) -> None:
        self.register_buffer("rows", torch.zeros(MEMORY, num_features))
        self.register_buffer("shares", torch.zeros(MEMORY, num_classes))
        self.register_buffer("coefficients", torch.zeros(num_features, num_classes))
        self.register_buffer("intercepts", torch.zeros(num_classes))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._calls = int(self.calls)
