"""A class, or several, at each pixel or voxel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ctc.functional._labels import IGNORED
from lightning_ctc.tasks.base import Seen
from lightning_ctc.tasks.grids import GridTask

PICTURES, LONGEST_SIDE = 4, 96


class Segmentation(GridTask):
    kind = "segmentation"
    # Dice and IoU are best near the threshold that predicts the true area.
    matches_counts = True

    def class_axis(self, logits: Tensor) -> int:
        return 1 if logits.ndim > 2 else -1

    def pictures(self, inputs: Tensor, seen: Seen) -> list[tuple[Tensor, Tensor]]:
        """Bytes ``(height, width, 3)``, and classes with -100 where no label is on. A volume shows its middle slice."""
        inputs = inputs[:, None] if inputs.ndim == seen.logits.ndim - 1 else inputs
        if inputs.ndim != seen.logits.ndim or len(inputs) != len(seen.logits) or inputs.ndim < 4:
            return []
        inputs = inputs.movedim(-1, 1) if inputs.shape[1] > 4 >= inputs.shape[-1] else inputs
        inputs, logits = (x[:PICTURES].detach().float().cpu() for x in (inputs, seen.logits))
        while inputs.ndim > 4:
            inputs, logits = (x[..., x.shape[-1] // 2] for x in (inputs, logits))
        scale = min(1.0, LONGEST_SIDE / max(inputs.shape[2:]))
        size = [max(1, round(scale * side)) for side in inputs.shape[2:]]
        inputs, logits = F.interpolate(inputs, size, mode="area"), F.interpolate(logits, size, mode="bilinear")
        inputs = (inputs if inputs.shape[1] == 3 else inputs[:, :1].expand(-1, 3, -1, -1)).nan_to_num(0, 0, 0)
        low, high = inputs.amin((1, 2, 3), keepdim=True), inputs.amax((1, 2, 3), keepdim=True)
        shown = (255 * (inputs - low) / (high - low).clamp_min(1e-12)).to(torch.uint8).movedim(1, -1)
        classes = (logits[:, 0] > 0).long() if logits.shape[1] == 1 else logits.argmax(1)
        if self.multilabel:
            classes = classes.where(logits.amax(1) > 0, IGNORED)
        return [(picture.contiguous(), mask.short()) for picture, mask in zip(shown, classes, strict=True)]
