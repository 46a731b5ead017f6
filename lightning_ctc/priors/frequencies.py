"""The running estimate of a multi-label task: BBSE for each label by itself."""

import torch
from torch import Tensor

from lightning_ctc.distributed import Shard
from lightning_ctc.domain import Domain
from lightning_ctc.functional._label_shift import Z_95
from lightning_ctc.functional._tensors import TINY
from lightning_ctc.priors.base import DOUBT_FACTOR, PriorEstimator
from lightning_ctc.priors.bbse import BBSE
from lightning_ctc.priors.running import RunningPrior


class RunningFrequencies(RunningPrior):
    """It matches mean probabilities, since a rare label is seldom predicted outright.

    Attributes:
        known_rows: For each label, the source rows on which it was known to be on or off.
        sums: ``(3, 3, labels)``, decayed. For source rows without the label, those with it, and the target's: their
            number, and the sums of their probabilities and of the squares of those.
    """

    multilabel = True

    known_rows: Tensor
    sums: Tensor

    def __init__(self, num_labels: int, estimator: PriorEstimator | None) -> None:
        if estimator is not None and type(estimator) is not BBSE:
            raise ValueError(
                f"{type(estimator).__name__} estimates shares that sum to 1, so it has no meaning for a multi-label"
                ' task. Pass prior="auto" or "bbse", the known frequencies, or None.'
            )
        super().__init__(num_labels, None)
        self.estimator = estimator
        self.register_buffer("known_rows", torch.zeros(num_labels, dtype=torch.float32))
        self.register_buffer("sums", torch.zeros(3, 3, num_labels, dtype=torch.float32))

    @property
    def source_prior(self) -> Tensor:
        return self.class_rows / self.known_rows.clamp_min(TINY)

    def accepts(self, labels: Tensor) -> Tensor:
        return (labels <= 1).all()

    def weighed(self, classes: Tensor, mass: Tensor | None) -> tuple[Tensor, Tensor | None]:
        is_known = (classes >= 0).any(1).to(classes)
        return classes.clamp_min(0), is_known if mass is None else is_known * mass

    def count_labels(self, labels: Tensor) -> None:
        self.count(labels.clamp_min(0).sum(0))
        self.known_rows = self.known_rows + (labels >= 0).sum(0).to(self.known_rows)

    def shares_with(self, uncounted: Tensor | None) -> Tensor:
        return self.source_prior

    @torch.no_grad()
    def observe(
        self,
        source: Domain,
        target: Domain,
        classes: Tensor,
        shard: Shard | None,
        healthy: Tensor | None,
        *,
        mixed: bool = False,
        mass: Tensor | None = None,
    ) -> None:
        assert source.logits is not None and source.labels is not None and target.logits is not None
        assert mass is not None and healthy is not None
        known = (source.labels >= 0) * mass[:, None]
        own, other = (
            torch.stack([torch.ones_like(p), p, p * p]) for p in (source.logits.sigmoid(), target.logits.sigmoid())
        )
        sums = torch.stack([(own * known * (1 - classes)).sum(1), (own * known * classes).sum(1), other.sum(1)])
        sums = sums.where(healthy, 0.0)
        self.class_rows, self.known_rows = self.class_rows + sums[1, 0], self.known_rows + sums[:2, 0].sum(0)
        self.batches = self.batches + 1
        if self.estimator is not None and self.sees(turn := self._count_batch()):
            self.sums = sums.add(self.sums, alpha=self._decay())
            if self._solves(turn):
                self.estimate = self.solve()[0]

    def solve(self) -> tuple[Tensor, Tensor]:
        rows = self.sums[:, 0].clamp_min(TINY)
        means, squares = self.sums[:, 1] / rows, self.sums[:, 2] / rows
        off, on, target = means
        gap = (on - off).clamp_min(1e-6)
        raw = ((target - off) / gap).clamp(0, 1)
        # One more row of the widest spread, so that a label which was hardly seen counts as unknown.
        errors = ((squares - means.square()).clamp_min(0) + 0.25 / rows) / rows
        noise = (errors * torch.stack([1 - raw, raw, torch.ones_like(raw)]).square()).sum(0).sqrt() / gap
        unsure = means - squares
        doubt = unsure[2] - unsure[0].lerp(unsure[1], raw)
        margin = (Z_95 * noise + DOUBT_FACTOR * doubt.clamp_min(0)).nan_to_num(1.0).clamp_max(1)
        change = raw - self.source_prior
        explained = (margin / Z_95).square() / change.square().clamp_min(TINY)
        return raw - explained.clamp_max(1).square().maximum(margin.floor()) * change, margin
