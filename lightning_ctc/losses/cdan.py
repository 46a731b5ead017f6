"""Conditional adversarial domain adaptation (Long et al. 2018)."""

import torch
from torch import Tensor, nn

from lightning_ctc._checks import check_choice, check_count, check_share
from lightning_ctc.domain import Domain
from lightning_ctc.functional._prior import row_weights
from lightning_ctc.losses.adversarial import AdversarialLoss, padded_weights
from lightning_ctc.losses.context import (
    Context,
    certainty,
    has_cic,
    ignores_balance,
    probabilities,
    ramp_after,
    row_mass,
    target_classes,
)
from lightning_ctc.losses.multilinear import DISTRIBUTIONS, RandomizedMultilinearMap
from lightning_ctc.priors.base import PriorEstimator

#: ``mapping="auto"`` is exact up to this many features x classes.
WIDEST_EXACT_MAP = 4096
#: Beside CIC or CTC, the features get the discriminator's gradient after this share of the run.
DELAY_BESIDE_CIC = 0.25


class CDAN(AdversarialLoss):
    """Conditional adversarial adaptation: :class:`DANN` on the product of the features f and the detached softmax g.

    The discriminator D reads ``T(f, g)``, so it can tell the domains apart class by class:

        cdan    = -(sum_source w log D(T) + sum_target w log(1 - D(T))) / 2
        T(f, g) = the flattened outer product, or (R_f f) * (R_g g) / sqrt(d) for random R
        w       = a class weight times 1 + exp(-H(g)), scaled to sum to 1 in each domain

    H is the entropy. With a known prior alpha, a source row's class weight is ``alpha[y] / p_S[y]``. Otherwise it is
    the target batch's mean prediction of y, taken as in :class:`CIC`'s joint form, over y's share of the source batch.
    A target row then counts as far as the source's batch holds its predicted class.

    Long et al., "Conditional Adversarial Domain Adaptation", NeurIPS 2018. The arguments not listed here are
    :class:`AdaptationLoss`'s.

    Args:
        mapping: ``"exact"`` is the outer product, class by class; ``"random"`` is a
            :class:`RandomizedMultilinearMap`; ``"auto"`` is exact up to 4,096 features x classes.
        distribution: Of the random map's matrices: ``"uniform"``, ``"gaussian"`` or ``"bernoulli"``.
        random_features: The random map's width, d.
        entropy: Whether w has the factor ``1 + exp(-H(g))``, which is detached.
        balance: Whether w has class weights. Without them, or under the callback's ``prior=None``, this is the
            paper's CDAN.
        delay: The share of the run before the features get D's gradient; D itself learns from the start. An early
            adversary locks in the model's first mistakes, so by default it leaves the first quarter to a CIC or CTC
            among the callback's losses. Without one, or as the paper's CDAN, it does not wait.
        discriminator: Maps ``T(f, g)`` to one logit a row. It must not reverse gradients itself. The default is a
            :class:`Discriminator` as wide as the features, from 64 up to 256, or as that of a loaded checkpoint.

    Example:
        With the target's prior, a change of balance alone leaves the discriminator at chance.

        >>> rows = 9 * torch.eye(2)
        >>> source, target = Domain(rows, rows, torch.arange(2)), Domain(rows[[0, 0, 0, 1]], rows[[0, 0, 0, 1]])
        >>> loss = CDAN(num_features=2, num_classes=2)
        >>> _ = loss(source, target, prior=[0.75, 0.25])
        >>> loss.terms["cdan_accuracy"]
        tensor(0.5000)
    """

    _term = "cdan"
    _needs_logits = True

    def __init__(
        self,
        *,
        weight: float = 1.0,
        mapping: str = "auto",
        distribution: str = "uniform",
        random_features: int = 1024,
        entropy: bool = True,
        balance: bool = True,
        delay: float | None = None,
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
        check_choice("balance", balance, (True, False))
        check_count(random_features=random_features)
        check_share(delay=delay or 0.0)
        self.mapping, self.distribution, self.delay = mapping, distribution, delay
        self.random_features, self.entropy, self.balance = random_features, entropy, balance
        self.map: RandomizedMultilinearMap | None = None
        self._build_if_sized()

    def _ramp(self, context: Context) -> Tensor:
        waits = self.delay is None and has_cic(context) and self.balance and not ignores_balance(context)
        return ramp_after(DELAY_BESIDE_CIC if waits else self.delay, context)

    def _condition(self, features: Tensor, source: Domain, target: Domain, context: Context) -> tuple[Tensor, Tensor]:
        if source.logits is None or target.logits is None:
            raise ValueError("CDAN needs both domains' logits: pass `Domain(features, logits)`.")
        logits = torch.cat([source.logits, target.logits]).detach()
        shares = probabilities(logits, context)
        joint = (shares[:, :, None] * features[:, None]).flatten(1) if self.map is None else self.map(features, shares)
        weights = self._class_weights(features, target.logits, context)
        return joint, weights * certainty(logits, context) if self.entropy else weights

    def _class_weights(self, rows: Tensor, target_logits: Tensor, context: Context) -> Tensor:
        if context.classes is None or not self.balance or ignores_balance(context):
            return padded_weights(None if context.classes is None else row_mass(context), rows)
        if context.prior_is_known or context.multilabel:
            return padded_weights(context.source_weights(), rows)
        # A running estimate would lag behind the predictions, and the discriminator would win by the difference.
        predicted, counts = target_classes(target_logits, context), context.classes.sum(0)
        return torch.cat([row_weights(context.classes, predicted.mean(0)), predicted @ counts.sign()])

    def _build(self, num_features: int, num_classes: int) -> None:
        width = num_features * num_classes
        if self.mapping == "random" or (self.mapping == "auto" and width > WIDEST_EXACT_MAP):
            width = self.random_features
            self.map = RandomizedMultilinearMap([num_features, num_classes], width, distribution=self.distribution)
        # On narrow features a wider discriminator is slower, and adapts worse.
        self._build_discriminator(width, hidden_units=min(max(num_features, 64), 256))
