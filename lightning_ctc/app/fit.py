"""``lightning-ctc fit``."""

import os
from pathlib import Path
from typing import Any, Literal

import lightning
import yaml
from jsonargparse import ArgumentParser
from jsonargparse.typing import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_ctc import DomainAdaptation
from lightning_ctc._checks import import_extra
from lightning_ctc.app.classifier import ImageClassifier, preprocessing_for
from lightning_ctc.app.data import ImageDomains
from lightning_ctc.app.run_folder import CHECKPOINT, CONFIG, PRIOR, REPORT, read_checkpoint, write_csv
from lightning_ctc.callbacks.adaptation import summary_of

DEFAULT_STEPS = 1000
_PATHS = ("source", "target", "output", "validation", "root", "weights")


def fit(arguments: list[str]) -> None:
    parser = _parser()
    config = parser.parse_args(arguments)
    if config.output is None:
        parser.error("--output is required: the folder for this run.")
    run, resume = Path(config.output), config.resume
    if resume:
        if not (run / CONFIG).is_file():
            raise ValueError(f"There is no run to resume in {run}: it has no {CONFIG}. Drop --resume to start one.")
        config = parser.parse_args(["--config", str(run / CONFIG), *arguments])
    if config.source is None or config.target is None:
        parser.error("--source and --target are required.")
    # Under DDP the other ranks run this command again, after rank zero has made the folder.
    is_first_process = rank_zero_only.rank == 0 and os.environ.get("NODE_RANK", "0") == "0"  # type: ignore[attr-defined]
    if is_first_process and not resume and run.exists() and (run.is_file() or any(run.iterdir())):
        raise ValueError(f"{run} already exists. Add --resume to continue that run, or choose another --output.")
    import_extra("matplotlib", "images")

    for key in _PATHS:
        config[key] = config[key] and str(Path(config[key]).expanduser().absolute())
    if config.trainer.max_steps == -1 and config.trainer.max_epochs in (None, -1):
        config.trainer.max_steps = DEFAULT_STEPS
    lightning.seed_everything(config.seed, workers=True, verbose=False)
    checkpoint = run / CHECKPOINT if resume and (run / CHECKPOINT).exists() else None
    data, model = _data_and_model(config, read_checkpoint(run)["hyper_parameters"] if checkpoint else None)
    built = parser.instantiate(config)
    trainer = _trainer(dict(vars(built.trainer)), built.adaptation, run, config.checkpoint_every)

    if is_first_process:
        run.mkdir(parents=True, exist_ok=True)
        (run / CONFIG).write_text(_as_yaml(parser, config), encoding="utf-8")
    trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
    if trainer.is_global_zero:
        summary = summary_of(built.adaptation, data.classes)
        write_csv(run / PRIOR, ["label", "source", "target", "lower", "upper"], summary.prior_rows())
        built.adaptation.write_report(run / REPORT, class_names=data.classes)
        print(f"Done. Open {run / REPORT}; the estimated class balance is in {run / PRIOR}.")


def _as_yaml(parser: ArgumentParser, config: Any) -> str:
    """Trainer arguments left at their defaults are not saved, as a later Lightning may no longer have them."""
    values, defaults = (yaml.safe_load(parser.dump(part, skip_none=False)) for part in (config, parser.get_defaults()))
    values["trainer"] = {key: value for key, value in values["trainer"].items() if value != defaults["trainer"][key]}
    del values["resume"]
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


class _LastCheckpoint(ModelCheckpoint):
    """One file, replaced every so many steps and at the end."""

    def on_train_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        trainer.save_checkpoint(Path(str(self.dirpath), Path(CHECKPOINT).name))


def _trainer(options: dict[str, Any], adaptation: DomainAdaptation, run: Path, period: int) -> lightning.Trainer:
    last = _LastCheckpoint((run / CHECKPOINT).parent, "last", every_n_train_steps=period, enable_version_counter=False)
    given = options["callbacks"] or []
    options["callbacks"] = [adaptation, last, *(given if isinstance(given, list) else [given])]
    options["default_root_dir"] = options["default_root_dir"] or run
    if options["logger"] in (None, True):
        options["logger"] = CSVLogger(run, "logs")
    if options["enable_checkpointing"] is False:
        raise ValueError("`predict` needs the run's checkpoint, so --trainer.enable_checkpointing cannot be false.")
    return lightning.Trainer(**options)


def _data_and_model(config: Any, saved: dict[str, Any] | None) -> tuple[ImageDomains, ImageClassifier]:
    paths: dict[str, Any] = {key: config[key] and Path(config[key]) for key in _PATHS}
    preprocessing = preprocessing_for(config.backbone, config.image_size)
    data = ImageDomains(
        **{key: paths[key] for key in ("source", "target", "validation", "root")},
        preprocessing=preprocessing,
        batch_size=config.batch_size,
        num_workers=int(config.num_workers),
        flip=config.flip,
    )
    settings = {"backbone": config.backbone, "classes": data.classes, "preprocessing": preprocessing}
    settings |= {"bottleneck": int(config.bottleneck), "optimizer": config.optimizer}
    settings |= {key: float(config[key]) for key in ("lr", "backbone_lr_factor", "weight_decay")}
    if saved is None:
        return data, ImageClassifier(**settings, pretrained=config.pretrained, weights=paths["weights"])
    if changed := [key for key, value in settings.items() if saved[key] != value]:
        raise ValueError(
            f"A resumed run cannot change its {' or '.join(changed)}. Undo that, or start another --output."
        )
    return data, ImageClassifier(**settings)


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="lightning-ctc fit", description="Adapt a timm model to unlabelled images.")
    add = parser.add_argument
    add("--config", action="config", help="A YAML file with any of these options.")
    add("--source", type=str, help="Labelled images: class folders, or a file of `path label` lines.")
    add("--target", type=str, help="Unlabelled images: a flat or nested folder, or a list file.")
    add("--output", type=str, help="The run's folder. It must be new or empty, unless --resume is given.")
    add("--resume", action="store_true", help="Continue the run in --output, with its saved options.")
    add("--validation", type=str | None, help="Held-out labelled source images.")
    add("--root", type=str | None, help="What list files' paths are relative to; by default, each file's folder.")
    add("--backbone", type=str, default="resnet18.a1_in1k", help="A timm model's name.")
    add("--pretrained", type=bool, default=True, help="Start from the backbone's published weights.")
    add("--weights", type=str | None, help="Start from the backbone weights in this file.")
    add("--image_size", type=int | None, help="By default, the backbone's own.")
    add("--bottleneck", type=NonNegativeInt, default=256, help="The width of a layer before the head; 0 for none.")
    add("--flip", type=bool, default=True, help="Mirror images at random. Turn it off for text and digits.")
    add("--batch_size", type=int, default=32, help="Images of each domain, a step and a device.")
    add("--num_workers", type=NonNegativeInt, default=0, help="Processes that read each domain's images.")
    add("--optimizer", type=Literal["adamw", "sgd"], default="adamw", help="AdamW with cosine decay, or CDAN's SGD.")
    add("--lr", type=PositiveFloat, default=1e-3, help="The learning rate of the new layers.")
    add("--backbone_lr_factor", type=NonNegativeFloat, default=0.1, help="The backbone's rate, as a multiple of --lr.")
    add("--weight_decay", type=NonNegativeFloat, default=1e-3)
    add("--checkpoint_every", type=PositiveInt, default=50, help="Steps between checkpoints.")
    add("--seed", type=int, default=0)
    skipped = {"target", "batch_size", "task", "head", "forward", "labels"}
    parser.add_class_arguments(DomainAdaptation, "adaptation", skip=skipped)
    parser.add_class_arguments(lightning.Trainer, "trainer", instantiate=False, fail_untyped=False)
    parser.set_defaults({"trainer.log_every_n_steps": 10})
    return parser
