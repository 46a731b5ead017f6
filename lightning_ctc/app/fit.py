"""``lightning-ctc fit``. Nothing is written until the first step has shown that the run can train."""

import warnings
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

import lightning

from lightning_ctc._checks import import_extra
from lightning_ctc.app import run_folder, wandb_run
from lightning_ctc.app.assembly import assemble
from lightning_ctc.app.checkpoints import last_checkpoint
from lightning_ctc.app.options import as_values, as_yaml, build_parser, read_options
from lightning_ctc.app.results import write_results
from lightning_ctc.app.run_folder import CHECKPOINT, CONFIG, FILES, LOGS
from lightning_ctc.app.termination import SaveOnSigterm, failing_on_sigterm
from lightning_ctc.app.trainer import build_trainer
from lightning_ctc.callbacks.adaptation import DomainAdaptation

#: Lightning's warnings that do not hold here.
_UNTRUE = (
    "Checkpoint directory .* exists and is not empty",
    "You're resuming from a checkpoint that ended before the epoch ended",
    "The number of training batches .* is smaller than the logging interval",
    "The dirpath has changed from",
    "Total length of `list` across ranks is zero",
)


def fit(arguments: list[str]) -> None:
    parser = build_parser()
    config, stored = read_options(parser, arguments)
    run = Path(config.output)
    if stored is None:
        run_folder.check_is_new(run)
    for name in (*FILES, f"{LOGS}/version"):
        run_folder.check_writable(run / name)
    if 0 in (config.trainer.max_steps, config.trainer.max_epochs, config.trainer.limit_train_batches):
        raise ValueError("The Trainer's limits leave no step to train. Raise the one that is 0.")
    import_extra("matplotlib", "images")

    data, model = assemble(config, stored)
    pixel_range = model.hparams["pixel_range"]
    options = as_values(parser, config) | {"classes": data.classes, "pixel_range": pixel_range}
    built = parser.instantiate(wandb_run.with_stored_id(config, run))
    source_domain = itemgetter(2) if len(data.sources) > 1 else None
    adaptation = DomainAdaptation(
        **vars(built.adaptation), labelled_target=data.labelled_target_dataloader(), source_domain=source_domain
    )
    last = last_checkpoint(run, config.checkpoint_every)
    opening = _OpenRun(run, as_yaml(parser, config), options, last.save)
    callbacks = [adaptation, _DropUntrueWarnings(), opening, SaveOnSigterm(last.save), last]
    trainer = build_trainer(dict(vars(built.trainer)), callbacks, run)
    checkpoint = run / CHECKPOINT if stored is not None and (run / CHECKPOINT).exists() else None
    if pixel_range is not None and trainer.is_global_zero:
        print(f"Pictures of over 8 bits are read from black at {pixel_range[0]:g} to white at {pixel_range[1]:g}.")

    with wandb_run.finishing(), failing_on_sigterm(trainer):
        try:
            trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
        except (ValueError, RuntimeError) as error:
            if checkpoint is None or opening.is_open or config.adaptation == stored.adaptation:
                raise
            raise ValueError(
                f"This run cannot be resumed with other --adaptation options. Undo them, or start another --output,"
                f" with --weights {checkpoint} to keep what was learnt. The cause: {error}"
            ) from error
        if trainer.is_global_zero:
            write_results(run, adaptation, data.classes)


class _DropUntrueWarnings(lightning.Callback):
    """A callback, so that it reaches spawned ranks too."""

    def setup(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule, stage: str) -> None:
        for message in _UNTRUE:
            warnings.filterwarnings("ignore", message)


class _OpenRun(lightning.Callback):
    """After this job's first step, writes its options and, for a new run, a checkpoint to go with them."""

    def __init__(
        self, run: Path, config: str, options: dict[str, Any], save: Callable[[lightning.Trainer], None]
    ) -> None:
        self._run, self._config, self._options, self._save = run, config, options, save
        self._first_step, self.is_open = 0, False

    def on_train_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        self._first_step = trainer.global_step

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        if self.is_open or trainer.global_step == self._first_step:
            return
        self.is_open = True
        if trainer.is_global_zero:
            run_folder.prepare(self._run)
            run_folder.write_text(self._run / CONFIG, self._config)
            wandb_run.record(trainer, self._run, self._options)
        if self._first_step == 0:
            self._save(trainer)

    def on_fit_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        if not self.is_open and trainer.is_global_zero:
            run_folder.prepare(self._run)
            print(
                f"This run had ended, at step {trainer.global_step}, so nothing was trained and its options are as they"
                " were. Raise --trainer.max_steps or --trainer.max_epochs to go on."
            )
