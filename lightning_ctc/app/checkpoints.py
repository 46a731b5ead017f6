"""Checkpoints that are whole and finite, or are not written."""

from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_ctc._files import replacing
from lightning_ctc.app.run_folder import CHECKPOINT


class WholeCheckpoints(TorchCheckpointIO):
    """Lightning's own copies a checkpoint over the last from the temporary folder, and hides a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with replacing(Path(path)) as temporary, temporary.open("wb") as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:
            # torch reports a full disk with an error of its own, raised while it handles the real one.
            cause = error.__context__ if isinstance(error, RuntimeError) and error.__context__ else error
            raise OSError(
                f"{path} could not be written ({cause}). Any earlier checkpoint is unharmed: mend that, and --resume."
            ) from error


class _LastCheckpoint(ModelCheckpoint):
    """Stored checkpoints know this class by its name."""

    def __init__(self, run: Path, period: int) -> None:
        path = run / CHECKPOINT
        super().__init__(path.parent, path.stem, every_n_train_steps=period, enable_version_counter=False)
        self._path = path.absolute()

    def save(self, trainer: lightning.Trainer) -> None:
        trainer.save_checkpoint(self._path, weights_only=False)

    def on_train_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        self.save(trainer)

    def on_save_checkpoint(
        self, trainer: lightning.Trainer, pl_module: lightning.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Other buffers may be masks, which hold infinities on purpose.
        statistics = [(name, buffer) for name, buffer in pl_module.named_buffers() if ".running_" in name]
        moments = [
            (f"the optimizer's {name}", value)
            for optimizer in trainer.optimizers
            for state in optimizer.state.values()
            for name, value in state.items()
            if isinstance(value, torch.Tensor)
        ]
        for name, tensor in [*pl_module.named_parameters(), *statistics, *moments]:
            if not tensor.isfinite().all():
                raise FloatingPointError(
                    f"Training diverged: {name} is not finite at step {trainer.global_step}, so the last checkpoint was"
                    " kept. Start a run with a lower --lr, or with --trainer.gradient_clip_val 1."
                )


def last_checkpoint(run: Path, period: int) -> _LastCheckpoint:
    """One file, replaced every ``period`` steps and at the end."""
    return _LastCheckpoint(run, period)
