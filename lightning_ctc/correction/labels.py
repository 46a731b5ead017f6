"""A few labels settle a correction, with no training."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_ctc._checks import check_row_count, checked_labels
from lightning_ctc.capture.outputs import Outputs
from lightning_ctc.correction.value import Correction, Estimate, Pool
from lightning_ctc.functional._few_labels import likeliest_move, spread_rows
from lightning_ctc.functional._final_prior import bayes_offsets, share_bounds
from lightning_ctc.functional._label_shift import hull, maximize_likelihood
from lightning_ctc.functional._labels import IGNORED
from lightning_ctc.functional._tensors import every_nth
from lightning_ctc.policy.config import Config

#: A checkpoint keeps at most this many of the pool's logits, unless that would be fewer than so many rows.
MOST_STORED, FEWEST_STORED_ROWS = 2**17, 128


def pool_of(target: Outputs, size: int, estimate: Estimate, source_prior: Tensor, *, is_sure: bool) -> Pool | None:
    """From the uncorrected model's outputs, whose ``samples`` are the rows' indices, or -1 where that is unknown."""
    target = target.only(target.samples >= 0)
    if not len(target.logits):
        return None
    offsets = torch.zeros_like(source_prior) if estimate.offsets is None else estimate.offsets
    return {
        "size": size,
        "rows": target.samples,
        "logits": target.logits,
        "labels": torch.full_like(target.samples, IGNORED),
        "offsets": offsets,
        "interval": estimate.interval,
        "source_prior": source_prior,
        "is_sure": is_sure,
    }


def thinned(pool: Pool) -> Pool:
    """For a checkpoint. The labelled rows stay."""
    most = max(MOST_STORED // pool["logits"].shape[1], FEWEST_STORED_ROWS)
    is_kept = pool["labels"] != IGNORED
    is_kept[every_nth(torch.arange(len(is_kept)), most)] = True
    return pool | {name: pool[name][is_kept] for name in ("rows", "logits", "labels")}  # type: ignore[literal-required,return-value]


def rows_to_label(correction: Correction | None, count: int) -> list[int]:
    check_row_count(count)
    pool = _pool(correction)
    is_open = pool["labels"] == IGNORED
    return pool["rows"][is_open][spread_rows(pool["logits"][is_open] + pool["offsets"], int(count))].tolist()


def with_labels(correction: Correction | None, labels: Mapping[Any, Any], config: Config) -> Correction:
    """The correction that those labels and the earlier ones give. It does not depend on their order."""
    pool = _pool(correction)
    assert correction is not None
    pool = pool | {"labels": _merged(pool, labels)}
    is_known = pool["labels"] != IGNORED
    if not is_known.any():
        return correction
    logits, start = pool["logits"], pool["offsets"]
    deviation: Tensor | float = config.sure_deviation
    direction = torch.zeros_like(start)
    if not pool["is_sure"]:
        # A masked class has a very low logit.
        centred = logits.clamp_min(logits.amax(1, keepdim=True) - 50)
        deviation = config.shifted_deviation * float((centred - centred.mean(1, keepdim=True)).square().mean().sqrt())
        by_balance = maximize_likelihood(logits.softmax(1), pool["source_prior"], source_rows=1)
        direction = config.balance_deviation * (bayes_offsets(by_balance, pool["source_prior"]) - start)
    elif pool["interval"] is not None:
        # Classes that the model can hardly tell apart have uncertain shares, however sound the method.
        deviation = (config.interval_deviation * pool["interval"].diff()[:, 0]).clamp_min(deviation)
    factor, move = likeliest_move(logits[is_known] + start, pool["labels"][is_known], deviation, direction)

    prior = interval = None
    if pool["interval"] is not None:
        probabilities = (factor * (logits + start + move)).softmax(1)
        probabilities[is_known] = torch.eye(len(start))[pool["labels"][is_known]]
        prior = probabilities.mean(0)
        interval = share_bounds(prior, len(logits), inputs_differ=True, labels=int(is_known.sum()))
        if pool["is_sure"] and pool["interval"].diff().mean() < interval.diff().mean():
            interval = hull(pool["interval"], prior[:, None].expand(-1, 2))
    estimate = Estimate(prior, interval, start + move, factor=factor, labels=int(is_known.sum()))
    return dataclasses.replace(correction, estimate=estimate, pool=pool).carried()


def _pool(correction: Correction | None) -> Pool:
    if correction is None or correction.pool is None:
        raise RuntimeError(
            "No rows can be labelled. That needs a finished fit with one class a sample and without `prior=None`, and a"
            " target dataset whose rows have indices and keep their order in a batch. Otherwise use"
            " `PriorCorrection.from_logits`, on the target's logits in an order of your own."
        )
    return correction.pool


def _merged(pool: Pool, labels: Mapping[Any, Any]) -> Tensor:
    places = {row: place for place, row in enumerate(pool["rows"].tolist())}
    merged = pool["labels"].clone()
    for row, label in checked_labels(labels, range(pool["size"]), pool["logits"].shape[1]):
        if row not in places:
            raise ValueError(
                f"Row {row} is not among the {len(places):,} of the target's {pool['size']:,} rows that were read, so"
                " its label cannot be used. Label the rows that `rows_to_label` gives."
            )
        if (earlier := int(merged[places[row]])) not in (IGNORED, label):
            raise ValueError(f"Row {row} is labelled both {earlier} and {label}. Keep one label a row.")
        merged[places[row]] = label
    return merged
