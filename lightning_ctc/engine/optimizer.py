"""The optimizer of the losses' own parameters, which Lightning and DDP know nothing about."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_ctc.distributed import average_over_ranks

#: The first form is the one that a YAML file can name, by `class_path`.
OptimizerFactory = Callable[[Iterable[nn.Parameter]], Optimizer] | Callable[[Iterable[nn.Parameter]], Any]

LEARNING_RATE = 2e-3


class LossOptimizer:
    def __init__(self, parameters: list[nn.Parameter], factory: OptimizerFactory | None) -> None:
        self._parameters = parameters
        made: Any = torch.optim.Adam(parameters, LEARNING_RATE) if factory is None else factory(parameters)
        if isinstance(made, dict):
            made = made.get("optimizer"), made.get("lr_scheduler")
        pair: Any = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
        self._optimizer: Optimizer = pair[0]
        self._scheduler: Any = pair[1]
        if not isinstance(self._optimizer, Optimizer) or not hasattr(self._scheduler or self._optimizer, "step"):
            raise TypeError(
                f"`optimizer` must return an optimizer, or an optimizer and a scheduler, but returned {made!r}."
                " For example: `optimizer=lambda parameters: torch.optim.SGD(parameters, 0.01)`."
            )

    def step(self, trainer: Any, model_optimizer: Optimizer, *, has_backward: bool) -> None:
        """Use and clear the gradients that have accumulated, if any. ``has_backward`` is about the last batch."""
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        if not gradients:
            return
        average_over_ranks(gradients)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler is not None:
            if not has_backward:
                # Lightning then drops the model's gradients, and does not update the scaler.
                self._optimizer.zero_grad()
                return
            # Unscaling also tells the scaler of an overflow here, so that it lowers its scale.
            scaler.unscale_(self._optimizer)
            model = [p.grad for group in model_optimizer.param_groups for p in group["params"] if p.grad is not None]
            if not torch.stack([g.isfinite().all() for g in (*gradients, *model)]).all():
                self._optimizer.zero_grad()
                return
        for gradient in gradients:
            # On a GPU a non-finite loss is reported some steps late, and must do no harm meanwhile.
            gradient.nan_to_num_(0.0, 0.0, 0.0)
        if trainer.gradient_clip_val:
            by_value = trainer.gradient_clip_algorithm == "value"
            clip = nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_
            clip(self._parameters, trainer.gradient_clip_val)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self._scheduler is not None:
            self._scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        scheduler = None if self._scheduler is None else self._scheduler.state_dict()
        return {"optimizer": self._optimizer.state_dict(), "scheduler": scheduler}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        if self._scheduler is not None and state["scheduler"] is not None:
            self._scheduler.load_state_dict(state["scheduler"])
