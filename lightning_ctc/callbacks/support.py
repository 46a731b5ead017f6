"""Refuses the set-ups in which the callback would be wrong."""

import inspect
from typing import Any

import torch

from lightning_ctc._sharding import Shards

_REFUSED = ("FSDPStrategy", "DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy")


def check_setup(trainer: Any, model: Any, *, has_target: bool) -> None:
    kinds = [kind.__name__ for kind in type(trainer.strategy).__mro__]
    if any(kind in _REFUSED for kind in kinds):
        raise RuntimeError(
            f"DomainAdaptation does not support {kinds[0]}: that strategy takes over the parameters and the optimizer"
            " step, so the losses' own parameters and the head's weights could go wrong unseen. Use one device,"
            " strategy='ddp', 'ddp_spawn' or 'ddp_notebook', or FSDP2's `fully_shard` under ModelParallelStrategy."
        )
    if "ModelParallelStrategy" in kinds and trainer.strategy.device_mesh["tensor_parallel"].size() > 1:
        raise RuntimeError(
            "DomainAdaptation does not support tensor parallelism, under which several ranks hold the same rows."
            " ModelParallelStrategy chooses it unless told otherwise: pass"
            f" `data_parallel_size={trainer.world_size}, tensor_parallel_size=1`."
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


def check_cuda_graphs(model: Any, device: torch.device) -> None:
    """With no backward pass pending, a CUDA graph writes each call's outputs over the last one's."""
    for name, module in model.named_modules() if device.type == "cuda" else ():
        compiled = vars(module).get("_compiled_call_impl") or module
        config: dict[str, Any] = getattr(compiled, "get_compiler_config", dict)() or {}
        if config.get("triton.cudagraphs") and not any(x.requires_grad for x in module.parameters()):
            raise RuntimeError(
                f"The frozen module {name!r} is compiled with CUDA graphs, as by mode='reduce-overhead', so the"
                " target's pass would overwrite the source's outputs. Compile it in the default mode."
            )


def check_sharding(trainer: Any, model: Any) -> None:
    """After ``configure_model``."""
    shards = Shards(model)
    if not any(kind.__name__ == "ModelParallelStrategy" for kind in type(trainer.strategy).__mro__):
        if shards:
            raise RuntimeError("DomainAdaptation supports `fully_shard` only under Lightning's ModelParallelStrategy.")
        return
    if getattr(trainer.precision_plugin, "scaler", None) is not None:
        raise RuntimeError("DomainAdaptation does not support a gradient scaler under FSDP2. Use 'bf16-mixed'.")
    shards.release()
    averaged = {id(x) for x in shards.parameters() if x.device_mesh.size() == trainer.world_size}
    apart = [name for name, x in model.named_parameters() if x.requires_grad and id(x) not in averaged]
    if apart and trainer.world_size > 1:
        raise RuntimeError(
            f"No `fully_shard` over all {trainer.world_size} ranks covers {', '.join(map(repr, apart[:3]))}, so"
            " gradients would not be averaged, and each rank would train another model. In `configure_model`, also"
            " shard those layers or a module around them, on `self.device_mesh['data_parallel']`."
        )
