"""What a run asks of its correction, and what it then says of the result."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lightning_ctc.correction.explanation import explain_run, explain_several
from lightning_ctc.correction.fitting import Request, corrected, fit_correction
from lightning_ctc.correction.value import Correction
from lightning_ctc.data.targets import ONLY
from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.engine.planner import Findings
from lightning_ctc.engine.run import Run
from lightning_ctc.engine.shipping import Shipped
from lightning_ctc.functional._final_prior import share_bounds
from lightning_ctc.functional._label_shift import hull
from lightning_ctc.functional._tensors import no_autocast
from lightning_ctc.policy.diagnosis import Evidence
from lightning_ctc.priors.running import Priors


def fit_for(run: Run, is_final: bool) -> Shipped | None:
    """The correction for the run's model as it is now. ``None`` before its first step, and in the middle of a pass."""
    if run.learner is None or run.task is None or not run.tap.can_replay or run.tap.is_busy:
        return None
    run.tap.stop_watching()
    with _on_device(run.model, run.loop.device), no_autocast(run.loop.device), run.tap.replay.as_in_training():
        # The run may still be collecting the source's rows. Saving must not change when it decides.
        found = run.planner.found or run.planner.next_plan(run.task, run.steps)
        each = {name: _fit_target(run, name, found, is_final) for name in found.rules}
    if ONLY in each:
        return each[ONLY]
    return Shipped(Correction(), diagnosis_of(run, Correction(), found=found), [], each)


def diagnosis_of(
    run: Run,
    correction: Correction | None,
    name: str = ONLY,
    found: Findings | None = None,
    evidence: Evidence | None = None,
) -> Diagnosis | None:
    """For the model with that correction, or as it trains. The findings default to the run's own."""
    found = found or run.planner.found
    if run.learner is None or found is None:
        return None
    recipe = run.learner.recipe
    if name not in found.rules:
        return explain_several(
            found.evidence, found.plan.rule, found.adapted if _has_begun(run, found, found.adapted[0]) else []
        )
    facts: dict[str, Any] = {
        "prior": recipe.prior_kind,
        "reweights": recipe.reweight,
        "has_begun": _has_begun(run, found, name),
    }
    return explain_run(evidence or found.evidence[name], found.rules[name], correction, run.options.config, **facts)


def priors_of(run: Run, correction: Correction | None) -> Priors:
    """With the correction's final estimate, or else the running one."""
    assert run.learner is not None
    running, final = run.learner.running, (correction or Correction()).estimate
    # The running estimate of several targets is of all together, and so of none.
    if final.prior is not None or ONLY not in run.targets.loaders:
        return Priors(running.source_prior.cpu(), final.prior, final.interval, running.multilabel)
    priors = run.learner.priors()
    if priors.target is None or priors.interval is None:
        return priors
    # The running estimate's own margins cannot see mistakes that the model is sure of.
    inputs_differ = run.planner.found is None or run.planner.found.lead.shift != "balance"
    wide = share_bounds(priors.target, run.planner.reader_of(ONLY).target_rows, inputs_differ=inputs_differ)
    return priors._replace(interval=hull(priors.interval, wide))


def _fit_target(run: Run, name: str, found: Findings, is_final: bool) -> Shipped:
    task, reader = run.task, run.planner.reader_of(name)
    assert task is not None
    correction, evidence = fit_correction(
        _request(run, name, found, is_final), reader, run.tap.replay, run.options.config
    )
    with corrected(run.model, correction if task.has_positions else Correction()):
        pictures = reader.pictures(task) if task.has_positions else []
    return Shipped(correction, diagnosis_of(run, correction, name, found, evidence), pictures)


def _request(run: Run, name: str, found: Findings, is_final: bool) -> Request:
    assert run.learner is not None and run.task is not None
    options, config, recipe, task = run.options, run.options.config, run.learner.recipe, run.task
    only_watches, known = options.only_watches, run.learner.known_prior
    normalizes: Any = "always" if run.tap.policy == "target" and name in found.adapted else "never"
    is_untouched = bool(options.losses) and recipe.prior_kind == "none"
    if options.batch_norm == "auto" and task.has_logits and not task.has_one_class and not is_untouched:
        normalizes = "to estimate" if only_watches else "under a shift"
    counts = run.learner.running.class_rows.float().cpu()
    rows = max(config.checkpoint_rows, int(counts.sum()) if is_final else config.rows_a_class * task.num_classes)
    estimates = not recipe.reweight if known is not None else recipe.estimator is not None
    norms = {layer for layer in run.training_norms if getattr(layer, "running_mean", None) is not None}
    return Request(
        task=task,
        evidence=found.evidence[name],
        prior=known.float().cpu() if known is not None else recipe.estimator if recipe.is_named else None,
        source_counts=counts * min(1.0, run.reader.source_rows / max(1.0, float(counts.sum()))),
        estimates=estimates,
        changes_bias=not only_watches,
        is_adapted=recipe.reweight or _has_begun(run, found, name),
        norms={key: layer for key, layer in run.model.named_modules() if layer in norms},
        normalizes=normalizes,
        has_source=options.has_source,
        unknown_classes=options.unknown_classes,
        rescales=found.rules[name] == "rescaled",
        rows=min(rows, config.most_target_rows),
    )


def _has_begun(run: Run, found: Findings, name: str) -> bool:
    """Whether any of the plan's losses has trained the model on that target yet."""
    is_followed = run.planner.found is not None and name in found.adapted
    return is_followed and any(run.progress > spec.get("delay", 0.0) for _, spec in found.plan.losses)


@contextmanager
def _on_device(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Lightning moves the model to the CPU before its last hooks, in which the weights may still change."""
    found = next(model.parameters()).device
    is_moved = found.type != device.type
    try:
        if is_moved:
            model.to(device)
        yield
    finally:
        if is_moved:
            model.to(found)
