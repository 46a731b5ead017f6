"""Refuses the set-ups in which the callback would be wrong."""

import inspect
from typing import Any

import torch

_SHARDED = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAStrategy", "SingleDeviceXLAStrategy")


def check_setup(trainer: Any, model: Any, *, has_target: bool) -> None:
    kinds = [kind.__name__ for kind in type(trainer.strategy).__mro__]
    if any(kind in _SHARDED for kind in kinds):
        raise RuntimeError(
            f"DomainAdaptation does not support {kinds[0]}: that strategy takes over the parameters and the optimizer"
            " step, so the losses' own parameters and the head's weights could go wrong unseen. Use one device, or"
            " strategy='ddp', 'ddp_spawn' or 'ddp_notebook'."
        )
    if "dataloader_iter" in inspect.signature(model.training_step).parameters:
        raise RuntimeError(
            "DomainAdaptation cannot see the batch of a `training_step(dataloader_iter)`. Take `batch` instead, or"
            " call a loss such as CIC in the step yourself."
        )
    if not has_target and not hasattr(trainer.datamodule or model, "target_dataloader"):
        raise ValueError(
            "DomainAdaptation has no target. Pass it a DataLoader, or give the datamodule a"
            " `target_dataloader()` method."
        )


def check_optimizers(trainer: Any) -> None:
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers):
        raise RuntimeError(
            "DomainAdaptation does not support LBFGS, whose line search needs a loss that is the same on every"
            " evaluation. Use a first-order optimizer such as SGD or AdamW."
        )
