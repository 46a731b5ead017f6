"""The hooks that both callbacks share."""

import os
from collections.abc import Sequence
from typing import Any

from lightning_ctc.callbacks.both_lightnings import Callback
from lightning_ctc.reporting.reporter import Reporter, Subject
from lightning_ctc.reporting.summary import Summary


class Monitor(Callback):
    """Logs terms and label-free scores, and makes the plots."""

    def __init__(self, subject: Subject, class_names: Sequence[str] | None = None) -> None:
        self._reporter = Reporter(subject, class_names)

    def write_report(self, path: str | os.PathLike[str], *, class_names: Sequence[str] | None = None) -> None:
        """Write one self-contained HTML file with the run's plots and warnings. This needs the ``plot`` extra.

        Args:
            path: The file; its folder is created.
            class_names: By default the callback's, or the source dataset's ``classes``, or else the class indices.
        """
        self._current_reporter().write_report(path, class_names)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._reporter.begin_training(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._reporter.begin_epoch(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._reporter.end_epoch(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit":
            self._reporter.log_scores(pl_module)

    def _current_reporter(self) -> Reporter:
        return self._reporter


def summary_of(callback: Monitor, class_names: Sequence[str] | None) -> Summary:
    return callback._current_reporter().summary(class_names)
