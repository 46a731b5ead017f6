"""Says what was found and what was done. What was done is read from the correction itself, never from the plan."""

import dataclasses
from collections.abc import Mapping, Sequence

from torch import Tensor

from lightning_ctc.correction.value import Correction, Estimate
from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.policy.config import Config
from lightning_ctc.policy.diagnosis import Evidence
from lightning_ctc.policy.plan import RULES

OBSTACLES = {
    "no bias": (
        "The head has no bias that can carry the correction for the target, and its weights cannot follow it, so it is"
        " not in the model. Pass its logits through the callback's `adjust_logits`."
    ),
    "no rows": "The model gave no finite logits on the target, so its prior was not estimated, nor corrected for.",
    "stopped": "The run stopped before the model could be corrected for the target.",
}
_WITH_LABELS = "Labels for 20 rows would settle the correction and the prior: see `rows_to_label`."
_TESTED = {"moments": "BatchNorm's statistics", "logits": "the target's logits"}
_UNTESTED = {
    "pending": "The kind of shift is measured whenever the model is saved, and when training ends.",
    "augmented": (
        "The kind of shift could not be measured, because the target differs from the source by no more than the"
        " source's augmentation could explain. A validation loader of source rows, not augmented, would settle it."
    ),
    "mixing": "The kind of shift could not be measured, because the step mixes its rows even in eval mode.",
    "no rows": "The kind of shift could not be measured, because the step gave no finite, labelled rows in eval mode.",
    "partial": "The kind of shift could not be measured, because the target is a long stream that seems sorted.",
    "unexplained": (
        "The kind of shift could not be told: no class balance explains the target's logits, and the target's BatchNorm"
        " statistics take them further from the source's. If you know the target's shares, pass `prior=`."
    ),
    "no source": "The kind of shift could not be measured without the source's rows.",
    "regression": "The release that began this regression did not diagnose it.",
}


def explain_run(
    evidence: Evidence,
    rule: str,
    correction: Correction | None,
    config: Config,
    *,
    has_begun: bool,
    prior: str,
    reweights: bool,
) -> Diagnosis:
    """Explain the model that holds ``correction``, or with ``None`` the model as it trains.

    Args:
        has_begun: Whether any of the plan's losses has trained the model yet.
        prior: ``"known"``, ``"estimated"`` or ``"none"``.
    """
    action, done = RULES[rule][0], [RULES[rule][1]]
    if reweights:
        done.append(
            "Your loss is weighted for the target's class balance, by `reweight=True`, in place of a correction."
        )
    if correction is None:
        if (
            action in ("correct", "wait")
            and prior != "none"
            and not reweights
            and evidence.standardized_distance is None
        ):
            done.append("Each checkpoint and the final model will be corrected for the target's class balance.")
        return _diagnosis(evidence, action, done)

    if rule == "untrained" or (action in ("sharpen", "refine") and not has_begun):
        action, done[0] = "wait", "The run had not gone far enough to adapt the features."
    done += explain_changes(correction, config)
    if action in ("correct", "wait") and not (reweights or correction.shifts or correction.obstacle):
        done.append("`prior=None` switches the correction off." if prior == "none" else "The head is left as it is.")
    if assumed := correction.estimate.assumed:
        which = "the shares" if assumed == 1 else f"{assumed:.0%} of the shares"
        done.append(f"No change in {which} could be told from that shift, so the source's were assumed.")
    if correction.pool is not None and not correction.pool["is_sure"]:
        done.append(_WITH_LABELS)
    if action in ("correct", "wait"):
        action = "normalize" if correction.statistics else "correct" if correction.shifts or reweights else "watch"
    return _diagnosis(evidence, action, done)


def explain_several(evidence: Mapping[str, Evidence], rule: str, adapted: Sequence[str]) -> Diagnosis:
    """For the model that several targets share. It has trained on those that are ``adapted``."""
    shifts = {own.shift for own in evidence.values()}
    shift = next(kind for kind in ("inputs", "unknown", "balance") if kind in shifts)
    found = " ".join(f"{name!r}: {_diagnosis(own, '', []).found}" for name, own in evidence.items())
    action = RULES[rule][0] if adapted or rule == "own losses" else "watch"
    done = [f"The features were adapted to {', '.join(map(repr, adapted))}."] * bool(adapted)
    done += [RULES[rule][1]] * (rule == "own losses")
    done.append("This model is corrected for no target: `for_target(name)` gives each one's own.")
    return Diagnosis(shift=shift, action=action, found=found, done=" ".join(done))


def explain_changes(correction: Correction, config: Config | None = None) -> list[str]:
    """A sentence for each thing that the correction changed in the model, or failed to."""
    done = ["BatchNorm has the target's statistics."] if correction.statistics else []
    if correction.obstacle is not None:
        kept = ["The head keeps its correction from before the labels."] * bool(correction.shifts)
        return [*done, *kept, OBSTACLES[correction.obstacle]]
    if not correction.shifts:
        return done
    if isinstance(correction.estimate.factor, Tensor):
        return [
            *done,
            "The head is corrected, so that its outputs on the target have the mean and spread of the source's.",
        ]
    if count := correction.estimate.labels:
        return [
            *done,
            f"The head is {'calibrated and ' * bool(correction.scales)}corrected by {count:,} labelled rows.",
        ]
    which = "the class balance that you gave" if correction.estimate.prior is None else "the target's class balance"
    return [*done, f"The head is corrected for {which}{_limit(correction.estimate, config or Config())}."]


def explain_offsets(evidence: Evidence, estimate: Estimate, config: Config) -> Diagnosis:
    """For a correction that is not in any model yet."""
    done = f"The correction moves the logits to the target's class balance{_limit(estimate, config)}."
    return _diagnosis(evidence, "correct", [done, *[_WITH_LABELS] * (evidence.shift != "balance")])


def explain_labels(earlier: Diagnosis, correction: Correction, *, is_in_model: bool) -> Diagnosis:
    """Once labels have settled the correction."""
    is_adapted = earlier.action in ("sharpen", "refine", "align")
    done = [f"The correction moves the logits as {correction.estimate.labels:,} labelled rows ask."]
    done = ["The features were adapted."] * is_adapted + (explain_changes(correction) if is_in_model else done)
    is_corrected = earlier.action in ("watch", "wait") and bool(correction.shifts)
    return dataclasses.replace(earlier, action="correct" if is_corrected else earlier.action, done=" ".join(done))


def _limit(estimate: Estimate, config: Config) -> str:
    if not estimate.is_limited:
        return ""
    return (
        f", but only so far that {config.most_changed:.0%} of the target's rows change class, since a shift of the"
        " inputs can pass for a change of balance"
    )


def _diagnosis(evidence: Evidence, action: str, done: list[str]) -> Diagnosis:
    is_balance = evidence.shift == "balance"
    verdict = "No shift of the inputs was found" if is_balance else "The inputs differ"
    if evidence.basis in ("residual", "validation"):
        rows = "source's" if evidence.basis == "residual" else "validation loader's"
        found = f"{verdict} (z = {evidence.residual:.1f} once the {rows} classes are reweighted)."
    elif evidence.basis in _TESTED:
        found = f"{verdict}: {'another' if is_balance else 'no'} class balance explains {_TESTED[evidence.basis]}."
    else:
        found = _UNTESTED[evidence.basis]
    return Diagnosis(shift=evidence.shift, action=action, found=found, done=" ".join(done), residual=evidence.residual)
