"""The files of a run."""

import csv
import io
import pickle
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_ctc.app.classifier import RUN_FORMAT

CONFIG, CHECKPOINT, PRIOR, REPORT = "config.yaml", "checkpoints/last.ckpt", "prior.csv", "report.html"


def read_checkpoint(run: Path) -> dict[str, Any]:
    path = run / CHECKPOINT
    if not path.is_file():
        raise ValueError(
            f"{run} has no {CHECKPOINT}. Give the --output folder of a `lightning-ctc fit` that saved one."
        )
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is damaged, or holds more than tensors. Restore it from a copy.") from error
    found = checkpoint.get("hyper_parameters", {}).get("run_format")
    if found != RUN_FORMAT:
        raise ValueError(f"{path} has run format {found}, and this release reads {RUN_FORMAT}. Upgrade lightning-ctc.")
    return checkpoint


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Paths and names are written so that a spreadsheet does not run them as formulas."""
    text = io.StringIO()
    csv.writer(text).writerows([header, *([_cell(value) for value in row] for row in rows)])
    path.write_bytes(text.getvalue().encode("utf-8", "surrogateescape"))


def _cell(value: Any) -> str:
    if value is None or isinstance(value, float):
        return "" if value is None else f"{value:.4f}"
    text = str(value)
    if not re.match(r"\s*[=+\-@]", text) or re.fullmatch(r"[+-]?\d+(\.\d+)?", text):
        return text
    return f"./{text}" if isinstance(value, Path) else f"'{text}"
