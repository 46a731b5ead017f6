"""Figures 2 and 3 and Tables 2 and 3 of Gong et al. 2016, beside the paper's figures and skada's methods.

    python recipes/paper.py figure2 figure3 timing
    python recipes/paper.py table2 table3 --data DATA --skada 2

docs/linear.md describes DATA, and says which settings were chosen by looking at target labels.
"""

import argparse
import resource
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.io
import scipy.stats
import torch
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist
from sklearn.base import BaseEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.svm import SVC

from lightning_ctc.functional import estimate_prior, mmd2
from lightning_ctc.linear import CTCClassifier, CTCRegressor

SURF_FILES = {"A": "amazon", "C": "Caltech10", "D": "dslr", "W": "webcam"}
SURF_TASKS = ["A>C", "A>D", "A>W", "C>A", "C>D", "C>W", "W>A", "W>C", "W>D"]
WIFI_TASKS = ["t1t2", "t1t3", "t2t3", "hallway1", "hallway2", "hallway3"]
PAPER_TABLE_2 = {
    "SVM": [41.7, 41.4, 34.2, 51.8, 54.1, 46.8, 31.1, 31.5, 70.7],
    "CTC": [48.6, 52.9, 49.8, 58.1, 59.2, 58.6, 43.2, 38.3, 94.3],
}
PAPER_TABLE_3 = {"KRR": [80.84, 76.44, 67.12, 60.02, 49.38, 48.42], "CTC": [89.36, 94.80, 87.92, 86.98, 87.74, 82.02]}

SURF_OURS: dict[str, Any] = {"unit_rows": True, "self_training": 5, "warmup": 1, "max_iter": 0, "scale_penalty": 0.1}
WIFI_PUBLISHED: dict[str, Any] = {"components": 20, "learn_projection": True, "standardize": False, "warmup": 0}
WIFI_PUBLISHED |= {"scale_penalty": 1e-3, "location_penalty": 1e-4, "max_iter": 5}


class Task(NamedTuple):
    source: np.ndarray
    labels: np.ndarray
    target: np.ndarray
    truth: np.ndarray


Method = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def ours(estimator: BaseEstimator) -> Method:
    return lambda source, labels, target: estimator.fit(source, labels, X_target=target).predict(target)


def predictor(rows: np.ndarray, regression: bool) -> BaseEstimator:
    """The kernel machines that our estimators end with, for the baselines."""
    gamma = 0.5 / np.median(pdist(rows[:: 1 + len(rows) // 500])) ** 2
    return KernelRidge(alpha=0.1, kernel="rbf", gamma=gamma) if regression else SVC(C=3, gamma=gamma)


def unadapted(regression: bool) -> Method:
    return lambda source, labels, target: predictor(source, regression).fit(source, labels).predict(target)


def skada_methods(regression: bool, components: int) -> dict[str, Method]:
    """skada's adapters, each followed by the same predictor."""
    import skada

    def through(make: Callable[[float], Any]) -> Method:
        def method(source: np.ndarray, labels: np.ndarray, target: np.ndarray) -> np.ndarray:
            # Its label-aware adapters get WiFi's locations as classes, as ours do.
            classes = np.unique(labels, return_inverse=True)[1]
            x, y = np.concatenate([source, target]), np.concatenate([classes, np.full(len(target), -1)])
            domain = np.repeat([1, -2], [len(source), len(target)])
            result = make(predictor(source, regression).gamma).fit_transform(x, y, sample_domain=domain)
            x, extra = result if isinstance(result, tuple) else (result, {})
            weights = extra["sample_weight"][domain > 0].clip(0) if "sample_weight" in extra else None
            return (
                predictor(x[domain > 0], regression)
                .fit(x[domain > 0], labels, sample_weight=weights)
                .predict(x[domain < 0])
            )

        return method

    return {
        "skada MMDLSConS": through(lambda gamma: skada.MMDLSConSMappingAdapter(gamma=gamma, max_iter=20)),
        "skada MMDTarSReweight": through(lambda gamma: skada.MMDTarSReweightAdapter(gamma=gamma)),
        "skada CORAL": through(lambda _: skada.CORALAdapter()),
        "skada subspace alignment": through(lambda _: skada.SubspaceAlignmentAdapter(n_components=components)),
    }


def print_row(name: str, scores: Iterable[float], seconds: float | None = None) -> None:
    scores = list(scores)
    timing = "" if seconds is None else f"{seconds:8.2f} s a fit"
    print(f"{name:<30}" + "".join(f"{score:9.1f}" for score in [*scores, np.mean(scores)]) + timing, flush=True)


def score_row(name: str, method: Method, tasks: list[list[Task]], tolerance: float) -> None:
    start = time.perf_counter()
    scores = [
        np.mean([100 * np.mean(abs(method(*t[:3]) - t.truth) <= tolerance) for t in repeats]) for repeats in tasks
    ]
    print_row(name, scores, (time.perf_counter() - start) / sum(map(len, tasks)))


def print_header(title: str, tasks: list[str], published: dict[str, list[float]]) -> None:
    print(f"\n{title:<30}" + "".join(f"{task:>9}" for task in [*tasks, "mean"]))
    for name, scores in published.items():
        print_row(f"the paper's {name}", scores)


def table2(options: argparse.Namespace) -> None:
    def read(letter: str, power: float) -> tuple[np.ndarray, np.ndarray]:
        stored = scipy.io.loadmat(options.data / f"office_caltech_surf/{SURF_FILES[letter]}_SURF_L10.mat")
        shares = stored["fts"] / stored["fts"].sum(1, keepdims=True)
        return np.nan_to_num(scipy.stats.zscore(shares**power)), stored["labels"].ravel().astype(int)

    usual, rooted = (
        [[Task(*read(task[0], power), *read(task[2], power))] for task in SURF_TASKS] for power in (1, 0.5)
    )
    print_header("Table 2: SURF, accuracy", SURF_TASKS, PAPER_TABLE_2)
    methods = {"SVM": unadapted(False), "CTC as published": ours(CTCClassifier())}
    methods["CTC-TIP as published"] = ours(CTCClassifier(preserve=1e-3))
    for name, method in (methods | (skada_methods(False, 50) if options.skada else {})).items():
        score_row(name, method, usual, 0)
    score_row("SVM, square roots", unadapted(False), rooted, 0)
    score_row("ours, square roots", ours(CTCClassifier(**SURF_OURS)), rooted, 0)


def table3(options: argparse.Namespace) -> None:
    def subset(stored: dict[str, np.ndarray], seed: int) -> Task:
        random, parts = np.random.default_rng(seed), []
        for domain in "12":
            x, y = stored[f"X{domain}"].astype(float), stored[f"Y{domain}"].ravel().astype(float)
            kept = random.permutation(len(y))[: int(0.6 * len(y))]
            parts += [x[kept], y[kept]]
        return Task(*parts)

    files = [scipy.io.loadmat(options.data / f"wifi/{task}.mat") for task in WIFI_TASKS]
    tasks = [[subset(stored, seed) for seed in range(options.repeats)] for stored in files]
    print_header("Table 3: WiFi, within 3 m", WIFI_TASKS, PAPER_TABLE_3)
    methods = {
        "KRR": unadapted(True),
        "CTC as published": ours(CTCRegressor(**WIFI_PUBLISHED)),
        "ours": ours(CTCRegressor()),
    }
    for name, method in methods.items():
        score_row(name, method, tasks, 3)
    for name, method in skada_methods(True, 10).items() if options.skada else ():
        score_row(name, method, [repeats[: options.skada] for repeats in tasks], 3)


def figure2(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    labels, truth = torch.arange(500) % 2, (torch.arange(500) >= 400).long()
    source = torch.tensor([[1.0, 3.0], [4.0, 6.0]])[labels] + 0.75 * torch.randn(500, 2)
    target = torch.tensor([[1.0, 4.0], [4.0, 6.0]])[truth] + 0.75 * torch.randn(500, 2)
    sigma = float(torch.pdist(source).median())
    print("\nFigure 2: the squared MMD of each feature, where only X1 is invariant given the class")
    for index, (paper_dip, paper_cic) in enumerate([(7.72e-2, 2.25e-4), (2.38e-2, 6.44e-2)]):
        s, t = source[:, [index]], target[:, [index]]
        dip, cic = (mmd2(s, t, source_weights=w, bandwidth=sigma) for w in (None, estimate_prior(s, labels, t)[labels]))
        print(f"X{index + 1}: DIP {dip:.2e} (the paper: {paper_dip:.2e}), CIC {cic:.2e} (the paper: {paper_cic:.2e})")
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, rows, classes, title in zip(panels, (source, target), (labels, truth), ("Source", "Target"), strict=True):
        axes.scatter(*rows.T, c=classes, s=8, cmap="coolwarm")
        axes.set(title=title, xlabel="X1", ylabel="X2")
    figure.savefig(options.output / "figure2.png")


def simulate(seed: int, share: float, rows: int = 200) -> Task:
    """Section 5.1: five features are scaled and moved per class, two are mixed, and three stay."""
    random = np.random.default_rng(seed)
    means, factors = random.uniform(-0.25, 0.25, (2, 10)), np.sqrt(0.02) * random.normal(size=(2, 7, 10))
    labels, truth = np.arange(rows) % 2, (np.arange(rows) >= share * rows).astype(int)
    source, target = (
        means[y] + np.einsum("nk,nkd->nd", random.normal(size=(rows, 7)), factors[y]) for y in (labels, truth)
    )
    target[:, :5] = target[:, :5] * random.uniform(0.5, 2, (2, 5))[truth] + random.uniform(-1, 1, (2, 5))[truth]
    target[:, 5:7] = target[:, 5:7] @ random.normal(size=(2, 2)) + random.uniform(-1, 1, 2)
    return Task(source, labels, target, truth)


def figure3(options: argparse.Namespace) -> None:
    def error(method: str, share: float, components: int) -> float:
        warmup = 2 if method == "ctc" else 0
        model = CTCClassifier(
            method=method, components=components, warmup=warmup, max_iter=5, estimator=SVC(kernel="linear")
        )
        tasks = [simulate(seed, share) for seed in range(options.repeats)]
        return np.mean([100 * np.mean(ours(model)(*task[:3]) != task.truth) for task in tasks])

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    by_ratio, by_width = figure.subplots(1, 2)
    ratios, widths = [0.2, 0.6, 1.0, 1.4, 1.8], [1, 3, 5, 7, 9]
    print(f"\nFigure 3: error in percent, at the class ratios {ratios} and at the dimensions {widths}")
    for axes, values, label, curves in (
        (by_ratio, ratios, "Class ratio", {m: [error(m, ratio / 2, 5) for ratio in ratios] for m in ("dip", "cic")}),
        (
            by_width,
            widths,
            "Dimension",
            {m: [error(m, 0.5, d) for d in widths] for m in ("dip", "ctc")} | {"getars": [error("getars", 0.5, 1)] * 5},
        ),
    ):
        for name, errors in curves.items():
            print_row(f"{name} by {label.lower()}", errors)
            axes.plot(values, errors, marker="o", label=name.upper())
        axes.set(xlabel=label, ylabel="Target error, %")
        axes.legend()
    figure.savefig(options.output / "figure3.png")


def timing(options: argparse.Namespace) -> None:
    random = np.random.default_rng(0)
    for rows in (options.rows, 10 * options.rows):
        labels, centres = np.arange(rows) % 10, random.normal(size=(10, 800)) / 4
        source, target = (centres[labels] + offset + random.normal(size=(rows, 800)) for offset in (0, 0.1))
        start = time.perf_counter()
        CTCClassifier().fit(source, labels, X_target=target)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{rows} x {rows} rows, 800 features: {time.perf_counter() - start:.1f} s, {peak:.2f} GB peak memory")


def main() -> None:
    parts = {part.__name__: part for part in (figure2, figure3, table2, table3, timing)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--output", type=Path, default=Path("runs/paper"))
    parser.add_argument("--repeats", type=int, default=10, help="WiFi subsets, and simulations")
    parser.add_argument("--rows", type=int, default=1000, help="of the smaller timed fit")
    parser.add_argument("--skada", type=int, metavar="SUBSETS", help="also run skada, on this many WiFi subsets")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
