"""Logging and plots for losses that the user calls in their own step."""

from typing import Any

from lightning_ctc.callbacks.monitor import Monitor
from lightning_ctc.engine.migrations import opened
from lightning_ctc.reporting.losses_alone import LossesAlone


class LossMonitor(Monitor):
    """Gives the adaptation losses inside a LightningModule the logging, plots and report of ``DomainAdaptation``.

    It only reads, so training is the same with and without it.
    """

    def __init__(self) -> None:
        self._losses = LossesAlone()
        super().__init__(self._losses)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._losses.find_in(pl_module, trainer.optimizers)
        if trainer.global_step == 0:
            self._reporter.load_state_dict(None)
        super().on_train_start(trainer, pl_module)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (step := self._losses.last_step(outputs)) is not None:
            self._reporter.record(trainer, pl_module, step)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._reporter.end_training(trainer)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._reporter.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._reporter.load_state_dict(opened(state_dict, type(self).__name__))
