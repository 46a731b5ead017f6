"""Follows the user's training step on the source, and then runs the same step on the target."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from lightning_ctc._batches import entries, map_entries
from lightning_ctc.capture.extraction import Extractor
from lightning_ctc.capture.head import around_convolutions, candidates
from lightning_ctc.capture.hooks import Gate, Hooks, unchanged
from lightning_ctc.capture.joining import Joiner, Position
from lightning_ctc.capture.labels import PASS_LABELS, read_labels, weigh_rows
from lightning_ctc.capture.masks import attention_mask, warn_of_padding
from lightning_ctc.capture.module_trace import ModuleTrace
from lightning_ctc.capture.normalization import POLICIES, RunningStatistics, Saved, noisy_layers
from lightning_ctc.capture.recording import FUNCTION, CallKey, Recording, Until
from lightning_ctc.capture.replay import Replay
from lightning_ctc.capture.shortcut import Shortcut
from lightning_ctc.capture.snapshot import MOST_COPIED
from lightning_ctc.capture.target_batches import Maker, TargetBatches
from lightning_ctc.capture.target_pass import PASS_FORWARD, LoopHooks, RefusedError, TargetPasses
from lightning_ctc.capture.trace import Overrides, Site, Trace, describe, locate
from lightning_ctc.capture.tracing import FirstStep, no_labels_error
from lightning_ctc.distributed import gather_objects, world_size
from lightning_ctc.tasks.base import Seen

#: The step is traced again after this many batches, and at every doubling: a warm-up may end, and a margin begin.
FIRST_RECHECK = 16


@dataclasses.dataclass
class _SourcePass:
    """``batch`` has containers of its own, because the step may take the labels out of its."""

    step: Callable[[Any], Any]
    batch: Any
    given_labels: Tensor | None
    device: torch.device
    recording: Recording
    shortcut: Shortcut | None
    found: tuple[Site, Tensor, Tensor] | None = None


class Tap:
    """The first step watches every module and function, to make a :class:`Trace`. Later ones need only a few hooks.

    For each step call :meth:`receive`, then :meth:`domains` inside :meth:`following`.

    Args:
        policy: One of ``POLICIES``. It becomes ``"target"`` when the domains cannot share a batch. Only ``"joint"``
            lets the target reach the running statistics: the correction brings in those of ``"target"``.
        has_source: If not, the rows that stand in for it leave the running statistics alone too.
    """

    def __init__(self, model: nn.Module, overrides: Overrides, loop: LoopHooks, policy: str, has_source: bool) -> None:
        self.model, self.overrides, self.policy, self._has_source = model, overrides, policy, has_source
        #: If not, the target passes in eval mode.
        self.trains_on_target = False
        self.normalizes_vectors = False
        self.trace: Trace | None = None
        #: Why the last loss that could not be followed was not.
        self.objection: ValueError | None = None
        #: Why this rank could not join the domains in this step.
        self.obstacle: str | None = None
        self.statistics = RunningStatistics(model)
        self._loop, self._hooks = loop, Hooks()
        self._replay: Replay | None = None
        self._traces_again = False
        self._description = ""
        self._passes = TargetPasses(model, loop, self._hooks, self.statistics)
        self.shards = self._passes.shards
        self._joiner = Joiner(self._hooks, self._passes, self.statistics.layers)
        self._batches = TargetBatches(self._passes)
        self._modules: ModuleTrace | None = None
        self._pass: _SourcePass | None = None
        self._watching: ExitStack | None = None
        self._before: Saved = []
        self._after: Saved = []

    @property
    def can_replay(self) -> bool:
        return self._replay is not None

    @property
    def replay(self) -> Replay:
        assert self._replay is not None
        return self._replay

    @property
    def is_joint(self) -> bool:
        return self.policy == "joint" and bool(self.statistics.layers)

    @property
    def is_busy(self) -> bool:
        """Whether the source's pass is under way, so that no other can be made."""
        return self._pass is not None and self._pass.found is None

    def set_policy(self, policy: str) -> None:
        """From the next step on. Only a tracing step finds out which modules can be joined."""
        self._traces_again |= policy == "joint" != self.policy
        self.policy = policy

    def keep_apart(self) -> None:
        """Fall back to separate batches. With several ranks, all must call it after the same step."""
        self.policy, obstacle, self.obstacle = "target", self.obstacle or "another rank cannot join them", None
        rank_zero_warn(
            f"The two domains cannot share one batch, because {obstacle}. DomainAdaptation fell back to"
            f" batch_norm='target': {POLICIES['target']}."
        )

    def will_trace(self, batches_done: int) -> bool:
        is_due = batches_done >= FIRST_RECHECK and batches_done.bit_count() == 1
        return self.trace is None or is_due or self._traces_again

    def receive(self, source_batch: Any, target_batch: Any, batches_done: int) -> None:
        """Take both loaders' batches, before the source's goes through the transfer hooks."""
        self.stop_watching()
        if self.trace is not None and self.will_trace(batches_done):
            head = None if self.trace.head == FUNCTION else self.trace.head
            self.overrides = dataclasses.replace(self.overrides, head=head)
            self.trace, self._traces_again = None, False
        self._batches.begin_step(source_batch, target_batch, self.trace)
        self._modules = ModuleTrace(source_batch) if self.trace is None else None
        self._passes.provenance = None if self._modules is None else self._modules.provenance
        self._watch_provenance()

    def labels_in(self, batch: Any) -> Tensor | None:
        """A source batch's labels, if the step uses them as they lie there."""
        if self.overrides.labels is not None or self._replay is None:
            return self._given_labels(batch)
        return self._replay.extractor.trace.all_labels_in(batch)

    def inputs(self) -> tuple[Any, Any]:
        """After :meth:`domains`: the source's batch and the target's, on the device."""
        return self._source_pass.batch, self._batches.on_device()

    def stop_watching(self) -> None:
        if self._pass is not None:
            self._pass.recording.pause()
        if self._watching is not None:
            self._watching.close()
            self._watching = None

    @contextmanager
    def following(
        self, step: Callable[[Any], Any], batch: Any, device: torch.device, *, weighs_rows: bool
    ) -> Iterator[None]:
        """Watch the source's ``step(batch)``. After a failure, that step's statistics are dropped too."""
        self.stop_watching()
        is_tracing = self.trace is None
        products = self.overrides.head is None if self.trace is None else self.trace.head == FUNCTION
        recording = Recording(products=products, tracing=is_tracing, weighs_rows=weighs_rows)
        own_batch = map_entries(batch, lambda _, entry: entry)
        is_plain = self.is_joint and self.trace is not None and self.trace.is_unbranched and not self._loop.has_hooks
        shortcut = Shortcut(self.trace, batch) if is_plain and self.trace is not None and not self.shards else None
        self._pass = _SourcePass(step, own_batch, self._given_labels(batch), device, recording, shortcut)
        self._before = self.statistics.save()
        try:
            self._hook_modules(recording)
            self._passes.begin_step(device)
            self._watch_provenance()
            recording.resume()
            yield
        except BaseException as error:
            self.statistics.restore(self._before)
            self._after = []
            if is_tracing and isinstance(error, LookupError) and len(entries(own_batch)) == 1:
                raise no_labels_error(own_batch) from error
            raise
        finally:
            self.stop_watching()
            self._hooks.remove()
            for part in (self._joiner, self._batches, self._passes):
                part.end_step()
            self._pass = self._modules = None

    def domains(self, loss: Tensor) -> tuple[Seen, Seen] | None:
        """Both domains, with the source's labels as the step has them; ``None`` if ``loss`` is not the head's."""
        own, modules = self._source_pass, self._modules
        was_on = [mode for mode in (own.recording, self._passes.provenance) if mode is not None and mode.pause()]
        trace = self.trace or self._try_to_trace(loss)
        site = None if trace is None else locate(trace, own.recording, loss)
        if trace is None or site is None:
            for mode in reversed(was_on):
                mode.resume()
            return None

        extractor = Extractor(self.model, self.overrides, trace)
        source = self._source(extractor, site, loss)
        self.obstacle = self._obstacle_to_joining(site)
        is_apart = self.obstacle is not None
        # On other steps the ranks hear of it only with the rows, which spares a collective.
        if all(gather_objects(is_apart)) if modules is not None else is_apart and world_size() == 1:
            self.keep_apart()
        if modules is not None:
            self._batches.learn(trace, modules.provenance, site)
            # Every other layer's output would stay in memory beside the target's pass.
            self._hooks.wanted = self.overrides.layers(trace.layers)
            own.recording.layers = [x for x in own.recording.layers if x.name in (*self._hooks.wanted, FUNCTION)]
        target = extractor.masked(self._target(extractor, site), self._batches.target_mask(self.overrides.mask, trace))
        if modules is not None:
            self._adopt(extractor, site, modules, source, target)
        self._hooks.remove()
        return source, target

    def loss_on(self, batch: Any) -> Tensor | None:
        """After :meth:`domains`: the step's own loss on another labelled batch, without side effects."""
        assert self.trace is not None
        hooks, before = self._hooks, self.statistics.save()
        try:
            recording = Recording(products=self.trace.head == FUNCTION, tracing=self._modules is not None)
            hooks.follow(self.model, self.overrides.layers(self.trace.layers), recording)
            until, maker = Until(backward=self.trace.head), partial(self._passes.transfer, batch)
            result = self._passes.run(self._source_pass.step, maker, until).result
        finally:
            hooks.remove()
            self.statistics.restore(before)
        # Activation checkpointing will run it again.
        self._after = before
        loss = result.get("loss") if isinstance(result, Mapping) else result
        return loss if isinstance(loss, Tensor) else None

    def weigh_rows(self, weights_of: Callable[[Tensor], Tensor]) -> None:
        """After :meth:`domains`: weight each row of the user's own loss by ``weights_of(labels)``."""
        assert self._source_pass.found is not None
        site, loss, labels = self._source_pass.found
        weigh_rows(site, self._source_pass.recording, loss, labels, weights_of)

    def settle_statistics(self, healthy: Tensor | None) -> None:
        """After backward: undo what activation checkpointing's second run added, and a step that overflowed."""
        self.statistics.restore(self._after)
        if healthy is not None:
            self.statistics.restore_unless_finite(self._before, healthy)
        self._before = self._after = []

    @property
    def _source_pass(self) -> _SourcePass:
        assert self._pass is not None
        return self._pass

    def _watch_provenance(self) -> None:
        if self._modules is not None:
            self._watching = ExitStack()
            # Watching every module and function would shatter a compiled graph.
            self._watching.enter_context(torch.compiler.set_stance("force_eager"))
            self._watching.enter_context(self._modules.provenance.running())

    def _given_labels(self, batch: Any) -> Tensor | None:
        if self.overrides.labels is None:
            return None
        labels = self.overrides.labels(batch)
        if not isinstance(labels, Tensor) or not labels.ndim:
            raise ValueError(f"No labels were found: `labels` returned {type(labels).__name__}. {PASS_LABELS}")
        return labels

    def _hook_modules(self, recording: Recording) -> None:
        hooks, head = self._hooks, self.overrides.head
        if self.trace is not None:
            hooks.record_layers(self.model, self.overrides.layers(self.trace.layers))
        else:
            names = self.overrides.layers(candidates(self.model) if head is None else [head])
            convolutions = [x for x in names if head is None and isinstance(self.model.get_submodule(x), _ConvNd)]
            hooks.record_layers(self.model, [name for name in names if name not in convolutions])
            # Copies of every feature map would double the step's memory.
            hooks.record_layers(self.model, convolutions, most_copied=MOST_COPIED)
            around = [x for x in around_convolutions(self.model) if head is None or f".{head}".startswith(f".{x}")]
            hooks.record_layers(self.model, [name for name in around if name not in names], most_copied=0)
        hooks.recording, hooks.gate = recording, unchanged
        joins = self.is_joint and self.overrides.forward is None
        if joins:
            self._joiner.begin_step(self._reach, tracing=self.trace is None)
            hooks.gate = self._joiner.source_gate
        if self._modules is not None:
            self._modules.hook(self.model, hooks)
        else:
            hooks.surround(hooks.quiet | {module for module, _ in self._joiner.planned if joins})

    def _try_to_trace(self, loss: Tensor) -> Trace | None:
        """Under manual optimization this may be some other loss, with the task's still to come."""
        assert self._modules is not None
        own, provenance = self._source_pass, self._modules.provenance
        first = FirstStep(self.model, self.overrides, own.recording, provenance, self._batches.source, own.batch, loss)
        try:
            return first.trace()
        except ValueError as error:
            self.objection = error
            return None

    def _obstacle_to_joining(self, site: Site) -> str | None:
        if not self.is_joint:
            return None
        if self.overrides.forward is not None:
            return "`forward=` runs the target by itself"
        recording = self._source_pass.recording
        if site.loss is not None:
            return self._joiner.keep_until(Position(recording.losses[site.loss].layers_before, site.loss))
        head = site.layers(recording)[-1]
        layers = next(index for index, call in enumerate(recording.layers) if call is head)
        return self._joiner.keep_until(Position(layers, len(recording.losses)))

    def _reach(self, key: CallKey, own: Any) -> Any:
        shortcut = self._source_pass.shortcut
        if self._modules is not None:
            batch = self._batches.with_only(self._modules.used | self._modules.provenance.escaped)
        else:
            assert self.trace is not None
            batch = self._batches.for_step(self.trace)
            if shortcut is not None and (arguments := shortcut.arguments(own, batch)) is not None:
                return arguments
        until = Until(module=key)
        with suppress(RefusedError):
            self._passes.run(self._source_pass.step, batch, until, self._joiner.target_gate)
        return until.arguments

    def _source(self, extractor: Extractor, site: Site, loss: Tensor) -> Seen:
        own, trace = self._source_pass, extractor.trace
        labels, call = own.given_labels, site.losses[0] if site.losses and own.given_labels is None else None
        if labels is None:
            labels = (
                trace.labels_in(own.batch) if trace.grid else read_labels(trace, site, own.recording, own.batch, loss)
            )
        source = extractor.labelled(own.recording, site, call, labels)
        assert source.labels is not None
        own.found = site, loss, source.labels
        source = extractor.with_other_sources(source, own.recording, site)
        if self._modules is not None:
            # A step may flatten its tokens into rows before the head.
            padding = attention_mask(self._batches.source)
            has_tokens = padding is not None and len(padding) < padding.numel() == len(source.features)
            trace.is_masked = has_tokens or trace.grid is not None or self.overrides.mask is not None
        return extractor.masked(source, self._batches.source_mask(self.overrides.mask, trace))

    def _target(self, extractor: Extractor, site: Site) -> Seen:
        own = self._source_pass
        if self.is_joint and own.shortcut is not None and self.trains_on_target and self.obstacle is None:
            known = own.shortcut.recording(own.recording, site, list(self._joiner.shares.values()))
            if known is not None:
                return extractor.read(known, site)
        if self.is_joint:
            # The other ranks may have joined theirs, and a SyncBatchNorm in training mode would wait for them.
            in_eval = [] if self.obstacle is None else self.statistics.layers
            target = self._run_target(extractor, site, None, self._joiner.target_gate, in_eval)
        else:
            kept = self.statistics.save() if self._has_source else self._before
            in_eval = [] if self.trains_on_target else noisy_layers(self.model)
            target = self._run_target(extractor, site, None, unchanged, in_eval)
            self.statistics.restore(kept)
            # Activation checkpointing will run the target's pass again.
            self._after = kept if self.trains_on_target else []
        return target if self.trains_on_target and self.obstacle is None else target.detached()

    def _run_target(
        self, extractor: Extractor, site: Site, batch: Maker | None, gate: Gate, in_eval: list[nn.Module]
    ) -> Seen:
        trace, forward = extractor.trace, self.overrides.forward
        step, site, usual = extractor.for_target(self._source_pass.step, site, self._batches)
        try:
            recording = self._passes.run(step, batch or usual, site.until(), gate, in_eval)
        except RefusedError as refused:
            raise self._batches.refusal(refused.__cause__, trace) from refused.__cause__
        if not site.is_reached_by(recording):
            mend = "Make `forward=` call it." if forward else f"Make the step treat both alike, or pass {PASS_FORWARD}."
            raise RuntimeError(f"The target's pass did not reach the head {trace.head!r} as the source's did. {mend}")
        return extractor.read(recording, site)

    def _adopt(self, extractor: Extractor, site: Site, modules: ModuleTrace, source: Seen, target: Seen) -> None:
        own, trace = self._source_pass, extractor.trace
        if self.overrides.forward is None:
            run = partial(self._run_target, extractor, site, gate=unchanged, in_eval=self.statistics.layers)
            self._batches.check_unfollowed(trace, modules.provenance, run)
        if trace.logits_from_loss and source.logits.ndim == 2:
            trace.training_offsets = modules.training_offsets(source.logits)
        opaque, self._hooks.quiet = self._hooks.quiet, modules.quiet_modules(trace, site, own.recording)
        self.trace, self.normalizes_vectors = trace, modules.normalizes_vectors
        self._replay = Replay(
            extractor,
            site._replace(losses=()),
            label_call=own.recording.losses.index(site.losses[0]) if site.losses else None,
            step=own.step,
            hooks=self._hooks,
            passes=self._passes,
            batches=self._batches.of(),
            device=own.device,
            precision=self._loop.precision,
            training=[module for module in self.model.modules() if module.training],
            # The site counts a head that is a function among all the products that this step saw.
            quiet=opaque if trace.head == FUNCTION else self._hooks.quiet,
        )
        if not self._description:
            warn_of_padding(source, target)
        description = describe(trace, source, self.policy if self.statistics.layers else None)
        if description != self._description:
            self._description = description
            rank_zero_info(description)
