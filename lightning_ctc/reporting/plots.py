"""The figures. They are built without pyplot, so they need no display and leave the user's figures alone."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_ctc._checks import import_extra
from lightning_ctc.correction.prior import PriorCorrection
from lightning_ctc.policy.config import Config
from lightning_ctc.reporting.summary import Summary

SOURCE_COLOR, TARGET_COLOR, TRUTH_COLOR = "#4477aa", "#ee7733", "#228833"
#: With more classes, only those whose share changed most are drawn.
MOST_BARS, MOST_LINES = 40, 10


def figures(summary: Summary) -> dict[str, Any]:
    """Every figure that this run has the data for, by name."""
    made, priors = target_figures(summary), summary.priors
    if priors is not None and priors.target is not None and priors.interval is not None and summary.facts.has_source:
        made["prior_over_time"] = _prior_lines(summary, _most_changed(priors.source, priors.target, MOST_LINES))
    return made | {"embedding": _embedding(summary), "losses": _curves(summary)}


def target_figures(summary: Summary, name: str = "Target") -> dict[str, Any]:
    """Those that each of several targets has of its own."""
    made, priors = {}, summary.priors
    if priors is not None and priors.target is not None:
        shares = {"Source": priors.source, f" {_plain(name)}": priors.target}
        made["prior"] = prior_bars(summary.class_names, shares, priors.interval, summary.facts.class_word())
    return made | ({"masks": _masks(summary)} if summary.facts.pictures else {})


def prior_bars(
    names: Sequence[str], shares: Mapping[str, Tensor], interval: Tensor | None = None, word: str = "Class"
) -> Any:
    """Up to three priors side by side; ``interval`` belongs to the second."""
    figure = _figure(3.2)
    axes = figure.subplots()
    source, target, *_ = shares.values()
    shown, width = _most_changed(source, target, MOST_BARS), 0.8 / len(shares)
    places = torch.arange(len(shown))
    for index, ((label, values), color) in enumerate(
        zip(shares.items(), (SOURCE_COLOR, TARGET_COLOR, TRUTH_COLOR), strict=False)
    ):
        errors = None if interval is None or index != 1 else (interval[shown].T - values[shown]).abs().numpy()
        offset = (index - (len(shares) - 1) / 2) * width
        axes.bar(
            (places + offset).numpy(),
            values[shown].numpy(),
            width,
            label=label,
            color=color,
            yerr=errors,
            ecolor="#555555",
        )
    labels = [_plain(names[index]) for index in shown]
    slant = {"rotation": 40, "ha": "right"} if max(map(len, labels)) * len(labels) > 70 else {}
    axes.set_xticks(places.numpy(), labels, **slant)
    figure.set_figheight(4 if slant else 3.2)
    axes.set(ylabel="Share", xlabel=word if len(shown) == len(names) else f"The {len(shown)} classes that changed most")
    _in_percent(axes)
    figure.legend(loc="outside upper left", ncols=len(shares), frameon=False)
    return figure


def priors_over_time(names: Sequence[str], periods: Mapping[str, PriorCorrection]) -> Any:
    """Above, each class's share with its interval. Below, the test for a shift of the inputs."""
    figure, found, places = _figure(5), list(periods.values()), list(range(len(periods)))
    shares, shifts = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    priors = torch.stack([x.target_prior for x in found])
    bounds = torch.stack([x.interval for x in found if x.interval is not None])
    source = found[0].source_prior
    shown, lines = _most_changed(source, source + (priors - source).abs().amax(0), MOST_LINES), []
    for index in shown:
        lines += shares.plot(places, priors[:, index].numpy(), marker="o")
        shares.fill_between(places, *bounds[:, index].T.numpy(), alpha=0.15, color=lines[-1].get_color(), linewidth=0)
    diagnoses = [x.diagnosis for x in found if x.diagnosis is not None]
    colors = [SOURCE_COLOR if x.shift == "balance" else TARGET_COLOR for x in diagnoses]
    shifts.bar(places, [x.residual for x in diagnoses], 0.5, color=colors)
    shifts.axhline(Config().most_residual, color="#555555", linewidth=1, linestyle="--")
    shares.set(ylabel="Estimated share", ylim=(0, None))
    shifts.set(ylabel="Input shift (z)")
    shifts.set_xticks(places, [_plain(name) for name in periods], rotation=40, ha="right")
    figure.legend(lines, [" " + _plain(names[index]) for index in shown], loc="outside right center", frameon=False)
    return figure


def _prior_lines(summary: Summary, shown: list[int]) -> Any:
    figure = _figure(3.2)
    axes = figure.subplots()
    points = [point for point in summary.history.points if point["prior"] is not None]
    lines = [axes.plot([p["step"] for p in points], [float(p["prior"][index]) for p in points])[0] for index in shown]
    axes.set(xlabel="Step", ylabel="Estimated share")
    _in_percent(axes)
    figure.legend(
        lines, [" " + _plain(summary.class_names[index]) for index in shown], loc="outside right center", frameon=False
    )
    return figure


def _masks(summary: Summary) -> Any:
    figure, colors = _figure(4.8), import_extra("matplotlib", "plot").colormaps["tab20"]
    for (above, below), (picture, classes) in zip(
        figure.subplots(2, len(summary.facts.pictures), squeeze=False).T, summary.facts.pictures, strict=True
    ):
        painted = colors(classes.numpy() * 2 % 19)
        painted[classes.numpy() < 0] = 1
        for axes, values in ((above, picture.numpy()), (below, painted)):
            axes.imshow(values, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
    shown = torch.cat([classes[classes >= 0] for _, classes in summary.facts.pictures]).unique().tolist()[:19]
    patches = [import_extra("matplotlib.patches", "plot").Patch(color=colors(index * 2 % 19)) for index in shown]
    names = [" " + _plain(summary.class_names[index]) for index in shown]
    figure.legend(patches, names, loc="outside right center", frameon=False)
    return figure


def _embedding(summary: Summary) -> Any:
    figure = _figure(3.8)
    for axes, (moment, points) in zip(figure.subplots(1, 2), summary.embeddings().items(), strict=True):
        for rows, label, color in zip(points, ("Source", "Target"), (SOURCE_COLOR, TARGET_COLOR), strict=True):
            if label == "Target" or summary.facts.has_source:
                axes.scatter(*rows.T.numpy(), s=9, alpha=0.6, linewidths=0, color=color, label=label)
        axes.set(title=moment, xticks=[], yticks=[])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower left", ncols=2, frameon=False, markerscale=2)
    return figure


def _curves(summary: Summary) -> Any:
    curves = summary.curves()
    columns = min(3, len(curves)) if len(curves) != 4 else 2
    rows = math.ceil(len(curves) / columns)
    figure = _figure(2.3 * rows)
    for index, (name, (steps, values)) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(rows, columns, index, title=_plain(name), xlabel="Step")
        axes.plot(steps, values, color=SOURCE_COLOR, linewidth=1)
    return figure


def _figure(height: float) -> Any:
    return import_extra("matplotlib.figure", "plot").Figure(figsize=(9, height), layout="constrained")


def _in_percent(axes: Any) -> None:
    axes.yaxis.set_major_formatter(lambda share, _: f"{round(100 * share, 6):g}%")


def _most_changed(source: Tensor, target: Tensor, most: int) -> list[int]:
    return sorted((target - source).abs().topk(min(most, len(source))).indices.tolist())


def _plain(name: str) -> str:
    """Short, and safe from matplotlib's reading of dollar signs as mathematics."""
    return (name if len(name) <= 24 else name[:23] + "…").replace("$", r"\$")
