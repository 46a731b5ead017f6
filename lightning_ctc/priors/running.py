"""The guarded estimate that training reads."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lightning_ctc._checks import check_choice
from lightning_ctc._module import FullPrecisionModule
from lightning_ctc.distributed import Shard
from lightning_ctc.domain import Domain
from lightning_ctc.functional._label_shift import interval_around, shrink
from lightning_ctc.functional._labels import labels_are_valid, memberships
from lightning_ctc.functional._tensors import YES, is_free_to_read, no_autocast, normalize
from lightning_ctc.priors.base import PriorEstimator, observe, solve_locally
from lightning_ctc.priors.bbse import BBSE
from lightning_ctc.priors.kernel_qp import KernelQP
from lightning_ctc.priors.mlls import MLLS
from lightning_ctc.priors.rlls import RLLS

ESTIMATORS: dict[str, type[PriorEstimator]] = {"mmd": KernelQP, "bbse": BBSE, "rlls": RLLS, "mlls": MLLS}
TRAINING_DECAY = 0.98
#: An estimator that sees few batches forgets, from one to the next, as much as it would over at most this many.
MOST_FORGOTTEN = 16
#: Estimators hold classes x classes matrices.
MOST_CLASSES = 5000
#: An estimate is unreliable when its intervals are wider than this on average.
WIDEST_TRUSTED = 0.5


def as_estimator(estimator: str | PriorEstimator, argument: str) -> PriorEstimator:
    if isinstance(estimator, PriorEstimator):
        return estimator
    check_choice(argument, estimator, ESTIMATORS)
    return ESTIMATORS[estimator]()


def unreliable(interval: Tensor) -> str | None:
    """Why an estimate with those intervals cannot be trusted, if it cannot."""
    if (width := float(interval.diff().mean())) <= WIDEST_TRUSTED:
        return None
    return (
        f"The estimated target prior is unreliable: its intervals are {width:.2f} wide on average. Either there are few"
        " rows, or the model is unsure of them, or the inputs differ in a way that can pass for another class balance."
        " Label 20 rows, or pass the prior if you know it."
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
        #: The estimator sees one batch in this many, and those whose number is a power of two.
        self.spacing = 1

    @property
    def source_prior(self) -> Tensor:
        return normalize(self.class_rows + (self.class_rows.sum() == 0))

    def accepts(self, labels: Tensor) -> Tensor:
        """Labels that are free to read were checked as they came."""
        return YES if is_free_to_read(labels) else labels_are_valid(labels, len(self.class_rows))

    def weighed(self, classes: Tensor, mass: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """``Context.classes``, and each row's weight if those do not sum to 1 or 0."""
        if mass is None:
            return classes, None
        classes = classes * mass[:, None]
        return classes, classes.sum(1)

    def count(self, class_rows: Tensor) -> None:
        """Add each class's number of source rows that :meth:`observe` is not given."""
        self._put(class_rows=self.class_rows + class_rows.to(self.class_rows))

    def count_labels(self, labels: Tensor) -> None:
        """The same, from one-hot or soft rows."""
        self.count(labels.sum(0))

    def sees(self, batch: int) -> bool:
        """Whether the estimator is given the batch of that number."""
        return batch % self.spacing == 0 or batch.bit_count() == 1

    def skip_to(self, batch: int) -> None:
        """Number the next batch, for a caller that leaves some out."""
        self._put(_batches=batch)

    def shares_with(self, uncounted: Tensor | None) -> Tensor:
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
        with torch.no_grad():
            counts = classes.sum(0) if healthy is None else classes.sum(0).where(healthy, 0.0)
            self._put(class_rows=self.class_rows + counts, batches=self.batches + 1)
            if self.estimator is None:
                return
            turn = self._count_batch()
            if not self.sees(turn):
                return
            if mixed:
                # A blend is predicted as its larger part. Counted for both, it would make the classes look confused,
                # and the estimate would overshoot.
                classes = memberships(classes.argmax(1), classes.shape[1]).to(classes) * classes.sum(1, keepdim=True)
            observe(self.estimator, source, target, classes, self._decay(), shard, healthy)
            if self._solves(turn):
                self.estimate = self.solve()[0]

    def solve(self) -> tuple[Tensor, Tensor]:
        """The estimate and its margins from all evidence so far. Reading them does not change training."""
        if self.estimator is None or self.estimator.class_rows.ndim == 0:
            return self.estimate.clone(), torch.ones_like(self.estimate)
        with torch.no_grad(), no_autocast(self.estimate.device):
            raw, margin = solve_locally(self.estimator)
            guarded = shrink(raw, self.source_prior, margin)
            usable = (guarded.sum() - 1).abs() < 1e-3
            return guarded.where(usable, self.source_prior), margin.where(usable, 1.0)

    def _decay(self) -> float:
        assert self.estimator is not None
        return (self.estimator.decay or TRAINING_DECAY) ** min(self.spacing, MOST_FORGOTTEN)

    def _solves(self, batch: int) -> bool:
        return batch % self._period < self.spacing

    def _count_batch(self) -> int:
        """How many came before. A compiled graph cannot count on the host, so every call is its first."""
        if torch.compiler.is_compiling():
            return 0
        self._put(_batches=self._batches + 1)
        return self._batches - 1

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._batches = int(self.batches)


class Priors(NamedTuple):
    """Both domains' priors, and the interval of an estimated one, on the CPU."""

    source: Tensor
    target: Tensor | None
    interval: Tensor | None = None
    multilabel: bool = False

    @classmethod
    def read(cls, running: RunningPrior, known: Tensor | None) -> "Priors":
        source = running.source_prior.cpu()
        if running.estimator is None:
            return cls(source, None if known is None else known.cpu(), None, running.multilabel)
        estimate, margin = running.solve()
        return cls(source, estimate.cpu(), interval_around(estimate, margin).cpu(), running.multilabel)
