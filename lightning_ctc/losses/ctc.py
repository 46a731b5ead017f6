"""Conditional transferable components (Gong et al. 2016)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_ctc._checks import check_non_negative
from lightning_ctc.domain import Domain
from lightning_ctc.functional._tensors import scale_gradient
from lightning_ctc.functional._transfer import shift_classes, shift_penalty
from lightning_ctc.losses.cic import CIC
from lightning_ctc.losses.context import Context
from lightning_ctc.priors.base import PriorEstimator


class CTC(CIC):
    """:class:`CIC` after mapping a source row z of class c to ``G[c] * z + H[c]``, with G and H learned.

    They get no gradient from the discrepancy in the first quarter of the run.

    Args:
        scale_penalty: The weight of the mean of ``|G[y] - 1|^2`` over source rows.
        location_penalty: The weight of the mean of ``|H[y]|^2``.
    """

    _term = "ctc"

    def __init__(
        self,
        *,
        weight: float = 10.0,
        joint: bool | None = None,
        components: int | None = None,
        preserve: float = 0.0,
        between_sources: float = 0.0,
        scale_penalty: float = 3e-2,
        location_penalty: float = 2e-3,
        bandwidth: float | Sequence[float] | None = None,
        delay: float = 0.0,
        ramp_steps: int | None = None,
        num_features: int | None = None,
        num_classes: int | None = None,
        estimator: str | PriorEstimator | None = "mmd",
    ) -> None:
        super().__init__(
            weight=weight,
            joint=joint,
            components=components,
            preserve=preserve,
            between_sources=between_sources,
            bandwidth=bandwidth,
            delay=delay,
            ramp_steps=ramp_steps,
            num_features=num_features,
            num_classes=num_classes,
            estimator=estimator,
        )
        check_non_negative(scale_penalty=scale_penalty, location_penalty=location_penalty)
        self.scale_penalty, self.location_penalty = scale_penalty, location_penalty

    @property
    def scale(self) -> Tensor:
        """G, ``(classes, components)``."""
        return 1 + self.stretch

    def compute(self, source: Domain, target: Domain, context: Context) -> dict[str, Tensor]:
        assert context.classes is not None
        penalty = shift_penalty(context.classes, self.scale, self.location, self.scale_penalty, self.location_penalty)
        return {**super().compute(source, target, context), "ctc_shift": penalty}

    def _transform(
        self,
        source: Tensor,
        target: Tensor,
        classes: Tensor,
        basis: Tensor | None,
        gradient_factor: int = 1,
        trains_shift: Tensor | bool = True,
    ) -> tuple[Tensor, Tensor]:
        source, target = super()._transform(source, target, classes, basis, gradient_factor)
        # G and H are functions of the label: trained by the head's loss, they would simply write it into the rows.
        scale, location = (
            scale_gradient(part, gradient_factor * trains_shift)
            for part in (self.scale.to(source), self.location.to(source))
        )
        return shift_classes(source, classes, scale, location), target

    def _has_parameters(self) -> bool:
        return True

    def _build(self, num_features: int, num_classes: int) -> None:
        super()._build(num_features, num_classes)
        # G - 1 is stored, so that weight decay pulls toward no change.
        self.stretch = nn.Parameter(torch.zeros(num_classes, self.components or num_features))
        self.location = nn.Parameter(torch.zeros_like(self.stretch))
