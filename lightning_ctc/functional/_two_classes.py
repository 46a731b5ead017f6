"""Two classes under a shift of the inputs: which balances and which shifts explain the target's scores, and how well.

A target whose scores have risen may hold more of the second class, or may have moved as a whole. The first asks for a
lower threshold and the second for a higher one, so both are weighed, as CTC's prior and its location and scale are
(Gong et al. 2016). Scores are counted in the source's deviations within a class.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ctc.functional._tensors import TINY

#: The deviation of the location's prior is at least this, and grows by this times the square of the shift's size.
LEAST_MOVE, MOVE = 0.3, 0.6
#: The shape of the scores changes in ways that no hypothesis covers, so it counts for at most this many rows.
SHAPE_ROWS = 20
#: A point of accuracy that is lost counts as much as this many that are gained.
AVERSION = 2.5
#: The chance that the balance is about the source's; and the deviation of its log odds if it is, and if it is not.
UNCHANGED, NEAR, FAR = 0.3, 0.4, 3.0
#: The deviation of the logarithms of the scale and of the classes' separation, and the mean loss in the latter.
STRETCH, FADING = 0.4, 0.2
#: A model parts the rows that it was fitted to by any distance, but fresh ones by no more than about this.
MOST_SEPARATION = 3.0
#: The target's scores are summed up by this many groups of equal size.
GROUPS = 64


class Verdict(NamedTuple):
    """The log odds of the second class are ``slope * (score - threshold)``. ``bounds`` hold 95% of its ``share``."""

    share: Tensor
    bounds: Tensor
    threshold: Tensor
    slope: Tensor


def weigh_two_classes(
    source: Tensor, is_second: Tensor, target: Tensor, was_second: Tensor, source_share: Tensor, shift: float
) -> Verdict | None:
    """``None`` if the scores do not part the source's classes.

    Args:
        source: ``(n,)`` scores that are higher for the second class.
        is_second: ``(n,)`` its rows' classes.
        target: ``(m,)`` scores.
        was_second: ``(m,)`` the model's predictions as they stand, against which a loss is counted.
        source_share: Of the second class.
        shift: From ``shift_size``.
    """
    groups = [source[~is_second], source[is_second]]
    if min(map(len, groups)) < 2 or not (gap := groups[1].mean() - groups[0].mean()) > 1e-6:
        return None
    centre, errors = groups[0].mean() + source_share * gap, [x - x.mean() for x in groups]
    spread = torch.cat(errors).std()
    unit = spread.maximum(gap / MOST_SEPARATION)
    ranked, order = ((target - centre) / unit).sort()
    scores, before = F.adaptive_avg_pool1d(torch.stack([ranked, was_second[order].to(ranked)]), GROUPS)

    odds, steps = torch.linspace(-6, 6, 41).to(scores), torch.linspace(-2.5, 2.5, 9).to(scores)
    log_odds, stretch, fading = torch.cartesian_prod(odds, steps, steps).T[..., None]
    share, scale = log_odds.sigmoid(), (STRETCH * stretch).exp()
    apart = scale * gap / unit * (STRETCH * fading - FADING).exp()
    # The rest of a hypothesis fixes its location, since it must give the target's mean.
    location = scores.mean() - (share - source_share) * apart
    moved = scores - location + source_share * apart
    first, second = (
        part * _density(errors[c] / spread.clamp_min(TINY), spread / unit, (moved - c * apart) / scale) / scale
        for c, part in enumerate((1 - share, share))
    )

    noise = 1 / len(source) + 1 / len(target)
    plausible = UNCHANGED * _normal(log_odds - source_share.logit(), NEAR) + (1 - UNCHANGED) * _normal(log_odds, FAR)
    surprise = location**2 / (LEAST_MOVE**2 + (MOVE * shift**2) ** 2 + noise) + stretch**2 + fading**2
    fit = (first + second).log().mean(1, keepdim=True) / (1 / SHAPE_ROWS + noise)
    weights = (plausible.log() - surprise / 2 + fit).flatten().softmax(0)

    mean, slope = weights @ share[:, 0], weights @ (apart / scale**2)[:, 0]
    threshold = _safest_threshold(scores, before, (second - first) / (first + second), weights, mean, slope)
    bounds = _central_interval(odds, weights.view(len(odds), -1).sum(1)).sigmoid()
    return Verdict(mean, bounds, centre + unit * threshold, slope / unit)


def widened(bounds: Tensor, source_share: Tensor, distance: float, slack: float) -> Tensor:
    """``(2, 2)`` bounds for both classes, from the second's.

    A shift can carry every row into one class, with scores that look like that class's own. So at a ``distance`` of 1,
    that between the classes, the bounds reach the source's share.
    """
    reach = bounds.lerp(source_share, min(1.0, distance))
    second = torch.stack([bounds[0].minimum(reach[0]) - slack, bounds[1].maximum(reach[1]) + slack]).clamp(0, 1)
    return torch.stack([1 - second.flip(0), second])


def _central_interval(grid: Tensor, masses: Tensor) -> Tensor:
    """Each point of the even grid stands for the half step on either side of it."""
    levels = masses.new_tensor([[0.025], [0.975]])
    passed = ((levels - (masses.cumsum(0) - masses)) / masses.clamp_min(1e-9)).clamp(0, 1).sum(1)
    return grid[0] + (grid[1] - grid[0]) * (passed - 0.5)


def _safest_threshold(
    scores: Tensor, before: Tensor, leads: Tensor, weights: Tensor, share: Tensor, slope: Tensor
) -> Tensor:
    """``leads`` are each hypothesis's probabilities of the second class, less those of the first."""
    beyond = torch.linspace(0.5, 6, 23).to(scores)
    candidates = torch.cat([scores[0] - beyond, (scores[1:] + scores[:-1]) / 2, scores[-1] + beyond])
    margins = scores[:, None] - candidates
    gains = leads @ ((margins > 0).to(before) - before[:, None]) / len(scores)
    worth = weights @ gains.where(gains > 0, AVERSION * gains)
    # Of thresholds that are as good, the one whose probabilities give the share.
    return candidates[(worth - 1e-3 * ((slope * margins).sigmoid().mean(0) - share).abs()).argmax()]


def _density(errors: Tensor, seen: Tensor, at: Tensor) -> Tensor:
    """A kernel estimate for one class, from ``errors`` whose deviation over both classes is 1.

    It nears the standard normal density with few rows, or where they show only a small part, ``seen``, of the spread.
    """
    variance = (errors.square().sum() + 10) / (len(errors) + 10)
    kept = seen * math.sqrt(1 - len(errors) ** -0.4)
    centres = kept * variance.sqrt() * errors / errors.square().mean().sqrt().clamp_min(TINY)
    points = torch.linspace(-12, 12, 481).to(at)
    table = _normal(points[:, None] - centres, (variance * (1 - kept**2)).sqrt()).mean(1)
    place = (at.clamp(-12, 11.99) + 12) * 20
    # Cauchy's tails keep one stray row from ruling a hypothesis out.
    return 0.99 * table[place.long()].lerp(table[place.long() + 1], place.frac()) + 0.01 / math.pi / (1 + at**2)


def _normal(x: Tensor, deviation: Tensor | float) -> Tensor:
    return (x / deviation).square().div(-2).exp() / (deviation * math.sqrt(2 * math.pi))
