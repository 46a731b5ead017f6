"""Everything that a run learns besides the model: the losses' parameters, and the prior."""

import warnings
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_ctc._module import FullPrecisionModule
from lightning_ctc.engine.recipe import Recipe
from lightning_ctc.functional._labels import as_prior
from lightning_ctc.losses.base import AdaptationLoss, as_part, chosen_estimator, set_sizes
from lightning_ctc.losses.objective import Objective
from lightning_ctc.losses.projection import Projection
from lightning_ctc.priors.running import Priors, RunningPrior


class Learner(FullPrecisionModule):
    """Its ``state_dict`` is a checkpoint's ``objective``."""

    def __init__(
        self, recipe: Recipe, num_features: int, num_classes: int, head: nn.Linear | None, like: Tensor
    ) -> None:
        """``head`` is the layer that reads the aligned features, if that is linear and a classifier."""
        super().__init__()
        self.recipe, self.num_features = recipe, num_features
        if recipe.estimator is not None:
            recipe.estimator.reset()
        for loss in recipe.losses:
            set_sizes(loss, num_features, num_classes, like)
        self.losses = nn.ModuleList(recipe.losses)
        self.running = RunningPrior(num_classes, recipe.estimator)
        self.known_prior = None if recipe.known_prior is None else as_prior(recipe.known_prior, num_classes).to(like)
        self.to(like.device, like.dtype).train()
        for tensor in (*self.parameters(), *self.buffers()):
            # Spawned ranks receive CPU tensors in shared memory, and would each step the same copy.
            tensor.data = tensor.data.clone()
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
    def folded_head(self) -> nn.Linear | None:
        """The head that projections are folded into. A pruned or normalised weight is computed anew on each call."""
        head = self._head[0]
        return head if self._projections and head is not None and isinstance(head.weight, nn.Parameter) else None

    def add_losses(self, losses: list[AdaptationLoss]) -> None:
        """Those that a diagnosis chose, which have no parameters."""
        for loss in losses:
            set_sizes(loss, self.num_features, len(self.running.estimate), self.running.estimate)
        self.recipe.losses += losses
        self.losses.extend(losses)

    def objective(self) -> Objective:
        parts = [
            as_part(loss, own_prior=chosen_estimator(loss) is not None, own_ramp=True) for loss in self.recipe.losses
        ]
        return Objective(parts, self.running, self.known_prior, self._linear_head())

    def priors(self) -> Priors:
        return Priors.read(self.running, self.known_prior)

    def start_projections(self) -> None:
        if self._head[0] is not None:
            for projection in self._projections:
                projection.start_from(self._head[0].weight)

    def fold_projections(self) -> None:
        head = self.folded_head
        if head is not None and head.weight.requires_grad:
            for projection in self._projections:
                projection.fold_into(head.weight)

    def _linear_head(self) -> Callable[[Tensor], Tensor] | None:
        head = self._head[0]
        if head is None:
            return None
        return lambda rows: F.linear(rows, head.weight.to(rows), None if head.bias is None else head.bias.to(rows))
