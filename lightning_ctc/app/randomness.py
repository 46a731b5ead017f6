"""Makes each step's batch a function of the seed and the step, so that a resumed run goes on where it stopped."""

import math
import random
from collections.abc import Iterator
from typing import Any

import lightning
import numpy as np
import torch
from torch.utils.data import DistributedSampler

from lightning_ctc.app.images import Images


def seed_for(*numbers: int) -> int:
    return int(np.random.SeedSequence([number % 2**32 for number in numbers]).generate_state(1)[0])


class ResumingSampler(DistributedSampler[int]):
    """Lightning would start a resumed epoch again, so a job that is often requeued would never reach its end."""

    def __init__(self, images: Images, trainer: lightning.Trainer, batch_size: int, seed: int, first_step: int) -> None:
        super().__init__(images, trainer.world_size, trainer.global_rank, seed=seed)
        self._trainer, self._batch_size, self._first_step = trainer, batch_size, first_step

    def __len__(self) -> int:
        """Whole batches only, unless there is not one."""
        return self.num_samples // self._batch_size * self._batch_size or self.num_samples

    def __iter__(self) -> Iterator[int]:
        # Lightning starts the loader's workers before it restores the step.
        step = max(self._trainer.global_step, self._first_step)
        rows_a_step = self._batch_size * self._trainer.accumulate_grad_batches
        epoch, steps_done = divmod(step, math.ceil(len(self) / rows_a_step))
        rows = self._order(epoch)[steps_done * rows_a_step :] + self._order(epoch + 1)
        return iter(rows[: len(self)])

    def _order(self, epoch: int) -> list[int]:
        self.set_epoch(epoch)
        return list(super().__iter__())[: len(self)]


class SeedEachStep(lightning.Callback):
    """For the crops, flips and dropout of the step to come."""

    def __init__(self, seed: int) -> None:
        self._seed, self._step = seed, -1

    def on_train_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        self._reseed(trainer)

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        self._reseed(trainer)

    def _reseed(self, trainer: lightning.Trainer) -> None:
        if trainer.global_step != self._step:
            self._step = trainer.global_step
            seed = seed_for(self._seed, self._step, trainer.global_rank)
            random.seed(seed)
            torch.manual_seed(seed)
