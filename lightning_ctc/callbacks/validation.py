"""Importance-weighted accuracy, read from the user's own validation steps."""

from typing import Any

from torch import Tensor, nn

from lightning_ctc.callbacks.capture import Capture
from lightning_ctc.callbacks.patches import Patches
from lightning_ctc.metrics.weighted_accuracy import ImportanceWeightedAccuracy


class ValidationTap:
    """Batches without one label for each of the head's rows are left out."""

    def __init__(self, model: nn.Module, head: str, prior: Tensor) -> None:
        self._capture, self._head, self._patches = Capture(model), head, Patches()
        self._metric = ImportanceWeightedAccuracy(prior).to(prior.device)

    def open(self) -> None:
        self._capture.tap(self._patches, self._head, is_head=False)

    def close(self, labels: Any = None) -> None:
        self._patches.undo()
        records, self._capture.records = self._capture.records, []
        if records and isinstance(labels, Tensor):
            logits, classes = records[0].output.detach(), len(self._metric.rows)
            one_a_row = labels.numel() == len(logits) and (classes == 2 or not labels.is_floating_point())
            if one_a_row or labels.shape == (len(logits), classes):
                self._metric.update(logits.reshape(len(logits), -1), labels)

    def score(self) -> Tensor | None:
        return self._metric.compute() if self._metric.update_called else None
