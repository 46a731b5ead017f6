"""What ``adapt_model`` and ``for_target`` return."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from lightning_ctc.correction.prior import PriorCorrection
from lightning_ctc.diagnosis import Diagnosis

if TYPE_CHECKING:
    from lightning_ctc.callbacks.adaptation import DomainAdaptation


class AdaptedModel:
    """The library builds it. Its members other than ``model`` are those of :class:`DomainAdaptation`.

    Attributes:
        model: The adapted copy, of the same class, on the same device and in the same mode as the original.
    """

    def __init__(self, model: nn.Module, callback: "DomainAdaptation", fitted: nn.Module | None = None) -> None:
        """``fitted`` is the module around ``model`` that the callback ran on, if that is another."""
        self.model, self._callback, self._fitted = model, callback, model if fitted is None else fitted
        self._read()

    def adjust_logits(self, logits: Tensor) -> Tensor:
        return self._callback.adjust_logits(logits)

    def unknown_score(self, logits: Tensor, features: Tensor | None = None) -> Tensor:
        return self._callback.unknown_score(logits, features)

    def rows_to_label(self, n: int = 20) -> list[int]:
        return self._callback.rows_to_label(n)

    def add_labels(self, labels: Mapping[Any, Any]) -> None:
        self._callback.add_labels(labels, model=self._fitted)
        self._read()

    def write_report(self, path: str | os.PathLike[str], *, class_names: Sequence[str] | None = None) -> None:
        self._callback.write_report(path, class_names=class_names)

    def _read(self) -> None:
        callback = self._callback
        self.diagnosis: Diagnosis | None = callback.diagnosis
        self.correction: PriorCorrection | None = callback.correction
        self.source_prior, self.target_prior = callback.source_prior, callback.target_prior
        self.target_prior_interval, self.unknown_share = callback.target_prior_interval, callback.unknown_share
