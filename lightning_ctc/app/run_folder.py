"""The files of a run."""

import os
import pickle
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from lightning_ctc._files import UNFINISHED, replacing

RUN_FORMAT = 2
CONFIG, CHECKPOINT, PRIOR, REPORT = "config.yaml", "checkpoints/last.ckpt", "prior.csv", "report.html"
LOGS, WANDB_ID = "logs", "wandb_id.txt"
FILES = (CONFIG, CHECKPOINT, PRIOR, REPORT, WANDB_ID)
#: What a scheduler, a logger or a job that was killed in its first step leaves in a folder that holds no run yet.
_NO_CONTENT = re.compile(r"\..*|wandb|(lightning_)?logs|log\.txt|.*\.(log|out|err)")


def read_checkpoint(run: Path) -> dict[str, Any]:
    """With its hyperparameters in today's format."""
    path = run / CHECKPOINT
    if not path.is_file():
        raise ValueError(
            f"{run} has no {CHECKPOINT}. Give the --output folder of a `lightning-ctc fit` that saved one."
        )
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is damaged, or holds more than tensors. Restore it from a copy.") from error
    settings = checkpoint.get("hyper_parameters", {})
    if settings.get("run_format") == 1:
        settings |= {"run_format": 2, "pixel_range": None}
    if settings.get("run_format") != RUN_FORMAT:
        raise ValueError(
            f"{path} has run format {settings.get('run_format')}, and this release reads 1 to {RUN_FORMAT}. Upgrade"
            " lightning-ctc."
        )
    return checkpoint


def check_is_new(run: Path) -> None:
    if (run / CONFIG).is_file():
        raise ValueError(f"{run} already exists. Add --resume to continue that run, or choose another --output.")
    for entry in sorted(run.iterdir()) if run.is_dir() else []:
        if not _NO_CONTENT.fullmatch(entry.name) and (not entry.is_dir() or any(entry.iterdir())):
            raise ValueError(
                f"{run} already exists and holds {entry.name}, but there is no run to resume in it: it has no {CONFIG}."
                " Choose another --output."
            )


def check_writable(path: Path) -> None:
    """Fail now, and leave nothing behind, if writing this file would fail later."""
    if path.is_dir():
        raise ValueError(f"{path} cannot be written, as it is a folder. Move it, or choose another --output.")
    if path.exists() and not path.is_file():
        return
    folder = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=UNFINISHED, buffering=0) as probe:
            probe.write(b"0")
    except OSError as error:
        raise ValueError(
            f"{path} cannot be written in {folder}: {error.strerror}. Mend that, or choose another --output."
        ) from error


def prepare(run: Path) -> None:
    """Make the folders, and clear away what a killed job was writing."""
    (run / CHECKPOINT).parent.mkdir(parents=True, exist_ok=True)
    for folder in (run, (run / CHECKPOINT).parent, *(run / LOGS).glob("version_*")):
        for leftover in folder.glob(f"{UNFINISHED}*"):
            leftover.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
