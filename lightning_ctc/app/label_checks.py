"""The cells of a table that would become classes of their own by mistake."""

import re
import warnings
from collections import Counter
from pathlib import Path

from lightning_ctc.app.classes import as_number

_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!)")
_NO_NUMBER = re.compile(r"nan|n/a|<na>|na|null|[+-]?inf(inity)?", re.IGNORECASE)


def check_labels(file: Path, paths: dict[int, Path], labels: dict[int, str]) -> None:
    """Both mappings are keyed by the line in the file."""
    numbers = {label: as_number(label) for label in set(labels.values())}
    is_numbered = all(number is not None or _NO_NUMBER.fullmatch(label) for label, number in numbers.items())
    spellings: dict[object, str] = {}
    first_lines: dict[Path, int] = {}
    for line, label in labels.items():
        if not label or _SPREADSHEET_ERROR.fullmatch(label) or (is_numbered and numbers[label] is None):
            raise ValueError(f"{file}, line {line} has no label, only {label!r}. Fill it in, or remove the row.")
        if re.search(r"[\x00-\x08\x0a-\x1f]", label):
            raise ValueError(
                f"{file}, line {line}: the label {label[:200]!r} holds a line break or a control character. Remove it,"
                " or close the quote before it."
            )
        if is_numbered and (spelling := spellings.setdefault(numbers[label], label)) != label:
            raise ValueError(f"{file}, line {line}: {label!r} and {spelling!r} are one number. Write them alike.")
        if labels[first := first_lines.setdefault(paths[line], line)] != label:
            raise ValueError(
                f"{file}, lines {first} and {line} give {paths[line]} the labels {labels[first]!r} and {label!r}."
                " Keep one label an image."
            )


def warn_of_slips(file: Path, labels: dict[int, str]) -> None:
    counts = Counter(labels.values())
    words = [label for label in counts if as_number(label) is None]
    spellings: dict[str, str] = {}
    for line, label in labels.items():
        # Single letters are classes in both cases, as in handwriting.
        if len(label) > 1 and (spelling := spellings.setdefault(label.casefold(), label)) != label:
            slip = f"differs from {spelling!r} only in case"
        elif words == [label] and counts[label] == 1 and len(counts) > 2:
            slip = "is the only label that is no number"
        else:
            continue
        warnings.warn(f"{file}, line {line}: {label!r} {slip}. It is read as a class of its own.", stacklevel=2)
        return
