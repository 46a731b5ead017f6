"""Errors for bad options, worded the same everywhere."""

import importlib
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from types import ModuleType
from typing import Any


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, but got {value!r}.")


def check_non_negative(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise ValueError(f"`{name}` must be a finite number of at least 0, but got {value!r}.")


def check_share(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Real) or not 0 <= float(value) < 1:
            raise ValueError(f"`{name}` must be at least 0 and below 1, but got {value!r}.")


def check_count(**values: object) -> None:
    """Each value is a positive integer, or ``None``."""
    for name, value in values.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1):
            raise ValueError(f"`{name}` must be a positive integer, but got {value!r}.")


def check_row_count(n: Any) -> None:
    if isinstance(n, bool) or not hasattr(n, "__index__") or n < 0:
        raise ValueError(f"`n` must be a whole number of at least 0, but got {n!r}.")


def checked_rows(labels: Mapping[Any, Any], rows: Sequence[int]) -> list[tuple[int, Any]]:
    """The items of ``{row: label}``, with each row as one of ``rows``."""
    if not hasattr(labels, "items"):
        raise TypeError(f"`labels` must be a dict of {{row: label}}, but got {type(labels).__name__}.")
    valid, checked = rows if isinstance(rows, range) else set(rows), []
    for given, label in labels.items():
        if (row := _whole_number(given)) is None or row not in valid:
            raise ValueError(
                f"Row {given!r} is out of range: the target's {len(rows):,} rows run from {rows[0]} to"
                f" {rows[-1]}. Use the rows that `rows_to_label` gives."
            )
        checked.append((row, label))
    return checked


def checked_labels(labels: Mapping[Any, Any], rows: Sequence[int], classes: int) -> list[tuple[int, int]]:
    """The same, with each label as a class's index."""
    checked = []
    for row, given in checked_rows(labels, rows):
        if (label := _whole_number(given)) is None or not 0 <= label < classes:
            raise ValueError(
                f"Row {row}'s label {given!r} is out of range: a label is a class's index, from 0 to"
                f" {classes - 1}. Leave out a row that you cannot label."
            )
        checked.append((row, label))
    return checked


def _whole_number(value: Any) -> int | None:
    """Labels come as tensors and numpy scalars too, and a binary task's as floats."""
    try:
        plain = value.item() if hasattr(value, "item") else value
        return int(plain) if isinstance(plain, float) and plain.is_integer() else int(operator.index(plain))
    except (TypeError, ValueError, RuntimeError):
        return None


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs `{error.name}`, which comes with lightning-ctc's `{extra}` extra."
            f' In a checkout, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
