"""A pretrained Hugging Face encoder, adapted from one CSV file of `text,label` to another. Needs transformers.

    python recipes/text_model.py books.csv kitchen.csv --imbalance 4

It trains once without adaptation and once with it. The target needs no labels. Those that it has only skew it, score
both runs, and stand in for the person who labels the rows that `compare` asks for.
"""

import argparse
import csv
import gzip
import logging
import random
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from lightning_ctc import DomainAdaptation, compare

Row = tuple[str, str]


class TextClassifier(L.LightningModule):
    """It knows nothing of adaptation."""

    def __init__(self, name: str, num_classes: int, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=num_classes).train()

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def read_rows(path: Path) -> list[Row]:
    """A missing label is an empty one."""
    csv.field_size_limit(2**31 - 1)
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
            reader = csv.DictReader(file, strict=True)
            rows = list(reader)
    except (OSError, UnicodeError, csv.Error) as error:
        raise SystemExit(f"{path} cannot be read ({error}). Give a CSV file in UTF-8.") from error
    if not rows or "text" not in rows[0]:
        raise SystemExit(f"{path} needs the header `text,label` and a row, but starts with {reader.fieldnames}.")
    for number, row in enumerate(rows, 1):
        if None in row or row["text"] is None:
            raise SystemExit(f"{path}, row {number} does not fit the header. Quote any text that holds a comma.")
    return [(row["text"], (row.get("label") or "").strip()) for row in rows]


def skew(rows: list[Row], classes: list[str], imbalance: float, seed: int) -> list[Row]:
    """Keeps all of the last class, and 1 / imbalance of the first."""
    kept = {name: imbalance ** (index / (len(classes) - 1) - 1) for index, name in enumerate(classes)}
    generator = random.Random(seed)
    return [row for row in rows if generator.random() < kept[row[1]]]


def target_logits(options: Any, classes: int, source: DataLoader, target: DataLoader, adapt: Any) -> torch.Tensor:
    torch.manual_seed(options.seed)
    module = TextClassifier(options.model, classes, options.lr)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    L.Trainer(max_steps=options.steps, devices=1, callbacks=adapt, **quiet).fit(module, source)
    model = module.model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    with torch.no_grad():
        return torch.cat([model(**batch.to(model.device)).logits.cpu() for batch in target])


def shares(values: torch.Tensor, classes: list[str]) -> str:
    return ", ".join(f"{name} {share:.2f}" for name, share in zip(classes, values.tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path, help="a .csv or .csv.gz file with the columns text and label")
    parser.add_argument("target", type=Path, help="the same, with or without labels")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--imbalance", type=float, default=1, help="thin the target's first class by this factor")
    parser.add_argument("--tokens", type=int, default=64, help="longer texts are cut")
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.INFO)

    source, target = read_rows(options.source), read_rows(options.target)
    classes, target_labels = sorted({label for _, label in source}), {label for _, label in target}
    is_scored = target_labels != {""}
    if "" in classes or len(classes) < 2:
        parser.error(f"{options.source} needs a label in every row, and two classes or more, but has {classes[:20]}.")
    if is_scored and (strange := sorted(target_labels - set(classes))):
        parser.error(f"{options.target} has the labels {strange[:20]}. Give every row one of {classes[:20]}, or none.")
    if options.imbalance != 1:
        if not is_scored or options.imbalance < 1:
            parser.error("--imbalance must be at least 1, and needs the target's labels.")
        target = skew(target, classes, options.imbalance, options.seed)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    cut, pad = {"truncation": True, "max_length": options.tokens}, DataCollatorWithPadding(tokenizer)
    labelled = [{**tokenizer(text, **cut), "label": classes.index(label)} for text, label in source]
    source_loader = DataLoader(labelled, options.batch_size, shuffle=True, collate_fn=pad)
    target_loader = DataLoader([tokenizer(text, **cut) for text, _ in target], options.batch_size, collate_fn=pad)

    adapt = DomainAdaptation(target_loader)
    before, after = (target_logits(options, len(classes), source_loader, target_loader, x) for x in (None, adapt))
    found = compare(before, after)
    print(f"\n{adapt.diagnosis.reason}\nEstimated class balance: {shares(adapt.target_prior, classes)}")
    if is_scored:
        truth = torch.tensor([classes.index(label) for _, label in target])
        print(f"True class balance: {shares(truth.bincount(minlength=len(classes)) / len(truth), classes)}")
        for name, logits in (("No adaptation", before), ("Adapted", after)):
            right = (logits.argmax(1) == truth).float()
            recall = torch.stack([right[truth == label].mean() for label in truth.unique()]).mean()
            print(f"{name}: accuracy {right.mean():.1%}, mean recall {recall:.1%}")
        found = found.with_labels({row: truth[row] for row in found.rows_to_label(50)})
    print(found)


if __name__ == "__main__":
    main()
