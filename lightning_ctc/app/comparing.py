"""``lightning-ctc compare``: two runs on the same pictures."""

from pathlib import Path
from typing import Any

import torch

from lightning_ctc.app.sheets import distinct_pictures, read_sheet, sheet_to_write, write_sheet
from lightning_ctc.app.trained import load_model, logits_by_batch
from lightning_ctc.comparison import compare as compare_logits


def compare(
    before: Path,
    after: Path,
    images: Path,
    *,
    labels: Path | None,
    output: Path | None,
    rows: int,
    metric: str,
    target: str | None,
    root: Path | None,
    path_column: str | None,
    label_column: str | None,
    **reading: Any,
) -> None:
    output, paths = sheet_to_write(output, labels), distinct_pictures(images, root, path_column)
    models = [load_model(before, target=target, is_optional=True), load_model(after, target=target)]
    classes, others = (model.hparams["classes"] for model in models)
    if unshared := sorted(set(classes) ^ set(others)):
        raise ValueError(
            f"{before} and {after} have different classes: only one has {unshared[:10]}. Compare runs of one source."
        )
    known = {} if labels is None else read_sheet(labels, root, label_column, paths, classes, images)

    first, second = (torch.cat(list(logits_by_batch(model, paths, images, **reading))) for model in models)
    found = compare_logits(first, second[:, [others.index(name) for name in classes]], metric=metric)
    found = found if labels is None else found.with_labels(known)
    print(f"Before: {before}\nAfter:  {after}\n{found}")
    if output is not None and (proposed := found.rows_to_label(rows)):
        write_sheet(output, paths, known, proposed, classes)
