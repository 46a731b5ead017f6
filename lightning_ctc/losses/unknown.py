"""``unknown_classes=True`` during training: which target rows to set aside, and a loss that keeps them unsure."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ctc._module import FullPrecisionModule
from lightning_ctc.domain import Domain
from lightning_ctc.functional._predictions import balanced_votes, delayed_ramp, directions
from lightning_ctc.functional._tensors import every_nth
from lightning_ctc.functional._unknown import is_set_aside, log_distance

MEMORY, NEIGHBORS = 512, 5
WEIGHT, DELAY = 0.5, 0.2
#: Nearly flat, but with a winner, so that a known row which is set aside stays right.
SMOOTHING = 0.7


class UnknownRows(FullPrecisionModule):
    """Remembers both domains' latest rows. A target row's columns are its direction, unit vector, votes and score."""

    source: Tensor
    target: Tensor

    def __init__(self, num_features: int, num_classes: int) -> None:
        super().__init__()
        self._widths = [num_features, num_features, num_classes, 1]
        self.register_buffer("source", torch.zeros(MEMORY, num_features))
        self.register_buffer("target", torch.zeros(MEMORY, sum(self._widths)))
        self._filled = [0, 0]

    def forward(
        self, source: Domain, target: Domain, done: float, sizes: tuple[float, float]
    ) -> tuple[Tensor, Tensor, float]:
        """Which rows are set aside, the term that flattens their predictions, and its weight.

        ``sizes`` are the datasets'. A longer memory would hold each row several times, as its own nearest neighbour.
        """
        assert target.logits is not None
        features, probabilities = target.features.detach(), target.logits.detach().softmax(1)
        keys, units, source_units = directions(features), F.normalize(features), F.normalize(source.features.detach())
        scores, aside, votes = (
            torch.zeros_like(keys[:, 0]),
            torch.zeros_like(keys[:, 0], dtype=torch.bool),
            probabilities,
        )
        if self._filled[1]:
            known, kept = (
                rows[: int(min(n, size))]
                for rows, n, size in zip((self.source, self.target), self._filled, sizes, strict=True)
            )
            kept_keys, kept_units, kept_votes, kept_scores = kept.split(self._widths, 1)
            nearest = (keys @ kept_keys.T).topk(min(NEIGHBORS, len(kept))).indices
            votes = probabilities + balanced_votes(kept_votes, 0.5)[nearest].mean(1)
            far = log_distance(units, known, 5)
            scores = far - log_distance(units, kept_units, 10, skip=1) / 2
            scores = (scores - scores.mean()).lerp(kept_scores[:, 0][nearest].mean(1), 0.5)
            aside = is_set_aside(scores, kept_scores[:, 0], far, log_distance(source_units, known, 5))
        news = [
            every_nth(x, MEMORY).nan_to_num(0, 0, 0)
            for x in (source_units, torch.cat([keys, units, probabilities, scores[:, None]], 1))
        ]
        self.source, self.target = (
            torch.cat([new, old])[:MEMORY] for new, old in zip(news, (self.source, self.target), strict=True)
        )
        self._filled = [min(MEMORY, count + len(new)) for count, new in zip(self._filled, news, strict=True)]
        errors = F.cross_entropy(
            target.logits.clamp_min(-1e4), votes.argmax(1), label_smoothing=SMOOTHING, reduction="none"
        )
        return aside, (aside * errors).mean(), WEIGHT * delayed_ramp(done, DELAY)

    def get_extra_state(self) -> Any:
        return torch.tensor(self._filled)

    def set_extra_state(self, state: Any) -> None:
        self._filled = state.tolist()
