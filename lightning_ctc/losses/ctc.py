"""Conditional transferable components (Gong et al. 2016)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_ctc._checks import check_non_negative
from lightning_ctc.domain import Domain
from lightning_ctc.functional._tensors import scale_gradient
from lightning_ctc.functional._transfer import class_gaps, shift_classes, shift_penalty
from lightning_ctc.losses.cic import CIC, SHIFT_DELAY
from lightning_ctc.losses.context import Context, unweighted_classes
from lightning_ctc.priors.base import PriorEstimator


class CTC(CIC):
    """Conditional transferable components: :class:`CIC` after a learned scale and shift of each source class.

    A source row z of class c is compared with the target as ``G[c] * z + H[c]``:

        ctc       = CIC's loss, in either form, on those rows
        ctc_shift = the mean over source rows of
                    scale_penalty |G[y] - 1|^2 + location_penalty |H[y]|^2

    G and H get no gradient from ``ctc`` in the first quarter of the run, so they take up only the shift that the
    backbone cannot remove. CIC's term for the head, here ``ctc_head``, applies without a projection too. G and H are
    detached in it: they are functions of the label, and would leak it.

    A short fine-tuning run ends before gradients have moved the backbone or H far. So after that quarter, the joint
    form's ``ctc_head`` moves each source class the rest of the way, to the mean of the batch's target rows weighted by
    ``g[c]``. Outside the callback, pass ``head=`` for that. It follows the predictions: a class that has moved halfway
    to another can end under the other's name.

    Unlike the paper's, G and H are selected by one-hot rows without the factor ``n / n_c``, so G = 1 is the identity.
    W is on the Stiefel manifold rather than the Grassmann, since a scale for each dimension is not rotation invariant.

    Gong et al., "Domain Adaptation with Conditional Transferable Components", ICML 2016. The arguments not listed here
    are :class:`CIC`'s.

    Args:
        scale_penalty: Pulls G, which is ``scale``, toward 1.
        location_penalty: Pulls H, which is ``location``, toward 0.

    Example:
        Class 1 has moved by 2. Once H says so, only the penalty is left: 0.002 times 4, on half of the rows.

        >>> loss = CTC(weight=1.0, num_features=1, num_classes=2)
        >>> loss.location.data[1] = 2.0
        >>> source = Domain(torch.tensor([[0.0], [9.0]]), labels=torch.tensor([0, 1]))
        >>> round(loss(source, Domain(torch.tensor([[0.0], [11.0]])), prior=[0.5, 0.5]).item(), 4)
        0.004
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

    def _for_head(self, rows: Tensor, target_rows: Tensor, predicted: Tensor, context: Context) -> Tensor:
        assert context.classes is not None
        gaps = class_gaps(rows.detach(), context.classes, target_rows.detach(), predicted)
        return rows + unweighted_classes(context) @ ((context.progress >= SHIFT_DELAY) * gaps)

    def _has_parameters(self) -> bool:
        return True

    def _build(self, num_features: int, num_classes: int) -> None:
        super()._build(num_features, num_classes)
        # G - 1 is stored, so that weight decay pulls toward no change.
        self.stretch = nn.Parameter(torch.zeros(num_classes, self.components or num_features))
        self.location = nn.Parameter(torch.zeros_like(self.stretch))
