"""What ``adapt_model`` returns."""

import os
from collections.abc import Sequence

from torch import Tensor, nn

from lightning_ctc.callbacks.adaptation import DomainAdaptation
from lightning_ctc.diagnosis import Diagnosis


class AdaptedModel:
    """The library builds it. Its members other than ``model`` are those of :class:`DomainAdaptation`.

    Attributes:
        model: The adapted copy, of the same class, on the same device and in the same mode as the original.
    """

    def __init__(self, model: nn.Module, callback: DomainAdaptation) -> None:
        self.model, self._callback = model, callback
        self.diagnosis: Diagnosis | None = callback.diagnosis
        self.correction = callback.correction
        self.source_prior, self.target_prior = callback.source_prior, callback.target_prior
        self.target_prior_interval, self.unknown_share = callback.target_prior_interval, callback.unknown_share

    def adjust_logits(self, logits: Tensor) -> Tensor:
        return self._callback.adjust_logits(logits)

    def unknown_score(self, logits: Tensor, features: Tensor | None = None) -> Tensor:
        return self._callback.unknown_score(logits, features)

    def write_report(self, path: str | os.PathLike[str], *, class_names: Sequence[str] | None = None) -> None:
        self._callback.write_report(path, class_names=class_names)
