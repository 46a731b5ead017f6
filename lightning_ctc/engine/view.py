"""A fixed view of the raw inputs. Training cannot fold it up as it can the features, so it is a second opinion."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ctc.functional._tensors import TINY, unit_rows

#: Larger inputs are averaged down to this many values, and the view has at most this many axes.
MOST_VALUES, WIDTH = 4096, 48
#: Each axis is divided by its variance to this power: half of full whitening.
WHITENING = 0.25


def raw_rows(inputs: Tensor | None) -> Tensor | None:
    """A ``(rows, values)`` copy on the CPU. Integers other than bytes are taken for token ids, and give none."""
    if inputs is None or inputs.ndim < 2 or not (inputs.is_floating_point() or inputs.dtype == torch.uint8):
        return None
    rows = inputs.detach()
    if math.prod(rows.shape[1:]) > MOST_VALUES and rows.ndim == 4 and rows.shape[1] <= 4:
        side = math.isqrt(MOST_VALUES // rows.shape[1])
        rows = F.adaptive_avg_pool2d(rows.float(), (min(side, rows.shape[2]), min(side, rows.shape[3])))
    rows = rows.flatten(1).float()
    rows = rows if rows.shape[1] <= MOST_VALUES else F.adaptive_avg_pool1d(rows[:, None], MOST_VALUES)[:, 0]
    return rows.cpu().nan_to_num(0, 0, 0)


class View(NamedTuple):
    """Maps raw rows to unit vectors along the principal axes of a sample."""

    mean: Tensor
    axes: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "View":
        mean = rows.mean(0)
        unit = F.normalize(rows - mean).double()
        variances, vectors = torch.linalg.eigh(unit @ unit.T)
        width = max(1, min(WIDTH, unit.shape[1], len(unit) - 1))
        variances = variances[-width:].clamp_min(1e-6 * variances[-1] + TINY)
        axes = unit.T @ vectors[:, -width:] / variances ** (0.5 + WHITENING)
        # An eigenvector's sign is arbitrary, and would differ with the rows' order.
        return cls(mean, (axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()).float().contiguous())

    def __call__(self, rows: Tensor) -> Tensor:
        return unit_rows((rows - self.mean).mm(self.axes))

    def of_inputs(self, inputs: Tensor | None) -> Tensor:
        """No rows, for inputs of another kind than the sample's."""
        rows = raw_rows(inputs)
        if rows is None or rows.shape[1:] != self.mean.shape:
            return self.axes[:0]
        return unit_rows(rows.sub_(self.mean).mm(self.axes))
