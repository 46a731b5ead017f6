"""Keeps a model that is not finite out of every checkpoint."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_ctc._sharding import Shards, own_part
from lightning_ctc.tap.normalization import RunningStatistics
from lightning_ctc.tap.patches import Patches


class SavingGuard:
    """Stands before ``trainer.save_checkpoint``, because ``save_weights_only`` asks no callback for its state."""

    def __init__(self, trainer: Any, model: Any, check: Callable[[], None]) -> None:
        if isinstance(trainer.save_checkpoint, SavingGuard):
            trainer.save_checkpoint.close(failed=False)
        self._save, self._model, self._patches = trainer.save_checkpoint, model, Patches()
        self._check: Callable[[], None] | None = check
        self._patches.set(trainer, "save_checkpoint", self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._check is not None:
            self._check()
        if not self._is_finite():
            raise FloatingPointError(
                "The model's weights or BatchNorm statistics are not finite, so no checkpoint was written over a good"
                " one. Resume from the last, with a lower learning rate or without the inputs that hold NaN."
            )
        return self._save(*args, **kwargs)

    def close(self, *, failed: bool) -> None:
        """After a failure the guard stays, for the checkpoint that ``save_on_exception`` is about to write."""
        self._check = None
        if not failed:
            self._patches.undo()

    def _is_finite(self) -> bool:
        values = (*self._model.parameters(), *RunningStatistics(self._model).buffers())
        flags = [own_part(x).isfinite().all().cpu() for x in values if not torch.nn.parameter.is_lazy(x)]
        return Shards(self._model).on_every_rank(all(flags))
