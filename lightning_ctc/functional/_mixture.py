"""Class shares from the shape of a model's logits, for tasks whose rows are pixels, tokens or labels.

A shift of the inputs moves and stretches the logits. It leaves their shape, which a change of balance does not.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ctc.functional._tensors import normalize

LEVELS, KNOTS, CANDIDATES = 200, 1000, 199
#: A valley has a peak this many times as dense on both sides.
VALLEY_DEPTH = 3


class Mixture(NamedTuple):
    """Misfits are between quantiles, in standard deviations of the target's logits.

    Attributes:
        misfit: At ``prior``, with each logit's location and scale free.
        unmoved: The same at the source's prior.
        rigid: At ``prior``, with neither free.
        gap: ``rigid`` in the logits' own units, to compare two readings of one target.
    """

    prior: Tensor
    misfit: float
    unmoved: float
    rigid: float
    gap: float


def fit_mixture(source: Tensor, classes: Tensor, target: Tensor, start: Tensor, *, searches: bool = True) -> Mixture:
    """The prior under which the source's logits are most like the target's, by a search from ``start``."""
    levels = (torch.arange(LEVELS) + 0.5) / LEVELS
    kept = torch.linspace(0, len(source) - 1, KNOTS).long()
    knots, order = source.T.sort()
    below = torch.stack([(classes[rows].cumsum(0) / classes.sum(0).clamp_min(1))[kept] for rows in order])
    knots, seen = knots[:, None, kept], target.sort(0).values[(levels * len(target)).long()].T[:, None]

    def quantiles(priors: Tensor) -> Tensor:
        places = torch.searchsorted((priors @ below.mT).contiguous(), levels.repeat(len(knots), len(priors), 1))
        return knots.expand(-1, len(priors), -1).gather(2, places.clamp_max(KNOTS - 1))

    def misfits(priors: Tensor) -> Tensor:
        first, second = (F.normalize(x - x.mean(2, keepdim=True), dim=2) for x in (quantiles(priors), seen))
        return (1 - (first * second).sum(2).square()).mean(0).clamp_min(0).sqrt()

    prior, shares = start, torch.linspace(0.005, 0.995, CANDIDATES)[:, None]
    corners = torch.eye(len(start))[classes.sum(0) > 0]
    for corner in () if not searches else corners[:1] if len(corners) == 2 else corners.repeat(3, 1):
        priors = shares * corner + (1 - shares) * normalize((prior + 1e-6) * (1 - corner))
        prior = priors[misfits(priors).argmin()]
    misfit, unmoved = misfits(torch.stack([prior, normalize(classes.sum(0))])).tolist()
    errors = (quantiles(prior[None]) - seen).square().mean(2)
    rigid = (errors / seen.var(2).clamp_min(1e-9)).mean().sqrt()
    return Mixture(prior, misfit, unmoved, float(rigid), float(errors.mean().sqrt()))


def regress_shares(source: Tensor, classes: Tensor, samples: Tensor, target: Tensor) -> Tensor:
    """BBSE on probabilities. Its slope is taken between samples, to include what a position's neighbours add."""
    labels, scores = classes - classes.mean(0), source - source.mean(0)
    label_sums, score_sums = (sums_by_sample(x, samples) for x in (labels, scores))
    label_means = label_sums / sums_by_sample(torch.ones_like(labels[:, :1]), samples).clamp_min(1)
    # The slope between positions takes over where all samples have the same shares.
    spread, joint = (
        label_means.T @ sums + 0.002 * labels.T @ x for sums, x in ((label_sums, labels), (score_sums, scores))
    )
    slope = torch.linalg.pinv(spread, rtol=1e-4) @ joint
    return (classes.mean(0) + (target.mean(0) - source.mean(0)) @ torch.linalg.pinv(slope, rtol=1e-3)).clamp(0, 1)


def share_above_valley(scores: Tensor) -> Tensor:
    """For each column, the share of rows above its widest valley; NaN where it has none."""
    steps = 2 * min(100, max(5, len(scores) // 20))
    quantiles = scores.sort(0).values[torch.linspace(0, len(scores) - 1, steps + 1).round().long()]
    widths = quantiles[2:] - quantiles[:-2] + 1e-3 * scores.std(0, correction=0)
    peaks = widths.cummin(0).values.maximum(widths.flip(0).cummin(0).values.flip(0))
    width, place = (widths * (widths > VALLEY_DEPTH * peaks)).max(0)
    return torch.where(width > 0, 1 - (place + 1) / steps, torch.nan)


def log_odds(logits: Tensor) -> Tensor:
    """Of each class against all others."""
    logs, top = logits.log_softmax(1), logits.argmax(1, keepdim=True)
    others = (-logs.exp()).log1p().scatter(1, top, logs.scatter(1, top, -1e4).logsumexp(1, keepdim=True))
    return logs - others


def matching_offsets(logits: Tensor, prior: Tensor, *, multilabel: bool, by_count: bool) -> Tensor:
    """What to add so that the mean probabilities, or the shares of the predictions themselves, are ``prior``."""
    prior, offsets = prior.clamp(1e-4, 1 - 1e-4), torch.zeros_like(prior)
    if by_count and (multilabel or len(prior) == 2):
        scores = logits if multilabel else logits - logits[:, :1]
        return -scores.sort(0).values.gather(0, ((1 - prior) * (len(scores) - 1)).round().long()[None])[0]
    temperature, rounds = (0.1, 300) if by_count else (1.0, 50)
    for _ in range(rounds):
        moved = (logits + offsets) / temperature
        if multilabel:
            gap = prior.logit() - moved.sigmoid().mean(0).logit(1e-6)
        else:
            gap = prior.log() - moved.softmax(1).mean(0).clamp_min(1e-6).log()
        offsets = offsets + temperature * gap.clamp(-3, 3)
        if gap.abs().max() < 1e-5:
            break
    return offsets


def standard_errors(shares: Tensor, samples: Tensor) -> Tensor:
    """Of each column's mean. The positions of one sample go together, so they count as one draw."""
    sums = sums_by_sample(shares - shares.mean(0), samples)
    # One sample shows no spread at all, and a few show too little.
    return sums.square().sum(0).sqrt() / len(shares) + 0.25 / len(sums)


def sums_by_sample(values: Tensor, samples: Tensor) -> Tensor:
    return values.new_zeros(int(samples.max()) + 1, values.shape[1]).index_add_(0, samples, values)
