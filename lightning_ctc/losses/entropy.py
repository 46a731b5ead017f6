"""The default recipe's loss for tokens and for several labels. It is not public."""

import torch.nn.functional as F
from torch import Tensor

from lightning_ctc.domain import Domain
from lightning_ctc.functional._predictions import entropy
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.losses.context import Context


class Entropy(AdaptationLoss):
    """The mean entropy of the target's predictions."""

    _ramps = True
    _needs_logits = True

    def __init__(self, *, weight: float = 0.3, delay: float = 0.25) -> None:
        super().__init__(weight=weight)
        self.delay = delay

    def compute(self, source: Domain, target: Domain, context: Context) -> dict[str, Tensor]:
        assert target.logits is not None
        if not context.multilabel:
            return {"entropy": entropy(target.logits).mean()}
        # A label's mean logit gets no gradient, or every label would drift toward absent.
        mean = target.logits.mean(0)
        logits = target.logits + (mean.detach() - mean)
        return {"entropy": (F.softplus(logits) - logits * logits.sigmoid()).mean()}
