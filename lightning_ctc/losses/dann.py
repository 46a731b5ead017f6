"""Domain-adversarial training (Ganin et al. 2016)."""

from torch import nn

from lightning_ctc.losses.adversarial import AdversarialLoss
from lightning_ctc.priors.base import PriorEstimator


class DANN(AdversarialLoss):
    """A discriminator tells the domains apart from the features, which learn to fool it.

    Given a prior, source rows are weighted by ``alpha[y] / p_S[y]``.

    Args:
        discriminator: Maps ``(rows, features)`` to one logit a row. It must not reverse gradients itself.
    """

    _term = "dann"

    def __init__(
        self,
        *,
        weight: float = 1.0,
        discriminator: nn.Module | None = None,
        ramp_steps: int | None = None,
        num_features: int | None = None,
        num_classes: int | None = None,
        estimator: str | PriorEstimator | None = None,
    ) -> None:
        super().__init__(
            weight=weight,
            discriminator=discriminator,
            ramp_steps=ramp_steps,
            num_features=num_features,
            num_classes=num_classes,
            estimator=estimator,
        )
        self._build_if_sized()

    def _build(self, num_features: int, num_classes: int) -> None:
        self._build_discriminator(num_features)
