"""Runs the user's own step on a target batch, and undoes its side effects."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ctc._batches import cloned
from lightning_ctc._isolation import RandomState, in_eval_mode, reseed
from lightning_ctc._sharding import Shards
from lightning_ctc.capture.graph import Upstream
from lightning_ctc.capture.hooks import Gate, Hooks, unchanged
from lightning_ctc.capture.normalization import RunningStatistics
from lightning_ctc.capture.patches import Patches
from lightning_ctc.capture.provenance import Provenance
from lightning_ctc.capture.recording import Recording, Stop, Until
from lightning_ctc.capture.snapshot import Snapshot, is_cheap_state
from lightning_ctc.functional._tensors import kind_of, no_autocast

PASS_FORWARD = "`forward=lambda pl_module, target_batch: ...`, which runs a target batch as far as the head"


@dataclass(frozen=True)
class LoopHooks:
    """What the training loop does for a pass.

    Attributes:
        transfer: Takes a loader's batch through the transfer hooks to the device.
        silence: Puts the given stand-in in place of whatever else would leave a mark: logging, optimizers' steps.
            The second stand-in is for the call that takes a loss backward.
        precision: Makes the context that a step runs in, such as autocast.
        has_hooks: Whether ``transfer`` runs any of the user's code.
    """

    transfer: Callable[[Any], Any]
    silence: Callable[[Patches, Callable[..., Any], Callable[..., Any]], None]
    precision: Callable[[], AbstractContextManager[Any]]
    has_hooks: bool


class TargetPasses:
    """Every pass of a step starts from the state and the random numbers that the source's did, so it does the same."""

    def __init__(self, model: nn.Module, loop: LoopHooks, hooks: Hooks, statistics: RunningStatistics) -> None:
        self._model, self._loop, self._hooks, self._statistics = model, loop, hooks, statistics
        self.shards = Shards(model)
        self._start: Snapshot | None = None
        self._values: dict[int, Tensor] = {}
        self._weights: list[tuple[Tensor, int]] = []
        self._written: set[int] = set()
        self.provenance: Provenance | None = None
        #: How often a pass has tried to log or to optimize.
        self.silenced_calls = 0

    def begin_step(self, device: torch.device, seed: int | None = None) -> None:
        """With a ``seed``, the passes start from that, and not from the generators as they are."""
        self._device, self._is_seeded = device, seed is not None
        self._rewind = RandomState(device).restore if seed is None else partial(reseed, seed, device=device)
        self._grad = torch.is_grad_enabled()
        self._autocast = _autocast_state(device)
        if self._start is None or not self._start.catch_up():
            self._start = Snapshot(self._model)
        statistics = set(map(id, self._statistics.buffers()))
        self._values, self._weights = {}, []
        for x in self._start.tensors() + self.shards.parameters():
            if id(x) in statistics:
                continue
            is_cheap = is_cheap_state(x)
            if is_cheap or (id(x) in self._written and not x.requires_grad):
                self._values[id(x)] = x.clone()
            if not is_cheap and not x.is_inference():
                self._weights.append((x, x._version))

    def end_step(self) -> None:
        self._values, self._weights = {}, []
        if self._start is not None and not self._start.can_be_kept:
            self._start = None

    def transfer(self, batch: Any) -> Any:
        """Call it inside :meth:`isolated`. The source's hooks run outside autocast too."""
        with no_autocast(self._device):
            return self._loop.transfer(batch)

    def run(
        self,
        step: Callable[[Any], Any],
        batch: Callable[[], Any],
        until: Until,
        gate: Gate = unchanged,
        in_eval: Iterable[nn.Module] = (),
    ) -> Recording:
        """``step(batch())`` as far as ``until``."""
        outer = self._hooks.recording
        recording = Recording(until, products=outer.products, tracing=outer.tracing and until.backward is not None)
        sharded = self.shards.extra_pass(recording.tensors, checks_writes=self.provenance is not None)
        with self.isolated(self._start), sharded, in_eval_mode(in_eval), self.recorded_by(recording, gate):
            if self._is_seeded:
                self._rewind()
            inputs = batch()
            self._rewind()
            try:
                with recording.running():
                    recording.result = step(cloned(inputs) if until.module is not None else inputs)
            except Stop:
                pass
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                # A model that computes its own loss may fail for want of labels, after the head has done its part.
                if until.layer is None or len(recording.of_layer(until.layer[0])) < until.layer[1]:
                    raise RefusedError from error
        return recording

    def random_state(self) -> RandomState:
        return RandomState(self._device)

    @contextmanager
    def recorded_by(self, recording: Recording, gate: Gate = unchanged) -> Iterator[None]:
        hooks = self._hooks
        outer = hooks.recording, hooks.gate
        hooks.recording, hooks.gate = recording, gate
        try:
            yield
        finally:
            hooks.recording, hooks.gate = outer

    @contextmanager
    def isolated(self, start: Snapshot | None = None) -> Iterator[None]:
        """Afterwards the model and the generators are as before. BatchNorm's statistics are left to the caller.

        With ``start``, the model is meanwhile as it was then.
        """
        with ExitStack() as stack:
            if self.provenance is not None and self.provenance.pause():
                stack.callback(self.provenance.resume)
            now, patches = Snapshot(self._model) if start is None else start.retaken(), Patches()
            stack.callback(self.random_state().restore)
            stack.callback(now.restore)
            stack.callback(patches.undo)
            stack.enter_context(self._as_the_step_began())
            if start is not None:
                start.restore()
                start.lend_copies(self._stand_in_values())
            self._loop.silence(patches, self._stand_in, self._stand_in_for_backward)
            stack.enter_context(self._weights_kept())
            yield

    def _stand_in(self, *args: Any, **kwargs: Any) -> Any:
        self.silenced_calls += 1

    def _stand_in_for_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self.silenced_calls += 1
        recording = self._hooks.recording
        if recording.until.backward is not None and Upstream(loss).layers(recording.of_layer(recording.until.backward)):
            recording.result = loss
            raise Stop

    def _stand_in_values(self) -> Callable[[Tensor], Tensor | None]:
        """What the source's pass wrote to, such as a teacher's averaged weights, the target's will write to as well."""
        for weight, version in self._weights:
            if weight._version != version or (self.provenance is not None and self.provenance.was_written(weight)):
                self._written.add(id(weight))
        # A weight that trains is copied as it is now, so that an earlier optimizer's step counts.
        return lambda x: self._values.get(id(x), x if id(x) in self._written else None)

    @contextmanager
    def _weights_kept(self) -> Iterator[None]:
        """A step may freeze weights for a while, or call ``backward`` for an input's gradient, before its loss."""
        kept = [(x, x.requires_grad, x.grad) for x, _ in self._weights]
        for weight, _, gradient in kept:
            if gradient is not None:
                weight.grad = None
        try:
            yield
        finally:
            for weight, trains, gradient in kept:
                if weight.requires_grad != trains:
                    weight.requires_grad_(trains)
                if weight.grad is not gradient:
                    weight.grad = gradient

    @contextmanager
    def _as_the_step_began(self) -> Iterator[None]:
        """A pass may start in the middle of the source's, inside a ``no_grad`` or ``autocast`` block of the user's."""
        with torch.set_grad_enabled(self._grad), ExitStack() as stack:
            if _autocast_state(self._device) != self._autocast:
                stack.enter_context(torch.autocast(self._device.type, *self._autocast))
            yield


class RefusedError(Exception):
    """The user's step raised this error's cause on the target batch."""


def _autocast_state(device: torch.device) -> tuple[torch.dtype, bool]:
    kind = kind_of(device) if torch.amp.is_autocast_available(kind_of(device)) else "cpu"
    return torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
