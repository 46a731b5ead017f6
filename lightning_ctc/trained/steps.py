"""The training step that a plain ``nn.Module`` lacks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_ctc._batches import PASS_FORWARD, call_on_inputs, describe, find_labels, logits_in
from lightning_ctc.functional._labels import IGNORED, are_probabilities
from lightning_ctc.tasks.grids import VOID


@dataclass(frozen=True)
class Steps:
    """``adapt_model``'s arguments of these names."""

    task: str
    forward: Callable[[Any, Any], Any] | None
    labels: Callable[[Any], Tensor] | None
    loss: Callable[[Tensor, Tensor], Tensor] | None
    #: Whether the model ends in a softmax.
    gives_probabilities: bool = False

    def for_outputs(self, outputs: Tensor) -> "Steps":
        """For a model that gave those."""
        return (
            replace(self, gives_probabilities=True)
            if self.task != "regression" and are_probabilities(outputs)
            else self
        )

    def logits(self, model: nn.Module, batch: Any) -> Tensor:
        output = (self.forward or call_on_inputs)(model, batch)
        logits = logits_in(output[0] if isinstance(output, tuple | list) else output)
        if not logits.ndim:
            raise TypeError(f"The model returned one number, not logits. {PASS_FORWARD}")
        return logits.clamp_min(1e-30).log() if self.gives_probabilities else logits

    def on_labelled(self, model: nn.Module, batch: Any) -> Tensor:
        labels = (self.labels or find_labels)(batch)
        if labels is None:
            raise ValueError(
                f"No labels were found in a labelled batch, which holds {describe(batch)}. Pass `labels=lambda batch:"
                " ...`, or leave `source` out."
            )
        return (self.loss or self._usual_loss)(self.logits(model, batch), labels)

    def on_stand_in(self, model: nn.Module, batch: Any, unknown: Tensor) -> Tensor:
        """Zero, by a loss call that shows where the head is. ``unknown`` holds one -100 a sample."""
        logits = self.logits(model, batch)
        labels = unknown.view(-1, *[1] * (logits.ndim - 1)).expand_as(logits) * self.has_sigmoid(logits)
        return 0 * F.binary_cross_entropy_with_logits(logits, labels.to(logits))

    def has_sigmoid(self, logits: Tensor) -> bool:
        return self.task == "multilabel" or logits.ndim == 1 or 1 in logits.shape[1:3]

    def _usual_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.task == "regression":
            return F.mse_loss(logits.flatten(), labels.flatten().to(logits))
        if logits.ndim > 3 and logits.shape[2:] != (size := labels.shape[2 - logits.ndim :]):
            logits = F.interpolate(logits, size, mode="bilinear" if logits.ndim == 4 else "trilinear")
        if self.has_sigmoid(logits):
            labels = labels.reshape(logits.shape).to(logits)
            known = ((labels >= 0) & (labels != VOID)).to(logits)
            return F.binary_cross_entropy_with_logits(logits, labels, known)
        if logits.ndim == 3 and labels.shape == logits.shape[:2]:
            logits = logits.mT
        if labels.shape != logits.shape:
            labels = labels.reshape(len(logits), *logits.shape[2:])
            labels = labels if labels.is_floating_point() and logits.ndim == 2 else labels.long()
            labels = (
                labels.masked_fill(labels == VOID, IGNORED) if logits.ndim > 3 and logits.shape[1] <= VOID else labels
            )
        return F.cross_entropy(logits, labels.to(logits) if labels.shape == logits.shape else labels)
