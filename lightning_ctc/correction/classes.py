"""The final estimate of the prior, and the logits' offsets, for a task with one class a sample."""

import copy
import math

import torch
from torch import Tensor

from lightning_ctc.capture.outputs import Outputs
from lightning_ctc.correction.value import Estimate
from lightning_ctc.domain import Domain
from lightning_ctc.functional._final_prior import (
    bayes_offsets,
    calibration,
    calibration_slack,
    limited_offsets,
    share_bounds,
    supported_prior,
)
from lightning_ctc.functional._label_shift import Z_95, hull, interval_around, maximize_likelihood, shrink
from lightning_ctc.functional._mixture import matching_offsets
from lightning_ctc.functional._tensors import normalize
from lightning_ctc.policy.config import Config
from lightning_ctc.policy.diagnosis import Evidence
from lightning_ctc.priors.base import PriorEstimator, solve_locally

#: The kernel QP is quadratic in the rows of one update.
ROWS_AN_UPDATE = 1024


def estimate_classes(
    source: Outputs | None,
    target: Outputs,
    source_counts: Tensor,
    prior: Tensor | PriorEstimator | None,
    evidence: Evidence,
    config: Config,
    *,
    is_adapted: bool = False,
    shipped: Tensor | None = None,
) -> Estimate:
    """Estimate the target's prior, unless it is known, and find the offsets that suit it.

    Args:
        source: Calibrates the logits. Without it they are taken as they are.
        source_counts: The number of source rows of each class.
        prior: The known prior, or a named estimator. With ``None`` it is EM on the calibrated probabilities.
        is_adapted: Whether the model trained on the target, and so has taken on its balance.
        shipped: The target's logits under the model that gets the offsets, if that is another.
    """
    source_prior = normalize(source_counts + 0.5)
    factor, centring = 1.0, torch.zeros_like(source_prior)
    if source is not None and not is_adapted:
        factor, centring = calibration(source.logits, source.labels, source_prior)
    logits = factor * target.logits + centring

    def by_bayes(target_prior: Tensor) -> Tensor:
        return torch.zeros_like(centring) if is_adapted else bayes_offsets(target_prior, source_prior)

    if isinstance(prior, Tensor):
        move = by_bayes(prior)
        return Estimate(offsets=(centring + move + _toward_known_prior(logits + move, prior)) / factor)

    own_interval = None
    if prior is not None and source is not None:
        found, own_interval = named_estimate(prior, source, target)
    elif is_adapted or evidence.basis == "mixing":
        # EM would take a blend of two rows for doubt, and overshoot.
        found = logits.softmax(1).mean(0)
    else:
        # The source's prior counts as one more row, so that a few rows cannot rule a class out.
        found = maximize_likelihood(logits.softmax(1), source_prior, source_rows=1)

    move, is_balance = by_bayes(found), evidence.shift == "balance"
    slack = calibration_slack((logits + move).softmax(1), max(1.0, float(source_counts.sum())))
    slack += 0.0 if is_balance else config.hidden_share * evidence.distance / (len(found) - 1) ** 2
    interval = share_bounds(found, len(logits), inputs_differ=not is_balance, slack=slack)
    interval = interval if own_interval is None else hull(interval, own_interval)
    if is_adapted:
        return Estimate(found, interval)
    trust = source_counts / (source_counts + config.doubted_rows)
    if is_balance:
        followed = supported_prior(logits, source_prior, found, config.telling_rows)
        interval = hull(interval, followed[:, None].expand(-1, 2))
        return Estimate(found, interval, (centring + trust * by_bayes(followed)) / factor)
    # A class that drifts toward another looks just like a change of balance, so under a shift this is a gamble.
    wanted = (centring + trust * move) / factor
    offsets = limited_offsets(target.logits if shipped is None else shipped, wanted, config.most_changed)
    return Estimate(found, interval, offsets, is_limited=not offsets.equal(wanted))


def _toward_known_prior(logits: Tensor, prior: Tensor) -> Tensor:
    """Offsets that make the mean prediction the prior, unless the sample is small enough to differ by chance."""
    margin = Z_95 * (prior * (1 - prior) / len(logits)).sqrt()
    wanted = shrink(prior, logits.softmax(1).mean(0), margin)
    return matching_offsets(logits, wanted, multilabel=False, by_count=False)


def named_estimate(
    estimator: PriorEstimator, source: Outputs, target: Outputs, *, reads_logits: bool = True
) -> tuple[Tensor, Tensor]:
    """A fresh copy's estimate, shrunk toward the source's prior where it is uncertain, and its interval."""
    fresh = copy.deepcopy(estimator).to("cpu")
    fresh.reset()
    fresh.decay, sizes = None, (len(source.logits), len(target.logits))
    updates = min(math.ceil(max(sizes) / ROWS_AN_UPDATE), *sizes)
    for start in range(updates):
        own, other = (x.only(torch.arange(start, len(x.logits), updates)) for x in (source, target))
        logits = (own.logits, other.logits) if reads_logits else (None, None)
        fresh.update(Domain(own.features, logits[0], own.labels), Domain(other.features, logits[1]))
    raw, margin = solve_locally(fresh)
    found = shrink(raw, normalize(fresh.class_rows), margin)
    return found, interval_around(found, margin)
