"""From the evidence and the user's options to what a run does. ``choose_rule`` says why."""

from dataclasses import dataclass
from typing import Any, Literal

from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.losses.cic import CIC
from lightning_ctc.losses.clusters import ClusterAgreement
from lightning_ctc.losses.entropy import Entropy
from lightning_ctc.losses.mcc import MCC
from lightning_ctc.losses.neighbors import MEMORY, NEIGHBORS, NeighborAgreement
from lightning_ctc.policy.config import Config
from lightning_ctc.policy.diagnosis import Evidence
from lightning_ctc.tasks.base import Task

#: Each rule's action, and the reason that the user is given. Checkpoints store the rule's name.
RULES = {
    "watching": ("watch", "With `losses=[]`, no loss is added."),
    "own losses": ("align", "Your losses run as you gave them."),
    "regression": ("align", "Its features are aligned, with the labels split into bins."),
    "rescaled": ("correct", "An offset and a gain explain the shift, as when a sensor changes."),
    "moved labels": (
        "correct",
        "The labels may have moved with the inputs, so the shift is not undone.",
    ),
    "dense": ("wait", "BatchNorm keeps the domains apart in training."),
    "left alone": ("correct", "So the features are left alone."),
    "sorted": ("correct", "The target's batches are unlike each other, so the features are left alone. Shuffle it."),
    "overlap": ("refine", "The classes overlap, so each is matched between the domains, and none is sharpened."),
    "two classes": ("correct", "Of two classes, sharper predictions would split the common one."),
    "batch norm": ("sharpen", "The classes lie apart, so the features are adapted and the predictions sharpened."),
    "untrained": ("wait", "The classes lie apart, so the features can be adapted once the model has trained a little."),
    "split clusters": ("sharpen", "The target's predictions cut through its clusters, so they are sharpened."),
    "whole clusters": ("refine", "The target's predictions already follow its clusters, so they are only refined."),
}

#: A public loss, and its arguments.
LossSpec = tuple[type[AdaptationLoss], dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What the user asked for, and what the model is like.

    Attributes:
        only_watches: Whether they passed ``losses=[]``, and ``has_losses`` whether any of their own.
        has_prior: False for ``prior=None``.
        has_labels: Whether they passed ``labelled_target``.
        is_trained: Whether the model was trained before it was diagnosed.
        batch_norm: What its BatchNorm layers normalise: ``"vectors"`` if any takes one vector a row.
        has_one_target: False where several targets take turns in the losses.
    """

    task: Task
    only_watches: bool = False
    has_losses: bool = False
    has_prior: bool = True
    has_labels: bool = False
    unknown_classes: bool = False
    has_source: bool = True
    is_trained: bool = False
    batch_norm: Literal["none", "vectors", "positions"] = "none"
    target_rows: float = float("inf")
    has_one_target: bool = True


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a run does from now on.

    Attributes:
        batch_norm: The policy that ``batch_norm="auto"`` stands for.
        review_at: The progress at which to read the target again and make a new plan.
    """

    rule: str
    losses: list[LossSpec]
    batch_norm: str
    labelled_weight: float
    review_at: float | None

    @property
    def action(self) -> str:
        return RULES[self.rule][0]


def choose_rule(evidence: Evidence, setting: Setting, config: Config) -> str:
    """The first rule that holds."""
    classes, disagreement = setting.task.num_classes, evidence.target_disagreement
    if setting.only_watches:
        return "watching"
    if setting.has_losses:
        return "own losses"
    if evidence.shift == "balance":
        return "left alone"
    if not setting.task.has_logits:
        return _regression_rule(evidence, config)
    if not setting.task.has_one_class:
        return "dense"
    if evidence.is_sorted:
        return "sorted"
    if disagreement is None:
        return "left alone"
    # A trained model parts the rows that it was fitted to, however much their classes overlap.
    overlap = max(evidence.source_disagreement or 0.0, disagreement if setting.is_trained else 0.0)
    overlaps = overlap / classes > config.most_overlap
    if classes == 2 and (overlaps or not setting.has_labels):
        return "two classes"
    if overlaps:
        return "overlap" if setting.has_source else "left alone"
    if setting.batch_norm != "none":
        return "batch norm"
    if not (evidence.is_reviewed or setting.is_trained):
        return "untrained"
    if disagreement > config.most_refined_disagreement:
        return "split clusters"
    # Labelled rows may say that a whole cluster is of another class, and refining would hold it where it is.
    return "whole clusters" if _fits_in_memory(classes, config) and not setting.has_labels else "left alone"


def _regression_rule(evidence: Evidence, config: Config) -> str:
    """Where the inputs cause the label, as weather does, the label moves with them, and aligning would undo that."""
    if evidence.standardized_distance is None:
        return "left alone"
    is_small = evidence.distance < config.least_shift_over_balance * evidence.balance_distance
    if is_small or evidence.explained < config.least_explained:
        return "moved labels"
    if evidence.standardized_distance < config.most_standardized_shift * evidence.distance:
        return "rescaled"
    return "sorted" if evidence.is_sorted else "regression"


def make_plan(rule: str, evidence: Evidence, setting: Setting, config: Config) -> Plan:
    action, task = RULES[rule][0], setting.task
    losses = [spec for spec in _losses(rule, setting, config) if spec[1].get("weight") != 0]
    batch_norm, review_at = "source", None
    if action in ("sharpen", "refine", "align"):
        batch_norm = "joint" if setting.has_source and _shares_batches(evidence, setting, config) else "target"
    if rule == "untrained":
        review_at = config.review_delay
    elif rule == "dense" and task.multilabel and losses and not evidence.is_reviewed:
        # Entropy would blur the shape of the logits, by which a change of balance alone is measured.
        review_at = config.entropy_delay
    only_corrects = action == "correct" and task.has_one_class and evidence.shift == "balance"
    weight = config.labelled_weight_when_correcting if only_corrects else config.labelled_weight
    return Plan(rule=rule, losses=losses, batch_norm=batch_norm, labelled_weight=weight, review_at=review_at)


def _shares_batches(evidence: Evidence, setting: Setting, config: Config) -> bool:
    """Each domain's own statistics remove a shift of the inputs, but take a change of balance for one too."""
    if setting.batch_norm == "vectors" or setting.unknown_classes:
        return True
    if setting.has_losses and (evidence.shift != "inputs" or setting.task.num_classes == 2 or not setting.has_prior):
        return True
    return evidence.distance < config.least_shift_over_balance * evidence.balance_distance


def _fits_in_memory(classes: int, config: Config) -> bool:
    """Otherwise a row's nearest remembered rows, and its nearest cluster, are mostly of other classes."""
    return classes * config.fewest_remembered_rows <= MEMORY


def _losses(rule: str, setting: Setting, config: Config) -> list[LossSpec]:
    action = RULES[rule][0]
    # A longer memory than the target would hold each row's own earlier prediction several times.
    memory, on = (
        int(max(NEIGHBORS, min(MEMORY, setting.target_rows))),
        _fits_in_memory(setting.task.num_classes, config),
    )
    neighbors = {"weight": on * config.neighbor_weight, "memory": memory}
    # It fits one cluster a class, so one target's rows of a class could join another target's of a different one.
    clusters = {"weight": (on and setting.has_one_target) * config.cluster_weight}
    cic = {
        "weight": config.cic_weight if setting.has_source else 0,
        "joint": True,
        "between_sources": config.between_sources,
    }
    if rule == "overlap":
        return [(CIC, cic), (NeighborAgreement, neighbors | {"delay": config.neighbor_delay})]
    if action == "sharpen":
        mcc = {"weight": config.mcc_weight, "temperature": config.mcc_temperature, "memory": config.mcc_memory}
        return [
            (MCC, mcc | {"delay": config.mcc_delay_with_labels if setting.has_labels else 0.0}),
            (NeighborAgreement, neighbors | {"delay": config.neighbor_delay}),
            (ClusterAgreement, clusters | {"delay": config.cluster_delay}),
            (CIC, cic | {"delay": config.cic_delay}),
        ]
    if action == "refine":
        delay = {"delay": config.refine_delay}
        return [(NeighborAgreement, neighbors | delay), (ClusterAgreement, clusters | delay)]
    if rule == "regression":
        return [(CIC, {})]
    if rule == "dense" and not setting.task.matches_counts:
        return [(Entropy, {"weight": config.entropy_weight, "delay": config.entropy_delay})]
    return []
