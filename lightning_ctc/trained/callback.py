"""The callback as ``adapt_model`` runs it."""

import dataclasses
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from lightning_ctc.callbacks.adaptation import DomainAdaptation
from lightning_ctc.engine.edits import Weights
from lightning_ctc.engine.options import Trained


class TrainedAdaptation(DomainAdaptation):
    """Once there is nothing to train with, it puts the first weights back and ends the run."""

    def __init__(self, target: DataLoader[Any], trained: Trained, **options: Any) -> None:
        super().__init__(target, **options)
        self._options = dataclasses.replace(self._options, trained=trained)
        self._first: Weights | None = None
        self._held: list[nn.Module] | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._first = Weights(pl_module)
        super().on_train_start(trainer, pl_module)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._held is None and (head := dict(pl_module.named_modules()).get(self._fit.run.head)) is not None:
            # The head holds what the classes are, so the features move to it, if anything else can move.
            own = set(head.parameters())
            self._held = [head] if any(x.requires_grad and x not in own for x in pl_module.parameters()) else []
        for layer in self._held or ():
            layer.zero_grad()
        super().on_before_optimizer_step(trainer, pl_module, optimizer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        learner = self._fit.run.learner
        if learner is None or learner.recipe.losses or (learner.recipe.diagnoses and self.diagnosis is None):
            return
        if self._options.stops_without_losses:
            assert self._first is not None
            self._first.put_back()
            trainer.should_stop = True

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_end(trainer, pl_module)
        self._first = None
