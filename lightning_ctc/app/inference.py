"""``lightning-ctc predict`` and ``evaluate``."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_recall

from lightning_ctc.app.classes import class_indices
from lightning_ctc.app.listing import list_images
from lightning_ctc.app.run_folder import FILES, check_writable
from lightning_ctc.app.spreadsheet import write_csv
from lightning_ctc.app.table import PREDICTIONS, Columns
from lightning_ctc.app.trained import load_model, load_unknown_score, logits_by_batch


def predict(
    run: Path,
    images: Path,
    output: Path,
    root: Path | None,
    path_column: str | None,
    probabilities: bool,
    unknown_score: bool,
    target: str | None,
    **reading: Any,
) -> None:
    samples = list_images(images, root, labelled=False, columns=Columns(path_column))
    inputs = [images, *(run / name for name in FILES), *(sample.path for sample in samples)]
    if output.is_dir() or (output.exists() and any(path.exists() and path.samefile(output) for path in inputs)):
        raise ValueError(
            f"--output {output} is a folder, the input itself or part of the run. Name a CSV file to write."
        )
    check_writable(output)
    model, paths = load_model(run, target=target), [sample.path for sample in samples]
    classes = model.hparams["classes"]
    score = load_unknown_score(run, target) if unknown_score else None
    batches = logits_by_batch(model, paths, images, **reading)
    header = PREDICTIONS + (["unknown_score"] if unknown_score else [])
    header += [f"p({name})" for name in classes if probabilities]
    rows = zip(paths, _predictions(batches, classes, probabilities, score), strict=True)
    output.parent.mkdir(parents=True, exist_ok=True)
    write_csv(output, header, ([path, *cells] for path, cells in rows))
    print(f"Wrote {len(samples):,} predictions to {output}")


def evaluate(
    run: Path,
    images: Path,
    root: Path | None,
    path_column: str | None,
    label_column: str | None,
    target: str | None,
    **reading: Any,
) -> None:
    samples, model = (
        list_images(images, root, labelled=True, columns=Columns(path_column, label_column)),
        load_model(run, target=target),
    )
    classes = model.hparams["classes"]
    truth = torch.tensor(class_indices([str(sample.label) for sample in samples], classes, images))
    batches = logits_by_batch(model, [sample.path for sample in samples], images, **reading)
    predicted = torch.cat([logits.argmax(1) for logits in batches])
    counts = truth.bincount(minlength=len(classes))
    recalls = multiclass_recall(predicted, truth, len(classes), average=None)
    print(f"Accuracy           {multiclass_accuracy(predicted, truth, len(classes), average='micro'):.2%}")
    print(f"Balanced accuracy  {recalls[counts > 0].mean():.2%}\n\n{'Recall':>8}  {'Images':>7}  Class")
    for name, recall, count in zip(classes, recalls.tolist(), counts.tolist(), strict=True):
        print(f"{f'{recall:.2%}' if count else '-':>8}  {count:>7}  {name if name.isprintable() else repr(name)}")


def _predictions(
    batches: Iterator[Tensor], classes: list[str], probabilities: bool, score: Callable[[Tensor], Tensor] | None
) -> Iterator[list[Any]]:
    for logits in batches:
        scores = logits[:, :0] if score is None else score(logits)[:, None]
        for row, own in zip(logits.softmax(1), scores.tolist(), strict=True):
            cells = [classes[int(row.argmax())], float(row.max()), *(f"{value:.6g}" for value in own)]
            yield cells + ([f"{value:.6f}" for value in row.tolist()] if probabilities else [])
