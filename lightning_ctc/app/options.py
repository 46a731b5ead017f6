"""The options of ``lightning-ctc fit``, from flags, config files and the run that is resumed."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import lightning
import yaml
from jsonargparse import ArgumentParser
from jsonargparse.typing import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lightning_ctc import DomainAdaptation
from lightning_ctc.app.run_folder import CONFIG

DEFAULT_STEPS = 1000
_PATHS = ("source", "target", "labelled_target", "output", "validation", "root", "weights")
_LISTS = ("adaptation.losses", "trainer.callbacks", "trainer.logger", "trainer.plugins")


def read_options(parser: ArgumentParser, arguments: list[str]) -> tuple[Any, Any]:
    """This job's options, and those stored with the run that it resumes, or ``None``."""
    arguments = _with_lists(arguments)
    config, stored = parser.parse_args(arguments), None
    if config.output is None:
        parser.error("--output is required: the folder for this run.")
    run = Path(config.output).expanduser()
    if config.resume and (run / CONFIG).is_file():
        stored = parser.parse_object(read_config(run))
        config = parser.parse_args(arguments, stored.clone())
        _append_once(config, stored)
    elif config.resume and (config.source is None or config.target is None):
        raise ValueError(f"There is no run to resume in {run}: it has no {CONFIG}. Add --source and --target to start.")
    if config.source is None or config.target is None:
        parser.error("--source and --target are required.")
    for key in _PATHS:
        config[key] = _each_path(config[key], lambda path: str(Path(path).expanduser().absolute()))
    if config.trainer.max_steps == -1 and config.trainer.max_epochs in (None, -1):
        config.trainer.max_steps = DEFAULT_STEPS
    return config, stored


def read_config(run: Path) -> dict[str, Any]:
    """A requeued job may land on a machine with another locale, which spells the same paths differently."""
    try:
        values = yaml.safe_load((run / CONFIG).read_text(encoding="utf-8-sig"))
    except yaml.YAMLError as error:
        raise ValueError(f"{run / CONFIG} is not valid YAML. Mend it: {error}") from error
    if not isinstance(values, dict | None):
        raise ValueError(f"{run / CONFIG} holds no options. Restore it from a copy, or choose another --output.")
    return {
        key: _each_path(value, lambda path: os.fsdecode(str(path).encode("utf-8", "surrogateescape")))
        if key in _PATHS
        else value
        for key, value in (values or {}).items()
    }


def as_values(parser: ArgumentParser, config: Any) -> dict[str, Any]:
    """Every option, as plain values."""
    values = yaml.safe_load(parser.dump(config, skip_unset=False))
    del values["resume"]
    return values


def as_yaml(parser: ArgumentParser, config: Any) -> str:
    """Trainer arguments left at their defaults are not saved, as a later Lightning may no longer have them."""
    values, defaults = as_values(parser, config), as_values(parser, parser.get_defaults())
    values["trainer"] = {key: value for key, value in values["trainer"].items() if value != defaults["trainer"][key]}
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _with_lists(arguments: list[str]) -> list[str]:
    """``--source A B`` and ``--source A --source B`` give several, in the form in which the parser takes a list."""
    given: dict[str, list[str]] = {"--source": [], "--target": []}
    others, flag, place = list[str](), None, {}
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if name in given:
            flag = None if equals else name
            given[name] += [value] * bool(equals)
            place[name] = len(others)
        elif flag is not None and not argument.startswith("-"):
            given[flag].append(argument)
        else:
            flag = None
            others.append(argument)
    for name, index in sorted(place.items(), key=lambda item: -item[1]):
        paths = given[name]
        others[index:index] = [name, *([json.dumps(paths, ensure_ascii=False)] if len(paths) > 1 else paths)]
    return others


def _each_path(given: Any, change: Callable[[Any], str]) -> Any:
    """One path stays a string, as a config has always stored it."""
    paths = [change(path) for path in as_list(given)]
    return paths if len(paths) > 1 else paths[0] if paths else None


def _append_once(config: Any, stored: Any) -> None:
    """A requeued job repeats its `+=` flags, whose items the stored lists already end with."""
    for key in _LISTS:
        had, has = as_list(stored[key]), as_list(config[key])
        added = has[len(had) :]
        if added and has[: len(had)] == had and had[-len(added) :] == added:
            config[key] = had


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="lightning-ctc fit", description="Adapt a timm model to unlabelled images.")
    add = parser.add_argument
    add("--config", action="config", help="A YAML file with any of these options.")
    add(
        "--source",
        type=str | list[str],
        help="Labelled images: class folders, a CSV or TSV file, or `path label` lines.",
    )
    add("--target", type=str | list[str], help="Unlabelled images: a flat or nested folder, or a list file.")
    for domain in ("source", "target", "validation"):
        add(
            f"--{domain}_rows",
            type=str | None,
            metavar="COLUMN=VALUE",
            help=f"The rows of the {domain}'s table to read.",
        )
    add("--labelled_target", type=str | None, help="A few labelled target images, laid out like --source.")
    add("--output", type=str, help="The run's folder. It must be new or empty, unless --resume is given.")
    add("--resume", action="store_true", help="Continue the run in --output with its saved options, if there is one.")
    add("--validation", type=str | None, help="Held-out labelled source images.")
    add("--root", type=str | None, help="What list files' paths are relative to; by default, each file's folder.")
    add("--path_column", type=str | None, help="A table's column of paths, where its header leaves that open.")
    add("--label_column", type=str | None, help="A table's column of labels, where its header leaves that open.")
    add("--pixel_range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="For pictures of over 8 bits.")
    add("--backbone", type=str, default="resnet18.a1_in1k", help="A timm model's name.")
    add("--pretrained", type=bool, default=True, help="Start from the backbone's published weights.")
    add("--weights", type=str | None, help="Start from this file: a backbone's weights, or a run's checkpoint.")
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
    skipped = {"target", "batch_size", "task", "head", "forward", "labels", "labelled_target", "mask"}
    skipped |= {"source_domain", "class_names"}
    parser.add_class_arguments(DomainAdaptation, "adaptation", skip=skipped, instantiate=False)
    parser.add_class_arguments(lightning.Trainer, "trainer", instantiate=False, fail_untyped=False)
    parser.set_defaults({"trainer.log_every_n_steps": 10})
    return parser
