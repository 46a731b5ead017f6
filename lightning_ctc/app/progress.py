"""Progress as plain lines, for when the output is a file."""

import time
from typing import Any

import lightning
from lightning.pytorch.callbacks import ProgressBar


class ProgressLines(ProgressBar):
    """A line as often as the loggers get a step, and one after each validation."""

    def __init__(self) -> None:
        super().__init__()
        self._is_enabled = True
        self._last_step, self._last_time = 0, 0.0

    def enable(self) -> None:
        self._is_enabled = True

    def disable(self) -> None:
        self._is_enabled = False

    def print(self, *arguments: Any, **options: Any) -> None:
        if self._is_enabled:
            print(*arguments, **options)

    def on_train_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        self._last_step, self._last_time = trainer.global_step, time.monotonic()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        step, steps = trainer.global_step, trainer.estimated_stepping_batches
        if step > self._last_step and (step % max(1, trainer.log_every_n_steps) == 0 or step == steps):
            now = time.monotonic()
            seconds = (now - self._last_time) / (step - self._last_step)
            self.print(
                f"step {step}/{steps}  loss {trainer.callback_metrics['train/loss']:.4f}  {seconds:.2f} s a step"
            )
            self._last_step, self._last_time = step, now

    def on_validation_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        if not trainer.sanity_checking and "val/accuracy" in trainer.callback_metrics:
            self.print(
                f"step {trainer.global_step}  validation accuracy {trainer.callback_metrics['val/accuracy']:.2%}"
            )
