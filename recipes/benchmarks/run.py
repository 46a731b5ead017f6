"""Runs a benchmark, resumes it, and prints its table.

    python recipes/benchmarks/run.py finetune none defaults --seeds 0 1
    python recipes/benchmarks/run.py wide cic ctc --only multiclass shifted --by family

build_data.py makes the data. Each run is kept under --output and never repeated, so empty that folder when the code
changes. Target labels only score a run, except for the few that a benchmark gives it.
"""

import argparse
import itertools
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import domains
import finetuning
import paper
import regression
import speed
import torch
import uses
import wide
from suite import Cell, Suite, Trial
from table import tabulate
from tqdm.auto import tqdm

SUITES = {
    suite.name: suite for part in (finetuning, wide, uses, domains, regression, paper, speed) for suite in part.SUITES
}


def chosen_cells(suite: Suite, words: Sequence[str]) -> list[Cell]:
    """Words for the same field add cells, and words for different fields narrow them."""
    wanted = {name for word in words for name in suite.groups.get(word, [word])}
    fields = [set(values) for values in zip(*suite.cells, strict=True)]
    if unknown := sorted(wanted.difference(*fields)):
        known = sorted(set(suite.groups).union(*fields) - {""})
        raise SystemExit(f"--only: {suite.name} has no {unknown[0]!r}. Choose from {known}.")
    allowed = [values & wanted or values for values in fields]
    return [cell for cell in suite.cells if all(value in own for value, own in zip(cell, allowed, strict=True))]


def main() -> None:
    listing = "\n".join(f"{name}: {suite.about}\n    {' '.join(suite.methods)}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=SUITES, metavar="suite")
    parser.add_argument("methods", nargs="*", help="by default, the suite's first")
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--only", nargs="+", default=[], help="families, pairs, conditions, or groups of them")
    parser.add_argument("--by", nargs="+", default=[], choices=Cell._fields, help="a row for each of these")
    parser.add_argument("--columns", nargs="+", default=[], help="by default, all")
    parser.add_argument("--kept", action="store_true", help="run nothing, and tabulate the runs that are kept")
    options = parser.parse_args()
    suite = SUITES[options.suite]
    methods = options.methods or [next(iter(suite.methods))]
    if unknown := [name for name in methods if name not in suite.methods]:
        parser.error(f"{suite.name} has no method {unknown[0]!r}. Choose from {list(suite.methods)}.")
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")

    keys = itertools.product(methods, options.seeds, chosen_cells(suite, options.only))
    trials = [Trial(suite, method, cell, seed, options.data, options.output) for method, seed, cell in keys]
    trials = [trial for trial in trials if trial.file.exists() or not options.kept]
    try:
        runs = [(trial, scores) for trial in tqdm(trials, disable=None, leave=False) if (scores := trial.scores())]
    except FileNotFoundError as error:
        raise SystemExit(f"{error}. Make the data with build_data.py, and pass its folder as --data.") from error
    print(tabulate(runs, options.by, options.columns))


if __name__ == "__main__":
    main()
