"""Puts a correction of the logits into the head's bias."""

import torch
from torch import Tensor, nn

from lightning_ctc.distributed import copy_from_rank_zero
from lightning_ctc.functional._labels import as_class_logits
from lightning_ctc.tap.survey import Surveyor


def head_bias(model: nn.Module, head: str) -> nn.Parameter | None:
    bias = getattr(dict(model.named_modules()).get(head), "bias", None)
    return bias if isinstance(bias, nn.Parameter) else None


def move_logits(bias: nn.Parameter, offsets: Tensor, surveyor: Surveyor) -> bool:
    """Change ``bias`` so that the logits which the loss gets move by ``offsets``; or leave it, and return false.

    The step may divide the head's output by a temperature, or do something that no bias can pass through, so the
    effect is measured on one batch.
    """
    if max(2, bias.numel()) != len(offsets):
        return False
    original, wanted = bias.detach().clone(), (offsets - offsets.mean()).to(bias.device, torch.float32)
    step = wanted[1:] - wanted[:1] if bias.numel() == 1 else wanted

    def logits_at(size: float) -> Tensor:
        bias.data.copy_(original + size * step.view_as(bias))
        found = surveyor.source(surveyor.example)
        if found is None or found.logits is None:
            return torch.full_like(wanted, torch.nan)[None]
        logits = as_class_logits(found.logits).float()
        return logits - logits.mean(1, keepdim=True)

    before = logits_at(0)
    gain = float(((logits_at(1) - before) @ wanted).mean() / wanted.square().sum().clamp_min(1e-12))
    size = 1 / gain if abs(gain) > 1e-3 and abs(gain - 1) > 0.02 else 1.0
    # The allowance is for half precision.
    worked = (
        (logits_at(size) - before - wanted).norm(dim=1) <= 0.05 * wanted.norm() + 0.02 * before.norm(dim=1) + 1e-4
    ).all()
    worked = worked.float()
    copy_from_rank_zero([worked, bias])
    if not worked:
        bias.data.copy_(original)
    return bool(worked)
