"""The Trainer of ``lightning-ctc fit``."""

import sys
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.plugins import LayerSync, TorchSyncBatchNorm
from lightning.pytorch.plugins.io import TorchCheckpointIO
from timm.layers import convert_sync_batchnorm
from torch import nn

from lightning_ctc.app.checkpoints import WholeCheckpoints
from lightning_ctc.app.metrics_log import MetricsLog
from lightning_ctc.app.options import as_list
from lightning_ctc.app.progress import ProgressLines


class TimmSyncBatchNorm(TorchSyncBatchNorm):
    """torch's converter drops the activation that timm keeps inside a ``BatchNormAct2d``."""

    def apply(self, model: nn.Module) -> nn.Module:
        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        """Reverting would drop it too, and a synchronised layer predicts and saves like a plain one."""
        return model


def build_trainer(given: dict[str, Any], callbacks: list[Any], run: Path) -> lightning.Trainer:
    options = dict(given)
    options["callbacks"], options["plugins"] = [*callbacks, *as_list(given["callbacks"])], _plugins(given)
    options["default_root_dir"] = options["default_root_dir"] or run
    if options["logger"] in (None, True):
        options["logger"] = MetricsLog(run)
    if options["enable_checkpointing"] is False:
        raise ValueError("`predict` needs the run's checkpoint, so --trainer.enable_checkpointing cannot be false.")
    has_bar = any(isinstance(callback, ProgressBar) for callback in options["callbacks"])
    if options["enable_progress_bar"] is not False and not has_bar and not sys.stdout.isatty():
        options["callbacks"].append(ProgressLines())
    trainer = lightning.Trainer(**options)
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = WholeCheckpoints()
    return trainer


def _plugins(options: dict[str, Any]) -> list[Any]:
    plugins = [TimmSyncBatchNorm() if type(x) is TorchSyncBatchNorm else x for x in as_list(options["plugins"])]
    if options["sync_batchnorm"] and not any(isinstance(plugin, LayerSync) for plugin in plugins):
        plugins.append(TimmSyncBatchNorm())
    return plugins
