"""What a Lightning Trainer does for the target's passes."""

from collections.abc import Callable
from typing import Any

from lightning_ctc.capture.patches import Patches
from lightning_ctc.capture.target_pass import LoopHooks

_MODEL_METHODS = (
    *("log", "log_dict", "print"),
    *("zero_grad", "clip_gradients", "toggle_optimizer", "untoggle_optimizer"),
)
_TRANSFERS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def loop_hooks(trainer: Any, model: Any, convert: Callable[[Any], Any]) -> LoopHooks:
    """``convert`` is the precision plugin's conversion of a batch."""

    hooks = [getattr(owner, name) for owner in (model, trainer.datamodule) if owner is not None for name in _TRANSFERS]
    has_hooks = not all(getattr(hook, "__qualname__", "").startswith("DataHooks.") for hook in hooks)

    is_stock = not has_hooks and getattr(trainer.strategy.batch_to_device, "__qualname__", "").startswith("Strategy.")

    def transfer(batch: Any) -> Any:
        if is_stock:
            # Calling the hooks that do nothing would take longer than this one does.
            return model.transfer_batch_to_device(convert(batch), trainer.strategy.root_device, 0)
        batch = model._on_before_batch_transfer(convert(batch), dataloader_idx=0)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    def silence(patches: Patches, stand_in: Callable[..., Any], backward: Callable[..., Any]) -> None:
        patches.set(model, "manual_backward", backward)
        for name in _MODEL_METHODS:
            patches.set(model, name, stand_in)
        patches.set(trainer, "save_checkpoint", stand_in)
        patches.set(trainer, "_loggers", [_Absorbing(stand_in) for _ in trainer.loggers])
        if model.automatic_optimization:
            return
        for optimizer in (*trainer.optimizers, *trainer.strategy._lightning_optimizers):
            # The loss may be computed inside the closure.
            patches.set(optimizer, "step", lambda closure=None, **_: stand_in() if closure is None else closure())
            patches.set(optimizer, "zero_grad", stand_in)
        for config in trainer.lr_scheduler_configs:
            patches.set(config.scheduler, "step", stand_in)

    return LoopHooks(transfer, silence, trainer.precision_plugin.train_step_context, has_hooks)


class _Absorbing:
    """Stands in for a logger, and for whatever is reached from one, such as ``logger.experiment["loss"].append``."""

    def __init__(self, on_call: Callable[..., Any]) -> None:
        self._on_call = on_call

    def __getattr__(self, name: str) -> "_Absorbing":
        return self

    def __getitem__(self, key: Any) -> "_Absorbing":
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self._on_call()

    def __call__(self, *args: Any, **kwargs: Any) -> "_Absorbing":
        self._on_call()
        return self
