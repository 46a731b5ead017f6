"""Writes CSV files whose text a spreadsheet does not run as formulas, and reads that text back."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning_ctc._files import replacing

_FORMULA = re.compile(r"'*\s*[=+\-@]")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", errors="surrogateescape", newline="") as f:
        csv.writer(f).writerows([header, *([_cell(value) for value in row] for row in rows)])


def unescape(cell: str) -> str:
    """The name that ``write_csv`` was given."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _cell(value: Any) -> str:
    if value is None or isinstance(value, float):
        return "" if value is None else f"{value:.4f}"
    text = str(value)
    if not _FORMULA.match(text) or re.fullmatch(r"[+-]?\d+(\.\d+)?([eE][+-]?\d+)?", text):
        return text
    return f"./{text}" if isinstance(value, Path) else f"'{text}"
