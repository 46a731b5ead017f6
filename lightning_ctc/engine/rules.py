"""The default recipe's rules: from what the unadapted model shows, to what is done. docs/methods.md explains them."""

import dataclasses

from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.domain import Domain
from lightning_ctc.functional._diagnosis import neighbor_cut, residual_shift
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.losses.cic import CIC
from lightning_ctc.losses.clusters import ClusterAgreement
from lightning_ctc.losses.mcc import MCC
from lightning_ctc.losses.neighbors import NeighborAgreement

#: Standard deviations of the residual MMD², above which the inputs differ.
MOST_RESIDUAL = 2.0
#: The source's neighbour cut over the number of classes: roughly, a class's confusion with each single other.
MOST_OVERLAP = 0.12
#: The neighbour cut of the target's predictions, below which they already follow its clusters.
LEAST_CUT = 0.2
#: The share of the run after which a model without BatchNorm is looked at again.
SECOND_LOOK = 0.1

_CORRECTING = "So the features are left alone, and the head's bias is corrected for the target's class balance"


def first_look(source: Domain, target: Domain, *, has_batch_norm: bool) -> Diagnosis:
    """``source.labels`` are memberships."""
    assert source.labels is not None
    residual = float(residual_shift(source.features, source.labels, target.features))
    left = f"with the source's classes reweighted, a difference of {residual:.1f} standard deviations of chance is left"
    if residual <= MOST_RESIDUAL:
        reason = f"No shift of the inputs was found: {left}. {_CORRECTING}."
        return Diagnosis(shift="balance", action="correct", reason=reason, residual=residual)
    found = f"The inputs differ: {left}."
    cut = float(neighbor_cut(source.features, source.labels.argmax(1)))
    if cut / source.labels.shape[1] > MOST_OVERLAP:
        action, reason = (
            "correct",
            f"The source's classes overlap: neighbouring rows differ in class {cut:.0%} as often as by chance, so"
            f" sharper predictions would split the target in the wrong place. {_CORRECTING}, with caution.",
        )
    elif has_batch_norm:
        action, reason = "sharpen", "The source's classes lie apart, so the features are adapted and sharpened."
    else:
        action, reason = "wait", "The source's classes lie apart, so the features will be adapted."
    return Diagnosis(shift="inputs", action=action, reason=f"{found} {reason}", residual=residual)


def second_look(first: Diagnosis, target: Domain | None) -> Diagnosis:
    cut = (
        0.0
        if target is None or target.logits is None
        else float(neighbor_cut(target.features, target.logits.argmax(1)))
    )
    if cut > LEAST_CUT:
        action, reason = "sharpen", "cut through its clusters, so they are sharpened."
    else:
        action, reason = "refine", "already follow its clusters, so they are only refined, late in the run."
    return dataclasses.replace(first, action=action, reason=f"{first.reason} The target's predictions {reason}")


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
    if found.action != "correct":
        return found
    return dataclasses.replace(found, reason=f"{found.reason} But `{option}` switches that correction off.")


def losses_for(action: str, target_rows: float) -> list[AdaptationLoss]:
    # A longer memory than the target would hold each row's own earlier prediction several times.
    memory = int(max(5, min(512, target_rows)))
    if action == "sharpen":
        return [MCC(temperature=2.3, memory=0.9), NeighborAgreement(memory=memory), ClusterAgreement()]
    if action == "refine":
        return [NeighborAgreement(memory=memory, delay=0.4), ClusterAgreement()]
    return [CIC()] if action == "align" else []
