"""The gain in a score other than accuracy, with bounds that hold for a few labels.

Each bound is a Bayesian bootstrap of the labelled rows, with one more row that is the worst possible for that bound.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

#: What each score is called in a sentence.
NAMES = {"recall": "Mean recall", "auroc": "AUROC", "brier": "The Brier score", "error": "The mean absolute error"}
_DRAWS = 4000


class Scores(NamedTuple):
    """Two models' probabilities, or for ``"error"`` their predictions, as ``(rows, columns)``."""

    metric: str
    before: np.ndarray
    after: np.ndarray

    def stakes(self) -> np.ndarray:
        """Rows are proposed in proportion to this: for a mean of losses, the most that a row can add to the gain."""
        if self.metric == "error":
            return np.abs(self.after - self.before).mean(1)
        if self.metric == "brier":
            squares = np.square(self.before).sum(1) - np.square(self.after).sum(1)
            return np.abs(squares[:, None] + 2 * (self.after - self.before)).max(1)
        return np.full(len(self.before), float(not np.array_equal(self.before, self.after)))

    def gain(self, rows: np.ndarray, labels: np.ndarray) -> tuple[float, float, float]:
        """The estimate and its 95% bounds. It is positive where the second model is better."""
        if not self.stakes().any():
            return 0.0, 0.0, 0.0
        measure = {"recall": self._recall, "auroc": self._auroc}.get(self.metric, self._mean_loss)
        generator = np.random.default_rng(0)

        def drawn(shape: list[float]) -> np.ndarray:
            weights = generator.standard_gamma(shape, (_DRAWS, len(shape))) + 1e-300
            return weights / weights.sum(1, keepdims=True)

        def even(shape: list[float]) -> np.ndarray:
            count = len(shape) - 1
            return np.array([[1 / count] * count + [0.0] if count else [1.0]])

        estimate = float(measure(rows, labels, even, 0.0)[0])
        if len(rows) == len(self.before):
            return estimate, estimate, estimate
        lower, upper = (float(np.quantile(measure(rows, labels, drawn, x), 0.5 + 0.475 * x)) for x in (-1.0, 1.0))
        return estimate, min(lower, estimate), max(upper, estimate)

    def _mean_loss(self, rows: np.ndarray, labels: np.ndarray, weigh: "Weigh", worst: float) -> np.ndarray:
        stakes = self.stakes()
        truth = labels if self.metric == "error" else np.eye(self.before.shape[1])[labels]
        gaps = [model[rows] - truth.reshape(len(rows), model.shape[1]) for model in (self.before, self.after)]
        before, after = (np.abs(gap).mean(1) if self.metric == "error" else np.square(gap).sum(1) for gap in gaps)
        shares = (before - after)[stakes[rows] > 0] / stakes[rows][stakes[rows] > 0]
        unlabelled = weigh([1.0] * (len(shares) + 1)) @ np.append(shares, worst)
        return ((before - after).sum() + unlabelled * np.delete(stakes, rows).sum()) / len(stakes)

    def _recall(self, rows: np.ndarray, labels: np.ndarray, weigh: "Weigh", worst: float) -> np.ndarray:
        before, after = (model[rows].argmax(1) == labels for model in (self.before, self.after))
        classes = self._classes(rows, labels)
        each = [np.append((1.0 * after - before)[labels == label], worst) for label in classes]
        return np.mean([weigh([1.0] * (len(x) - 1) + [len(classes) ** -0.5]) @ x for x in each], 0)

    def _auroc(self, rows: np.ndarray, labels: np.ndarray, weigh: "Weigh", worst: float) -> np.ndarray:
        """With more than two classes, the mean of each one's against the rest."""
        classes, each = [1] if self.before.shape[1] == 2 else self._classes(rows, labels), []
        for label in classes:
            is_on = labels == label
            before, after = (
                np.sign(x[rows[is_on], label, None] - x[rows[~is_on], label]) / 2 for x in (self.before, self.after)
            )
            pairs = np.pad(after - before, (0, 1), constant_values=worst)
            on, off = (weigh([1.0] * (size - 1) + [0.5 * len(classes) ** -0.5]) for size in pairs.shape)
            each.append(((on @ pairs) * off).sum(1))
        return np.mean(each, 0)

    def _classes(self, rows: np.ndarray, labels: np.ndarray) -> list[int]:
        """A class with no label yet may still be in the target."""
        return np.unique(labels).tolist() if len(rows) == len(self.before) else list(range(self.before.shape[1]))


#: Gives weights for the labelled rows and the worst one, from their Dirichlet parameters.
Weigh = Callable[[list[float]], np.ndarray]
