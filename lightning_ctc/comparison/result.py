"""What ``compare`` returns."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from lightning_ctc._checks import check_row_count, checked_labels, checked_rows
from lightning_ctc.comparison.gain import Tally
from lightning_ctc.comparison.scores import NAMES, Scores

_NOT_AS_PROPOSED = (
    "The labelled rows are not the first that were proposed. Unless they were picked at random, the gain and its"
    " interval may be biased: rows that are easy to label can favour one model."
)


class Disagreement(NamedTuple):
    """``disputed`` maps a row to the classes that the two models give it, and is in a random order.

    For a score other than accuracy it holds every row that bears on ``scores``, with that row's place in them twice.
    """

    rows: Sequence[int]
    num_classes: int
    disputed: dict[int, tuple[int, int]]
    share: float
    scores: Scores | None = None


class Comparison:
    """Whether the second of two models is better on the target. ``compare`` makes one; print it to read it.

    Attributes:
        verdict: ``"better"``, ``"worse"`` or ``"unsure"``, by where ``gain_interval`` lies. It needs labels.
        reasons: Sentences that explain the verdict.
        disagreement: The share of the rows to which the models give different classes, or different numbers.
        gain: How much better the second model scores; accuracy is a fraction. ``None`` until ``with_labels``.
        gain_interval: 95% bounds on the gain. Without labels, all that the disagreement allows.
    """

    def __init__(self, found: Disagreement, labels: dict[int, Any] | None = None) -> None:
        self._found, self._labels = found, labels or {}
        self.disagreement: float = found.share
        gain, lower, upper, reasons = (
            self._by_accuracy(labels is not None) if found.scores is None else self._by_score(found.scores)
        )
        self.gain: float | None = None if labels is None else gain
        self.gain_interval: tuple[float, float] = lower, upper
        self.verdict: Literal["better", "worse", "unsure"] = (
            "better" if lower > 0 else "worse" if upper < 0 else "unsure"
        )
        known = sum(row in found.disputed for row in self._labels)
        if any(row not in self._labels for row in itertools.islice(found.disputed, known)):
            reasons.append(_NOT_AS_PROPOSED)
        self.reasons: list[str] = reasons

    def rows_to_label(self, n: int = 50) -> list[int]:
        """Up to ``n`` rows that bear on the score and have no label yet, as indices into the dataset.

        Their order is random, and the same in every call. Label them from the first on.
        """
        check_row_count(n)
        return list(itertools.islice((row for row in self._found.disputed if row not in self._labels), int(n)))

    def with_labels(self, labels: Mapping[Any, Any]) -> "Comparison":
        """A new comparison that knows ``{row: class index or value}`` too. A row's new label replaces its old one."""
        found = self._found
        if found.scores is not None and found.scores.metric == "error":
            new: list[Any] = [(row, _values(row, x, found.num_classes)) for row, x in checked_rows(labels, found.rows)]
        else:
            new = checked_labels(labels, found.rows, found.num_classes)
        checked = Comparison(found, self._labels | dict(new))
        if _NOT_AS_PROPOSED in checked.reasons:
            warnings.warn(_NOT_AS_PROPOSED, stacklevel=2)
        return checked

    def __str__(self) -> str:
        return "\n- ".join([f"Verdict: {self.verdict}", *self.reasons])

    def __repr__(self) -> str:
        return f"Comparison(verdict={self.verdict!r}, gain={self.gain}, gain_interval={self.gain_interval})"

    def _by_accuracy(self, has_labels: bool) -> tuple[float, float, float, list[str]]:
        rows, disputed, tally = len(self._found.rows), len(self._found.disputed), self._tally()
        gain, lower, upper = (count / rows for count in (tally.net_wins(), *tally.interval()))
        if not disputed:
            return (
                gain,
                lower,
                upper,
                [f"The models give the same class to all {rows:,} rows, so they are equally accurate."],
            )
        bound = (
            f"The models disagree on {disputed:,} of {rows:,} rows, so their accuracies differ by at most"
            f" {100 * self.disagreement:.1f} points."
        )
        advice = f"To measure which is more accurate, label {min(disputed, 50)} of the rows in dispute."
        return gain, lower, upper, [bound, *(self._measured(tally, gain, lower, upper) if has_labels else [advice])]

    def _by_score(self, scores: Scores) -> tuple[float, float, float, list[str]]:
        disputed, name = self._found.disputed, NAMES[scores.metric]
        known = {disputed[row][0]: label for row, label in self._labels.items() if row in disputed}
        labels = np.array(list(known.values()), dtype=float if scores.metric == "error" else int)
        gain, lower, upper = scores.gain(np.array(list(known), dtype=int), labels)
        if not disputed:
            reason = "The models give the same outputs on every row, so they score alike."
        elif not known:
            reason = f"{name} is not measured yet: label {min(len(disputed), 50)} of the proposed rows."
        else:
            bounds = f"a 95% interval from {lower:+.3g} to {upper:+.3g}"
            reason = f"{name} improved by {gain:+.3g} on {len(known):,} labels, with {bounds}."
        return gain, lower, upper, [reason]

    def _tally(self) -> Tally:
        disputed = self._found.disputed
        judged = [(label, *disputed[row]) for row, label in self._labels.items() if row in disputed]
        wins, losses = (
            sum(label == after for label, _, after in judged),
            sum(label == before for label, before, _ in judged),
        )
        return Tally(wins, losses, len(judged) - wins - losses, len(disputed) - len(judged))

    def _measured(self, tally: Tally, *values: float) -> list[str]:
        gain, lower, upper = (f"{100 * value:+.1f}" for value in values)
        counts = f"right only after: {tally.wins}; right only before: {tally.losses}; wrong in both: {tally.neither}"
        if not tally.labelled:
            reasons = ["None of those has a label, so nothing is measured yet."]
        elif not tally.unlabelled:
            reasons = [f"All of those have labels ({counts}), so accuracy changed by exactly {gain} points."]
        else:
            reasons = [
                f"Labels are known for {tally.labelled:,} of those ({counts}).",
                f"Accuracy changed by about {gain} points, with a 95% interval from {lower} to {upper}.",
            ]
            if values[1] <= 0 <= values[2]:
                reasons.append("That interval includes no change. More labels would narrow it.")
        if agreed := len(self._labels) - tally.labelled:
            reasons.append(f"Labels of rows on which the models agree ({agreed:,}) do not bear on the difference.")
        return reasons


def _values(row: int, given: Any, outputs: int) -> np.ndarray:
    values = np.asarray(given.tolist() if hasattr(given, "tolist") else given).reshape(-1)
    if values.dtype.kind not in "iuf" or len(values) != outputs or not np.isfinite(values).all():
        raise ValueError(f"Row {row}'s label must be {outputs} finite number(s), one an output, but is {given!r}.")
    return values
