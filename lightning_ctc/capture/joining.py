"""``batch_norm="joint"``: both domains go through a module in one batch, and each pass gets back its own rows.

When the source's pass enters such a module, the target's runs as far as the same call, and the two sets of arguments
are concatenated. A later target pass gets its share of the output in place of running the module.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from lightning_ctc._batches import cloned
from lightning_ctc.capture.hooks import Entered, Hooks, unchanged
from lightning_ctc.capture.joinable import concatenate, is_rows, keeps_rows_apart, take_rows
from lightning_ctc.capture.normalization import is_norm
from lightning_ctc.capture.recording import CallKey, LayerCall
from lightning_ctc.capture.target_pass import TargetPasses

#: Each joined call costs one more pass through the step's own lines.
MOST_JOINED_CALLS = 12


class Position(NamedTuple):
    """How many layer calls and loss calls came before some moment of a pass."""

    layers: int
    losses: int

    def precedes(self, other: "Position") -> bool:
        return self.layers <= other.layers and self.losses <= other.losses


class Share(NamedTuple):
    """What a joined call gave the source's step, and its output and layer calls for the target's."""

    own: Any
    other: Any
    layers: list[LayerCall]


class Joiner:
    """The first step tries each outermost module, and the modules inside one that fails; later steps repeat that.

    Attributes:
        planned: The calls to join, with where each began in the first step.
        failure: Where and why a BatchNorm layer first ran on one domain alone.
    """

    def __init__(self, hooks: Hooks, passes: TargetPasses, norms: list[nn.Module]) -> None:
        self._hooks, self._passes = hooks, passes
        self.planned: dict[CallKey, Position] = {}
        self.failure: tuple[Position, str] | None = None
        self._norms = norms
        self.end_step()

    def begin_step(self, reach: Callable[[CallKey, Any], Any], *, tracing: bool) -> None:
        """``reach(key, own)`` gives the target's arguments for the call that the source makes with ``own``."""
        self._reach, self._tracing, self.failure = reach, tracing, None
        self._pending = set(self._norms)
        if tracing:
            self.planned = {}

    def end_step(self) -> None:
        self.shares: dict[CallKey, Share] = {}
        self._reach, self._is_inside = lambda *_: None, False

    def keep_until(self, end: Position) -> str | None:
        """Forget the calls after ``end``, which the target never makes. Returns why an earlier one was not joined."""
        if self._tracing:
            self.planned = {key: start for key, start in self.planned.items() if start.precedes(end)}
        return self.failure[1] if self.failure is not None and self.failure[0].precedes(end) else None

    def source_gate(self, key: CallKey, forward: Callable[..., Any], arguments: Any) -> Entered:
        module, recording = key[0], self._hooks.recording
        if self._is_inside:
            # The target's pass skips the joined module, so it never counts the calls inside.
            recording.calls[module] -= 1
        elif self.failure is None and (self._is_worth_trying(module) if self._tracing else key in self.planned):
            position = Position(len(recording.layers), len(recording.losses))
            joint = self._joint_arguments(key, forward, arguments)
            if not isinstance(joint, str):
                self.planned.setdefault(key, position)
                self._pending -= set(module.modules()) if self._tracing else set()
                self._is_inside = True
                return Entered(joint[0], lambda output: self._part(key, output, position.layers, *joint[1:]))
            if is_norm(module) or (not self._tracing and any(map(is_norm, module.modules()))):
                self.failure = position, joint
        return unchanged(key, forward, arguments)

    def target_gate(self, key: CallKey, forward: Callable[..., Any], arguments: Any) -> Entered:
        if key not in self.shares:
            return unchanged(key, forward, arguments)
        _, output, layers = self.shares[key]
        self._hooks.recording.layers += layers
        return Entered(None, lambda _: cloned(output))

    def _is_worth_trying(self, module: nn.Module) -> bool:
        # A module before a BatchNorm layer is joined too, or the target would go through it once for each pass.
        return any(map(is_norm, module.modules())) or (bool(self._pending) and any(True for _ in module.parameters()))

    def _joint_arguments(self, key: CallKey, forward: Callable[..., Any], own: Any) -> tuple[Any, int, int] | str:
        """The arguments with each domain's number of rows, or the reason why there are none."""
        if self._tracing and (reason := self._obstacle()):
            return reason
        other = self._reach(key, own)
        agreed = self._passes.shards.on_every_rank
        if not agreed(other is not None):
            return "the target's pass does not make the same calls as the source's"
        joint = concatenate(own, other)
        if not agreed(joint is not None) or joint is None:
            return "their shapes differ"
        is_tried = self._tracing and not is_norm(key[0])
        if is_tried and not agreed(keeps_rows_apart(self._passes, key[0], forward, own, other)):
            return "a module treats its rows together"
        return joint

    def _obstacle(self) -> str | None:
        recording = self._hooks.recording
        if any(call.prediction.requires_grad for call in recording.losses):
            return "the step computes another loss first"
        if len(self.planned) >= MOST_JOINED_CALLS:
            return f"that would take more than {MOST_JOINED_CALLS} separate modules"
        if any(hasattr(module, "_orig_mod") for module in recording.inside):
            return "a compiled module takes the labels, keeps state, or returns more than rows"
        return "the step checkpoints a module" if _is_checkpointed() else None

    def _part(self, key: CallKey, output: Any, first_layer: int, rows: int, target_rows: int) -> Any:
        self._is_inside, total = False, rows + target_rows
        if not is_rows(output, total):
            raise ValueError(
                f"{type(key[0]).__name__} returned one entry a row in the first step, but does not now, so the domains"
                " cannot share its batch. Pass batch_norm='target'."
            )
        own, other, layers = slice(rows), slice(rows, total), self._hooks.recording.layers
        inner = layers[first_layer:]
        layers[first_layer:] = [call._replace(rows=(own, total)) for call in inner]
        theirs = [call._replace(rows=(other, total)) for call in inner]
        self.shares[key] = Share(cloned(take_rows(output, own)), take_rows(output, other), theirs)
        return self.shares[key].own


def _is_checkpointed() -> bool:
    """A checkpointed module runs again during backward, unwatched, so it must not be given other rows now."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame is not None
