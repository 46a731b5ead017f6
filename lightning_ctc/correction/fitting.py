"""Reads both domains with the weights that the model has now, and fits the correction to them."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor, nn

from lightning_ctc.capture.outputs import Outputs
from lightning_ctc.capture.reader import Reader
from lightning_ctc.capture.replay import Replay
from lightning_ctc.correction import unknown
from lightning_ctc.correction.carrier import find_carrier, weight_shifts
from lightning_ctc.correction.classes import estimate_classes
from lightning_ctc.correction.dense import balance_alone, estimate_dense, undoes_balance
from lightning_ctc.correction.labels import pool_of
from lightning_ctc.correction.regression import estimate_values
from lightning_ctc.correction.statistics import target_statistics
from lightning_ctc.correction.value import Correction, Estimate, tensors_of, uncorrected, write
from lightning_ctc.distributed import gather_objects
from lightning_ctc.functional._tensors import normalize
from lightning_ctc.policy.config import Config
from lightning_ctc.policy.diagnosis import Evidence
from lightning_ctc.priors.base import PriorEstimator
from lightning_ctc.priors.kernel_qp import KernelQP
from lightning_ctc.tasks.base import Task


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a run wants of its correction.

    Attributes:
        prior: The known prior, or a named estimator; ``None`` for the default one.
        estimates: Whether to find the prior and the offsets at all.
        changes_bias: Whether the offsets go into the model.
        is_adapted: Whether the model has trained toward the target's balance.
        norms: The BatchNorm layers that train, by name.
        normalizes: When they take the target's statistics. ``"to estimate"`` keeps those out of the model.
        rescales: Whether a regression's outputs get the source's mean and spread.
        rows: How many target rows to read.
    """

    task: Task
    evidence: Evidence
    prior: Tensor | PriorEstimator | None
    source_counts: Tensor
    estimates: bool
    changes_bias: bool
    is_adapted: bool
    norms: Mapping[str, nn.Module]
    normalizes: Literal["always", "under a shift", "to estimate", "never"]
    has_source: bool
    unknown_classes: bool
    rescales: bool
    rows: int


def fit_correction(request: Request, reader: Reader, replay: Replay, config: Config) -> tuple[Correction, Evidence]:
    """Also gives the evidence, which a dense task gets only here. The model is left as it was."""
    fit = _fit_classes if request.task.has_one_class else _fit_dense if request.task.has_logits else _fit_values
    own, evidence = fit(request, reader, replay.extractor.model, config)
    # Ranks on unlike hardware may round differently. The pool is large, and every rank has the same.
    correction, evidence = gather_objects((dataclasses.replace(own, pool=None), evidence))[0]
    task, offsets = request.task, correction.estimate.offsets
    offsets = offsets if request.changes_bias and offsets is not None and offsets.any() else None
    if offsets is None and own.pool is None:
        return correction, evidence
    correction = dataclasses.replace(correction, carrier=find_carrier(replay, task), pool=own.pool)
    if offsets is None:
        return correction, evidence
    batches = partial(reader.target_batches, config.fitted_rows)
    if correction.carrier is None and (shifts := weight_shifts(replay, task, offsets, batches)):
        return dataclasses.replace(correction, shifts=shifts), evidence
    return correction.carried(is_softmax=task.is_softmax), evidence


@contextmanager
def corrected(model: nn.Module, correction: Correction) -> Iterator[None]:
    replaced = correction.put_into(tensors_of(model))
    try:
        yield
    finally:
        write(tensors := tensors_of(model), uncorrected(tensors, [replaced]))


def _fit_classes(request: Request, reader: Reader, model: nn.Module, config: Config) -> tuple[Correction, Evidence]:
    task, evidence = request.task, request.evidence
    correction = _normalization(request, reader, config) if request.normalizes == "always" else Correction()
    if not (request.estimates or request.unknown_classes):
        return correction, evidence

    features = request.unknown_classes or isinstance(request.prior, KernelQP)
    needs_source = request.unknown_classes or isinstance(request.prior, PriorEstimator) or not request.is_adapted
    source = None
    if needs_source and request.has_source and evidence.basis != "mixing":
        source = reader.source(task, min(request.rows, config.most_source_rows), features=features)
    with corrected(model, correction):
        target = reader.target(task, request.rows, features=features, indexed=request.estimates)
    if target is None:
        return dataclasses.replace(correction, obstacle="no rows"), evidence

    known, share, estimate = target, 0.0, Estimate()
    if request.unknown_classes and source is not None:
        aside = unknown.set_aside(
            source, target, is_sharpened=request.is_adapted, inputs_differ=evidence.shift != "balance"
        )
        known, share = target if aside.all() else target.only(~aside), float(aside.float().mean())
    if request.estimates:
        estimate = estimate_classes(
            source, known, request.source_counts, request.prior, evidence, config, is_adapted=request.is_adapted
        )
        is_sure = isinstance(request.prior, Tensor) or (evidence.shift == "balance" and not request.is_adapted)
        pool = pool_of(known, reader.target_size, estimate, normalize(request.source_counts + 0.5), is_sure=is_sure)
        correction = dataclasses.replace(correction, pool=pool)
    scorer = None
    if request.unknown_classes and source is not None:
        offsets = estimate.offsets if request.changes_bias and estimate.offsets is not None else 0.0
        moved = (x._replace(logits=x.logits + offsets) for x in (source, target))
        scorer = unknown.remember(next(moved), next(moved), share, is_sharpened=request.is_adapted)
    return dataclasses.replace(correction, estimate=estimate, unknown=scorer), evidence


def _fit_values(request: Request, reader: Reader, model: nn.Module, config: Config) -> tuple[Correction, Evidence]:
    task, rows = request.task, min(request.rows, config.most_source_rows)
    correction = _normalization(request, reader, config) if request.normalizes == "always" else Correction()
    if not request.estimates:
        return correction, request.evidence
    source = reader.source(task, rows, features=True)
    with corrected(model, correction):
        target = reader.target(task, rows, features=True)
    if source is None or target is None:
        return dataclasses.replace(correction, obstacle="no rows"), request.evidence
    estimate = estimate_values(source, target, request.prior, request.evidence, rescales=request.rescales)
    return dataclasses.replace(correction, estimate=estimate), request.evidence


def _fit_dense(request: Request, reader: Reader, model: nn.Module, config: Config) -> tuple[Correction, Evidence]:
    task, evidence, rows = request.task, request.evidence, config.most_target_rows
    source: Outputs | None = None
    plain = balance = None
    if request.has_source:
        source, plain = reader.source(task, rows), reader.target(task, rows)
        if source is None or plain is None:
            return Correction(obstacle="no rows"), evidence
        balance = gather_objects(balance_alone(source, plain, task))[0]
        evidence = Evidence(basis="logits", shift="inputs" if balance is None else "balance")

    normalizes = request.normalizes == "always" or (request.normalizes != "never" and balance is None)
    correction = _normalization(request, reader, config) if normalizes else Correction()
    # A known prior puts back any change of balance that the statistics undo. Pixels cannot show one: to a model,
    # pictures that are too dark look just like pictures of background.
    is_settled = request.normalizes == "always" or isinstance(request.prior, Tensor) or task.has_positions
    is_in_doubt = correction.statistics and request.has_source and not is_settled
    # The offsets of a run that only watches may suit the target's statistics alone.
    changes_model = request.normalizes != "to estimate"
    if not (request.estimates or is_in_doubt):
        return correction if changes_model else Correction(), evidence

    with corrected(model, correction):
        target = reader.target(task, rows) if plain is None or correction.statistics else plain
    if target is None:
        return Correction(obstacle="no rows"), evidence
    if is_in_doubt and source is not None and plain is not None and undoes_balance(source, plain, target, task):
        target, evidence, changes_model = plain, Evidence(basis="unexplained"), False
    estimate = estimate_dense(source, target, task, request.prior, balance) if request.estimates else Estimate()
    if not changes_model:
        return Correction(estimate=estimate._replace(offsets=None)), evidence
    return dataclasses.replace(correction, estimate=estimate), evidence


def _normalization(request: Request, reader: Reader, config: Config) -> Correction:
    passing = partial(reader.pass_target, request.task, config.checkpoint_rows)
    return Correction(statistics=target_statistics(request.norms, passing) if request.norms else {})
