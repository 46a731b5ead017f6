"""Sends the target along the route that the user's step takes from its batch to the head.

Every module that the step calls directly is watched. A source tensor that has a counterpart for the target is a
twin: the batch's inputs are, and so is whatever a watched module makes of twins. With joint batches such a module
gets both domains at once, and the step gets back only the source's rows. Otherwise the calls are replayed afterwards.
"""

import copy
import sys
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_ctc._batches import entries
from lightning_ctc.callbacks.capture import Capture
from lightning_ctc.callbacks.patches import Patches


@dataclass(eq=False)
class Twin:
    source: Any
    target: Any = None
    maker: "Call | None" = None
    version: int = field(init=False)

    def __post_init__(self) -> None:
        self.version = getattr(self.source, "_version", 0)

    def is_intact(self) -> bool:
        return getattr(self.source, "_version", 0) == self.version


@dataclass(eq=False)
class Use:
    """A twin as one call received it: perhaps reshaped, cast, detached or, if ``altered``, with other values."""

    twin: Twin
    value: Any
    altered: bool = False

    def for_target(self) -> Any:
        target, source, value = self.twin.target, self.twin.source, self.value
        if value is source or not isinstance(target, Tensor):
            return target
        if value.shape != source.shape:
            target = target.flatten(1) if value.ndim == 2 else target.reshape(-1, *value.shape[1:])
        return target.to(value.dtype) if value.requires_grad else target.detach().to(value.dtype)

    def is_joinable(self) -> bool:
        source, target = self.twin.source, self.twin.target
        both = isinstance(source, Tensor) and isinstance(target, Tensor) and source.ndim > 0
        return both and (source.shape[1:], source.dtype) == (target.shape[1:], target.dtype)


@dataclass(eq=False)
class Call:
    """A module that the step called directly. ``strangers`` are its per-row inputs that have no twin."""

    module: nn.Module
    forward: Callable[..., Any]
    first_record: int
    last_record: int = 0
    arguments: Any = None
    uses: list[Use] = field(default_factory=list)
    strangers: list[Tensor] = field(default_factory=list)
    outputs: list[Twin] = field(default_factory=list)
    joined: bool = False


class Route:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self.calls: list[Call] = []
        self._inputs: list[Twin] = []
        self._twins: list[Twin] = []
        self._originals: dict[Twin, Tensor] = {}
        self._inside = False
        self._rows = 0
        self._joint = self._exploring = False
        self._head: str | None = None

    def start(self, pairs: list[tuple[Any, Any]], rows: int, head: str | None, *, joint: bool, exploring: bool) -> None:
        self.finish()
        self._inputs = [Twin(source, target) for source, target in pairs]
        self._twins = list(self._inputs)
        if exploring:
            # The step may change its batch in place.
            tensors = [twin for twin in self._inputs if isinstance(twin.source, Tensor)]
            self._originals = {twin: twin.source.clone() for twin in tensors}
        self._rows, self._head, self._joint, self._exploring = rows, head, joint, exploring

    def finish(self) -> None:
        self.calls, self._inputs, self._twins, self._originals, self._inside = [], [], [], {}, False

    def watch(self, patches: Patches, module: nn.Module) -> None:
        patches.wrap_forward(module, self._watching, module)

    def _watching(self, forward: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
        def watched_forward(*args: Any, **kwargs: Any) -> Any:
            call, joined = self._enter(module, forward, args, kwargs)
            if call is None:
                return forward(*args, **kwargs)
            if joined is not None:
                output = self._leave(call, forward(*joined[0], **joined[1]))
                if call.joined:
                    return output
            return self._leave(call, forward(*args, **kwargs))

        return watched_forward

    def call_of(self, record: int) -> Call | None:
        return next((call for call in self.calls if call.first_record <= record < call.last_record), None)

    def path_to(self, last: Call | None) -> list[Call] | None:
        """The calls that lead from the batch to ``last``, or ``None`` if code outside any module lies between."""
        needed, pending = set[Call](), [last]
        while pending:
            call = pending.pop()
            if (
                call is None
                or call.strangers
                or not any(use.twin.maker or use.twin.target is not None for use in call.uses)
            ):
                return None
            if call not in needed:
                needed.add(call)
                pending.extend(use.twin.maker for use in call.uses if use.twin.maker is not None)
        return [call for call in self.calls if call in needed]

    def replay(self, path: list[Call]) -> None:
        for call in path:
            args, kwargs = _substitute(call.arguments, Use.for_target)
            output = call.forward(*args, **kwargs)
            for twin, value in zip(call.outputs, _tensors(output), strict=False):
                twin.target = value

    def stop_watching(self) -> None:
        self._inside = True

    def altered_input(self, path: list[Call] | None) -> tuple[Tensor, Tensor] | None:
        """What the network received and what the batch held, if the step changed one into the other."""
        calls = self.calls if path is None else path
        uses = [use for call in calls for use in call.uses if use.twin.maker is None and use.twin.target is not None]
        for use in uses:
            original = self._originals.get(use.twin)
            if use.altered and original is not None and not use.value.flatten().equal(original.flatten().to(use.value)):
                return use.value, original
        strangers = [x for call in calls for x in call.strangers]
        held = [twin.source for twin in self._inputs if isinstance(twin.target, Tensor)]
        return (strangers[0], held[0]) if strangers and held and not uses else None

    @torch.compiler.disable
    def _enter(
        self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Call | None, Any]:
        if self._inside or self._is_past_the_head():
            return None, None
        self._inside = True
        call = Call(module, forward, len(self._capture.records))
        call.arguments = self._mark((args, kwargs), call)
        call.joined = (
            self._joint
            and bool(call.uses)
            and not call.strangers
            and all(use.is_joinable() for use in call.uses)
            and not (self._exploring and _is_checkpointed())
        )
        self.calls.append(call)
        if not call.joined:
            return call, None
        return call, _substitute(call.arguments, lambda use: torch.cat([use.value, use.for_target()]))

    @torch.compiler.disable
    def _leave(self, call: Call, output: Any) -> Any:
        if not call.joined:
            call.outputs = [Twin(value, maker=call) for value in _tensors(output)]
        elif _tensors(output) and all(
            x.shape[:1] == (self._rows + len(call.uses[0].twin.target),) for x in _tensors(output)
        ):

            def keep_source(joined: Tensor) -> Tensor:
                call.outputs.append(Twin(joined[: self._rows], joined[self._rows :], call))
                return call.outputs[-1].source

            output = apply_to_collection(output, Tensor, keep_source, allow_frozen=True)
        else:
            # Some output is not one entry a row, so the domains cannot be told apart: run the source again, alone.
            call.joined = False
            del self._capture.records[call.first_record :]
            return None
        self._twins += call.outputs
        call.last_record, self._inside = len(self._capture.records), False
        return output

    def _is_past_the_head(self) -> bool:
        return any(
            r.name == self._head and r.output.requires_grad
            for r in self._capture.records
            if isinstance(r.output, Tensor)
        )

    def _mark(self, value: Any, call: Call) -> Any:
        """Copy the arguments, with a :class:`Use` in place of each twin."""
        use = self._find(value)
        if use is not None:
            call.uses.append(use)
            return use
        if isinstance(value, Tensor) and value.shape[:1] == (self._rows,) and not isinstance(value, nn.Parameter):
            call.strangers.append(value)
        elif not isinstance(value, Tensor | Mapping | list | tuple):
            # An object that holds the batch's tensors cannot be rebuilt for the target.
            call.strangers.extend(_tensors(value))
        return _map_container(value, lambda item: self._mark(item, call))

    def _find(self, value: Any) -> Use | None:
        if value is None or isinstance(value, int | float | str):
            return None
        for twin in reversed(self._twins):
            if twin.is_intact() and (value is twin.source or _is_reshaped(value, twin.source)):
                return Use(twin, value)
        if isinstance(value, Tensor) and not value.requires_grad:
            for twin in self._inputs:
                source = twin.source
                if (
                    isinstance(twin.target, Tensor)
                    and isinstance(source, Tensor)
                    and source.ndim > 1
                    and value.shape in (source.shape, (len(source), source[0].numel()))
                ):
                    return Use(twin, value, altered=True)
        return None


def _is_reshaped(value: Any, source: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and isinstance(source, Tensor)
        and value.layout == source.layout == torch.strided
        and (value.shape[:1], value.numel(), value.dtype) == (source.shape[:1], source.numel(), source.dtype)
        and value.data_ptr() == source.data_ptr()
        and value.is_contiguous()
        and source.is_contiguous()
    )


def _is_checkpointed() -> bool:
    """A checkpointed module runs again during backward, unwatched, so it must not be given other rows now."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame is not None


def _tensors(value: Any) -> list[Tensor]:
    return [item for _, item in entries(value) if isinstance(item, Tensor)]


def _substitute(value: Any, replace: Callable[[Use], Any]) -> Any:
    return replace(value) if isinstance(value, Use) else _map_container(value, lambda item: _substitute(item, replace))


def _map_container(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        rebuilt: Any = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
        for key, item in value.items():
            rebuilt[key] = function(item)
        return rebuilt
    if isinstance(value, list | tuple):
        items = [function(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
