"""The callback's losses and prior, evaluated together on one global batch."""

import math
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_ctc._module import FullPrecisionModule
from lightning_ctc.callbacks.recipe import Recipe
from lightning_ctc.distributed import Shard
from lightning_ctc.domain import Domain
from lightning_ctc.functional._labels import as_prior, class_weights, labels_are_valid, memberships
from lightning_ctc.functional._tensors import is_free_to_read
from lightning_ctc.losses.context import SOURCE_PRIOR_SHARE, Context, progress_and_ramp
from lightning_ctc.losses.faults import all_finite, non_finite_error
from lightning_ctc.losses.projection import Projection
from lightning_ctc.priors.running import RunningPrior


class Objective(FullPrecisionModule):
    """Holds a recipe's state. ``terms`` are the last step's detached terms, from all its losses."""

    def __init__(
        self, recipe: Recipe, num_features: int, num_classes: int, head: nn.Linear | None, like: Tensor
    ) -> None:
        """``head`` is the layer that reads the aligned features, if that is linear and a classifier."""
        super().__init__()
        self.recipe, self.num_features, self.num_classes = recipe, num_features, num_classes
        if recipe.estimator is not None:
            recipe.estimator.reset()
        for loss in recipe.losses:
            loss._size(num_features, num_classes, like.device, like.dtype)
        self.losses = nn.ModuleList(recipe.losses)
        self.running = RunningPrior(num_classes, recipe.estimator)
        self.known_prior = None if recipe.known_prior is None else as_prior(recipe.known_prior, num_classes).to(like)
        self.to(like.device, like.dtype).train()
        for tensor in (*self.parameters(), *self.buffers()):
            # Spawned ranks receive CPU tensors in shared memory, and would each step the same copy.
            tensor.data = tensor.data.clone()
        self.terms: dict[str, Tensor] = {}
        self._head = (head,)
        # Kept unread until `raise_faults`, so that watching them launches nothing in the steps between.
        self._unread_checks: list[tuple[str, Tensor]] = []
        self._unread_terms: list[tuple[str, Tensor]] = []
        self._projections = [module for module in self.modules() if isinstance(module, Projection)]
        if self._projections and head is None:
            warnings.warn(
                "`components=` cannot be folded into the head, which is not a linear classifier of the aligned"
                " features. The projection may hide a shift that the head still suffers.",
                stacklevel=2,
            )

    @property
    def prior(self) -> Tensor | None:
        return self.running.estimate if self.recipe.estimator is not None else self.known_prior

    def class_weights(self) -> Tensor:
        """For the user's own loss: ``alpha / p_S``, and 1 for a class that has not been seen yet."""
        source_prior, prior = self.running.source_prior, self.prior
        assert prior is not None
        prior = prior if self.known_prior is not None else prior.lerp(source_prior, SOURCE_PRIOR_SHARE)
        return class_weights(prior, source_prior).where(self.running.class_rows > 0, 1.0)

    def forward(self, source: Domain, target: Domain, shard: Shard | None, progress: float) -> Tensor | None:
        """The sum of the losses, or ``None`` if there are none."""
        assert source.labels is not None
        classes = memberships(source.labels, self.num_classes).to(source.features)
        healthy = all_finite(source, target)
        self._unread_checks.append(("features", healthy))
        if not is_free_to_read(healthy):
            valid = labels_are_valid(source.labels, self.num_classes)
            self._unread_checks.append(("labels", valid))
            self.running.observe(source, target, classes, shard, healthy & valid)
        elif healthy:
            self.running.observe(source, target, classes, shard, None)

        done, ramp = progress_and_ramp(progress, classes)
        context = Context(
            prior=self.prior,
            prior_is_known=self.known_prior is not None,
            source_prior=self.running.source_prior,
            classes=classes,
            progress=done,
            ramp=ramp,
            head=self._linear_head(classes),
            _shard=shard,
        )
        total, self.terms = None, {}
        for index, loss in enumerate(self.recipe.losses):
            value = loss._evaluate(source, target, context, check=False)
            total = value if total is None else total + value
            self.terms |= {f"{name}_{index}" if name in self.terms else name: x for name, x in loss.terms.items()}
        self._unread_terms += self.terms.items()
        return total

    def raise_faults(self) -> None:
        """Report what went wrong since the last call. This waits for the accelerator."""
        checks, terms = self._unread_checks, self._unread_terms
        self._unread_checks, self._unread_terms = [], []
        values = torch.stack([scalar for _, scalar in checks + terms]).tolist() if checks else []
        failed = _failing(checks, values[: len(checks)], bool)
        not_finite = _failing(terms, values[len(checks) :], math.isfinite)
        if "labels" in failed:
            raise ValueError(
                f"Labels are out of range: a recent batch held something other than the classes 0 to"
                f" {self.num_classes - 1}, -100, or probabilities that sum to 1."
            )
        if failed or not_finite:
            raise non_finite_error(not_finite or failed)

    def start_projections(self) -> None:
        if self._head[0] is not None:
            for projection in self._projections:
                projection.start_from(self._head[0].weight)

    def fold_projections(self) -> None:
        if self._head[0] is not None and self._head[0].weight.requires_grad:
            for projection in self._projections:
                projection.fold_into(self._head[0].weight)

    def _linear_head(self, like: Tensor) -> Callable[[Tensor], Tensor] | None:
        head = self._head[0]
        if head is None:
            return None
        return lambda rows: F.linear(rows, head.weight.to(like), None if head.bias is None else head.bias.to(like))


def _failing(scalars: list[tuple[str, Tensor]], values: list[float], passes: Callable[[float], bool]) -> list[str]:
    """The distinct names of the scalars whose values do not pass."""
    return list(dict.fromkeys(name for (name, _), value in zip(scalars, values, strict=True) if not passes(value)))
