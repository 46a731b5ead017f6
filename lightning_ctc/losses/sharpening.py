"""The default recipe's loss. It is not public."""

from typing import Any

import torch
from torch import Tensor

from lightning_ctc.domain import Domain
from lightning_ctc.functional._clusters import cluster_head
from lightning_ctc.functional._predictions import balanced_votes, delayed_ramp, directions, nearest_votes
from lightning_ctc.functional._sharpening import (
    Term,
    agreement_term,
    confusion_term,
    cross_entropy_term,
    weighted_sum,
)
from lightning_ctc.functional._tensors import every_nth
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.losses.context import Context, host_progress, view_of

MEMORY, NEIGHBORS, REFIT_PERIOD = 512, 5, 10
TEMPERATURE, CARRIED_MASS = 2.3, 0.9
CLUSTER_WEIGHT, CLUSTER_DELAY = 0.3, 0.4
#: In the clusters, the view has this much of the features' spread.
VIEW_SPREAD = 0.5
#: Rows are remembered from this share of the run before they are needed.
HEAD_START = 0.1


class Sharpening(AdaptationLoss):
    """MCC, agreement with neighbours, and agreement with the target's clusters, on one memory of its latest rows.

    Args:
        confusion_delay: The share of the run after which MCC ramps up. With 0 it starts in full; ``None`` is never.
        neighbor_delay: The share of the run after which neighbours vote.
        balance: As in :class:`NeighborAgreement`.
        searched: How many of the latest rows can be neighbours.
        view_width: That of the view of the raw inputs, which joins the features in both agreements; 0 for none.
        agreeing_share: The share of the steps on which rows are remembered and both agreements are taken, at a weight
            that makes up for the others. Checkpoints that do not name it were trained with 1.
    """

    _needs_logits = True
    _reads_classes = False

    masses: Tensor
    rows: Tensor
    coefficients: Tensor
    intercepts: Tensor

    def __init__(
        self,
        *,
        confusion_delay: float | None,
        neighbor_delay: float,
        balance: float,
        searched: int,
        view_width: int,
        agreeing_share: float = 1.0,
    ) -> None:
        super().__init__()
        self.confusion_delay, self.neighbor_delay, self.balance = confusion_delay, neighbor_delay, balance
        self.searched, self.view_width, self.agreeing_share = searched, view_width, agreeing_share
        # On the host, where they can be read without waiting for a GPU.
        self._filled = self._taught = self._steps = 0

    @property
    def agrees_next(self) -> bool:
        """Whether the next call takes the agreements, and so reads the view."""
        return self._steps * self.agreeing_share % 1 < self.agreeing_share

    def _summed(self, source: Domain, target: Domain, context: Context) -> tuple[Tensor | None, dict[str, Tensor]]:
        assert target.logits is not None
        done, logits, terms = host_progress(context), target.logits.detach(), {}
        if self.confusion_delay is not None:
            weight = delayed_ramp(done, self.confusion_delay) if self.confusion_delay else 1.0
            terms["mcc"] = weight, self._confusion(logits)
        is_needed = done >= min(self.neighbor_delay, CLUSTER_DELAY) - HEAD_START
        if not self._filled or (is_needed and self.agrees_next):
            terms |= self._agreements(target.features.detach(), logits, context)
        self._put(_steps=self._steps + 1)
        total = weighted_sum(target.logits, list(terms.values())) if terms else None
        # A step that is logged may be one without the agreements, so their last values stand.
        return total, self.terms | {name: term.value for name, (_, term) in terms.items()}

    def _agreements(self, features: Tensor, logits: Tensor, context: Context) -> dict[str, tuple[float, Term]]:
        done, filled, terms = host_progress(context), self._filled, {}
        memory, shares = self.rows, logits.softmax(1)
        view = view_of(context, self.view_width, features)
        # Its parts are the direction, the view, the features and the prediction.
        rows = torch.cat([directions(features), view, features, shares], 1).nan_to_num_(0, 0, 0)
        width, classes = features.shape[1], shares.shape[1]
        key, point = slice(width + self.view_width), slice(width, -classes)
        if done > self.neighbor_delay and filled:
            kept = min(filled, self.searched)
            votes = balanced_votes(memory[:kept, -classes:], self.balance)
            votes = nearest_votes(rows[:, key], memory[:kept, key], votes, min(NEIGHBORS, kept))
            weight = delayed_ramp(done, self.neighbor_delay)
            terms["neighbors"] = weight / self.agreeing_share, agreement_term(shares, votes)
        if done > CLUSTER_DELAY and filled:
            if self._taught % REFIT_PERIOD == 0:
                self._fit_clusters(memory[:filled, point], memory[:filled, -classes:])
            self._put(_taught=self._taught + 1)
            taught = torch.addmm(self.intercepts, rows[:, point], self.coefficients).softmax(1)
            weight = CLUSTER_WEIGHT * delayed_ramp(done, CLUSTER_DELAY)
            terms["clusters"] = weight / self.agreeing_share, cross_entropy_term(shares, logits.log_softmax(1), taught)
        rows = every_nth(rows, MEMORY)
        self._put(rows=torch.cat([rows, memory[: MEMORY - len(rows)]]), _filled=min(MEMORY, filled + len(rows)))
        return terms

    def _confusion(self, logits: Tensor) -> Term:
        earlier = self.masses
        term, masses = confusion_term(logits, TEMPERATURE, earlier if self._filled else None, CARRIED_MASS)
        self._put(masses=earlier.where(masses.isnan(), masses))
        return term

    def _fit_clusters(self, points: Tensor, shares: Tensor) -> None:
        scales = torch.ones_like(points[0])
        scales[: self.view_width] = VIEW_SPREAD * points[:, self.view_width :].var(0, correction=0).sum().sqrt()
        coefficients, self.intercepts = cluster_head(points * scales, shares)
        self.coefficients = coefficients * scales[:, None]

    def _build(self, num_features: int, num_classes: int) -> None:
        self.register_buffer("masses", torch.zeros(2, num_classes))
        self.register_buffer("rows", torch.zeros(MEMORY, 2 * num_features + self.view_width + num_classes))
        self.register_buffer("coefficients", torch.zeros(self.view_width + num_features, num_classes))
        self.register_buffer("intercepts", torch.zeros(num_classes))

    def get_extra_state(self) -> Any:
        return torch.tensor([self._filled, self._taught, self._steps])

    def set_extra_state(self, state: Any) -> None:
        self._filled, self._taught, self._steps = (*state.tolist(), 0)[:3]
