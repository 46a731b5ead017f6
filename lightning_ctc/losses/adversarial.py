"""What DANN and CDAN share: a domain discriminator behind a gradient reversal."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_ctc._isolation import evaluating
from lightning_ctc.domain import Domain
from lightning_ctc.functional._tensors import normalize, scale_gradient
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.losses.context import Context
from lightning_ctc.losses.discriminator import Discriminator
from lightning_ctc.priors.base import PriorEstimator


class AdversarialLoss(AdaptationLoss):
    """Binary cross-entropy of "this row is from the source", each domain having half of the weight.

    The discriminator descends it at full strength. The features get its gradient times minus the ramp.
    """

    _term: ClassVar[str]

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
            ramp_steps=ramp_steps,
            num_features=num_features,
            num_classes=num_classes,
            estimator=estimator,
        )
        if discriminator is not None and not isinstance(discriminator, nn.Module):
            raise TypeError(f"`discriminator` must be an nn.Module, but got {type(discriminator).__name__}.")
        if discriminator is not None and isinstance([*discriminator.modules()][-1], nn.Sigmoid | nn.Softmax):
            raise ValueError("`discriminator` must return logits. Remove its final Sigmoid or Softmax.")
        self.discriminator = discriminator

    def compute(self, source: Domain, target: Domain, context: Context) -> dict[str, Tensor]:
        features = scale_gradient(torch.cat([source.features, target.features]), -self._ramp(context))
        inputs, weights = self._condition(features, source, target, context)
        n = len(source.features)
        weights = torch.cat([normalize(weights[:n]), normalize(weights[n:])]) / 2
        logits = self._discriminate(inputs, weights)
        margins = torch.cat([logits[:n], -logits[n:]])
        self._readings[f"{self._term}_accuracy"] = (weights * (margins > 0)).sum()
        return {self._term: (weights * F.softplus(-margins)).sum()}

    def _ramp(self, context: Context) -> Tensor:
        return context.ramp

    def _condition(self, features: Tensor, source: Domain, target: Domain, context: Context) -> tuple[Tensor, Tensor]:
        """The discriminator's input, and a weight for each row."""
        return features, padded_weights(context.source_weights(), features)

    def _discriminate(self, inputs: Tensor, weights: Tensor | None = None) -> Tensor:
        assert self.discriminator is not None
        is_ours = isinstance(self.discriminator, Discriminator)
        logits = self.discriminator(inputs, weights) if is_ours else self.discriminator(inputs)
        if logits.shape not in ((len(inputs),), (len(inputs), 1)):
            raise ValueError(
                f"`discriminator` must return one logit a row, but gave {tuple(logits.shape)} for {len(inputs)} rows."
            )
        return logits.flatten()

    def _has_parameters(self) -> bool:
        return self.discriminator is None

    def _build_discriminator(self, width: int, hidden_units: int = 256) -> None:
        if self.discriminator is None:
            self.discriminator = Discriminator(width, hidden_units=hidden_units)
            self.discriminator.register_load_state_dict_pre_hook(_take_stored_width)
            return
        # A trial run checks the width now, and makes lazy layers create their parameters.
        example = next(self.discriminator.parameters(), torch.zeros(()))
        try:
            with evaluating(self.discriminator):
                self._discriminate(example.new_zeros(2, width))
        except RuntimeError as error:
            raise ValueError(f"`discriminator` must accept rows of width {width}, but it failed: {error}") from error


def padded_weights(source_weights: Tensor | None, rows: Tensor) -> Tensor:
    """For the rows of both domains: 1, except for any source weights."""
    own = rows.new_empty(0) if source_weights is None else source_weights
    return F.pad(own, (0, len(rows) - len(own)), value=1.0)


def _take_stored_width(discriminator: Discriminator, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A checkpoint's default discriminator may be wider than today's. Optimizers keep the same parameter objects."""
    gains = state_dict.get(prefix + "gains")
    if gains is None or gains.shape == discriminator.gains.shape:
        return
    with torch.device("meta"):
        stored = Discriminator(discriminator.in_features, hidden_units=gains.shape[1])
    for parameter, like in zip(discriminator.parameters(), stored.parameters(), strict=True):
        parameter.data, parameter.grad = parameter.new_zeros(like.shape), None
