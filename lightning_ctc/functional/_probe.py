"""Linear discriminants: one that is calibrated on held-out rows, as a network is not, and what one cannot explain."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ctc.functional._tensors import TINY

FOLDS, MOST_AXES = 5, 128


def probe_logits(source: Tensor, classes: Tensor, target: Tensor, source_prior: Tensor) -> tuple[Tensor, Tensor]:
    """A shrunk linear discriminant's logits: the source's as held out, and the target's as a mean over the folds."""
    source, target = _narrowed(source, target)
    # By the rows' values, not their order, which depends on the number of ranks.
    order = source.square().sum(1).argsort(stable=True)
    fold = order[classes[order].argmax(1).argsort(stable=True)].argsort() % FOLDS
    held_out, logits = torch.zeros_like(classes), target.new_zeros(len(target), classes.shape[1])
    for index in range(FOLDS):
        x, y = source[fold != index], classes[fold != index]
        means, within = _moments(x, y)
        weight = torch.linalg.solve(_shrunk(within), means.T)
        bias = (means.T * weight).sum(0) / -2
        held_out[fold == index] = source[fold == index] @ weight + bias
        logits += (target @ weight + bias) / FOLDS
    scales, offsets = torch.logspace(-1.5, 1, 21)[:, None, None], source_prior.log().repeat(21, 1, 1)
    for _ in range(8):
        offsets += ((classes.sum(0) + 1) / ((scales * held_out + offsets).softmax(2).sum(1, keepdim=True) + 1)).log()
    best = ((scales * held_out + offsets).log_softmax(2) * classes).sum((1, 2)).argmax()
    return scales[best] * held_out + offsets[best], scales[best] * logits + offsets[best]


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


def shift_size(source: Tensor, classes: Tensor, target: Tensor) -> float:
    """How far the target's mean lies off the line through two classes' means, in deviations a direction.

    A change of balance moves it only along that line. What lies off it is a shift of the inputs, and is a guide to how
    much of the move along it is one too.
    """
    source, target = _narrowed(source, target)
    means, within = _moments(source, classes)
    inverse = torch.linalg.inv(_shrunk(within))
    line, move = means[1] - means[0], target.mean(0) - means[0]
    move = move - line * (line @ inverse @ move) / (line @ inverse @ line).clamp_min(TINY)
    by_chance = 1 / len(source) + 1 / len(target)
    return float((move @ inverse @ move / (inverse * within).sum().clamp_min(TINY) - by_chance).clamp_min(0).sqrt())


def _moments(rows: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """The classes' means, and the covariance within them."""
    means = classes.T @ rows / classes.sum(0).clamp_min(1)[:, None]
    errors = rows - classes @ means
    return means, errors.T @ errors / max(1, len(rows))


def _shrunk(covariance: Tensor) -> Tensor:
    return covariance + (covariance.diag().mean() + 1e-8) * torch.eye(len(covariance)).to(covariance)


def _narrowed(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Both, centred together and on at most ``MOST_AXES`` principal axes."""
    rows = torch.cat([source, target])
    rows = rows - rows.mean(0)
    if rows.shape[1] > MOST_AXES:
        axes = torch.randn(rows.shape[1], MOST_AXES, generator=torch.Generator().manual_seed(0))
        for _ in range(2):
            axes = torch.linalg.qr(rows.T @ (rows @ axes)).Q
        rows = rows @ axes
    return rows[: len(source)], rows[len(source) :]
