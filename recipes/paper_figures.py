"""Figures 2 and 3 of Gong et al. 2016, on simulated data. Their tables are in recipes/benchmarks.

python recipes/paper_figures.py --repeats 3
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.svm import SVC

from lightning_ctc.functional import estimate_prior, mmd2
from lightning_ctc.linear import CTCClassifier


def figure2(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    labels, truth = torch.arange(500) % 2, (torch.arange(500) >= 400).long()
    source = torch.tensor([[1.0, 3.0], [4.0, 6.0]])[labels] + 0.75 * torch.randn(500, 2)
    target = torch.tensor([[1.0, 4.0], [4.0, 6.0]])[truth] + 0.75 * torch.randn(500, 2)
    # The paper's CIC for X2 exceeds its DIP, so it cannot be a minimum over alpha.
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


def simulate(seed: int, share: float, rows: int = 200) -> tuple[np.ndarray, ...]:
    """Section 5.1: five features are scaled and moved per class, two are mixed, and three stay.

    The paper does not give the shifts' sizes, so these are ours.
    """
    random = np.random.default_rng(seed)
    means, factors = random.uniform(-0.25, 0.25, (2, 10)), np.sqrt(0.02) * random.normal(size=(2, 7, 10))
    labels, truth = np.arange(rows) % 2, (np.arange(rows) >= share * rows).astype(int)
    source, target = (
        means[y] + np.einsum("nk,nkd->nd", random.normal(size=(rows, 7)), factors[y]) for y in (labels, truth)
    )
    target[:, :5] = target[:, :5] * random.uniform(0.5, 2, (2, 5))[truth] + random.uniform(-1, 1, (2, 5))[truth]
    target[:, 5:7] = target[:, 5:7] @ random.normal(size=(2, 2)) + random.uniform(-1, 1, 2)
    return source, labels, target, truth


def figure3(options: argparse.Namespace) -> None:
    def error(method: str, share: float, components: int) -> float:
        warmup = 2 if method == "ctc" else 0
        model = CTCClassifier(
            method=method, components=components, warmup=warmup, max_iter=5, estimator=SVC(kernel="linear")
        )
        tasks = [simulate(seed, share) for seed in range(options.repeats)]
        return np.mean([100 - 100 * model.fit(x, y, X_target=rows).score(rows, truth) for x, y, rows, truth in tasks])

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
            print(f"{name} by {label.lower()}:", *(f"{value:.1f}" for value in errors))
            axes.plot(values, errors, marker="o", label=name.upper())
        axes.set(xlabel=label, ylabel="Target error, %")
        axes.legend()
    figure.savefig(options.output / "figure3.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("runs/paper"))
    parser.add_argument("--repeats", type=int, default=10, help="simulations for each point")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    figure2(options)
    figure3(options)
