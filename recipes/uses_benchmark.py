"""A trained model, a few labels and unknown classes, on the wide benchmark's families.

    python recipes/wide_benchmark.py DATA defaults --record runs/wide.jsonl --logits runs/logits
    python recipes/uses_benchmark.py DATA trained labelled unknown --logits runs/logits

The first command keeps the runs that `trained` needs. Only `labelled` gives training any target label: three a class.
"""

import argparse
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import numpy as np
import torch
from shift_benchmark import Batches
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.classification import binary_auroc
from wide_benchmark import HARM, FamilyNetwork, logits_file
from wide_data import CONDITIONS, FAMILIES, make_pair

from lightning_ctc import DomainAdaptation, adapt_model

Scores = dict[str, float]


class Cell(NamedTuple):
    name: str
    pair: str
    condition: str
    seed: int
    source: tuple[Tensor, ...]
    rows: Tensor
    truth: Tensor
    kept: Path

    @property
    def classes(self) -> int:
        return 1 + int(max(self.source[1].max(), self.truth.max()))

    def network(self, classes: int | None = None) -> FamilyNetwork:
        torch.manual_seed(self.seed)
        family = FAMILIES[self.name]
        return FamilyNetwork(family.layers(self.rows[0]), classes or self.classes, family.steps)

    def earlier(self, method: str) -> dict[str, Any]:
        return torch.load(logits_file(self.kept, method, *self[:4]), weights_only=True)

    def callback(self, **options: Any) -> DomainAdaptation:
        return DomainAdaptation(TensorDataset(self.rows), batch_size=64, **options)

    def logits_after(self, model: FamilyNetwork, source: Any, adapt: DomainAdaptation | None = None) -> Tensor:
        L.Trainer(max_steps=model.steps, accelerator="cpu", callbacks=adapt, barebones=True).fit(model, batches(source))
        with torch.no_grad():
            return model.eval().layers(self.rows)

    def accuracy(self, logits: Tensor, rows: Any = slice(None)) -> float:
        return 100 * float((logits.argmax(1) == self.truth)[rows].float().mean())


def batches(data: Any) -> DataLoader:
    return DataLoader(Batches(*data), min(64, len(data[0])), shuffle=True, drop_last=True, collate_fn=list)


def trained(cell: Cell) -> Scores:
    model, first = cell.network().layers.eval(), cell.earlier("none")
    model.load_state_dict(first["weights"])
    scores = {"none": cell.accuracy(first["logits"]), "callback": cell.accuracy(cell.earlier("defaults")["logits"])}
    for name, source in (("with source", batches(cell.source)), ("without source", None)):
        result = adapt_model(model, TensorDataset(cell.rows), source=source, batch_size=64, progress_bar=False)
        scores[name] = cell.accuracy(result.model(cell.rows))
    return scores


def labelled(cell: Cell) -> Scores:
    """Scored on the rows that were not labelled."""
    order = torch.randperm(len(cell.truth), generator=torch.Generator().manual_seed(cell.seed))
    chosen = torch.cat([order[cell.truth[order] == label][:3] for label in cell.truth.unique()])
    few, others = (cell.rows[chosen], cell.truth[chosen]), ~torch.isin(torch.arange(len(order)), chosen)
    if not others.any():
        return {}
    copies = max(1, round(len(cell.source[1]) / 5 / len(chosen)))
    repeated = [torch.cat([part, *[own] * copies]) for part, own in zip(cell.source, few, strict=True)]
    logits = {
        "none": cell.logits_after(cell.network(), cell.source),
        "rows repeated": cell.logits_after(cell.network(), repeated),
        "labelled_target": cell.logits_after(cell.network(), cell.source, cell.callback(labelled_target=batches(few))),
    }
    return {name: cell.accuracy(values, others) for name, values in logits.items()}


def unknown(cell: Cell) -> Scores:
    """The last 30% of the classes leave the source. Accuracy is on the others."""
    known = cell.classes - round(0.3 * cell.classes)
    is_new = cell.truth >= known
    if known < 2 or not is_new.any():
        return {}
    source, adapt = [part[cell.source[1] < known] for part in cell.source], cell.callback(unknown_classes=True)
    before, after = (cell.logits_after(cell.network(known), source, callback) for callback in (None, adapt))
    error = abs(adapt.unknown_share - float(is_new.float().mean()))

    def auroc(scores: Tensor) -> float:
        return 100 * float(binary_auroc(scores.argsort().argsort() / len(scores), is_new.long()))

    return {
        "none": cell.accuracy(before, ~is_new),
        "unknown_classes": cell.accuracy(after, ~is_new),
        "AUROC, none": auroc(-before.log_softmax(1).amax(1)),
        "AUROC": auroc(adapt.unknown_score(after)),
        "share's error": 100 * error,
        "within 15": 100.0 * (error <= 0.15),
    }


def cells(options: argparse.Namespace) -> Iterator[Cell]:
    for name in options.families:
        for pair in FAMILIES[name].pairs.split():
            for condition in options.conditions:
                for seed in options.seeds:
                    source, target = make_pair(options.data, FAMILIES[name], pair, condition, seed)
                    yield Cell(name, pair, condition, seed, source.tensors, *target.tensors, options.logits)


def summarize(title: str, results: list[tuple[str, Scores]]) -> None:
    """In percent. Families count alike, and a run is harmed when it ends over 3 points below `none`."""
    columns = list(results[0][1])
    by_family = {name: np.mean([list(x.values()) for own, x in results if own == name], 0) for name, _ in results}
    print(f"\n{title:16}", *(f"{column:>16}" for column in columns))
    for name, row in (*by_family.items(), ("mean", np.mean(list(by_family.values()), 0))):
        print(f"{name:16}", *(f"{value:16.1f}" for value in row))
    accuracies = columns[: 2 if title == "unknown" else None]
    harmed = [sum(x[column] < x["none"] - HARM for _, x in results) for column in accuracies]
    print(f"{f'harmed of {len(results)}':16}", *(f"{count:16}" for count in harmed), flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (trained, labelled, unknown)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--logits", type=Path, help="for `trained`: the folder that wide_benchmark.py filled")
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=list(CONDITIONS))
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for name in options.parts:
        summarize(name, [(cell.name, scores) for cell in cells(options) if (scores := parts[name](cell))])


if __name__ == "__main__":
    main()
