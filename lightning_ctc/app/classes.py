"""The names of a run's classes, and their order."""

import re
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?")


def as_number(name: str) -> Decimal | None:
    return Decimal(name) if _NUMBER.fullmatch(name) else None


def class_names(labels: Iterable[str], location: Path) -> list[str]:
    """Numbers in numeric order, and then other names by their characters."""
    names = sorted(set(labels), key=lambda name: (as_number(name) is None, as_number(name) or 0, name))
    if len(names) < 2:
        raise ValueError(
            f"{location} has one class, {names[0]!r}, and at least two are needed. Give the folder whose"
            " subfolders are the classes, or name a table's labels with --label_column."
        )
    return names


def class_indices(labels: list[str], classes: list[str], location: Path) -> list[int]:
    """Match by name: the same class may stand at another position in another folder."""
    indices = {name: index for index, name in enumerate(classes)}
    # A spreadsheet saves 007 as 7, pandas saves 7 as 7.0, and a table's cells lose their outer spaces.
    alike: dict[Decimal | str, list[int]] = {}
    for name, index in indices.items():
        alike.setdefault(meaning(name), []).append(index)
    for label in set(labels) - indices.keys():
        if len(matches := alike.get(meaning(label), [])) == 1:
            indices[label] = matches[0]
    if unknown := sorted(set(labels) - indices.keys()):
        raise ValueError(
            f"{location} has classes that the source lacks: {unknown[:10]}. Classes are matched by name, so rename or"
            f" remove them. The source's are {classes[:50]}."
        )
    return [indices[label] for label in labels]


def meaning(name: str) -> Decimal | str:
    words = " ".join(name.split())
    number = as_number(words)
    return words if number is None else number
