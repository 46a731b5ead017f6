"""Minimum class confusion (Jin et al. 2020)."""

import torch
from torch import Tensor

from lightning_ctc._checks import check_share
from lightning_ctc.domain import Domain
from lightning_ctc.functional._predictions import class_confusion, class_masses
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.losses.context import Context


class MCC(AdaptationLoss):
    """Minimum class confusion: sharpens the target's predictions, with every class counting alike.

    With H the entropy, which is detached:

        p   = softmax(logits / temperature)
        C   = the sum over target rows of (1 + exp(-H(p))) p p'
        mcc = 1 - the mean over classes of C[c, c] / sum_j C[c, j]

    A class that a batch lacks pulls in the nearest rows of other classes. ``memory`` stops that for a rare class, but
    not for one that the whole target lacks. The same pull frees a class that a neighbour has swallowed, so it is kept.
    As in its paper the loss runs at full strength from the first step, unless ``ramp_steps`` or ``delay`` is given.

    Jin et al., "Minimum Class Confusion for Versatile Domain Adaptation", ECCV 2020. The arguments not listed here are
    :class:`AdaptationLoss`'s.

    Args:
        temperature: Divides the logits.
        memory: Makes C a running average with this decay, so that an absent class keeps the purity that it had. The
            paper's MCC has 0.
        delay: The share of the run that passes before a ramp begins.

    Example:
        >>> rows = torch.eye(2)
        >>> [MCC()(Domain(rows, rows), Domain(rows, scale * rows)).item() for scale in (0, 100)]  # Unsure, then sure.
        [0.5, 0.0]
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
