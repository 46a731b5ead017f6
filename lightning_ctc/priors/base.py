"""What all prior estimators share."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_ctc._checks import check_count
from lightning_ctc._domains import standardize, with_checked_labels
from lightning_ctc.distributed import Shard
from lightning_ctc.domain import Domain
from lightning_ctc.functional._label_shift import Z_95, interval_around, sampling_variance
from lightning_ctc.functional._labels import memberships
from lightning_ctc.functional._prior import count_classes
from lightning_ctc.functional._tensors import TINY, no_autocast, normalize

#: How much of the target's excess ``p (1 - p)`` is counted as possible error in a share.
DOUBT_FACTOR = 2.0
_SUMS = (
    "class_rows",
    "class_scores",
    "class_score_rows",
    "target_rows",
    "target_scores",
    "target_score_squares",
    "target_score_rows",
    "source_doubt",
    "target_doubt",
)


class PriorEstimator(Metric):
    """Estimates the target's class shares from labelled source batches and unlabelled target batches.

    Every estimator gives each row one score per class, and explains the target's mean scores as a mixture of
    the source classes' mean scores. Call ``update(source, target)`` with two :class:`Domain` batches, then
    ``compute()``. As with any metric, the ranks' sums are combined in ``compute``. It returns the plain
    estimate, which training and :class:`PriorCorrection` then shrink toward the source's prior where the evidence is
    weak. This class is not meant for subclassing.

    Args:
        num_classes: Needed only when there are no logits and the first batch may lack the last class.
        decay: What each update multiplies the earlier ones by. ``None`` forgets nothing when the estimator is used
            alone, and is 0.98 during training, where the features move.
    """

    full_state_update = True
    is_differentiable = False

    class_rows: Tensor
    class_scores: Tensor
    class_score_rows: Tensor
    target_rows: Tensor
    target_scores: Tensor
    target_score_squares: Tensor
    target_score_rows: Tensor
    source_doubt: Tensor
    target_doubt: Tensor

    def __init__(self, *, num_classes: int | None = None, decay: float | None = None) -> None:
        super().__init__()
        check_count(num_classes=num_classes)
        if decay is not None and not 0 < decay <= 1:
            raise ValueError(f"`decay` must be above 0 and at most 1, but got {decay!r}.")
        self.num_classes, self.decay = num_classes, decay
        for name in _SUMS:
            # Scalars, which the first batch broadcasts to their real shapes.
            self.add_state(name, torch.zeros((), dtype=torch.float32), dist_reduce_fx="sum", persistent=True)

    def update(self, source: Domain, target: Domain) -> None:
        """Add one batch of each domain."""
        source, target = standardize(source, target)
        if source.labels is None:
            raise ValueError("A prior estimator needs the source's labels: pass `Domain(features, logits, labels)`.")
        if self.num_classes is None:
            self.num_classes = count_classes(source.labels) if source.logits is None else source.logits.shape[1]
        source = with_checked_labels(source, self.num_classes)
        assert source.labels is not None
        classes = memberships(source.labels, self.num_classes).to(source.features)
        if not all(x.isfinite().all() for x in (*source[:2], *target[:2]) if x is not None):
            raise ValueError("The features or logits hold NaN or infinity, so this batch was not added.")
        with torch.no_grad(), no_autocast(classes.device):
            self._observe(source, target, classes, self.decay or 1.0)

    def compute(self) -> Tensor:
        """The target's class shares."""
        if not self.class_rows.any():
            raise RuntimeError("There is no estimate yet: call `update(source, target)` with labelled rows first.")
        with no_autocast(self.class_rows.device):
            return self._solve()

    def interval(self) -> Tensor:
        """``(classes, 2)``: a nominal 95% interval for each share, widened where the model doubts the target."""
        estimate = self.compute()
        with self.sync_context(), no_autocast(estimate.device):
            margin = self._margin(estimate)
        return interval_around(estimate, margin)

    def _solve(self) -> Tensor:
        raise NotImplementedError

    def _score(self, source: Domain, target: Domain, classes: Tensor, shard: Shard | None) -> dict[str, Tensor]:
        """This batch's sums of scores. By default a row's score is its one-hot prediction."""
        if source.logits is None or target.logits is None:
            raise ValueError(
                f'{type(self).__name__} needs both domains\' logits. Without them, use the kernel QP, prior="mmd".'
            )
        predicted = memberships(torch.cat([source.logits, target.logits]).argmax(1), classes.shape[1]).to(classes)
        target_scores = predicted[len(classes) :].sum(0)
        return {
            "class_scores": classes.T @ predicted[: len(classes)],
            "class_score_rows": classes.sum(0)[:, None],
            "target_scores": target_scores,
            "target_score_squares": target_scores,
            "target_score_rows": classes.new_full((), len(target.logits)),
        }

    def _observe(
        self,
        source: Domain,
        target: Domain,
        classes: Tensor,
        decay: float,
        shard: Shard | None = None,
        healthy: Tensor | None = None,
    ) -> None:
        """Add checked batches; where ``healthy`` is false, nothing changes."""
        sums = self._score(source, target, classes, shard)
        sums["class_rows"] = classes.sum(0)
        sums["target_rows"] = classes.new_full((), len(target.features))
        if source.logits is not None and target.logits is not None:
            probabilities = torch.cat([source.logits, target.logits]).softmax(1)
            doubt = probabilities - probabilities.square()
            sums["source_doubt"] = classes.sum(1) @ doubt[: len(classes)]
            sums["target_doubt"] = doubt[len(classes) :].sum(0)
        for name, value in sums.items():
            old = getattr(self, name)
            new = value.add(old, alpha=decay)
            setattr(self, name, new if healthy is None else torch.where(healthy, new, old))

    def _source_prior(self) -> Tensor:
        return normalize(self.class_rows)

    def _means(self) -> tuple[Tensor, Tensor]:
        """Mean scores of each source class, ``(classes, classes)``, and of the target, ``(classes,)``."""
        return (
            self.class_scores / self.class_score_rows.clamp_min(TINY),
            self.target_scores / self.target_score_rows.clamp_min(TINY),
        )

    def _margin(self, estimate: Tensor) -> Tensor:
        """Half of each share's interval: sampling error, plus the doubt that the target has and the source lacks."""
        class_means, target_means = self._means()
        target_rows = self.target_rows.clamp_min(1)
        spread = (self.target_score_squares / self.target_score_rows.clamp_min(TINY) - target_means.square()).clamp(0)
        noise = 1 / target_rows + (estimate.square() / self.class_rows.clamp_min(1)).sum()
        # The floor is the rule of three: a class never seen in n rows may still have a share of 3 / n.
        variance = sampling_variance(class_means, spread * noise, (self.class_rows > 0).to(spread))
        doubt = self.target_doubt / target_rows - self.source_doubt / self.class_rows.sum().clamp_min(1)
        margin = (Z_95 * variance.sqrt()).maximum(3 / target_rows) + DOUBT_FACTOR * doubt.clamp_min(0)
        # Scores that are the same for every class say nothing, and have no inverse.
        return margin.nan_to_num(1.0).clamp_max(1)

    def _options(self) -> dict[str, Any]:
        return {"decay": self.decay}

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        # torchmetrics adopts the stored tensors as they are, wherever they lie.
        device = self.class_rows.device
        super()._load_from_state_dict(*args, **kwargs)
        self.to(device)


# What the rest of the package needs of an estimator. As methods, these would be public for ever.


def observe(
    estimator: PriorEstimator,
    source: Domain,
    target: Domain,
    classes: Tensor,
    decay: float,
    shard: Shard | None,
    healthy: Tensor | None,
) -> None:
    estimator._observe(source, target, classes, decay, shard, healthy)


def solve_locally(estimator: PriorEstimator) -> tuple[Tensor, Tensor]:
    """The plain estimate and half of each share's interval, from this rank's sums."""
    estimate = estimator._solve()
    return estimate, estimator._margin(estimate)


def estimator_options(estimator: PriorEstimator) -> dict[str, Any]:
    return estimator._options()
