"""``lightning-ctc compare``: two runs on the same pictures, and the sheet on which a person labels some."""

from pathlib import Path
from typing import Any

import torch

from lightning_ctc.app.classes import class_indices
from lightning_ctc.app.listing import Sample, list_images
from lightning_ctc.app.run_folder import check_writable
from lightning_ctc.app.spreadsheet import write_csv
from lightning_ctc.app.table import Columns
from lightning_ctc.app.trained import load_model, logits_by_batch
from lightning_ctc.comparison import compare as compare_logits

SHEET = Path("to_label.csv")


def compare(
    before: Path,
    after: Path,
    images: Path,
    *,
    labels: Path | None,
    output: Path | None,
    rows: int,
    root: Path | None,
    path_column: str | None,
    label_column: str | None,
    **reading: Any,
) -> None:
    output = output or (SHEET if labels is None else None)
    if output is not None:
        _check_is_free(output)
    samples = list_images(images, root, labelled=False, columns=Columns(path_column))
    # A picture that is listed twice counts once, and is labelled once.
    by_file = {sample.path.resolve(): sample.path.absolute() for sample in samples}
    paths, models = list(by_file.values()), [load_model(run) for run in (before, after)]
    classes, others = (model.hparams["classes"] for model in models)
    if unshared := sorted(set(classes) ^ set(others)):
        raise ValueError(
            f"{before} and {after} have different classes: only one has {unshared[:10]}. Compare runs of one source."
        )
    known: dict[int, int] = {}
    if labels is not None:
        filled = list_images(labels, root, labelled=True, columns=Columns(label=label_column, is_sheet=True))
        known = _by_row(filled, labels, list(by_file), classes, images)
    first, second = (torch.cat(list(logits_by_batch(model, paths, images, **reading))) for model in models)
    found = compare_logits(first, second[:, [others.index(name) for name in classes]])
    found = found if labels is None else found.with_labels(known)
    print(f"Before: {before}\nAfter:  {after}\n{found}")
    if output is not None and (proposed := found.rows_to_label(rows)):
        output.parent.mkdir(parents=True, exist_ok=True)
        # Neither run's answer is shown, as it would sway the person who labels.
        sheet = [(paths[row], classes[known[row]] if row in known else None) for row in (*known, *proposed)]
        write_csv(output, ["path", "label"], sheet)
        print(
            f"Wrote {len(proposed):,} pictures to label to {output}. Fill in `label` from the top down, and run this"
            f" command with --labels {output} in place of any --output. The classes are {classes[:50]}."
        )


def _check_is_free(output: Path) -> None:
    check_writable(output)
    if output.is_file() and output.stat().st_size:
        header, *lines = output.read_bytes().splitlines()
        if header != b"path,label" or not all(line.endswith(b",") for line in lines):
            raise ValueError(
                f"{output} exists, and may hold labels. Read it with --labels {output}, or name a new --output."
            )


def _by_row(samples: list[Sample], sheet: Path, files: list[Path], classes: list[str], images: Path) -> dict[int, int]:
    # A spreadsheet capitalises what is typed. Classes that differ only in case must be typed exactly.
    spellings = {name.casefold(): name for name in classes}
    spellings = spellings if len(spellings) == len(classes) else {}
    names = [spellings.get(str(sample.label).casefold(), str(sample.label)) for sample in samples]
    rows = {file: row for row, file in enumerate(files)}
    known: dict[int, int] = {}
    for sample, index in zip(samples, class_indices(names, classes, sheet), strict=True):
        if (row := rows.get(sample.path.resolve())) is None:
            raise ValueError(
                f"{sheet} labels {sample.path}, which is not in {images}. Give the pictures that it was written for."
            )
        if known.setdefault(row, index) != index:
            raise ValueError(f"{sheet} gives {sample.path} two labels. Keep one.")
    return known
