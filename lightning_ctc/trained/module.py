"""The LightningModule that trains a copy of a user's model, gently."""

import math
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler
from tqdm.auto import tqdm

from lightning_ctc._isolation import derive_seed
from lightning_ctc.callbacks.both_lightnings import Callback, lightning
from lightning_ctc.data.sample import is_indexed
from lightning_ctc.distributed import world_size

#: The share of the run over which the learning rate rises.
WARM_UP = 0.05
#: The most that a step changes the weights, relative to their size and summed over the layers.
RATE_WITH_SOURCE, RATE_WITHOUT = 0.05, 0.015


def default_rate(model: nn.Module, *, has_source: bool) -> float:
    """Adam moves each weight by about its rate, so a deep network of small weights needs a lower one."""
    sizes = torch.stack([x.detach().float().square().mean().sqrt().cpu() for x in model.parameters() if x.ndim > 1])
    return (RATE_WITH_SOURCE if has_source else RATE_WITHOUT) * float(sizes.median()) / len(sizes)


class Trainee(lightning.pytorch.LightningModule):
    """``loss_of(model, batch)`` is its step."""

    def __init__(self, model: nn.Module, loss_of: Callable[[nn.Module, Any], Tensor], rate: float, steps: int) -> None:
        super().__init__()
        self.model, self._loss_of, self._rate, self.steps = model, loss_of, rate, steps

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self._loss_of(self.model, batch)

    def configure_optimizers(self) -> Any:
        def factor(step: int) -> float:
            return min(1, (step + 1) / (WARM_UP * self.steps)) * (1 + math.cos(math.pi * step / self.steps)) / 2

        optimizer = torch.optim.Adam([x for x in self.parameters() if x.requires_grad], self._rate)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def shuffled(source: DataLoader[Any], seed: int | None) -> DataLoader[Any]:
    """Full batches in a random order: a loader for scoring may be sorted by class."""
    if (
        not is_indexed(source)
        or type(source.sampler) not in (SequentialSampler, RandomSampler)
        or not source.batch_size
    ):
        return source
    rows = len(source.dataset)  # type: ignore[arg-type]
    if not rows:
        raise ValueError("The source is empty. Check what builds its dataset, or leave `source` out.")
    options = {name: getattr(source, name) for name in ("collate_fn", "num_workers", "pin_memory", "worker_init_fn")}
    generator = torch.Generator().manual_seed(derive_seed(torch.initial_seed() if seed is None else seed))
    return DataLoader(
        source.dataset, min(rows, source.batch_size), True, drop_last=True, generator=generator, **options
    )


def run(trainee: Trainee, source: DataLoader[Any], callback: Any, progress_bar: bool, given: Mapping[str, Any]) -> None:
    device = next(trainee.parameters()).device
    options: dict[str, Any] = {
        "accelerator": device.type,
        "devices": [device.index or 0] if device.type == "cuda" else 1,
    }
    if (ranks := int(os.environ.get("WORLD_SIZE", world_size()))) > 1:
        local = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        options |= {"devices": local, "num_nodes": ranks // local, "strategy": "ddp_find_unused_parameters_true"}
    options |= dict.fromkeys(("logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"), False)
    options |= {**given, "max_steps": trainee.steps}
    options["callbacks"] = [callback, *([_Progress()] if progress_bar else []), *given.get("callbacks", ())]
    with warnings.catch_warnings():
        # Lightning's advice on settings that the user did not choose.
        warnings.filterwarnings("ignore", category=lightning.fabric.utilities.warnings.PossibleUserWarning)
        lightning.pytorch.Trainer(**options).fit(trainee, source)


class _Progress(Callback):
    """One bar over the steps, where Lightning's would start again on every pass over a small source."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._bar = tqdm(desc="Adapting", total=trainer.max_steps, disable=not trainer.is_global_zero)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._bar.update(trainer.global_step - self._bar.n)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._bar.total = self._bar.n
        self._bar.close()
