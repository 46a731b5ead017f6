"""Which domain's batches reach BatchNorm's running statistics."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from lightning_ctc.functional._tensors import YES, are_finite, both, full_precision, is_free_to_read

POLICIES = {
    "joint": "both domains share one batch",
    "target": "separate batches, and the target's statistics in the model that is saved",
    "source": "separate batches, with running statistics from the source",
}

#: Groups of live tensors, each with their values at some moment in one tensor.
Saved = list[tuple[list[Tensor], Tensor]]


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, _NormBase)


def noisy_layers(model: nn.Module) -> list[nn.Module]:
    """Those that can go into eval mode without changing what a step's code receives."""
    return [module for module in model.modules() if isinstance(module, _NormBase | _DropoutNd)]


class RunningStatistics:
    """Saves and restores the running statistics of the layers that are training; frozen layers are never touched."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = [module for module in model.modules() if is_norm(module)]

    def buffers(self) -> list[Tensor]:
        return [x for layer in self.layers for x in vars(layer)["_buffers"].values() if x is not None]

    def save(self) -> Saved:
        tracking = [vars(layer)["_buffers"] for layer in self.layers if layer.training and layer.track_running_stats]
        saved = []
        for names in (("running_mean", "running_var"), ("num_batches_tracked",)):
            found = (x for buffers in tracking for name in names if (x := buffers[name]) is not None)
            if live := [x for x in found if not nn.parameter.is_lazy(x)]:
                saved.append((live, _joined(live)))
        return saved

    @staticmethod
    def restore(saved: Saved) -> None:
        for live, values in saved:
            copies = values.split([len(x) for x in live]) if live[0].ndim else values.unbind()
            # Through `.data`, restoring does not count as changing a tensor that backward still holds.
            torch._foreach_copy_([x.data for x in live], list(copies))

    @classmethod
    def restore_unless_finite(cls, saved: Saved, healthy: Tensor) -> None:
        """Undo a step that overflowed, without waiting for an accelerator."""
        for live, _ in saved:
            healthy = both(healthy, are_finite([full_precision(_joined(live)).sum()])) if live[0].ndim else healthy
        if is_free_to_read(healthy):
            cls.restore([] if healthy is YES or healthy else saved)
        else:
            cls.restore([(live, _joined(live).where(healthy, values)) for live, values in saved])


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if tensors[0].ndim else torch.stack(tensors)
