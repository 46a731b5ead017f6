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
from lightning_ctc.tap.census import Census
from lightning_ctc.tap.explore import FirstStep, no_labels_error
from lightning_ctc.tap.head import around_convolutions, candidates
from lightning_ctc.tap.hooks import Gate, Hooks, unchanged
from lightning_ctc.tap.joining import Joiner, Position
from lightning_ctc.tap.labels import PASS_LABELS, read_labels, weigh_rows
from lightning_ctc.tap.masks import attention_mask, warn_of_padding
from lightning_ctc.tap.normalization import POLICIES, RunningStatistics, Saved, noisy_layers
from lightning_ctc.tap.plan import Overrides, Plan, Site, describe, locate
from lightning_ctc.tap.reader import Reader
from lightning_ctc.tap.recording import FUNCTION, CallKey, Recording, Until
from lightning_ctc.tap.shortcut import Shortcut
from lightning_ctc.tap.snapshot import MOST_COPIED
from lightning_ctc.tap.survey import Surveyor
from lightning_ctc.tap.target_batches import Maker, TargetBatches
from lightning_ctc.tap.target_pass import PASS_FORWARD, Host, RefusedError, TargetPasses
from lightning_ctc.tasks.base import Seen

#: The step is explored again after this many batches, and at every doubling: a warm-up may end, and a margin begin.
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
    """The first step watches every module and function, to make a :class:`Plan`. Later ones need only a few hooks.

    For each step call :meth:`receive`, then :meth:`domains` inside :meth:`following`.

    Args:
        policy: One of ``POLICIES``. It becomes ``"target"`` when the domains cannot share a batch.
        trains_on_target: If not, the target runs without dropout.
    """

    def __init__(self, model: nn.Module, overrides: Overrides, host: Host, policy: str, trains_on_target: bool) -> None:
        self.model, self.overrides, self._trains_on_target = model, overrides, trains_on_target
        self.plan: Plan | None = None
        #: Why the last loss that could not be followed was not.
        self.objection: ValueError | None = None
        self.statistics = RunningStatistics(model)
        if policy == "auto":
            policy = "joint" if trains_on_target and self.statistics.layers else "source"
        self.policy = policy
        self._host, self._hooks = host, Hooks()
        self._surveyor: Surveyor | None = None
        self._explores_again = False
        self._normalizes_vectors, self._description = False, ""
        self._passes = TargetPasses(model, host, self._hooks, self.statistics)
        self.shards = self._passes.shards
        self._joiner = Joiner(self._hooks, self._passes, self.statistics.layers)
        self._batches = TargetBatches(self._passes)
        self._census: Census | None = None
        self._pass: _SourcePass | None = None
        self._watching: ExitStack | None = None
        self._before: Saved = []
        self._after: Saved = []

    @property
    def can_survey(self) -> bool:
        return self._surveyor is not None

    @property
    def surveyor(self) -> Surveyor:
        assert self._surveyor is not None
        return self._surveyor

    def start_training_on_target(self, *, chooses_policy: bool, joins: bool) -> None:
        """From the next step on. A layer that pools over positions has enough values in each domain's own batch."""
        self._trains_on_target = True
        if chooses_policy and self.statistics.layers:
            self.policy = "joint" if self._normalizes_vectors or joins else "target"
            self._explores_again = self.policy == "joint"

    def receive(self, source_batch: Any, target_batch: Any, batches_done: int) -> None:
        """Take both loaders' batches, before the source's goes through the transfer hooks."""
        self.stop_watching()
        is_due = batches_done >= FIRST_RECHECK and batches_done.bit_count() == 1
        if self.plan is not None and (is_due or self._explores_again):
            head = None if self.plan.head == FUNCTION else self.plan.head
            self.overrides = dataclasses.replace(self.overrides, head=head)
            self.plan, self._explores_again = None, False
        self._batches.begin_step(source_batch, target_batch, self.plan)
        self._census = Census(source_batch) if self.plan is None else None
        self._passes.provenance = None if self._census is None else self._census.provenance
        self._watch_provenance()

    def target_input(self) -> Tensor | None:
        """After :meth:`receive`: the target's largest input, once the step has shown which are inputs."""
        return None if self.plan is None else self._batches.main_input(self.plan)

    def stop_training_on_target(self, *, chooses_policy: bool) -> None:
        self._trains_on_target, self.policy = False, "source" if chooses_policy else self.policy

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
        is_exploring = self.plan is None
        products = self.overrides.head is None if self.plan is None else self.plan.head == FUNCTION
        recording = Recording(products=products, exploring=is_exploring, weighs_rows=weighs_rows)
        own_batch = map_entries(batch, lambda _, entry: entry)
        is_plain = self._is_joint and self.plan is not None and self.plan.is_unbranched and not self._host.has_hooks
        shortcut = Shortcut(self.plan, batch) if is_plain and self.plan is not None and not self.shards else None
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
            if is_exploring and isinstance(error, LookupError) and len(entries(own_batch)) == 1:
                raise no_labels_error(own_batch) from error
            raise
        finally:
            self.stop_watching()
            self._hooks.remove()
            for part in (self._joiner, self._batches, self._passes):
                part.end_step()
            self._pass = self._census = None

    def domains(self, loss: Tensor) -> tuple[Seen, Seen] | None:
        """Both domains, with the source's labels as the step has them; ``None`` if ``loss`` is not the head's."""
        own, census = self._source_pass, self._census
        was_on = [mode for mode in (own.recording, self._passes.provenance) if mode is not None and mode.pause()]
        plan = self.plan or self._try_to_plan(loss)
        site = None if plan is None else locate(plan, own.recording, loss)
        if plan is None or site is None:
            for mode in reversed(was_on):
                mode.resume()
            return None

        reader = Reader(self.model, self.overrides, plan)
        source = self._source(reader, site, loss)
        obstacle = self._obstacle_to_joining(site)
        self.policy = self.policy if obstacle is None else "target"
        if census is not None:
            self._batches.learn(plan, census.provenance, site)
            # Every other layer's output would stay in memory beside the target's pass.
            self._hooks.wanted = self.overrides.layers(plan.layers)
            own.recording.layers = [x for x in own.recording.layers if x.name in (*self._hooks.wanted, FUNCTION)]
        target = reader.masked(self._target(reader, site), self._batches.target_mask(self.overrides.mask, plan))
        if obstacle is not None:
            rank_zero_warn(
                f"The two domains cannot share one batch, because {obstacle}. DomainAdaptation fell back to"
                f" batch_norm='target': {POLICIES['target']}."
            )
        if census is not None:
            self._adopt(reader, site, census, source, target)
        self._hooks.remove()
        return source, target

    def loss_on(self, batch: Any) -> Tensor | None:
        """After :meth:`domains`: the step's own loss on another labelled batch, which leaves no other trace."""
        assert self.plan is not None
        hooks, before = self._hooks, self.statistics.save()
        try:
            recording = Recording(products=self.plan.head == FUNCTION, exploring=self._census is not None)
            hooks.follow(self.model, self.overrides.layers(self.plan.layers), recording)
            until, maker = Until(backward=self.plan.head), partial(self._passes.transfer, batch)
            result = self._passes.run(self._source_pass.step, maker, until).result
        finally:
            hooks.remove()
            self.statistics.restore(before)
        # Activation checkpointing will run it again.
        self._after = before
        loss = result.get("loss") if isinstance(result, Mapping) else result
        return loss if isinstance(loss, Tensor) else None

    def mixes_rows(self, labels: Tensor | None) -> bool:
        """Whether the step made these soft labels out of the loader's classes, as mixup does."""
        return self.plan is not None and self.plan.hard_labels and labels is not None and labels.ndim == 2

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

    @property
    def _is_joint(self) -> bool:
        return self.policy == "joint" and bool(self.statistics.layers)

    def _watch_provenance(self) -> None:
        if self._census is not None:
            self._watching = ExitStack()
            # Watching every module and function would shatter a compiled graph.
            self._watching.enter_context(torch.compiler.set_stance("force_eager"))
            self._watching.enter_context(self._census.provenance.running())

    def _given_labels(self, batch: Any) -> Tensor | None:
        if self.overrides.labels is None:
            return None
        labels = self.overrides.labels(batch)
        if not isinstance(labels, Tensor) or not labels.ndim:
            raise ValueError(f"No labels were found: `labels` returned {type(labels).__name__}. {PASS_LABELS}")
        return labels

    def _hook_modules(self, recording: Recording) -> None:
        hooks, head = self._hooks, self.overrides.head
        if self.plan is not None:
            hooks.record_layers(self.model, self.overrides.layers(self.plan.layers))
        else:
            names = self.overrides.layers(candidates(self.model) if head is None else [head])
            convolutions = [x for x in names if head is None and isinstance(self.model.get_submodule(x), _ConvNd)]
            hooks.record_layers(self.model, [name for name in names if name not in convolutions])
            # Copies of every feature map would double the step's memory.
            hooks.record_layers(self.model, convolutions, most_copied=MOST_COPIED)
            around = [x for x in around_convolutions(self.model) if head is None or f".{head}".startswith(f".{x}")]
            hooks.record_layers(self.model, [name for name in around if name not in names], most_copied=0)
        hooks.recording, hooks.gate = recording, unchanged
        joins = self._is_joint and self.overrides.forward is None
        if joins:
            self._joiner.begin_step(self._reach, exploring=self.plan is None)
            hooks.gate = self._joiner.source_gate
        if self._census is not None:
            self._census.hook(self.model, hooks)
        else:
            hooks.surround(hooks.quiet | {module for module, _ in self._joiner.planned if joins})

    def _try_to_plan(self, loss: Tensor) -> Plan | None:
        """Under manual optimization this may be some other loss, with the task's still to come."""
        assert self._census is not None
        own, provenance = self._source_pass, self._census.provenance
        first = FirstStep(self.model, self.overrides, own.recording, provenance, self._batches.source, own.batch, loss)
        try:
            return first.plan()
        except ValueError as error:
            self.objection = error
            return None

    def _obstacle_to_joining(self, site: Site) -> str | None:
        if not self._is_joint:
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
        if self._census is not None:
            batch = self._batches.with_only(self._census.used | self._census.provenance.escaped)
        else:
            assert self.plan is not None
            batch = self._batches.for_step(self.plan)
            if shortcut is not None and (arguments := shortcut.arguments(own, batch)) is not None:
                return arguments
        until = Until(module=key)
        with suppress(RefusedError):
            self._passes.run(self._source_pass.step, batch, until, self._joiner.target_gate)
        return until.arguments

    def _source(self, reader: Reader, site: Site, loss: Tensor) -> Seen:
        own, plan = self._source_pass, reader.plan
        labels, call = own.given_labels, site.losses[0] if site.losses and own.given_labels is None else None
        if labels is None:
            labels = plan.labels_in(own.batch) if plan.grid else read_labels(plan, site, own.recording, own.batch, loss)
        source = reader.labelled(own.recording, site, call, labels)
        assert source.labels is not None
        own.found = site, loss, source.labels
        if self._census is not None:
            # A step may flatten its tokens into rows before the head.
            padding = attention_mask(self._batches.source)
            has_tokens = padding is not None and len(padding) < padding.numel() == len(source.features)
            plan.is_masked = has_tokens or plan.grid is not None or self.overrides.mask is not None
        return reader.masked(source, self._batches.source_mask(self.overrides.mask, plan))

    def _target(self, reader: Reader, site: Site) -> Seen:
        own = self._source_pass
        if self._is_joint and own.shortcut is not None and self._trains_on_target:
            known = own.shortcut.recording(own.recording, site, list(self._joiner.shares.values()))
            if known is not None:
                return reader.read(known, site)
        after_source = self.statistics.save() if self.policy == "source" else []
        if self.policy == "target":
            self.statistics.restore(self._before)
        is_watching = not self._trains_on_target and self.policy == "source"
        gate = self._joiner.target_gate if self._is_joint else unchanged
        in_eval = noisy_layers(self.model) if is_watching else []
        target = self._run_target(reader, site, None, gate, in_eval)
        self.statistics.restore(after_source)
        if not is_watching and not self._is_joint:
            self._after = after_source or self.statistics.save()
        return target if self._trains_on_target else target.detached()

    def _run_target(
        self, reader: Reader, site: Site, batch: Maker | None, gate: Gate, in_eval: list[nn.Module]
    ) -> Seen:
        plan, forward = reader.plan, self.overrides.forward
        step, site, usual = reader.for_target(self._source_pass.step, site, self._batches)
        try:
            recording = self._passes.run(step, batch or usual, site.until(), gate, in_eval)
        except RefusedError as refused:
            raise self._batches.refusal(refused.__cause__, plan) from refused.__cause__
        if not site.is_reached_by(recording):
            mend = "Make `forward=` call it." if forward else f"Make the step treat both alike, or pass {PASS_FORWARD}."
            raise RuntimeError(f"The target's pass did not reach the head {plan.head!r} as the source's did. {mend}")
        return reader.read(recording, site)

    def _adopt(self, reader: Reader, site: Site, census: Census, source: Seen, target: Seen) -> None:
        own, plan = self._source_pass, reader.plan
        if self.overrides.forward is None:
            run = partial(self._run_target, reader, site, gate=unchanged, in_eval=self.statistics.layers)
            self._batches.check_unfollowed(plan, census.provenance, run)
        self._hooks.quiet = census.quiet_modules(plan, site, own.recording)
        self.plan, self._normalizes_vectors = plan, census.normalizes_vectors
        self._surveyor = Surveyor(
            reader,
            site._replace(losses=()),
            label_call=own.recording.losses.index(site.losses[0]) if site.losses else None,
            step=own.step,
            hooks=self._hooks,
            passes=self._passes,
            batches=self._batches.of(),
            device=own.device,
            precision=self._host.precision,
        )
        if not self._description:
            warn_of_padding(source, target)
        description = describe(plan, source, self.policy if self.statistics.layers else None)
        if description != self._description:
            self._description = description
            rank_zero_info(description)
