"""The target's class shares from a trained model's logits, what to add to those logits, and an interval."""

import torch
from torch import Tensor

from lightning_ctc.functional._label_shift import Z_95
from lightning_ctc.functional._tensors import normalize

#: When the inputs differ, a target of any size counts for about this many rows a class, and its labelled rows.
ROWS_UNDER_SHIFT = 3
#: On the rows that it was fitted to, a model that is calibrated on fresh ones claims about this much of its skill.
CLAIMED_SKILL = 0.9


def centring_offsets(logits: Tensor, classes: Tensor, source_prior: Tensor) -> Tensor:
    """What to add so that the source's mean prediction is its prior, which a loss with class weights upsets."""
    counts = classes.sum(0)
    weights = classes @ (source_prior * counts.sum() / counts.clamp_min(1))
    wanted, offsets = weights @ classes + 1, torch.zeros_like(source_prior)
    for _ in range(20):
        step = (wanted / (weights @ (logits + offsets).softmax(1) + 1)).log()
        offsets = offsets + step
        if step.abs().max() < 1e-5:
            break
    return offsets


def calibration(logits: Tensor, classes: Tensor, source_prior: Tensor) -> tuple[float, Tensor]:
    """A factor of at least 1 and offsets, with which ``factor * logits + offsets`` suit EM.

    EM overshoots on a model that is less sure than it is right, as after few steps or with smoothed labels. Such a
    model expects less probability on the true class, ``sum(p^2)``, than it puts there.
    """
    chance = (normalize(classes.sum(0)) ** 2).sum()
    for step in range(25):
        factor = 1.15**step
        offsets = centring_offsets(factor * logits, classes, source_prior)
        probabilities = (factor * logits + offsets).softmax(1)
        claimed, shown = ((probabilities * other).sum(1).mean() - chance for other in (probabilities, classes))
        if claimed >= CLAIMED_SKILL * shown:
            break
    return factor, offsets


def bayes_offsets(prior: Tensor, source_prior: Tensor) -> Tensor:
    """``log(prior / source_prior)``, with a floor under a share that seems to be zero."""
    return (prior.clamp_min(min(1e-3, 0.01 / len(prior))) / source_prior).log()


def supported_prior(logits: Tensor, source_prior: Tensor, estimate: Tensor, rows: float) -> Tensor:
    """The estimate where the target's rows can tell, and the mean prediction where they cannot.

    Between classes that a model confuses, an estimate picks one on slight evidence, and would give it all their rows.
    The posteriors' scatter says how many clear rows the target is worth in each direction; at ``rows`` it is half way.
    """
    mean = logits.softmax(1).mean(0)
    posteriors = (logits + bayes_offsets(mean, source_prior)).softmax(1)
    centred = posteriors - posteriors.mean(0)
    scatter = centred.T @ centred
    step = scatter @ torch.linalg.solve(scatter + rows * (mean + 1e-6).diag(), estimate - mean)
    return normalize((mean + step).clamp_min(0))


def limited_offsets(logits: Tensor, offsets: Tensor, most_changed: float) -> Tensor:
    """The offsets, scaled down if need be, so that they change the top class of at most that share of the rows."""
    top = logits.argmax(1, keepdim=True)
    gaps, gains = logits.gather(1, top) - logits, offsets - offsets[top]
    # The scale at which some other class overtakes each row's own.
    scales = (gaps / gains).where(gains > 0, torch.inf).amin(1).sort().values
    allowed = int(most_changed * len(logits))
    return offsets if allowed >= len(logits) or scales[allowed] > 1 else offsets * scales[allowed] * 0.999


def share_bounds(
    prior: Tensor, target_rows: float, *, inputs_differ: bool, slack: Tensor | float = 0.0, labels: int = 0
) -> Tensor:
    """``(classes, 2)``: Wilson's 95% interval for the target's size, widened by ``slack``."""
    z = Z_95**2 * (1 / target_rows + inputs_differ / (ROWS_UNDER_SHIFT * len(prior) + labels))
    centre = (prior + z / 2) / (1 + z)
    half = (z * prior * (1 - prior) + z**2 / 4).clamp_min(0).sqrt() / (1 + z) + slack
    return torch.stack([centre - half, centre + half], 1).clamp(0, 1)


def calibration_slack(probabilities: Tensor, source_rows: float) -> Tensor:
    """The mass ``p (1 - p)`` that miscalibration could move, and its error from a source of that size."""
    unsure = (probabilities * (1 - probabilities)).mean(0)
    return unsure + Z_95 * (unsure / source_rows).sqrt()
