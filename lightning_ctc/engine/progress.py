"""How much of the run is done."""

import math
from typing import Any

#: A run whose length cannot be known counts as done after this many optimizer steps.
UNKNOWN_LENGTH = 1000


def position(trainer: Any, batch_idx: int) -> tuple[int, float]:
    """Optimizer steps and epochs so far. The batches of one accumulation share a position."""
    batches, accumulated = trainer.num_training_batches, trainer.accumulate_grad_batches
    within = 0.0 if math.isinf(batches) else batch_idx // accumulated / math.ceil(batches / accumulated)
    return trainer.global_step, trainer.current_epoch + within


def progress(trainer: Any, batch_idx: int, origin: tuple[int, float]) -> float:
    """From 0 at ``origin``, where adaptation began, to 1 at whichever of the Trainer's limits comes first."""
    steps, epochs = position(trainer, batch_idx)
    by_epochs = trainer.max_epochs is not None and trainer.max_epochs > 0
    shares = [(epochs - origin[1]) / max(trainer.max_epochs - origin[1], 1e-9)] if by_epochs else []
    if trainer.max_steps > 0:
        shares.append((steps - origin[0]) / max(trainer.max_steps - origin[0], 1))
    elif not by_epochs or math.isinf(trainer.num_training_batches):
        shares.append((steps - origin[0]) / UNKNOWN_LENGTH)
    return min(1.0, max(0.0, *shares))
