"""Measures the shift between two domains, from a model's outputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch

from lightning_ctc.capture.outputs import Outputs
from lightning_ctc.functional._diagnosis import (
    neighbor_disagreement,
    residual_shift,
    serial_likeness,
    shift_over_augmentation,
)
from lightning_ctc.functional._prior import estimate_prior
from lightning_ctc.policy.config import Config

#: The test that found the kind of shift, or else the reason why none could.
Basis = Literal[
    "residual",
    "validation",
    "moments",
    "logits",
    "pending",
    "augmented",
    "mixing",
    "no rows",
    "partial",
    "unexplained",
    "no source",
    "regression",
]


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What was measured. Neighbour disagreement is 0 for classes that lie apart, and 1 for chance.

    Attributes:
        shift: ``"balance"``, ``"inputs"`` or ``"unknown"``, as in :class:`Diagnosis`.
        residual: The MMD² that no class balance explains, in standard deviations of chance.
        distance: The size of that shift, where 1 is the distance between two classes.
        balance_distance: The same for the change of balance.
        standardized_distance: Of a regression, both of those together once each domain is standardised by itself.
        explained: Of a regression, the share of the source features' variance that lies between its bins.
        source_disagreement: The neighbour disagreement of the source's labels.
        target_disagreement: That of the predictions on the target.
        is_reviewed: Whether the target was read a second time, after some training.
        is_sorted: Whether the target is a stream whose batches are unlike each other, as when sorted by class.
    """

    basis: Basis
    shift: str = "unknown"
    residual: float | None = None
    distance: float = 0.0
    balance_distance: float = 0.0
    standardized_distance: float | None = None
    explained: float = 0.0
    source_disagreement: float | None = None
    target_disagreement: float | None = None
    is_reviewed: bool = False
    is_sorted: bool = False


def diagnose(source: Outputs, target: Outputs, config: Config) -> Evidence:
    """Test whether some class balance of the source's features gives the target's."""
    residual, distance, balance_distance = residual_shift(source.features, source.labels, target.features)
    inputs_differ = residual > config.most_residual
    return Evidence(
        basis="residual",
        shift="inputs" if inputs_differ else "balance",
        residual=residual,
        distance=distance,
        balance_distance=balance_distance,
        source_disagreement=neighbor_disagreement(source.features, source.labels.argmax(1)),
        target_disagreement=prediction_disagreement(target),
    )


def for_regression(evidence: Evidence, source: Outputs, target: Outputs) -> Evidence:
    """The standardised distance is small where a sensor's offset and gain have changed, and the labels have not."""
    own, other = (
        rows / rows.std().clamp_min(1e-12) for rows in (x.features - x.features.mean(0) for x in (source, target))
    )
    distance = math.hypot(*residual_shift(own, source.labels, other)[1:])
    return replace(evidence, standardized_distance=distance, explained=_explained(source))


def allow_for_rare_classes(
    evidence: Evidence, source: Outputs, read_more: Callable[[], Outputs | None], target: Outputs, config: Config
) -> Evidence:
    """A few rows cannot stand for a class that is common in the target, so the test is repeated with more of them."""
    counts = source.labels.sum(0)
    is_rare = counts < min(config.rows_a_class, float(counts.mean()) / 4)
    if evidence.shift == "balance" or not is_rare.any() or (more := read_more()) is None:
        return evidence
    common, rare = source.only(~is_rare[source.labels.argmax(1)]), more.only(is_rare[more.labels.argmax(1)])
    found = diagnose(
        Outputs.joined([common, rare.only(torch.arange(len(rare.labels))[: len(source.labels)])]), target, config
    )
    return replace(evidence, shift="balance", residual=found.residual) if found.shift == "balance" else evidence


def allow_for_order(
    evidence: Evidence, source: Outputs | None, target: Outputs, config: Config, *, is_whole: bool
) -> Evidence:
    """For a target that is a stream. ``is_whole`` says that its sample was spread over all of it."""
    is_sorted = serial_likeness(target.features) > config.most_serial_likeness
    if is_whole:
        return replace(evidence, is_sorted=is_sorted)
    # A large shift can pass for one class too.
    is_near = evidence.distance <= evidence.balance_distance
    is_partial = is_sorted or (is_near and _is_one_class(source, target, config))
    return Evidence(basis="partial", is_sorted=True) if is_partial else evidence


def allow_for_augmentation(
    evidence: Evidence,
    views: tuple[Outputs, Outputs | None],
    read_validation: Callable[[], Outputs | None],
    target: Outputs,
    config: Config,
) -> Evidence:
    """A shift may be only the source's augmentation. ``views`` are two readings of the same source rows."""
    source, again = views
    if again is None or again.features.shape != source.features.shape or _shares_rows(source, again, 0.98):
        return evidence
    validation = read_validation()
    # Some validate on the target itself.
    if (
        validation
        and len(validation.labels) >= config.fewest_validation_rows
        and not _shares_rows(validation, target, 0.02)
    ):
        found = diagnose(validation, target, config)
        return replace(found, basis="validation", source_disagreement=evidence.source_disagreement)
    size = shift_over_augmentation(source.features, again.features, source.labels, target.features)
    return evidence if size > config.most_augmented_shift else Evidence(basis="augmented")


def diagnose_without_source(target: Outputs, moments_left: float | None, config: Config) -> Evidence:
    """``moments_left`` is the shift of BatchNorm's statistics that no class balance explains, if there are any."""
    if target.logits.shape[1] == 2:
        # Two classes explain too many shifts of those statistics.
        return Evidence(basis="no source")
    disagreement = prediction_disagreement(target)
    if moments_left is None:
        return Evidence(basis="no source", target_disagreement=disagreement)
    shift = "balance" if moments_left < config.most_moments else "inputs"
    return Evidence(basis="moments", shift=shift, target_disagreement=disagreement)


def prediction_disagreement(outputs: Outputs) -> float:
    return neighbor_disagreement(outputs.features, outputs.logits.argmax(1))


def _is_one_class(source: Outputs | None, target: Outputs, config: Config) -> bool:
    """As the start of a sorted stream is."""
    if source is None:
        return bool(target.logits.softmax(1).mean(0).max() > config.most_streamed_share)
    return bool(estimate_prior(source.features, source.labels, target.features).max() > config.most_streamed_share)


def _explained(source: Outputs) -> float:
    """The share of the features' variance that lies between the classes."""
    rows = source.features - source.features.mean(0)
    between = ((source.labels.T @ rows).square().sum(1) / source.labels.sum(0).clamp_min(1)).sum()
    return float(between / rows.square().sum().clamp_min(1e-12))


def _shares_rows(first: Outputs, second: Outputs, share: float) -> bool:
    """Whether more than that share of the first's rows are in the second too, rounding aside."""
    distances = torch.cdist(first.features.double(), second.features.double())
    return bool((distances.amin(1) <= 1e-3 * distances.median()).float().mean() > share)
