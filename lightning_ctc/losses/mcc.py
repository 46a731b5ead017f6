"""Minimum class confusion (Jin et al. 2020)."""

import torch
from torch import Tensor

from lightning_ctc._checks import check_share
from lightning_ctc.domain import Domain
from lightning_ctc.functional._predictions import class_confusion, class_masses
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.losses.context import Context


class MCC(AdaptationLoss):
    """The confusion between classes in the target's softened predictions. Every class counts alike.

    As in its paper it runs at full strength from the first step, unless ``ramp_steps`` or ``delay`` is given.

    Args:
        temperature: Divides the logits.
        memory: How much of the class-by-class matrix is carried over from earlier batches; 0 is the paper's MCC.
            Without it, a rare class that a batch lacks pulls in rows of other classes.
        delay: The share of the run that passes before a ramp begins.
    """

    _needs_logits = True

    masses: Tensor

    def __init__(
        self,
        *,
        weight: float = 1.0,
        temperature: float = 2.5,
        memory: float = 0.0,
        delay: float = 0.0,
        ramp_steps: int | None = None,
        num_features: int | None = None,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(weight=weight, ramp_steps=ramp_steps, num_features=num_features, num_classes=num_classes)
        if not temperature > 0:
            raise ValueError(f"`temperature` must be positive, but got {temperature!r}.")
        check_share(memory=memory, delay=delay)
        self.temperature, self.memory, self.delay = temperature, memory, delay
        self._ramps = ramp_steps is not None or delay > 0
        self._build_if_sized()

    def compute(self, source: Domain, target: Domain, context: Context) -> dict[str, Tensor]:
        assert target.logits is not None
        if context.multilabel:
            raise ValueError(
                "MCC has no meaning for a multi-label task: it would count labels that rightly go together as"
                " confused. Use the default recipe, or CIC, CTC, CDAN, DANN, MMD or NeighborAgreement."
            )
        masses = class_masses(target.logits, self.temperature)
        if self.memory:
            batch = masses.detach()
            running = batch.lerp(self.masses, self.memory).where(self.masses.any(), batch)
            if self.training:
                self.masses = running.where(running.isfinite().all(), self.masses)
            # The value is the running matrix's; the gradient is as if this batch were all of it.
            masses = running + (masses - batch)
        return {"mcc": class_confusion(masses)}

    def _build(self, num_features: int, num_classes: int) -> None:
        self.register_buffer("masses", torch.zeros(2, num_classes))
