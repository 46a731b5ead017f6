"""Conditional adversarial domain adaptation (Long et al. 2018)."""

import torch
from torch import Tensor, nn

from lightning_ctc._checks import check_choice, check_count
from lightning_ctc.domain import Domain
from lightning_ctc.losses.adversarial import AdversarialLoss
from lightning_ctc.losses.context import Context, certainty, probabilities
from lightning_ctc.losses.multilinear import DISTRIBUTIONS, RandomizedMultilinearMap
from lightning_ctc.priors.base import PriorEstimator

#: ``mapping="auto"`` is exact up to this many features x classes.
WIDEST_EXACT_MAP = 4096


class CDAN(AdversarialLoss):
    """:class:`DANN` on ``T(f, g)``, the product of the features f and the detached softmax g.

    Args:
        mapping: ``"exact"`` is the flattened outer product, class by class; ``"random"`` is a
            :class:`RandomizedMultilinearMap`; ``"auto"`` is exact up to 4,096 features x classes.
        distribution: Of the random map's matrices: ``"uniform"``, ``"gaussian"`` or ``"bernoulli"``.
        random_features: The random map's width.
        entropy: Weight each row by ``1 + exp(-H(g))``, detached.
        discriminator: Maps ``T(f, g)`` to one logit a row. It must not reverse gradients itself.

    Example:
        >>> loss = CDAN(num_features=8, num_classes=3)
        >>> source = Domain(torch.randn(6, 8), torch.randn(6, 3), torch.arange(6) % 3)
        >>> _ = loss(source, Domain(torch.randn(4, 8), torch.randn(4, 3)), prior=[0.6, 0.3, 0.1])
        >>> sorted(loss.terms)
        ['cdan', 'cdan_accuracy']
    """

    _term = "cdan"
    _needs_logits = True
    # Weights from an early estimate would excuse a class that another has swallowed, which CDAN can otherwise free.
    _trust_power = 8

    def __init__(
        self,
        *,
        weight: float = 1.0,
        mapping: str = "auto",
        distribution: str = "uniform",
        random_features: int = 1024,
        entropy: bool = True,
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
        check_choice("mapping", mapping, ("auto", "exact", "random"))
        check_choice("distribution", distribution, DISTRIBUTIONS)
        check_choice("entropy", entropy, (True, False))
        check_count(random_features=random_features)
        self.mapping, self.distribution = mapping, distribution
        self.random_features, self.entropy = random_features, entropy
        self.map: RandomizedMultilinearMap | None = None
        self._build_if_sized()

    def _condition(self, features: Tensor, source: Domain, target: Domain, context: Context) -> tuple[Tensor, Tensor]:
        if source.logits is None or target.logits is None:
            raise ValueError("CDAN needs both domains' logits: pass `Domain(features, logits)`.")
        logits = torch.cat([source.logits, target.logits]).detach()
        shares = probabilities(logits, context)
        joint = (shares[:, :, None] * features[:, None]).flatten(1) if self.map is None else self.map(features, shares)
        return joint, certainty(logits, context) if self.entropy else features.new_ones(len(features))

    def _build(self, num_features: int, num_classes: int) -> None:
        width = num_features * num_classes
        if self.mapping == "random" or (self.mapping == "auto" and width > WIDEST_EXACT_MAP):
            width = self.random_features
            self.map = RandomizedMultilinearMap([num_features, num_classes], width, distribution=self.distribution)
        # On narrow features a wider discriminator is slower, and adapts worse.
        self._build_discriminator(width, hidden_units=min(max(num_features, 64), 256))
