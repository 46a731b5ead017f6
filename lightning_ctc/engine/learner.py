"""Everything that a run learns besides the model: the losses' parameters, and the prior."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_ctc._module import FullPrecisionModule
from lightning_ctc._sharding import edited, own_type, whole
from lightning_ctc.capture.graph import plain
from lightning_ctc.distributed import sum_over_ranks, world_size
from lightning_ctc.engine.recipe import Recipe
from lightning_ctc.functional._labels import as_frequencies, as_prior, memberships
from lightning_ctc.losses.base import as_part, chosen_estimator, set_sizes
from lightning_ctc.losses.cic import CIC
from lightning_ctc.losses.objective import Objective
from lightning_ctc.losses.projection import Projection
from lightning_ctc.losses.unknown import UnknownRows
from lightning_ctc.policy.plan import Plan
from lightning_ctc.priors.frequencies import RunningFrequencies
from lightning_ctc.priors.running import Priors, RunningPrior
from lightning_ctc.tasks.base import Task


class Learner(FullPrecisionModule):
    """Its ``state_dict`` is a checkpoint's ``objective``."""

    def __init__(
        self, recipe: Recipe, num_features: int, task: Task, head: Any, like: Tensor, *, unknown_classes: bool = False
    ) -> None:
        """``head`` is the layer that reads the aligned features, if that is linear and a classifier."""
        super().__init__()
        self.recipe, self.num_features, num_classes = recipe, num_features, task.num_classes
        _check_fit(recipe, task, unknown_classes)
        if recipe.estimator is not None:
            recipe.estimator.reset()
        for loss in recipe.losses:
            set_sizes(loss, num_features, num_classes, like)
        self.losses = nn.ModuleList(recipe.losses)
        running, checked = (RunningFrequencies, as_frequencies) if task.multilabel else (RunningPrior, as_prior)
        self.running = running(num_classes, recipe.estimator)
        self.known_prior = None if recipe.known_prior is None else checked(recipe.known_prior, num_classes).to(like)
        self.unknown = UnknownRows(num_features, num_classes) if unknown_classes else None
        self.to(like.device, like.dtype).train()
        for tensor in (*self.parameters(), *self.buffers()):
            # Spawned ranks receive CPU tensors in shared memory, and would each step the same copy.
            tensor.data = tensor.data.clone()
        self._uncounted: list[Tensor | None] = []
        # In a tuple, so that it is no submodule.
        self._head = (head,)
        self._projections = [module for module in self.modules() if isinstance(module, Projection)]
        if self._projections and self.folded_head is None:
            warnings.warn(
                "`components=` cannot be folded into the head, which is not a plain linear classifier of the aligned"
                " features. The projection may hide a shift that the head still suffers.",
                stacklevel=2,
            )

    @property
    def folded_head(self) -> Any:
        """The head that projections are folded into. A pruned or normalised weight is computed anew on each call."""
        head = self._head[0]
        return head if self._projections and head is not None and isinstance(head.weight, nn.Parameter) else None

    def follow(self, plan: Plan) -> None:
        """Take the plan's losses, which have no parameters. One that is there already keeps its state."""
        held = {type(loss): loss for loss in self.recipe.losses}
        self.recipe.losses = [held.get(kind) or kind(**options) for kind, options in plan.losses]
        for loss in self.recipe.losses:
            set_sizes(loss, self.num_features, len(self.running.estimate), self.running.estimate)
        self.losses = nn.ModuleList(self.recipe.losses)

    def restore(self, state: dict[str, Any], losses: list[str]) -> None:
        """Load a checkpoint's ``objective``, whose losses were of those classes."""
        if (self.unknown is not None) != any(name.startswith("unknown.") for name in state):
            raise ValueError(
                f"The checkpoint was trained with unknown_classes={self.unknown is None}. Pass the same to resume."
            )
        if self.recipe.is_default:
            # The plan may have other losses than the release that saved. Those that it shares go on.
            stored, state = state, {name: x for name, x in state.items() if not name.startswith("losses.")}
            for index, loss in enumerate(self.recipe.losses):
                fresh, kind = loss.state_dict(), type(loss).__name__
                kept = {name: stored.get(f"losses.{losses.index(kind)}.{name}") for name in fresh if kind in losses}
                fits = kept and all(x is not None and x.shape == fresh[name].shape for name, x in kept.items())
                state |= {f"losses.{index}.{name}": x for name, x in (kept if fits else fresh).items()}
        self.load_state_dict(state)

    def count_later(self, labels: Tensor | None) -> None:
        """Keep this rank's classes of a step that the running prior does not see."""
        self._uncounted.append(labels)

    def count_now(self) -> None:
        """Add those to the source's prior. Every rank must call it."""
        uncounted, self._uncounted = self._uncounted, []
        if not uncounted:
            return
        counts = torch.zeros_like(self.running.class_rows)
        parts = [labels for labels in uncounted if labels is not None]
        for shape in {labels.shape[1:] for labels in parts}:
            labels = plain(torch.cat([x for x in parts if x.shape[1:] == shape])).detach().to(counts)
            if shape == counts.shape:
                counts += labels.sum(0)
                continue
            labels = labels.flatten().round()
            # An ignored row adds 0.
            known = labels.nan_to_num().clamp(0, len(counts) - 1)
            counts.index_add_(0, known.long(), (known == labels).to(counts))
        self.running.count(sum_over_ranks(counts) if world_size() > 1 else counts)

    def prior(self) -> Tensor | None:
        return self.known_prior if self.recipe.estimator is None else self.running.estimate

    def objective(self) -> Objective:
        parts = [
            as_part(loss, own_prior=chosen_estimator(loss) is not None, own_ramp=True) for loss in self.recipe.losses
        ]
        ignores_balance = self.recipe.prior_kind == "none"
        has_cic = any(isinstance(loss, CIC) for loss in self.recipe.losses)
        return Objective(parts, self.running, self.known_prior, self._linear_head(), ignores_balance, has_cic)

    def row_weights(self, labels: Tensor) -> Tensor:
        """For the user's own loss. An ignored row gets 1."""
        weights = self.objective().class_weights()
        classes = memberships(labels, len(weights)).to(weights)
        return (classes @ weights).where(classes.sum(1) > 0, 1.0)

    def priors(self) -> Priors:
        return Priors.read(self.running, self.known_prior)

    def start_projections(self) -> None:
        if self._head[0] is not None:
            for projection in self._projections:
                projection.start_from(whole(self._head[0].weight).flatten(1))

    def fold_projections(self) -> None:
        head = self.folded_head
        if head is not None and head.weight.requires_grad:
            with edited(head.weight) as weight:
                for projection in self._projections:
                    projection.fold_into(weight.view(weight.shape[:2]))

    def _linear_head(self) -> Callable[[Tensor], Tensor] | None:
        head = self._head[0]
        if head is None:
            return None
        return lambda rows: F.linear(
            rows, whole(head.weight).flatten(1).to(rows), None if head.bias is None else whole(head.bias).to(rows)
        )


def is_plain_head(layer: Any, task: Task) -> bool:
    """Whether it is a linear classifier of the task's classes."""
    is_plain = is_linear(layer) and (task.has_positions or own_type(layer) is nn.Linear)
    return is_plain and task.has_logits and max(2, len(layer.weight)) == task.num_classes


def is_linear(layer: Any) -> bool:
    """Whether it maps each row of features by one matrix, as a convolution of size 1 does."""
    if own_type(layer) in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
        return layer.groups == 1 and set(layer.kernel_size) == {1}
    return own_type(layer) is nn.Linear


def _check_fit(recipe: Recipe, task: Task, unknown_classes: bool) -> None:
    if unknown_classes and not task.has_one_class:
        raise ValueError(
            f"`unknown_classes=True` needs one class a sample, and this is a {task.kind} task. Leave it out."
        )
    if recipe.reweight and (task.multilabel or task.has_positions):
        raise ValueError(
            f"`reweight=True` needs one class a sample, and this is a {task.kind} task. Leave it out, and pass the"
            " model's logits through `adjust_logits`."
        )
    for loss in recipe.losses if task.multilabel else ():
        if chosen_estimator(loss) is not None:
            raise ValueError(
                f"In a multi-label task {type(loss).__name__} takes the callback's prior. Leave out its `estimator`."
            )
