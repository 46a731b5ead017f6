"""Errors for bad options, worded the same everywhere."""

import importlib
import math
from collections.abc import Collection
from numbers import Integral, Real
from types import ModuleType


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


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs `{error.name}`, which comes with lightning-ctc's `{extra}` extra."
            f' In a checkout, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
