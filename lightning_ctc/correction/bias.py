"""Finds the change of the head's bias that moves the logits by given offsets."""

import torch
from torch import Tensor, nn

from lightning_ctc._sharding import overwrite
from lightning_ctc.capture.replay import Replay
from lightning_ctc.correction.value import read, tensors_of
from lightning_ctc.distributed import gather_objects
from lightning_ctc.functional._labels import as_class_logits
from lightning_ctc.tasks.base import Draw, Task


def bias_shifts(replay: Replay, offsets: Tensor, task: Task) -> dict[str, Tensor]:
    """What to add to the bias, by its name; empty if no bias can carry the offsets. The model is left as it was.

    The step may divide the head's output by a temperature, or do something that no bias can pass through, so the
    effect on the loss's logits is measured on one batch.
    """
    name = f"{replay.extractor.trace.head}.bias"
    bias = tensors_of(replay.extractor.model).get(name)
    if not isinstance(bias, nn.Parameter) or max(2, bias.numel()) != len(offsets):
        return {}

    def contrasts(values: Tensor) -> Tensor:
        return values if task.multilabel else values - values.mean(-1, keepdim=True)

    original, wanted = read(bias), contrasts(offsets.float())
    step = (wanted.diff() if bias.numel() == 1 else wanted).view_as(original)

    def logits_at(size: float) -> Tensor:
        overwrite(bias, original + size * step)
        seen = replay.source(replay.example)
        logits = None if seen is None else task.rows(seen._replace(labels=None), Draw(64, 0))[0].logits
        return contrasts(torch.nan * wanted[None] if logits is None else as_class_logits(logits).float().cpu())

    try:
        before = logits_at(0)
        gain = float(((logits_at(1) - before) @ wanted).mean() / wanted.square().sum().clamp_min(1e-12))
        size = 1 / gain if abs(gain) > 1e-3 and abs(gain - 1) > 0.02 else 1.0
        # The allowance is for half precision.
        allowed = 0.05 * wanted.norm() + 0.02 * before.norm(dim=1) + 1e-4
        works = bool(((logits_at(size) - before - wanted).norm(dim=1) <= allowed).all())
    finally:
        overwrite(bias, original)
    return gather_objects({name: size * step} if works else {})[0]
