"""Importance-weighted accuracy, read from the user's own validation steps."""

import warnings
from typing import Any

from torch import Tensor, nn

from lightning_ctc.capture.graph import plain
from lightning_ctc.capture.hooks import Hooks
from lightning_ctc.distributed import gather_objects
from lightning_ctc.metrics.weighted_accuracy import ImportanceWeightedAccuracy


class ValidationTap:
    """Batches without one label for each of the head's rows are left out."""

    def __init__(self, model: nn.Module, head: str, prior: Tensor) -> None:
        self._model, self._head, self._hooks = model, head, Hooks()
        self._metric = ImportanceWeightedAccuracy(prior).to(prior.device)

    def open(self) -> None:
        self._hooks.record_layers(self._model, [self._head])

    def close(self, labels: Any = None) -> None:
        calls = self._hooks.recording.layers
        self._hooks.remove()
        if calls and isinstance(labels, Tensor):
            logits, classes = plain(calls[0].output.detach()), len(self._metric.rows)
            one_a_row = labels.numel() == len(logits) and (classes == 2 or not labels.is_floating_point())
            if (one_a_row or labels.shape == (len(logits), classes)) and logits[0].numel() in (1, classes):
                self._metric.update(logits.reshape(len(logits), -1), plain(labels))

    def score(self) -> Tensor | None:
        """Every rank must call it, since the metric sums over them."""
        if not any(gather_objects(self._metric.update_called)):
            return None
        with warnings.catch_warnings():
            # That this rank has had no batch.
            warnings.simplefilter("ignore", UserWarning)
            return self._metric.compute()
