"""How far the losses' schedule has come."""

import math
from typing import Any


def position(trainer: Any, batch_idx: int) -> tuple[int, float]:
    """Optimizer steps and epochs so far. The batches of one accumulation share a position."""
    batches, accumulated = trainer.num_training_batches, trainer.accumulate_grad_batches
    within = 0.0 if math.isinf(batches) else batch_idx // accumulated / math.ceil(batches / accumulated)
    return trainer.global_step, trainer.current_epoch + within


def progress(trainer: Any, batch_idx: int, origin: tuple[int, float], length: int) -> float:
    """From 0 at ``origin``, where adaptation began, to 1 after ``length`` optimizer steps.

    A run may stop long before its limits, so they never slow the schedule. One that comes sooner hastens it.
    """
    steps, epochs = position(trainer, batch_idx)
    shares = [(steps - origin[0]) / length]
    if trainer.max_epochs is not None and trainer.max_epochs > 0:
        shares.append((epochs - origin[1]) / max(trainer.max_epochs - origin[1], 1e-9))
    if trainer.max_steps > 0:
        shares.append((steps - origin[0]) / max(trainer.max_steps - origin[0], 1))
    return min(1.0, max(0.0, *shares))


def is_last_step(trainer: Any) -> bool:
    """Whether training is about to end."""
    is_last_epoch = trainer.max_epochs is not None and 0 < trainer.max_epochs <= trainer.current_epoch + 1
    return bool(
        trainer.should_stop
        or 0 <= trainer.max_steps <= trainer.global_step
        or (is_last_epoch and trainer.is_last_batch)
    )
