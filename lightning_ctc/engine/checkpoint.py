"""What the callbacks store in a checkpoint. It is tensors and plain values, so ``weights_only=True`` reads it.

Every later release must open each format here. To change one, raise ``FORMAT``, add a step to ``_MIGRATIONS``, and
keep a checkpoint of the old format in ``tests/fixtures/``.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict, TypeVar, cast

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

FORMAT = 3

T = TypeVar("T")


class Named(TypedDict):
    """A loss's class or an estimator's short name, and its constructor's plain arguments."""

    name: str
    options: dict[str, Any]


class RecipeState(TypedDict):
    losses: list[Named]
    #: Whether the losses were the defaults. If so they are rebuilt from here, whatever the defaults have become.
    is_default: bool
    estimator: Named | None
    known_prior: Tensor | None
    reweight: bool
    #: Whether the shift is diagnosed. With the defaults, ``losses`` are then those chosen so far.
    diagnoses: bool
    #: Whether the prior is estimated again at the end, from the final model.
    reestimates: bool


class PriorsState(TypedDict):
    """What ``source_prior``, ``target_prior`` and the interval gave, so that they can be read without a model."""

    source: Tensor
    target: Tensor | None
    margin: Tensor | None
    bounds: Tensor | None
    multilabel: bool


class Findings(TypedDict, total=False):
    """What the first look measured, for later decisions. docs/methods.md defines the terms."""

    overlap: float
    distance: float
    #: The neighbour cut to expect of a run that goes well, and how many checks against it have been made.
    usual_cut: float
    checks: int
    checks_by_view: bool
    #: The mean and the axes of the view of the raw inputs.
    view: tuple[Tensor, ...]
    seems_unknown: bool
    has_source: bool


class UnknownState(TypedDict):
    """Of each domain, a sample's unit features and centred logits under the final model."""

    share: float
    is_sharpened: bool
    source: list[Tensor]
    target: list[Tensor]


class EndingState(TypedDict):
    """What was done when training ended. A run that goes on puts ``bias`` back in place of ``corrected_bias``."""

    prior: Tensor | None
    bounds: Tensor | None
    bias: Tensor | None
    corrected_bias: Tensor | None
    #: Any other tensor of the model that was changed, by its name: before, and after.
    replaced: dict[str, tuple[Tensor, Tensor]]
    unknown: UnknownState | None


class RunState(TypedDict):
    seed: int
    #: The optimizer step and the epoch at which adaptation began.
    origin: tuple[int, float]
    #: The pass over the target, and how many of its rows all ranks together have used.
    target_position: tuple[int, int]
    #: The same for ``labelled_target``, if there is one.
    labelled_position: tuple[int, int] | None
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
    priors: PriorsState
    #: The fields of a ``Diagnosis``.
    diagnosis: dict[str, Any] | None
    findings: Findings
    ending: EndingState | None
    #: Of a segmentation: a few small target pictures, each with its predicted classes.
    pictures: list[tuple[Tensor, Tensor]]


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


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Such a run was never diagnosed, and goes on with the losses that it began with."""
    if "recipe" not in state:
        return state
    recipe = state["recipe"] | {"diagnoses": False, "reestimates": False}
    return state | {"recipe": recipe, "priors": state["priors"] | {"bounds": None}, "diagnosis": None, "ending": None}


def _from_format_2(state: dict[str, Any]) -> dict[str, Any]:
    if "recipe" not in state:
        return state
    ending = state["ending"] and state["ending"] | {"replaced": {}, "unknown": None}
    priors = state["priors"] | {"multilabel": False}
    return state | {"priors": priors, "ending": ending, "findings": {}, "pictures": [], "labelled_position": None}


#: For each older format, what turns it into the next.
_MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: _from_format_1, 2: _from_format_2}


def opened(stored: Mapping[str, Any], owner: str) -> CallbackState:
    """Any release's state, in today's format."""
    state = dict(stored)
    while state.get("format") in _MIGRATIONS:
        state = _MIGRATIONS[state["format"]](state) | {"format": state["format"] + 1}
    if state.get("format") != FORMAT:
        raise ValueError(
            f"This checkpoint's {owner} state has format {state.get('format')!r}, and this release reads formats up to"
            f" {FORMAT}. Upgrade lightning-ctc."
        )
    return cast(CallbackState, state)


def on_cpu(state: T) -> T:
    """A copy that shares no memory with the run, and holds no more than it shows."""
    return apply_to_collection(state, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))
