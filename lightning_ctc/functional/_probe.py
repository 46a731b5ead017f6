"""A linear classifier of the raw inputs that is calibrated on held-out rows, as an overfitted network is not."""

import torch
import torch.nn.functional as F
from torch import Tensor

FOLDS, MOST_AXES = 5, 128


def probe_logits(source: Tensor, classes: Tensor, target: Tensor, source_prior: Tensor) -> Tensor:
    """The target's logits under a shrunk linear discriminant, averaged over the folds of a cross-validation."""
    rows = torch.cat([source, target])
    rows = rows - rows.mean(0)
    if rows.shape[1] > MOST_AXES:
        rows = rows @ _principal_axes(rows)
    source, target = rows.split([len(source), len(target)])
    # By the rows' values, not their order, which depends on the number of ranks.
    order = source.square().sum(1).argsort(stable=True)
    fold = order[classes[order].argmax(1).argsort(stable=True)].argsort() % FOLDS
    held_out, logits = torch.zeros_like(classes), target.new_zeros(len(target), classes.shape[1])
    for index in range(FOLDS):
        x, y = source[fold != index], classes[fold != index]
        means = y.T @ x / y.sum(0).clamp_min(1)[:, None]
        within = (x - y @ means).T @ (x - y @ means) / max(1, len(x))
        weight = torch.linalg.solve(within + (within.diag().mean() + 1e-8) * torch.eye(len(within)), means.T)
        bias = (means.T * weight).sum(0) / -2
        held_out[fold == index] = source[fold == index] @ weight + bias
        logits += (target @ weight + bias) / FOLDS
    scales, offsets = torch.logspace(-1.5, 1, 21)[:, None, None], source_prior.log().repeat(21, 1, 1)
    for _ in range(8):
        offsets += ((classes.sum(0) + 1) / ((scales * held_out + offsets).softmax(2).sum(1, keepdim=True) + 1)).log()
    best = ((scales * held_out + offsets).log_softmax(2) * classes).sum((1, 2)).argmax()
    return scales[best] * logits + offsets[best]


def agreement(first: Tensor, second: Tensor) -> float:
    """The correlation of two sets of logits, whatever their offsets."""
    first, second = (x - x.mean(1, keepdim=True) for x in (first, second))
    return float(F.cosine_similarity((first - first.mean(0)).flatten(), (second - second.mean(0)).flatten(), 0))


def ridge_fit(features: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The weight ``(outputs, features)`` and bias of a linear layer that gives about ``wanted``."""
    centred = features - features.mean(0)
    moments = centred.T @ centred
    ridge = (0.03 * moments.diag().mean() + 1e-8) * torch.eye(len(moments))
    weight = torch.linalg.solve(moments + ridge, centred.T @ wanted)
    return weight.T, wanted.mean(0) - features.mean(0) @ weight


def _principal_axes(rows: Tensor) -> Tensor:
    axes = torch.randn(rows.shape[1], MOST_AXES, generator=torch.Generator().manual_seed(0))
    for _ in range(2):
        axes = torch.linalg.qr(rows.T @ (rows @ axes)).Q
    return axes
