"""Accuracy, harm and the prior's intervals on 18 families of real data, each under four conditions.

    python recipes/wide_benchmark.py DATA defaults --seeds 0 1 2
    python recipes/wide_benchmark.py DATA cic mcc --families reviews gas --record runs/wide.jsonl

A cell is one pair under one condition, averaged over the seeds. docs/results.md describes DATA. Each run is also
scored after `add_labels` with 20 of the target's labels, on its other rows. No other target label reaches a model.
"""

import argparse
import itertools
import json
import logging
import math
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from shift_benchmark import Batches, Network
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from wide_data import CONDITIONS, FAMILIES, make_pair

from lightning_ctc import CDAN, CIC, CTC, MCC, MMD, DomainAdaptation
from lightning_ctc.policy.config import Config

#: A cell is harmed when it ends more than this many points below no adaptation.
HARM = 3
LABELS = 20

#: Each gives the callback's options.
METHODS: dict[str, Callable[[], dict[str, Any]]] = {
    "cic": lambda: {"losses": [CIC()]},
    "ctc": lambda: {"losses": [CTC()]},
    "cic_paper": lambda: {"losses": [CIC(joint=False)]},
    "ctc_paper": lambda: {"losses": [CTC(joint=False)]},
    "ctc_32": lambda: {"losses": [CTC(components=32)]},
    "ctc_cdan": lambda: {"losses": [CTC(), CDAN()]},
    "cdan": lambda: {"losses": [CDAN()]},
    "cdan_paper": lambda: {"losses": [CDAN(balance=False)]},
    "cdan_uniform": lambda: {"losses": [CDAN(mapping="random", distribution="uniform")]},
    "cdan_gaussian": lambda: {"losses": [CDAN(mapping="random", distribution="gaussian")]},
    "cdan_bernoulli": lambda: {"losses": [CDAN(mapping="random", distribution="bernoulli")]},
    "mcc": lambda: {"losses": [MCC()]},
    "mmd": lambda: {"losses": [MMD()], "prior": None},
}


UNADAPTED = ("balance", "correct")
#: The defaults with one part switched off: the config's changes, and then the actions under which a run is exactly the
#: defaults', so that theirs stands for it.
VARIANTS: dict[str, tuple[dict[str, float], tuple[str, ...]]] = {
    "no_residual": ({"most_residual": -math.inf}, ("correct", "sharpen", "refine")),
    "no_overlap": ({"most_overlap": math.inf}, (*UNADAPTED, "sharpen")),
    "no_limit": ({"most_changed": 1.0}, ("balance", "sharpen", "refine")),
    "no_refine": ({"most_refined_disagreement": -1}, (*UNADAPTED, "sharpen")),
    "no_mcc": ({"mcc_weight": 0.0}, (*UNADAPTED, "refine")),
    "no_cic": ({"cic_weight": 0.0}, UNADAPTED),
    "no_neighbors": ({"neighbor_weight": 0.0}, UNADAPTED),
    "no_clusters": ({"cluster_weight": 0.0}, UNADAPTED),
}
METHODS |= dict.fromkeys(("defaults", *VARIANTS), dict)


class FamilyNetwork(Network):
    def __init__(self, layers: list[nn.Module], classes: int, steps: int) -> None:
        L.LightningModule.__init__(self)
        self.layers, self.steps = nn.Sequential(*layers, nn.Linear(64, classes)), steps


class Record(dict[tuple[Any, ...], dict[str, Any]]):
    """Each run's scores, which are kept in a file if there is one."""

    def __init__(self, file: Path | None) -> None:
        lines = file.read_text(encoding="utf-8").splitlines() if file and file.exists() else []
        super().__init__({tuple(key): scores for key, scores in map(json.loads, lines)})
        self._file = file

    def add(self, key: tuple[Any, ...], scores: dict[str, Any]) -> None:
        self[key] = scores
        if self._file:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a", encoding="utf-8") as file:
                print(json.dumps([key, scores]), file=file)


def callback_for(method: str, target: TensorDataset, batch_size: int) -> DomainAdaptation | None:
    if method == "none":
        return None
    adapt = DomainAdaptation(target, batch_size=batch_size, **METHODS[method]())
    adapt.config = Config(**VARIANTS[method][0]) if method in VARIANTS else adapt.config
    return adapt


def logits_file(folder: Path, *key: Any) -> Path:
    """``key`` is the method, family, pair, condition and seed."""
    return folder / ("-".join(map(str, key)).replace(">", "-to-").replace(" ", "_") + ".pt")


def run(root: Path, keep: Path | None, method: str, name: str, pair: str, condition: str, seed: int) -> dict[str, Any]:
    family = FAMILIES[name]
    source, target = make_pair(root, family, pair, condition, seed)
    rows, truth = target.tensors
    classes = 1 + int(max(source.tensors[1].max(), truth.max()))
    torch.manual_seed(seed)
    model = FamilyNetwork(family.layers(rows[0]), classes, family.steps)
    adapt = callback_for(method, TensorDataset(rows), 64)
    loader = DataLoader(Batches(*source.tensors), batch_size=64, shuffle=True, drop_last=True, collate_fn=list)
    L.Trainer(max_steps=family.steps, accelerator="cpu", callbacks=adapt, barebones=True).fit(model, loader)
    with torch.no_grad():
        logits = model.eval().layers(rows)
    if keep is not None:
        keep.mkdir(parents=True, exist_ok=True)
        saved = {"logits": logits, "weights": model.layers.state_dict()}
        torch.save(saved, logits_file(keep, method, name, pair, condition, seed))
    scores = scored(logits, truth, source.tensors[1], adapt) | {
        "right": "".join(map(str, (logits.argmax(1) == truth).int().tolist()))
    }
    found = None if adapt is None else adapt.diagnosis
    action = found and (found.shift if found.shift == "balance" else found.action)
    if adapt is not None and adapt.target_prior is not None:
        asked = adapt.rows_to_label(LABELS)
        adapt.add_labels({row: truth[row] for row in asked})
        with torch.no_grad():
            after = scored(model.layers(rows), truth, source.tensors[1], adapt, asked)
        scores |= {f"labelled {key}": value for key, value in after.items()} | {"asked": asked}
    return scores | {"action": action, "classes": classes}


def scored(
    logits: Tensor, truth: Tensor, source: Tensor, adapt: DomainAdaptation | None, left_out: Any = ()
) -> dict[str, Any]:
    classes, estimate = logits.shape[1], None if adapt is None else adapt.target_prior
    shares, prior = (labels.bincount(minlength=classes) / len(labels) for labels in (truth, source))
    kept = [row for row in range(len(truth)) if row not in left_out]
    predicted, truth = logits[kept].softmax(1), truth[kept]
    right = (predicted.argmax(1) == truth).float()
    scores = {
        "accuracy": 100 * right.mean(),
        "recall": 100 * torch.stack([right[truth == label].mean() for label in truth.unique()]).mean(),
        "Brier": (predicted - F.one_hot(truth, classes)).square().sum(1).mean(),
        "prior L1": ((prior if estimate is None else estimate) - shares).abs().sum(),
    }
    if adapt is not None and estimate is not None:
        lower, upper = adapt.target_prior_interval.T
        scores |= {"covered": ((lower <= shares) & (shares <= upper)).float().mean(), "width": (upper - lower).mean()}
    return {key: float(value) for key, value in scores.items()}


def summarize(method: str, results: dict[tuple[Any, ...], dict[str, Any]], cells: list[Any], seeds: list[int]) -> None:
    """Families count alike in every mean."""

    def of_cell(score: str, cell: tuple[str, str, str], of: str = method) -> float:
        return np.nanmean([results[(of, *cell, seed)].get(score, np.nan) for seed in seeds])

    def table(score: str, of: str = method) -> np.ndarray:
        groups = [[[cell for cell in cells if cell[::2] == (name, kind)] for kind in CONDITIONS] for name in names]
        return np.array([[np.mean([of_cell(score, cell, of) for cell in group]) for group in row] for row in groups])

    names = list(dict.fromkeys(cell[0] for cell in cells))
    ours, none, covered = table("accuracy"), table("accuracy", "none"), table("covered")
    print(f"\n{method:16}", *(f"{condition:>14}" for condition in (*CONDITIONS, "covered")))
    for name, *rows in (*zip(names, ours, none, covered, strict=True), ("mean", ours.mean(0), none.mean(0), covered)):
        print(
            f"{name:16}", *(f"{a:7.1f} ({b:4.1f})" for a, b in zip(*rows[:2], strict=True)), f"{rows[2].mean():14.0%}"
        )
    changes = np.array([of_cell("accuracy", cell) - of_cell("accuracy", cell, "none") for cell in cells])
    means = [
        f"{key} {table(key).mean():.3f} ({table(key, 'none').mean():.3f})" for key in ("recall", "prior L1", "Brier")
    ]
    print(f"accuracy {ours.mean():.1f} ({none.mean():.1f}), gain {(ours - none).mean():+.1f}", *means, sep=", ")
    print(f"{(changes < -HARM).sum()} of {len(cells)} cells harmed, worst change {changes.min():+.1f}")
    several = {cell[0] for cell in cells if results[(method, *cell, seeds[0])]["classes"] > 2}
    if several:
        *shifted, balance = (ours - none)[[name in several for name in names]].mean(0)
        print(f"over two classes: {np.mean(shifted):+.1f} under a shift, {balance:+.1f} where only the balance differs")
    print("interval width by condition:", *(f"{width:.2f}" for width in table("width").mean(0)), flush=True)
    runs = [
        (results[(method, *key)], results[("none", *key)])
        for key in ((*cell, seed) for cell in cells for seed in seeds)
    ]
    losses = np.array([own["accuracy"] - other["accuracy"] for own, other in runs])
    print(f"{(losses < -10).sum()} of {len(runs)} runs lose over 10 points, the worst {losses.min():+.1f}")
    if all("asked" in own for own, _ in runs):
        for own, other in runs:
            right = [x == "1" for row, x in enumerate(other["right"]) if row not in own["asked"]]
            own["labelled gain"] = own["labelled accuracy"] - 100 * np.mean(right)
        gains, shown = table("labelled gain"), ("recall", "Brier", "prior L1", "covered", "width")
        harmed, worst = (
            sum(of_cell("labelled gain", cell) < -HARM for cell in cells),
            min(own["labelled gain"] for own, _ in runs),
        )
        print(f"with {LABELS} labels: gain {gains.mean():+.1f}, by condition", *(f"{x:+.1f}" for x in gains.mean(0)))
        print(
            f"{harmed} cells harmed, worst run {worst:+.1f}",
            *(f"{x} {table(f'labelled {x}').mean():.3f}" for x in shown),
            sep=", ",
            flush=True,
        )


def leave_one_out(methods: list[str], results: dict[tuple[Any, ...], Any], cells: list[Any], seeds: list[int]) -> None:
    """Each family gets the method with the best mean gain, less a quarter point a harmed cell, on the others."""

    def gains(method: str, name: str) -> np.ndarray:
        own = [cell for cell in cells if cell[0] == name]
        scores = [
            [[results[(of, *cell, seed)]["accuracy"] for seed in seeds] for cell in own] for of in (method, "none")
        ]
        return np.subtract(*scores).mean(1)

    def merit(method: str, others: list[str]) -> float:
        found = [gains(method, other) for other in others]
        return np.mean([x.mean() for x in found]) - sum((x < -HARM).sum() for x in found) / 4

    names = list(dict.fromkeys(cell[0] for cell in cells))
    chosen = {name: max(methods, key=partial(merit, others=[x for x in names if x != name])) for name in names}
    held_out = [gains(method, name) for name, method in chosen.items()]
    print(f"\nChosen without each family: {chosen}")
    changes, mean = np.concatenate(held_out), np.mean([x.mean() for x in held_out])
    print(f"gain {mean:+.1f}, {(changes < -HARM).sum()} cells harmed, worst change {changes.min():+.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("methods", nargs="+", choices=["none", *METHODS])
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--record", type=Path, help="a file that keeps each run's scores; those in it are not rerun")
    parser.add_argument("--logits", type=Path, help="a folder that keeps each run's target logits and weights")
    parser.add_argument("--leave_out", action="store_true", help="choose among the methods without each family in turn")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")

    results = Record(options.record)
    pairs = [(name, pair) for name in options.families for pair in FAMILIES[name].pairs.split()]
    cells = [(*pair, condition) for pair in pairs for condition in CONDITIONS]
    for method in options.methods:
        for name, seed, cell in itertools.product(("none", method), options.seeds, cells):
            if (key := (name, *cell, seed)) not in results:
                usual = results.get(("defaults", *cell, seed), {})
                is_same = name in VARIANTS and usual.get("action") in VARIANTS[name][1]
                results.add(key, usual if is_same else run(options.data, options.logits, *key))
        summarize(method, results, cells, options.seeds)
    if options.leave_out:
        leave_one_out(options.methods, results, cells, options.seeds)


if __name__ == "__main__":
    main()
