"""``lightning-ctc predict`` and ``evaluate``."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_recall
from tqdm import tqdm

from lightning_ctc.app.classes import class_indices
from lightning_ctc.app.classifier import ImageClassifier, transform_for
from lightning_ctc.app.contrast import set_range
from lightning_ctc.app.images import Images
from lightning_ctc.app.listing import Sample, list_images
from lightning_ctc.app.run_folder import FILES, check_writable, read_checkpoint
from lightning_ctc.app.scale import as_pixel_range
from lightning_ctc.app.spreadsheet import write_csv
from lightning_ctc.app.table import PREDICTIONS, Columns


def predict(run: Path, images: Path, output: Path, root: Path | None, path_column: str | None, **reading: Any) -> None:
    samples = list_images(images, root, labelled=False, columns=Columns(path_column))
    inputs = [images, *(run / name for name in FILES), *(sample.path for sample in samples)]
    if output.is_dir() or (output.exists() and any(path.exists() and path.samefile(output) for path in inputs)):
        raise ValueError(
            f"--output {output} is a folder, the input itself or part of the run. Name a CSV file to write."
        )
    check_writable(output)
    model = _load(run)
    confidences, indices = _classify(model, samples, images, **reading)
    labels = [model.hparams["classes"][index] for index in indices.tolist()]
    output.parent.mkdir(parents=True, exist_ok=True)
    write_csv(output, PREDICTIONS, zip((sample.path for sample in samples), labels, confidences.tolist(), strict=True))
    print(f"Wrote {len(samples):,} predictions to {output}")


def evaluate(
    run: Path, images: Path, root: Path | None, path_column: str | None, label_column: str | None, **reading: Any
) -> None:
    samples, model = list_images(images, root, labelled=True, columns=Columns(path_column, label_column)), _load(run)
    classes = model.hparams["classes"]
    truth = torch.tensor(class_indices([str(sample.label) for sample in samples], classes, images))
    predicted = _classify(model, samples, images, **reading)[1]
    counts = truth.bincount(minlength=len(classes))
    recalls = multiclass_recall(predicted, truth, len(classes), average=None)
    print(f"Accuracy           {multiclass_accuracy(predicted, truth, len(classes), average='micro'):.2%}")
    print(f"Balanced accuracy  {recalls[counts > 0].mean():.2%}\n\n{'Recall':>8}  {'Images':>7}  Class")
    for name, recall, count in zip(classes, recalls.tolist(), counts.tolist(), strict=True):
        print(f"{f'{recall:.2%}' if count else '-':>8}  {count:>7}  {name if name.isprintable() else repr(name)}")


def _load(run: Path) -> ImageClassifier:
    checkpoint = read_checkpoint(run)
    model = ImageClassifier(**checkpoint["hyper_parameters"])
    model.load_state_dict(checkpoint["state_dict"])
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


@torch.no_grad()
def _classify(
    model: ImageClassifier,
    samples: list[Sample],
    location: Path,
    *,
    pixel_range: list[float] | None,
    batch_size: int,
    num_workers: int,
) -> tuple[Tensor, Tensor]:
    """Each image's highest probability, and its class."""
    images = Images([sample.path for sample in samples], transform_for(model.hparams["preprocessing"], training=False))
    set_range(images, as_pixel_range(pixel_range) or model.hparams["pixel_range"], location)
    batches = tqdm(DataLoader(images, batch_size, num_workers=num_workers), unit="batch", disable=None, leave=False)
    best = [model(batch.to(model.device)).softmax(1).cpu().max(1) for (batch,) in batches]
    return torch.cat([part.values for part in best]), torch.cat([part.indices for part in best])
