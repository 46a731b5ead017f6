"""What the callbacks store in a checkpoint. It is tensors and plain values, so ``weights_only=True`` reads it.

To change it, raise ``FORMAT``, add a step in ``migrations.py``, and keep a fixture of the old format.
"""

from typing import Any, TypedDict, TypeVar, cast

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_ctc.correction.labels import thinned
from lightning_ctc.correction.value import Carrier, Correction, Estimate, Replaced
from lightning_ctc.data.signature import Signature
from lightning_ctc.data.targets import ONLY
from lightning_ctc.diagnosis import Diagnosis

FORMAT = 4

T = TypeVar("T")


class Named(TypedDict):
    """A loss's class or an estimator's short name, and its constructor's plain arguments."""

    name: str
    options: dict[str, Any]


class RecipeState(TypedDict):
    losses: list[Named]
    #: Whether the library chose the losses. If so, a resumed run takes those of today's plan for the stored rule.
    is_default: bool
    estimator: Named | None
    #: Whether the user chose that estimator, which then makes the final estimate too.
    is_named: bool
    known_prior: Tensor | None
    reweight: bool


class RunState(TypedDict):
    seed: int
    #: The optimizer step and the epoch at which adaptation began; ``None`` makes it begin anew.
    origin: tuple[int, float] | None
    #: The batches that were trained on since then.
    steps: int
    #: Whether the run had reached its limit, or been stopped early on purpose.
    is_finished: bool
    #: The pass over the target, and how many of its rows all ranks together have used.
    target_position: tuple[int, int]
    #: The same for ``labelled_target``, if there is one.
    labelled_position: tuple[int, int] | None
    #: Of the target that was diagnosed.
    signature: Signature | None
    has_source: bool
    head: str
    batch_norm: str
    #: ``kind``, ``num_classes``, ``multilabel``, and a regression's ``edges``.
    task: dict[str, Any]
    num_features: int
    recipe: RecipeState
    #: A module's state: ``losses.N.*`` for each loss, and ``running.*`` for the prior.
    objective: dict[str, Any]
    #: ``optimizer`` and ``scheduler`` of the losses' own parameters.
    optimizer: dict[str, Any] | None
    #: The fields of an ``Evidence``, and the name of the rule that it led to.
    evidence: dict[str, Any] | None
    rule: str | None
    #: The fields of ``Priors``, of a ``Diagnosis`` and of a ``Correction``, for the checkpoint's ``state_dict``.
    priors: dict[str, Any]
    diagnosis: dict[str, Any] | None
    correction: dict[str, Any] | None
    #: What takes the correction out again: one entry for each set of weights in the checkpoint.
    replaced: list[Replaced]
    #: Of a segmentation: a few small target pictures, each with its predicted classes.
    pictures: list[tuple[Tensor, Tensor]]
    #: With several targets, each one's own ``target_position``, ``signature``, ``evidence``, ``rule``, ``priors``,
    #: ``diagnosis``, ``correction`` and ``pictures``. The checkpoint's ``state_dict`` then holds no correction.
    targets: dict[str, dict[str, Any]]
    #: With several sources, each one's rows of each class.
    source_counts: dict[str, Tensor]
    #: The norms of the weights that the correction suits, as they are with it.
    fingerprint: Tensor | None


class HistoryState(TypedDict):
    batches: int
    #: One batch in this many has a point: its ``step``, ``terms`` and ``prior``.
    period: int
    points: list[dict[str, Any]]
    #: Source and target features of the first batches; and of the latest, with the target's logits.
    early: list[tuple[Tensor, Tensor]]
    recent: list[tuple[Tensor, Tensor, Tensor | None]]


class MonitorState(TypedDict):
    """All of ``checkpoint["callbacks"]["LossMonitor"]``."""

    format: int
    history: HistoryState
    class_names: list[str] | None


class CallbackState(MonitorState, RunState):
    """All of ``checkpoint["callbacks"]["DomainAdaptation"]``."""


def stored_correction(correction: Correction | None) -> dict[str, Any] | None:
    if correction is None:
        return None
    carrier = correction.carrier and correction.carrier._asdict()
    return vars(correction) | {"estimate": correction.estimate._asdict(), "carrier": carrier}


def correction_in(state: RunState) -> Correction | None:
    if (stored := state["correction"]) is None:
        return None
    carrier = stored.get("carrier") and Carrier(**stored["carrier"])
    fields: dict[str, Any] = stored | {"estimate": Estimate(**stored["estimate"]), "carrier": carrier}
    return Correction(**fields)


def stored_diagnosis(diagnosis: Diagnosis | None) -> dict[str, Any] | None:
    return None if diagnosis is None else {name: value for name, value in vars(diagnosis).items() if name != "reason"}


def diagnosis_in(state: RunState) -> Diagnosis | None:
    return None if state["diagnosis"] is None else Diagnosis(**state["diagnosis"])


def for_another_target(state: RunState) -> RunState:
    """Without what was found out about the earlier target, so that the run is diagnosed and scheduled anew."""
    fresh = dict.fromkeys(("origin", "signature", "evidence", "rule", "diagnosis", "correction"))
    batch_norm = "joint" if state["recipe"]["losses"] and not state["recipe"]["is_default"] else "source"
    return cast(RunState, {**state, **fresh, "target_position": (0, 0), "targets": {}, "batch_norm": batch_norm})


def target_states(state: RunState | None) -> dict[str, Any]:
    """By name, also for a run with one target."""
    return {} if state is None else state.get("targets") or {ONLY: dict(state)}


def as_only_target(state: RunState, name: str) -> RunState:
    """As if the run had had that one of its targets alone."""
    return cast(RunState, {**state, **state["targets"][name], "targets": {}})


def with_targets(shared: dict[str, Any], *each: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The inverse, from the run's state and the parts of each target's."""
    targets = {name: {key: value for part in each for key, value in part[name].items()} for name in each[0]}
    return shared | targets[ONLY] | {"targets": {}} if ONLY in targets else shared | {"targets": targets}


def with_small_pools(state: RunState) -> RunState:
    def small(own: Any) -> Any:
        pool = own["correction"] and own["correction"].get("pool")
        return {**own, "correction": own["correction"] | {"pool": thinned(pool)}} if pool else own

    return small(state) | {"targets": {name: small(own) for name, own in state.get("targets", {}).items()}}


def on_cpu(state: T) -> T:
    """A copy that shares no memory with the run, and holds no more than it shows."""
    return apply_to_collection(state, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))
