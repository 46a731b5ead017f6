"""One wandb run for a run's folder, however often it is resumed."""

import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.loggers import WandbLogger

from lightning_ctc.app.options import as_list
from lightning_ctc.app.run_folder import WANDB_ID, write_text
from lightning_ctc.app.termination import TERMINATED


def with_stored_id(config: Any, run: Path) -> Any:
    """The id stays out of the saved config, so that a new run made from that file gets its own."""
    config = config.clone()
    if (run / WANDB_ID).is_file():
        for logger in as_list(config.trainer.logger):
            is_wandb = hasattr(logger, "class_path") and issubclass(
                pkgutil.resolve_name(logger.class_path), WandbLogger
            )
            if is_wandb and not (logger.init_args.get("id") or logger.init_args.get("version")):
                logger.init_args.id = (run / WANDB_ID).read_text(encoding="utf-8").strip()
    return config


def record(trainer: lightning.Trainer, run: Path, options: dict[str, Any]) -> None:
    # The callback logs the settings that it resolved under `adaptation`.
    options = {"adaptation_options" if key == "adaptation" else key: value for key, value in options.items()}
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            write_text(run / WANDB_ID, f"{logger.experiment.id}\n")
            logger.log_hyperparams(options)


@contextmanager
def finishing() -> Iterator[None]:
    """Tell wandb how a run that starts in this block ends: a terminated one is preempted, not crashed."""
    earlier, status = _active_run(), 1
    try:
        yield
        status = 0
    except SystemExit as stop:
        status = TERMINATED if stop.code == TERMINATED else 1
        raise
    finally:
        if (started := _active_run()) is not None and started is not earlier:
            if status == TERMINATED:
                started.mark_preempting()
            started.finish(exit_code=status)


def _active_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)
