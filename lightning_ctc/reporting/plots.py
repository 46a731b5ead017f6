"""The figures. They are built without pyplot, so they need no display and leave the user's figures alone."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_ctc._checks import import_extra
from lightning_ctc.reporting.summary import Summary

SOURCE_COLOR, TARGET_COLOR, TRUTH_COLOR = "#4477aa", "#ee7733", "#228833"
#: With more classes, only those whose share changed most are drawn.
MOST_BARS, MOST_LINES = 40, 10


def figures(summary: Summary) -> dict[str, Any]:
    """Every figure that this run has the data for, by name."""
    made = {}
    priors = summary.priors
    if priors is not None and priors.target is not None:
        shares = {"Source": priors.source, "Target": priors.target}
        made["prior"] = prior_bars(summary.class_names, shares, priors.interval)
        if priors.interval is not None and summary.facts.has_source:
            made["prior_over_time"] = _prior_lines(summary, _most_changed(priors.source, priors.target, MOST_LINES))
    if summary.facts.pictures:
        made["masks"] = _masks(summary)
    return made | {"embedding": _embedding(summary), "losses": _curves(summary)}


def prior_bars(names: Sequence[str], shares: Mapping[str, Tensor], interval: Tensor | None = None) -> Any:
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
    axes.set(
        ylabel="Share", xlabel="Class" if len(shown) == len(names) else f"The {len(shown)} classes that changed most"
    )
    figure.legend(loc="outside upper center", ncols=len(shares), frameon=False)
    return figure


def _prior_lines(summary: Summary, shown: list[int]) -> Any:
    figure = _figure(3.2)
    axes = figure.subplots()
    points = [point for point in summary.history.points if point["prior"] is not None]
    lines = [axes.plot([p["step"] for p in points], [float(p["prior"][index]) for p in points])[0] for index in shown]
    axes.set(xlabel="Step", ylabel="Estimated share")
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
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False, markerscale=2)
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


def _most_changed(source: Tensor, target: Tensor, most: int) -> list[int]:
    return sorted((target - source).abs().topk(min(most, len(source))).indices.tolist())


def _plain(name: str) -> str:
    """Short, and safe from matplotlib's reading of dollar signs as mathematics."""
    return (name if len(name) <= 24 else name[:23] + "…").replace("$", r"\$")
