"""Minimum class confusion (Jin et al. 2020)."""

from torch import Tensor

from lightning_ctc.domain import Domain
from lightning_ctc.functional._predictions import class_confusion
from lightning_ctc.losses.base import AdaptationLoss, Context


class MCC(AdaptationLoss):
    """The confusion between classes in the target's softened predictions. Every class counts alike.

    As in its paper it runs at full strength from the first step, unless ``ramp_steps`` is given.

    Args:
        temperature: Divides the logits.
    """

    _needs_logits = True

    def __init__(
        self,
        *,
        weight: float = 1.0,
        temperature: float = 2.5,
        ramp_steps: int | None = None,
        num_features: int | None = None,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(weight=weight, ramp_steps=ramp_steps, num_features=num_features, num_classes=num_classes)
        if not temperature > 0:
            raise ValueError(f"`temperature` must be positive, but got {temperature!r}.")
        self.temperature = temperature
        self._ramps = ramp_steps is not None
        self._build_if_sized()

    def compute(self, source: Domain, target: Domain, context: Context) -> dict[str, Tensor]:
        assert target.logits is not None
        return {"mcc": class_confusion(target.logits, self.temperature)}
