"""What two models' logits say, with no labels, about which is more accurate.

No sign changes when a model's logits are multiplied by a constant, so confidence alone earns nothing. Each changes its
sign when the models change places. recipes/compare_benchmark.py measures the rule.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Verdict = Literal["better", "worse", "unsure"]

LEAST_LEAN = 0.2
#: Below either, the signs are noise.
LEAST_DISPUTED_ROWS, LEAST_DISPUTED_SHARE = 5, 0.02
#: Merging classes tightens groups and pleases neighbours, so the winner must keep this part of the other's classes.
LEAST_CLASSES_KEPT = 0.85
NEIGHBORS, MOST_ROWS = 10, 2000


@dataclass(frozen=True)
class Signs:
    """Each pair is (before, after).

    Attributes:
        tightness: The share of the variance of a model's outputs that lies between its predicted classes.
        support: How far above chance a model gives one class to rows that are neighbours in the other's outputs.
        classes_used: The exponential of the entropy of a model's predicted classes.
    """

    rows: int
    disputed: int
    num_classes: int
    tightness: tuple[float, float]
    support: tuple[float, float]
    classes_used: tuple[float, float]

    @property
    def lean(self) -> float:
        """Positive for ``after``. Support counts double, as it varies half as much and no method trains on it."""
        evidence = _rise(self.tightness) + 2 * _rise(self.support)
        return evidence / math.sqrt(max(self.disputed, 1) / self.rows)

    def judge(self, least_lean: float = LEAST_LEAN) -> tuple[Verdict, list[str]]:
        if self.disputed < max(LEAST_DISPUTED_ROWS, LEAST_DISPUTED_SHARE * self.rows):
            return "unsure", ["That is too few to judge without labels."]
        if self.num_classes == 2:
            return "unsure", ["With two classes, no sign that needs no labels has proved reliable."]
        reasons = [
            f"The predicted classes form {'tighter' if _rise(self.tightness) > 0 else 'no tighter'} groups after than"
            f" before: they explain {self.tightness[1]:.0%} of the spread of the outputs, against"
            f" {self.tightness[0]:.0%}.",
            f"Rows that the other model finds alike get one class {'more' if _rise(self.support) > 0 else 'no more'}"
            f" often after than before: {self.support[1]:.2f} against {self.support[0]:.2f}, where 0 is chance and 1"
            " is always.",
        ]
        winner = int(self.lean > 0)
        if _rise(self.tightness) * _rise(self.support) <= 0:
            doubt = "These two signs do not point the same way."
        elif abs(self.lean) < least_lean:
            doubt = "These differences are too small to go by."
        elif self.classes_used[winner] < LEAST_CLASSES_KEPT * self.classes_used[1 - winner]:
            doubt = (
                f"But the predictions spread over about {self.classes_used[1]:.1f} classes after and"
                f" {self.classes_used[0]:.1f} before, and merging classes would give the same signs."
            )
        else:
            return "better" if winner else "worse", [*reasons, "These signs are a guess, and measure no accuracy."]
        return "unsure", [*reasons, doubt]


def measure_signs(before: Tensor, after: Tensor, order: Tensor) -> Signs:
    """``order`` is a shuffle of the rows, whose beginning stands for a large target."""
    first, second = before[order[:MOST_ROWS]], after[order[:MOST_ROWS]]
    classes, places = (first.argmax(1), second.argmax(1)), (_directions(first), _directions(second))
    return Signs(
        rows=len(before),
        disputed=int((before.argmax(1) != after.argmax(1)).sum()),
        num_classes=before.shape[1],
        tightness=(_tightness(places[0], classes[0]), _tightness(places[1], classes[1])),
        support=(_support(places[1], classes[0]), _support(places[0], classes[1])),
        classes_used=(_classes_used(classes[0]), _classes_used(classes[1])),
    )


def _rise(pair: tuple[float, float]) -> float:
    return pair[1] - pair[0]


def _directions(logits: Tensor) -> Tensor:
    centred = logits.double() - logits.double().mean(1, keepdim=True)
    return F.normalize(centred - centred.mean(0))


def _tightness(places: Tensor, classes: Tensor) -> float:
    centred, counts = places - places.mean(0), classes.bincount()
    sums = centred.new_zeros(len(counts), centred.shape[1]).index_add(0, classes, centred)
    return float((sums.square().sum(1) / counts.clamp_min(1)).sum() / centred.square().sum().clamp_min(1e-12))


def _support(places: Tensor, classes: Tensor) -> float:
    if len(places) < 2:
        return 0.0
    nearest = (places @ places.T).fill_diagonal_(-2).topk(min(NEIGHBORS, len(places) - 1)).indices
    differing = (classes[nearest] != classes[:, None]).float().mean()
    by_chance = 1 - (classes.bincount() / len(classes)).square().sum()
    return float(1 - (differing + 0.01) / (by_chance + 0.01))  # One class for every row scores 0.


def _classes_used(classes: Tensor) -> float:
    return float(torch.special.entr(classes.bincount() / len(classes)).sum().exp())
