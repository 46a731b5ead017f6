"""Agreement with the nearest recent target rows."""

import torch
from torch import Tensor

from lightning_ctc._checks import check_count, check_non_negative, check_share
from lightning_ctc.domain import Domain
from lightning_ctc.functional._predictions import directions, neighbor_label_votes, neighbor_votes
from lightning_ctc.functional._tensors import remembered
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.losses.context import Context, probabilities

NEIGHBORS, MEMORY = 5, 512


class NeighborAgreement(AdaptationLoss):
    """Asks each target row's prediction p to agree with those of its nearest earlier target rows.

    Each remembered row votes with the prediction that it had:

        neighbors = the mean over target rows of 1 - p . q
        q         = the mean vote of the row's nearest remembered rows
        vote[c]   = p[c] / (c's share of all remembered p) ^ balance, scaled to sum to 1

    With several labels a row, it is the mean of that over the labels, and ``balance`` plays no part. It joins late:
    early, under a skewed target, it fixes the wrong clusters in place.

    This form is the library's own. It is kin to Yang et al., "Exploiting the Intrinsic Neighborhood Structure for
    Source-free Domain Adaptation", NeurIPS 2021. The arguments not listed here are :class:`AdaptationLoss`'s.

    Args:
        neighbors: How many rows vote, by cosine similarity of centred features.
        memory: How many of the latest target rows are searched.
        balance: With 0, large classes swallow small ones; with 1, they are split.
        delay: The share of the run that passes before the ramp begins.

    Example:
        The first call has no rows to ask. The second agrees with it, and the third swaps the classes.

        >>> loss, rows = NeighborAgreement(neighbors=1, memory=2), torch.eye(2)
        >>> [loss(Domain(rows, rows), Domain(rows, scale * rows)).item() for scale in (99, 99, -99)]
        [0.0, 0.0, 1.0]
    """

    _ramps = True
    _needs_logits = True

    keys: Tensor
    votes: Tensor

    def __init__(
        self,
        *,
        weight: float = 1.0,
        neighbors: int = NEIGHBORS,
        memory: int = MEMORY,
        balance: float = 0.5,
        delay: float = 0.25,
        ramp_steps: int | None = None,
        num_features: int | None = None,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(weight=weight, ramp_steps=ramp_steps, num_features=num_features, num_classes=num_classes)
        check_count(neighbors=neighbors, memory=memory)
        check_non_negative(balance=balance)
        check_share(delay=delay)
        if neighbors > memory:
            raise ValueError(f"`neighbors` is {neighbors}, but `memory` holds only {memory} rows. Raise `memory`.")
        self.neighbors, self.memory, self.balance, self.delay = neighbors, memory, balance, delay
        self._build_if_sized()

    def compute(self, source: Domain, target: Domain, context: Context) -> dict[str, Tensor]:
        assert target.logits is not None
        predicted, keys = probabilities(target.logits, context), directions(target.features.detach())
        if context.multilabel:
            votes, counts = neighbor_label_votes(keys, self.keys, self.votes, self.neighbors)
            disagreement = counts * (predicted + votes - 2 * predicted * votes).mean(1)
        else:
            votes = neighbor_votes(keys, self.keys, self.votes, self.neighbors, self.balance)
            disagreement = votes.sum(1) - (predicted * votes).sum(1)
        if self.training:
            self.keys, self.votes = remembered((self.keys, keys), (self.votes, predicted.detach()))
        return {"neighbors": disagreement.mean()}

    def _build(self, num_features: int, num_classes: int) -> None:
        self.register_buffer("keys", torch.zeros(self.memory, num_features))
        self.register_buffer("votes", torch.zeros(self.memory, num_classes))
