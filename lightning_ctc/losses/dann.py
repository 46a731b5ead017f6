"""Domain-adversarial training (Ganin et al. 2016)."""

from torch import nn

from lightning_ctc.losses.adversarial import AdversarialLoss
from lightning_ctc.priors.base import PriorEstimator


class DANN(AdversarialLoss):
    """Domain-adversarial training: a discriminator D tells the domains apart, and the features f learn to fool it.

    Each domain has half of the weight, and D gives the probability that a row is from the source:

        dann = -(sum_source w log D(f) + sum_target w log(1 - D(f))) / 2
        w    = alpha[y] / p_S[y] on the source and 1 on the target, scaled to sum to 1 in each

    D descends this loss, and the features get its gradient times minus the ramp. Alpha is the target's prior and p_S
    the source's; without a prior all rows weigh the same, as in the paper. A known prior counts in full. An estimate is
    mixed with p_S, because early weights confirm early mistakes: its part is 0.9 times the run's progress.
    ``terms["dann_accuracy"]`` is D's accuracy, which is near 0.5 when the domains are aligned.

    Ganin et al., "Domain-Adversarial Training of Neural Networks", JMLR 2016. The arguments not listed here are
    :class:`AdaptationLoss`'s.

    Args:
        discriminator: Maps ``(rows, features)`` to one logit a row. It must not reverse gradients itself. The default
            is a :class:`Discriminator` that is 256 wide, or as wide as that of a checkpoint that is loaded.

    Example:
        No discriminator does better than chance on equal domains.

        >>> import math, torch
        >>> from lightning_ctc import Domain
        >>> rows = Domain(torch.randn(6, 8))
        >>> DANN(num_features=8, num_classes=2)(rows, rows).item() >= math.log(2)
        True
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
