"""The default recipe's rules: from what the unadapted model shows, to what is done. docs/methods.md explains them."""

import dataclasses
from collections.abc import Callable
from functools import partial

from torch import Tensor

from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.engine.checkpoint import Findings
from lightning_ctc.engine.looks import Look
from lightning_ctc.engine.view import View
from lightning_ctc.functional._diagnosis import neighbor_cut, residual_shift
from lightning_ctc.functional._unknown import one_sided_distance
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.losses.cic import CIC
from lightning_ctc.losses.entropy import Entropy
from lightning_ctc.losses.sharpening import MEMORY, NEIGHBORS, Sharpening
from lightning_ctc.tasks.base import Task

#: Standard deviations of the residual MMD², above which the inputs differ.
MOST_RESIDUAL = 2.0
#: The source's neighbour cut over the number of classes: roughly, a class's confusion with each single other.
MOST_OVERLAP = 0.12
#: The neighbour cut of the target's predictions, below which they already follow its clusters.
LEAST_CUT = 0.2
#: The share of the run after which a model without BatchNorm is looked at again.
SECOND_LOOK = 0.1
#: The view of the raw inputs is dropped if it cuts the source's classes this much more than the features do.
VIEW_SLACK = 0.2
#: It must part them at least this well for a run to be checked by it.
MOST_CHECKING_CUT = 0.5
#: When a run that adapts is checked, and the cut of its predictions that counts as lost at the first check.
CHECKS, CHANCE = (0.25, 0.5, 0.75), 0.95
#: Until the cut of its predictions on the source is below this, a model has learned too little to be checked.
LEAST_LEARNED = 0.8
#: Without the source: the mean square of BatchNorm's moments that no balance explains, above which the inputs differ.
MOST_MOMENTS = 0.008
#: Above this one-sided distance, the target seems to hold rows of no known class, given so many rows.
MOST_ONE_SIDED, FEWEST_FOR_UNKNOWN = 0.2, 32

#: The agreements change slowly, so they are taken on this share of the steps. It is far from every simple fraction,
#: or a target that repeats in order would always give them the same rows.
AGREEING_SHARE = 0.382

#: After so many checks, too little of the run is left to start again.
CHECKS_THAT_GO_BACK = 2

WENT_BACK = "The weights from before it began were put back, and the rest of the run trains on the source alone."
LEFT_AS_IT_WAS = "The model is left as it was."
WENT_ON = (
    "The rest of the run trains on the source alone, which may not undo the harm: prefer a run without adaptation."
)
_CORRECTING = "So the features are left alone, and the head is corrected for the target's class balance"


def first_look(
    source: Look, target: Look, *, has_batch_norm: bool, is_trained: bool, has_labels: bool
) -> tuple[Diagnosis, Findings]:
    labels, classes = source.labels.argmax(1), source.labels.shape[1]
    residual, distance = residual_shift(source.features, source.labels, target.features)
    cut = neighbor_cut(source.features, labels)
    # A trained model parts the rows that it was fitted to, however much their classes overlap.
    cut = max(cut, _cut_of_predictions(target)) if is_trained else cut
    findings: Findings = {"overlap": cut / classes, "distance": distance, "usual_cut": cut, "checks": 0}
    left = f"with the source's classes reweighted, a difference of {residual:.1f} standard deviations of chance is left"
    if residual <= MOST_RESIDUAL:
        reason = f"No shift of the inputs was found: {left}. {_CORRECTING}."
        return Diagnosis(shift="balance", action="correct", reason=reason, residual=residual), findings
    # A small sample lacks known classes by chance.
    is_enough = min(len(source.features), len(target.features)) >= max(FEWEST_FOR_UNKNOWN, 2 * classes)
    findings["seems_unknown"] = is_enough and one_sided_distance(source.features, target.features) > MOST_ONE_SIDED
    evidence = f"The inputs differ: {left}."
    found = _under_a_shift(evidence, cut, classes, has_batch_norm=has_batch_norm, has_labels=has_labels)
    if found.action != "correct" and 0 < source.inputs.shape[1] == target.inputs.shape[1]:
        view_cut = neighbor_cut(View.of(source.inputs)(source.inputs), labels)
        if view_cut < cut + VIEW_SLACK:
            findings["view"] = tuple(View.of(target.inputs))
            findings |= {"usual_cut": view_cut, "checks_by_view": True} if view_cut < MOST_CHECKING_CUT else {}
    found = dataclasses.replace(found, residual=residual)
    return second_look(found, target) if is_trained and found.action == "wait" else found, findings


def look_without_source(
    target: Look, moments_left: float | None, *, has_batch_norm: bool
) -> tuple[Diagnosis, Findings]:
    cut, classes = _cut_of_predictions(target), target.logits.shape[1]
    findings: Findings = {"usual_cut": cut, "checks": 0, "has_source": False}
    if moments_left is not None and moments_left < MOST_MOMENTS and classes > 2:
        reason = (
            f"No shift of the inputs was found: another class balance explains BatchNorm's statistics. {_CORRECTING}."
        )
        return Diagnosis(shift="balance", action="correct", reason=reason), findings
    if classes == 2:
        return unmeasured("two classes cannot show it without the source's rows"), findings
    if moments_left is None:
        shift, evidence = "unknown", "The kind of shift could not be measured without the source's rows or BatchNorm."
    else:
        shift, evidence = "inputs", "The inputs differ: no class balance explains BatchNorm's statistics."
    found = dataclasses.replace(_under_a_shift(evidence, cut, classes, has_batch_norm=has_batch_norm), shift=shift)
    return second_look(found, target) if found.action == "wait" else found, findings


def second_look(first: Diagnosis, target: Look | None) -> Diagnosis:
    if target is not None and _cut_of_predictions(target) > LEAST_CUT:
        action, reason = "sharpen", "cut through its clusters, so they are sharpened."
    else:
        action, reason = "refine", "already follow its clusters, so they are only refined, late in the run."
    return dataclasses.replace(first, action=action, reason=f"{first.reason} The target's predictions {reason}")


def check(found: Diagnosis, findings: Findings, target: Look, source: Callable[[], Look | None]) -> Diagnosis:
    """A run has gone wrong when its predictions ignore the target's neighbourhoods. One class for all rows does too."""
    has_view = "checks_by_view" in findings and target.inputs.shape[1] == len(findings["view"][0])
    cut = _cut_of_predictions(target, View(*findings["view"])(target.inputs) if has_view else None)
    if cut <= (CHANCE if findings["checks"] == 0 else (1 + findings["usual_cut"]) / 2):
        return found
    # A model that is still learning does as badly on the source.
    if (own := source()) is not None:
        own_cut = _cut_of_predictions(
            own, View.of(own.inputs)(own.inputs) if has_view and own.inputs.shape[1] else None
        )
        if min(cut, 1) < (1 + own_cut) / 2 or own_cut > LEAST_LEARNED:
            return found
    reason = (
        f"{found.reason} But at {CHECKS[findings['checks']]:.0%} of the run, neighbouring target rows were given"
        f" different classes {min(cut, 1):.0%} as often as by chance, so adaptation was stopped."
    )
    return dataclasses.replace(found, action="stand back", reason=reason)


def before_shares() -> Diagnosis:
    reason = "The kind of shift is measured when training ends. Until then, BatchNorm keeps the domains apart."
    return Diagnosis(shift="unknown", action="wait", reason=reason)


def for_shares(assumed: float, *, is_balance: bool, is_normalized: bool, is_moved: bool) -> Diagnosis:
    """``assumed`` is the part of the shares that could not be measured."""
    bias = "moved so that the model predicts the target's shares" if is_moved else "left as it is"
    if is_balance:
        reason = "No shift of the inputs was found: another class balance explains the target's logits. So "
    else:
        reason = "The inputs differ: no class balance explains the target's logits. So "
    reason += "BatchNorm takes the target's statistics, and " if is_normalized else ""
    reason += f"the head's bias is {bias}."
    if assumed:
        which = "the shares" if assumed == 1 else f"{assumed:.0%} of the shares"
        reason += f" No change in {which} could be told from that shift, so the source's were assumed."
    shift, action = "balance" if is_balance else "inputs", "normalize" if is_normalized else "correct"
    return Diagnosis(shift=shift, action=action, reason=reason)


def for_shares_without_source(is_normalized: bool) -> Diagnosis:
    done = "BatchNorm takes the target's statistics" if is_normalized else "The head's bias is left as it is"
    reason = f"The shift could not be measured without the source's rows. {done}, and the shares are the model's own."
    return Diagnosis(shift="unknown", action="normalize" if is_normalized else "watch", reason=reason)


def unmeasured(cause: str) -> Diagnosis:
    reason = f"The kind of shift could not be measured, because {cause}. {_CORRECTING}, with caution."
    return Diagnosis(shift="unknown", action="correct", reason=f"{reason} Pass `losses=` to adapt the features.")


def for_regression() -> Diagnosis:
    reason = "A regression is not diagnosed. Its features are aligned, with the labels split into bins."
    return Diagnosis(shift="unknown", action="align", reason=reason)


def only_watching(found: Diagnosis) -> Diagnosis:
    evidence = found.reason.partition(". ")[0]
    return dataclasses.replace(found, action="watch", reason=f"{evidence}. With `losses=[]`, nothing is changed.")


def without_correction(found: Diagnosis, option: str) -> Diagnosis:
    if found.action not in ("correct", "normalize"):
        return found
    return dataclasses.replace(found, reason=f"{found.reason} But `{option}` switches that correction off.")


def losses_for(
    action: str, target_rows: float, view_width: int = 0, *, has_labels: bool = False
) -> list[AdaptationLoss]:
    # A longer memory than the target would hold each row's own earlier prediction several times.
    searched = int(max(NEIGHBORS, min(MEMORY, target_rows)))
    sharpening = partial(Sharpening, searched=searched, agreeing_share=AGREEING_SHARE)
    if action == "sharpen":
        # Labelled rows get a head start, to say which cluster is which class.
        delay = 0.1 if has_labels else 0.0
        return [sharpening(confusion_delay=delay, neighbor_delay=0.25, balance=0.25, view_width=view_width)]
    if action == "refine":
        return [sharpening(confusion_delay=None, neighbor_delay=0.4, balance=0.5, view_width=0)]
    return [CIC()] if action == "align" else []


def losses_for_shares(task: Task) -> list[AdaptationLoss]:
    return [] if task.matches_counts else [Entropy()]


def labelled_weight(found: Diagnosis | None, task: Task) -> float:
    """Of the user's loss on labelled target rows, beside 1 for the source's."""
    return 0.02 if task.has_one_class and found is not None and found.action == "correct" else 0.5


def _under_a_shift(
    evidence: str, cut: float, classes: int, *, has_batch_norm: bool, has_labels: bool = False
) -> Diagnosis:
    if cut / classes > MOST_OVERLAP:
        action = "correct"
        reason = (
            f"The classes overlap: neighbouring rows differ in class {cut:.0%} as often as by chance, so sharper"
            f" predictions would split the target in the wrong place. {_CORRECTING}, with caution."
        )
    elif classes == 2 and not has_labels:
        action = "correct"
        reason = f"Of two classes, sharper predictions would split the common one. {_CORRECTING}, with caution."
    elif has_batch_norm:
        action, reason = "sharpen", "The classes lie apart, so the features are adapted and sharpened."
    else:
        action, reason = "wait", "The classes lie apart, so the features will be adapted."
    return Diagnosis(shift="inputs", action=action, reason=f"{evidence} {reason}")


def _cut_of_predictions(target: Look, rows: Tensor | None = None) -> float:
    return neighbor_cut(target.features if rows is None else rows, target.logits.argmax(1))
