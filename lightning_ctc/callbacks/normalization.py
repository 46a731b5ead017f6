"""Which domain's batches reach BatchNorm's running statistics."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

POLICIES = {
    "joint": "both domains share one batch",
    "target": "separate batches, with running statistics from the target",
    "source": "separate batches, with running statistics from the source",
}


class RunningStatistics:
    """Saves and restores the running statistics of the layers that are training; frozen layers are never touched."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = [module for module in model.modules() if isinstance(module, _NormBase)]

    def save(self) -> list[tuple[list[Tensor], list[Tensor]]]:
        tracking = [layer._buffers for layer in self.layers if layer.training and layer.track_running_stats]
        saved = []
        for names in (("running_mean", "running_var"), ("num_batches_tracked",)):
            # Through `.data`, restoring does not count as changing a tensor that backward still holds.
            live = [x.data for buffers in tracking for name in names if (x := buffers[name]) is not None]
            if live:
                saved.append((live, list(torch._foreach_add(live, 0))))
        return saved

    @staticmethod
    def restore(saved: list[tuple[list[Tensor], list[Tensor]]]) -> None:
        for live, copies in saved:
            torch._foreach_copy_(live, copies)
