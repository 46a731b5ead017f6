"""Agreement with the target's own clusters."""

from typing import Any

import torch
from torch import Tensor

from lightning_ctc._checks import check_count, check_share
from lightning_ctc.domain import Domain
from lightning_ctc.functional._clusters import cluster_head
from lightning_ctc.functional._tensors import remembered
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.losses.context import Context


class ClusterAgreement(AdaptationLoss):
    """Asks the model's predictions p to follow a Gaussian mixture of the latest target features.

    Three rounds of EM, started from p, fit a Gaussian to each class, with one shared, shrunk covariance:

        clusters = the mean over target rows of -sum_c q[c] log p[c]
        q        = the mixture's posterior for the row, detached

    The mixture has the target's own means and spread, so it moves boundaries that the source put in the wrong place.
    It needs a model that has learned: started early, it fixes the wrong clusters in place.

    This form is the library's own. It is kin to the pseudo-labels from centroids of Liang et al., "Do We Really Need to
    Access the Source Data? Source Hypothesis Transfer for Unsupervised Domain Adaptation", ICML 2020. The arguments not
    listed here are :class:`AdaptationLoss`'s.

    Args:
        memory: How many of the latest target rows the mixture is fitted to.
        refit_steps: It is fitted again after this many training calls.
        delay: The share of the run that passes before the ramp begins.

    Example:
        The third row lies in class 0's cluster and is predicted as class 1, so its logit for class 0 is pulled up.

        >>> rows = torch.tensor([[0.0], [0.0], [0.0], [9.0], [9.0], [9.0]])
        >>> logits = (3 * torch.eye(2)[[0, 0, 1, 1, 1, 1]]).requires_grad_()
        >>> ClusterAgreement()(Domain(rows, logits), Domain(rows, logits)).backward()
        >>> logits.grad[:, 0].argmin()
        tensor(2)
    """

    _ramps = True
    _needs_logits = True

    rows: Tensor
    probabilities: Tensor
    coefficients: Tensor
    intercepts: Tensor

    def __init__(
        self,
        *,
        weight: float = 0.3,
        memory: int = 512,
        refit_steps: int = 25,
        delay: float = 0.4,
        ramp_steps: int | None = None,
        num_features: int | None = None,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(weight=weight, ramp_steps=ramp_steps, num_features=num_features, num_classes=num_classes)
        check_count(memory=memory, refit_steps=refit_steps)
        check_share(delay=delay)
        self.memory, self.refit_steps, self.delay = memory, refit_steps, delay
        # The host's copy of `calls`, which can be read without waiting for a GPU.
        self._calls = 0
        self._build_if_sized()

    def compute(self, source: Domain, target: Domain, context: Context) -> dict[str, Tensor]:
        assert target.logits is not None
        if context.multilabel:
            raise ValueError("ClusterAgreement needs one class a row. In a multi-label task, use NeighborAgreement.")
        features, logs = target.features.detach(), target.logits.log_softmax(1)
        if self.training:
            self._remember(features, logs.detach().exp())
        posterior = torch.addmm(self.intercepts, features, self.coefficients).softmax(1)
        return {"clusters": -(posterior * logs.clamp_min(-1e4)).sum(1).mean()}

    def _remember(self, features: Tensor, probabilities: Tensor) -> None:
        rows, probabilities = remembered((self.rows, features), (self.probabilities, probabilities))
        self._put(rows=rows, probabilities=probabilities)
        # A compiled graph cannot count on the host, so it fits on every call.
        if torch.compiler.is_compiling() or self._count_call() % self.refit_steps == 0:
            self.coefficients, self.intercepts = cluster_head(rows, probabilities)

    def _count_call(self) -> int:
        self._put(_calls=self._calls + 1)
        return self._calls - 1

    def _build(self, num_features: int, num_classes: int) -> None:
        self.register_buffer("rows", torch.zeros(self.memory, num_features))
        self.register_buffer("probabilities", torch.zeros(self.memory, num_classes))
        self.register_buffer("coefficients", torch.zeros(num_features, num_classes))
        self.register_buffer("intercepts", torch.zeros(num_classes))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._calls = int(self.calls)
