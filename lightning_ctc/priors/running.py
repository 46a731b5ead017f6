"""The guarded estimate that training reads."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lightning_ctc._checks import check_choice
from lightning_ctc._module import FullPrecisionModule
from lightning_ctc.distributed import Shard
from lightning_ctc.domain import Domain
from lightning_ctc.functional._label_shift import interval_around, shrink
from lightning_ctc.functional._labels import IGNORED, labels_are_valid, memberships
from lightning_ctc.functional._tensors import YES, is_free_to_read, no_autocast, normalize
from lightning_ctc.priors.base import PriorEstimator, observe, solve_locally
from lightning_ctc.priors.bbse import BBSE
from lightning_ctc.priors.kernel_qp import KernelQP
from lightning_ctc.priors.mlls import MLLS
from lightning_ctc.priors.rlls import RLLS

ESTIMATORS: dict[str, type[PriorEstimator]] = {"mmd": KernelQP, "bbse": BBSE, "rlls": RLLS, "mlls": MLLS}
TRAINING_DECAY = 0.98
#: An estimator is at most this many batches behind.
MOST_POSTPONED = 5
#: Estimators hold classes x classes matrices.
MOST_CLASSES = 5000
#: An estimate is distrusted when its margins sum to more than this; the largest possible L1 error is 2.
MOST_TRUSTED_MARGIN = 0.6


def as_estimator(estimator: str | PriorEstimator, argument: str) -> PriorEstimator:
    if isinstance(estimator, PriorEstimator):
        return estimator
    check_choice(argument, estimator, ESTIMATORS)
    return ESTIMATORS[estimator]()


def distrust(margin: Tensor) -> str | None:
    """Why an estimate cannot be trusted, if it cannot."""
    if margin.sum() <= MOST_TRUSTED_MARGIN:
        return None
    return (
        f"The estimated target prior is unreliable: its shares may be off by {float(margin.sum().clamp_max(2)):.2f} in"
        " all, so it leans toward the source prior. Either there were too few rows, or the model is much less sure on"
        " the target than on the source. Train longer, or pass the prior if you know it."
    )


class RunningPrior(FullPrecisionModule):
    """The source's class shares so far and, given an estimator, the target's, shrunk where evidence is weak.

    It is fed the global batch, so it is equal on every rank without communicating.
    """

    class_rows: Tensor
    estimate: Tensor
    batches: Tensor

    multilabel: ClassVar[bool] = False

    def __init__(self, num_classes: int, estimator: PriorEstimator | None) -> None:
        super().__init__()
        if estimator is not None and num_classes > MOST_CLASSES:
            raise ValueError(
                f"A prior is estimated for at most {MOST_CLASSES:,} classes, but there are {num_classes:,}."
                " Pass a known prior, or switch estimation off."
            )
        self.estimator = estimator
        self.register_buffer("class_rows", torch.zeros(num_classes, dtype=torch.float32))
        self.register_buffer("estimate", torch.full((num_classes,), 1 / num_classes, dtype=torch.float32))
        self.register_buffer("batches", torch.zeros((), dtype=torch.long))
        # The host's copy of `batches`, which can be read without waiting for a GPU.
        self._batches = 0
        # Solving is cubic in the classes, and each class's evidence arrives more slowly when there are many.
        self._period = max(10, num_classes // 4)
        #: The estimator sees one batch in this many.
        self.stride = 1
        # What `postpone` has kept: every batch's labels, and the batches that the estimator is to see.
        self._uncounted: list[Tensor] = []
        self._unseen: list[tuple[Domain, Domain, Tensor | None]] = []

    @property
    def source_prior(self) -> Tensor:
        self.catch_up()
        return normalize(self.class_rows + (self.class_rows.sum() == 0))

    @property
    def can_postpone(self) -> bool:
        return self.stride > 1 and type(self.estimator) is BBSE

    def accepts(self, labels: Tensor) -> Tensor:
        """Labels that are free to read were checked as they came."""
        return YES if is_free_to_read(labels) else labels_are_valid(labels, len(self.class_rows))

    def weighed(self, classes: Tensor, mass: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """``Context.classes``, and each row's weight if those do not sum to 1 or 0."""
        if mass is None:
            return classes, None
        classes = classes * mass[:, None]
        return classes, classes.sum(1)

    def count(self, classes: Tensor) -> None:
        """Source rows that no step has seen."""
        self.class_rows = self.class_rows + classes.clamp_min(0).sum(0).to(self.class_rows)

    def postpone(self, source: Domain, target: Domain, healthy: Tensor) -> None:
        """:meth:`observe` for class indices, a few batches at a time. :meth:`catch_up` before reading the buffers."""
        assert source.logits is not None and source.labels is not None and target.logits is not None
        if healthy is not YES and is_free_to_read(healthy) and not healthy:
            return
        labels, turn = source.labels.clone() if healthy is YES else source.labels.where(healthy, IGNORED), self._batches
        self._uncounted.append(labels)
        self._put(batches=self.batches + 1, _batches=turn + 1)
        if turn % self.stride == 0:
            # BBSE reads no features.
            own, other = source.logits.detach().clone(), target.logits.detach().clone()
            self._unseen.append((Domain(own, own, labels), Domain(other, other), None if healthy is YES else healthy))
            if turn // self.stride % self._period == 0:
                self.estimate = self.solve()[0]
            elif len(self._unseen) == MOST_POSTPONED:
                self.catch_up()

    def catch_up(self) -> None:
        if not self._uncounted:
            return
        assert self.estimator is not None
        size, uncounted, unseen = len(self.class_rows), self._uncounted, self._unseen
        labels = torch.cat(uncounted)
        # An ignored row, or one out of range, adds 0.
        known = labels.clamp(0, size - 1)
        counts = torch.zeros_like(self.class_rows).index_add_(0, known, (known == labels).to(self.class_rows))
        self._put(class_rows=self.class_rows + counts, _uncounted=[], _unseen=[])
        with no_autocast(counts.device):
            for source, target, healthy in unseen:
                assert source.labels is not None
                classes = memberships(source.labels, size).to(source.features)
                observe(self.estimator, source, target, classes, self._decay, None, healthy)

    def shares_with(self, uncounted: Tensor | None) -> Tensor:
        self.catch_up()
        return normalize(self.class_rows if uncounted is None else self.class_rows + uncounted.sum(0))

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
        """Where ``healthy`` is false, nothing changes. ``mixed`` is for a step that blends both domains' rows."""
        if healthy is not None and is_free_to_read(healthy):
            if healthy is not YES and not healthy:
                return
            healthy = None
        self.catch_up()
        with torch.no_grad():
            counts = classes.sum(0) if healthy is None else classes.sum(0).where(healthy, 0.0)
            self._put(class_rows=self.class_rows + counts, batches=self.batches + 1)
            if self.estimator is None:
                return
            turn = self._count_batch()
            if turn % self.stride:
                return
            if mixed:
                # A blend is predicted as its larger part. Counted for both, it would make the classes look confused,
                # and the estimate would overshoot.
                classes = memberships(classes.argmax(1), classes.shape[1]).to(classes) * classes.sum(1, keepdim=True)
            observe(self.estimator, source, target, classes, self._decay, shard, healthy)
            if turn // self.stride % self._period == 0:
                self.estimate = self.solve()[0]

    def solve(self) -> tuple[Tensor, Tensor]:
        """The estimate and its margins from all evidence so far. Reading them does not change training."""
        self.catch_up()
        if self.estimator is None or self.estimator.class_rows.ndim == 0:
            return self.estimate.clone(), torch.ones_like(self.estimate)
        with torch.no_grad(), no_autocast(self.estimate.device):
            raw, margin = solve_locally(self.estimator)
            guarded = shrink(raw, self.source_prior, margin)
            usable = (guarded.sum() - 1).abs() < 1e-3
            return guarded.where(usable, self.source_prior), margin.where(usable, 1.0)

    @property
    def _decay(self) -> float:
        assert self.estimator is not None
        return (self.estimator.decay or TRAINING_DECAY) ** self.stride

    def _count_batch(self) -> int:
        """How many came before. A compiled graph cannot count on the host, so every call is its first."""
        if torch.compiler.is_compiling():
            return 0
        self._put(_batches=self._batches + 1)
        return self._batches - 1

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.catch_up()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._batches, self._uncounted, self._unseen = int(self.batches), [], []


class Priors(NamedTuple):
    """On the CPU. ``margin`` is half of each share's interval, by the running estimator; ``bounds`` replace it."""

    source: Tensor
    target: Tensor | None
    margin: Tensor | None
    bounds: Tensor | None = None
    multilabel: bool = False

    @classmethod
    def read(cls, running: RunningPrior, known: Tensor | None) -> "Priors":
        found = (known, None) if running.estimator is None else running.solve()
        target, margin = (None if part is None else part.cpu() for part in found)
        return cls(running.source_prior.cpu(), target, margin, None, running.multilabel)

    def interval(self) -> Tensor | None:
        if self.bounds is not None:
            return self.bounds.clone()
        return None if self.target is None or self.margin is None else interval_around(self.target, self.margin)
