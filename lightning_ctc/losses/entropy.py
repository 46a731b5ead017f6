"""Entropy minimisation (Grandvalet and Bengio 2004)."""

import torch.nn.functional as F
from torch import Tensor

from lightning_ctc._checks import check_share
from lightning_ctc.domain import Domain
from lightning_ctc.functional._predictions import entropy
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.losses.context import Context


class Entropy(AdaptationLoss):
    """The mean entropy of the target's predictions. The default recipe uses it for tokens and for several labels.

    With p the softmax of a row's logits:

        entropy = the mean over target rows of -sum_c p[c] log p[c]

    With several labels a row it is the mean of their binary entropies. A label's mean logit then gets no gradient, or
    every label would drift toward absent.

    Grandvalet and Bengio, "Semi-supervised Learning by Entropy Minimization", NeurIPS 2004. The arguments not listed
    here are :class:`AdaptationLoss`'s.

    Args:
        delay: The share of the run that passes before the ramp begins.

    Example:
        >>> import torch
        >>> unsure = Domain(torch.eye(2), logits=torch.zeros(2, 2))
        >>> Entropy(weight=1.0)(unsure, unsure)  # log 2
        tensor(0.6931)
    """

    _ramps = True
    _needs_logits = True

    def __init__(
        self,
        *,
        weight: float = 0.3,
        delay: float = 0.25,
        ramp_steps: int | None = None,
        num_features: int | None = None,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(weight=weight, ramp_steps=ramp_steps, num_features=num_features, num_classes=num_classes)
        check_share(delay=delay)
        self.delay = delay
        self._build_if_sized()

    def compute(self, source: Domain, target: Domain, context: Context) -> dict[str, Tensor]:
        assert target.logits is not None
        if not context.multilabel:
            return {"entropy": entropy(target.logits).mean()}
        # A label's mean logit gets no gradient, or every label would drift toward absent.
        mean = target.logits.mean(0)
        logits = target.logits + (mean.detach() - mean)
        return {"entropy": (F.softplus(logits) - logits * logits.sigmoid()).mean()}
