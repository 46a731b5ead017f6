"""The CSV file on which a person labels some pictures."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from lightning_ctc.app.classes import class_indices
from lightning_ctc.app.listing import list_images
from lightning_ctc.app.run_folder import check_writable
from lightning_ctc.app.spreadsheet import write_csv
from lightning_ctc.app.table import Columns

SHEET = Path("to_label.csv")


def sheet_to_write(output: Path | None, labels: Path | None) -> Path | None:
    """Refuses a file that may hold someone's work."""
    output = output or (SHEET if labels is None else None)
    if output is not None:
        check_writable(output)
    if output is not None and output.is_file() and output.stat().st_size:
        header, *lines = output.read_bytes().splitlines()
        if header != b"path,label" or not all(line.endswith(b",") for line in lines):
            raise ValueError(
                f"{output} exists, and may hold labels. Read it with --labels {output}, or name a new --output."
            )
    return output


def distinct_pictures(images: Path, root: Path | None, path_column: str | None) -> list[Path]:
    """A picture that is listed twice counts once, and is labelled once."""
    samples = list_images(images, root, labelled=False, columns=Columns(path_column))
    return list({sample.path.resolve(): sample.path.absolute() for sample in samples}.values())


def read_sheet(
    sheet: Path, root: Path | None, label_column: str | None, paths: Sequence[Path], classes: list[str], images: Path
) -> dict[int, int]:
    """Each labelled picture's place among ``paths``, and its class."""
    samples = list_images(sheet, root, labelled=True, columns=Columns(label=label_column, is_sheet=True))
    # A spreadsheet capitalises what is typed. Classes that differ only in case must be typed exactly.
    spellings = {name.casefold(): name for name in classes}
    spellings = spellings if len(spellings) == len(classes) else {}
    names = [spellings.get(str(sample.label).casefold(), str(sample.label)) for sample in samples]
    rows = {path.resolve(): row for row, path in enumerate(paths)}
    known: dict[int, int] = {}
    for sample, index in zip(samples, class_indices(names, classes, sheet), strict=True):
        if (row := rows.get(sample.path.resolve())) is None:
            raise ValueError(
                f"{sheet} labels {sample.path}, which is not in {images}. Give the pictures that it was written for."
            )
        if known.setdefault(row, index) != index:
            raise ValueError(f"{sheet} gives {sample.path} two labels. Keep one.")
    return known


def write_sheet(
    output: Path, paths: Sequence[Path], known: Mapping[int, int], proposed: Sequence[int], classes: list[str]
) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    # No model's answer is shown, as it would sway the person who labels.
    rows = [(paths[row], classes[known[row]] if row in known else None) for row in (*known, *proposed)]
    write_csv(output, ["path", "label"], rows)
    print(
        f"Wrote {len(proposed):,} pictures to label to {output}. Fill in `label` from the top down, and run this"
        f" command with --labels {output} in place of any --output. The classes are {classes[:50]}."
    )
