"""Lists that are CSV or TSV files, as competitions and labelling tools export them."""

import copy
import csv
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lightning_ctc.app.classes import as_number, meaning
from lightning_ctc.app.finder import Finder, has_image_extension
from lightning_ctc.app.label_checks import check_labels, warn_of_slips
from lightning_ctc.app.spreadsheet import unescape

PREDICTIONS = ["path", "label", "confidence"]
_SEPARATORS = ",\t;"
# These are matched against a column's name in lower case, without spaces or punctuation.
_PATH_NAME = re.compile(r"(image|img|photo|picture)?(file)?(path|name|id|url)?|fname|idcode")
_LABEL_NAME = re.compile(r"(label|class|category)(name|id|index|idx)?|labels|target|y|choice|species|breed|diagnosis")
_SPLIT_NAME = re.compile(r"(data)?(split|set|subset|usage|partition|phase)(name|type)?")
_HELD_OUT = re.compile(r"(id|ood|public|private)?(test(ing)?|val(id(ation)?)?|dev|eval(uation)?|holdout)(set)?")
_NO_LABEL_NAME = re.compile(r"|unnamed\d+|k?fold|split|set|subset|usage|index|id|confidence|score|width|height|notes?")


class Columns(NamedTuple):
    """The columns that the user named. Unless ``required``, a table without them is read by its own header."""

    path: str | None = None
    label: str | None = None
    required: bool = True
    #: A sheet that a person is filling in with known classes: rows without a label are passed over.
    is_sheet: bool = False
    #: ``COLUMN=VALUE``, or several values with commas between them: the rows to read.
    rows: str | None = None
    #: The option that chooses rows, for a table that is to be trained on.
    rows_option: str | None = None


@dataclass
class _Table:
    """``rows`` are keyed by their line in the file, and are as wide as the header."""

    file: Path
    header: list[str]
    rows: dict[int, list[str]]

    def column(self, index: int) -> dict[int, str]:
        return {line: row[index] for line, row in self.rows.items()}

    def matching(self, pattern: re.Pattern[str], among: Iterable[int]) -> list[int]:
        return [index for index in among if pattern.fullmatch(_plain(self.header[index]))]

    def named(self, name: str | None, option: str, required: bool) -> int | None:
        if name is None:
            return None
        found = [index for index, cell in enumerate(self.header) if cell == name]
        found = found or [index for index, cell in enumerate(self.header) if _plain(cell) == _plain(name)]
        if len(found) > 1 or (required and not found):
            raise ValueError(
                f"{self.file} has {len(found) or 'no'} columns named {name!r}, and {option} needs one. Its header"
                f" is {self.header[:30]}."
            )
        return found[0] if found else None

    def undecided(self, what: str, option: str, candidates: list[int]) -> ValueError:
        names = " or ".join(repr(self.header[index]) for index in candidates[:10])
        problem = f"the {what} could be in {names}" if candidates else f"no column is known to hold the {what}"
        return ValueError(
            f"{self.file}: {problem}. Name the column with {option}. The first row, which must be the header, is"
            f" {self.header[:30]}."
        )


def is_table(file: Path, first_line: str) -> bool:
    """Whether a list whose first line is no ``path label`` is meant as a table."""
    cells = [cell.strip(' "') for cell in first_line.split(_separator(first_line))]
    if any(map(has_image_extension, cells)):
        return len(cells) > 1 and _separator(first_line) != "\t"
    is_header = not any(has_image_extension(word.strip('"')) for word in first_line.split())
    return is_header and (len(cells) > 1 or file.suffix.lower() in (".csv", ".tsv"))


def is_split(name: str) -> bool:
    return _plain(name) in ("train", "training") or _HELD_OUT.fullmatch(_plain(name)) is not None


def read_table(
    file: Path, text: str, finder: Finder, columns: Columns, labelled: bool
) -> list[tuple[Path, str | None]]:
    table = _parse(file, text)
    if not table.rows:
        raise ValueError(f"{file} has a header and no rows. Export it again.")
    _choose_rows(table, columns)
    if table.header[:3] == PREDICTIONS and not finder.has_root:
        _look_where_predict_ran(table, finder)
    path_column = table.named(columns.path, "--path_column", columns.required)
    if path_column is None:
        path_column = _path_column(table, finder)
    paths = {}
    for line, cell in table.column(path_column).items():
        if (path := finder.find(cell) or finder.find_id(cell)) is None:
            advice = finder.explain(cell) if cell else "there is no path."
            stray = (
                "" if has_image_extension(cell) else " Remove any row that lists no image, such as units or a total."
            )
            raise ValueError(f"{file}, line {line}, column {table.header[path_column]!r}: {advice}{stray}")
        paths[line] = path
    if not labelled:
        return [(path, None) for path in paths.values()]
    labels = _labels(table, path_column, columns)
    if columns.is_sheet:
        labels = {line: label for line, label in labels.items() if label}
        if not labels:
            raise ValueError(f"{file} has no label yet. Fill some in, and save it as CSV.")
    check_labels(file, paths, labels)
    if not columns.is_sheet:
        warn_of_slips(file, labels)
    return [(paths[line], label) for line, label in labels.items()]


def _choose_rows(table: _Table, columns: Columns) -> None:
    option = columns.rows_option or ""
    if columns.rows is not None:
        name, equals, wanted = columns.rows.partition("=")
        if not equals:
            raise ValueError(f"{option} must be COLUMN=VALUE, such as split=train, but got {columns.rows!r}.")
        cells = table.column(table.named(name.strip(), option, True) or 0)
        values = {meaning(value) for value in ([wanted] if wanted in cells.values() else wanted.split(","))}
        if values - set(map(meaning, cells.values())):
            raise ValueError(
                f"{table.file}: {option} {columns.rows} names a value that no row has. They are"
                f" {sorted(set(cells.values()))[:30]}."
            )
        table.rows = {line: row for line, row in table.rows.items() if meaning(cells[line]) in values}
        return
    for index in table.matching(_SPLIT_NAME, range(len(table.header))) if option else ():
        found = sorted(set(table.column(index).values()))
        # Splits may be numbered, and then any of them could be the test's.
        is_held_out = any(_HELD_OUT.fullmatch(_plain(x)) or as_number(x) is not None for x in found)
        if len(found) > 1 and is_held_out:
            raise ValueError(
                f"{table.file} holds several splits in its column {table.header[index]!r}: {found[:10]}. Choose the"
                f" rows to read, with {option} {table.header[index]}=VALUE."
            )


def _parse(file: Path, text: str) -> _Table:
    first_line = text.strip().partition("\n")[0]
    is_hint = re.fullmatch(r"sep=.", first_line) is not None  # Excel's way to name the separator.
    separator = first_line[-1] if is_hint else _separator(first_line)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows, line = {}, 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{file}, line {line}: {error}. Look for a quote that is not closed.") from error
    if is_hint:
        del rows[min(rows)]
    header_line = min(rows, default=1)
    header = rows.pop(header_line, [])
    if any(map(has_image_extension, header)):
        if len(header) != 2 or not has_image_extension(header[0]):
            raise ValueError(f"{file} has no header. Add a first line that names its columns, such as `path,label`.")
        header, rows = ["path", "label"], {header_line: header} | rows
    for line, row in rows.items():
        if any(row[len(header) :]):
            raise ValueError(
                f"{file}, line {line} has {len(row)} cells, but the header {header[:30]} on line {header_line} has"
                f" {len(header)}. Remove any lines above the header, and quote cells that hold {separator!r}."
            )
    return _Table(file, header, {line: (row + [""] * len(header))[: len(header)] for line, row in rows.items()})


def _separator(line: str) -> str:
    return max(_SEPARATORS, key=re.sub(r'"[^"]*"', "", line).count)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _look_where_predict_ran(table: _Table, finder: Finder) -> None:
    """``predict`` writes its paths as they were given: relative to the working folder."""
    first = next(iter(table.rows.values()))[0]
    beside, here = finder.find(first), Finder(table.file, Path()).find(first)
    if beside and here and not beside.samefile(here):
        raise ValueError(
            f"{table.file}: {first!r} could be {beside.absolute()} or {here.absolute()}. Give as --root the folder"
            " in which `predict` ran."
        )
    if here and not beside:
        finder.folder = Path()


def _path_column(table: _Table, finder: Finder) -> int:
    """The column whose first cell is an image. The header decides between several, and where none is found."""
    first = next(iter(table.rows.values()))
    everything = range(len(first))
    named = [index for index in table.matching(_PATH_NAME, everything) if _plain(table.header[index])]
    files = [index for index in everything if has_image_extension(first[index])]
    # A finder remembers the folder that it replaced by the root, which differs from column to column.
    found = [index for index, cell in enumerate(first) if copy.copy(finder).find(cell) or finder.find_id(cell)]
    candidates = [index for index in found if index in files] or [index for index in found if index in named]
    candidates = candidates or files or found or named
    if len(candidates) > 1:
        candidates = [index for index in candidates if index in named] or candidates
    if not candidates:
        raise ValueError(
            f"{table.file}: the first row, {table.header[:30]}, must be the header, but no column of it lists images in"
            f" {finder.folder}. Remove any lines above the header, or give --path_column and --root."
        )
    if len(candidates) > 1:
        raise table.undecided("images' paths", "--path_column", candidates)
    return candidates[0]


def _labels(table: _Table, path_column: int, columns: Columns) -> dict[int, str]:
    chosen = table.named(columns.label, "--label_column", columns.required)
    if chosen is None:
        others = [index for index in range(len(table.header)) if index != path_column]
        unknown = [index for index in others if index not in table.matching(_NO_LABEL_NAME, [index])]
        named = table.matching(_LABEL_NAME, others)
        if len(named) != 1 and (one_hot := _one_hot_labels(table, unknown)):
            return one_hot
        if len(named or unknown) != 1:
            raise table.undecided("labels", "--label_column", named or unknown)
        (chosen,) = named or unknown
    return {line: unescape(cell).replace("\N{NO-BREAK SPACE}", " ") for line, cell in table.column(chosen).items()}


def _one_hot_labels(table: _Table, indices: list[int]) -> dict[int, str] | None:
    """The labels of a table with a column of 0 and 1 for each class."""
    marks: dict[int, list[object]] = {
        line: [as_number(row[index]) for index in indices] for line, row in table.rows.items()
    }
    if len(indices) < 2 or any(mark not in (0, 1) for row in marks.values() for mark in row):
        return None
    for line, row in marks.items():
        if row.count(1) != 1:
            raise ValueError(
                f"{table.file}, line {line} marks {row.count(1)} classes, and an image needs one. Remove such rows, or"
                " name the one column to learn with --label_column."
            )
    return {line: table.header[indices[row.index(1)]] for line, row in marks.items()}
