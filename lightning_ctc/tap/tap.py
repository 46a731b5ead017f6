"""Follows the user's training step on the source, and then runs the same step on the target."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn

from lightning_ctc._batches import entries, map_entries
from lightning_ctc._domains import detached
from lightning_ctc.domain import Domain
from lightning_ctc.tap.census import Census
from lightning_ctc.tap.explore import FirstStep, no_labels_error
from lightning_ctc.tap.head import candidates
from lightning_ctc.tap.hooks import Gate, Hooks, unchanged
from lightning_ctc.tap.joining import Joiner, Position
from lightning_ctc.tap.labels import PASS_LABELS, one_a_row, read_labels, weigh_rows
from lightning_ctc.tap.normalization import POLICIES, RunningStatistics, Saved, noisy_layers
from lightning_ctc.tap.plan import Overrides, Plan, Site, locate
from lightning_ctc.tap.reading import read_domain
from lightning_ctc.tap.recording import FUNCTION, CallKey, Recording, Until
from lightning_ctc.tap.survey import Surveyor
from lightning_ctc.tap.target_batches import Maker, TargetBatches
from lightning_ctc.tap.target_pass import PASS_FORWARD, Host, RefusedError, TargetPasses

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
        self._joiner = Joiner(self._hooks, self._passes, self.statistics.layers)
        self._batches = TargetBatches(self._passes)
        self._census: Census | None = None
        self._pass: _SourcePass | None = None
        self._watching = ExitStack()
        self._before: Saved = []
        self._after: Saved = []

    @property
    def can_survey(self) -> bool:
        return self._surveyor is not None

    @property
    def surveyor(self) -> Surveyor:
        assert self._surveyor is not None
        return self._surveyor

    def start_training_on_target(self, *, chooses_policy: bool) -> None:
        """From the next step on. A layer that pools over positions has enough values in each domain's own batch."""
        self._trains_on_target = True
        if chooses_policy and self.statistics.layers:
            self.policy = "joint" if self._normalizes_vectors else "target"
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

    def stop_watching(self) -> None:
        self._watching.close()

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
        self._pass = _SourcePass(step, own_batch, self._given_labels(batch), device, recording)
        self._before = self.statistics.save()
        try:
            self._hook_modules(recording)
            self._passes.begin_step(device)
            self._watch_provenance()
            self._watching.enter_context(recording.running())
            yield
        except BaseException as error:
            self.statistics.restore(self._before)
            self._after = []
            if is_exploring and isinstance(error, LookupError) and len(list(entries(own_batch))) == 1:
                raise no_labels_error(own_batch) from error
            raise
        finally:
            self.stop_watching()
            self._hooks.remove()
            for part in (self._joiner, self._batches, self._passes):
                part.end_step()
            self._pass = self._census = None

    def domains(self, loss: Tensor) -> tuple[Domain, Domain] | None:
        """Both domains, with the source's labels as the step has them; ``None`` if ``loss`` is not the head's."""
        own, census = self._source_pass, self._census
        was_on = [mode for mode in (own.recording, self._passes.provenance) if mode is not None and mode.pause()]
        plan = self.plan or self._try_to_plan(loss)
        site = None if plan is None else locate(plan, own.recording, loss)
        if plan is None or site is None:
            for mode in reversed(was_on):
                mode.resume()
            return None

        source = read_domain(own.recording, site, self.overrides.features, is_aligned=plan.is_aligned)
        labels = (
            read_labels(plan, site, own.recording, own.batch, loss) if own.given_labels is None else own.given_labels
        )
        labels = one_a_row(labels, len(source.features))
        own.found = site, loss, labels

        obstacle = self._obstacle_to_joining(site)
        self.policy = self.policy if obstacle is None else "target"
        if census is not None:
            self._batches.learn(plan, census.provenance, site)
        target = self._target(plan, site)
        if obstacle is not None:
            rank_zero_warn(
                f"The two domains cannot share one batch, because {obstacle}. DomainAdaptation fell back to"
                f" batch_norm='target': {POLICIES['target']}."
            )
        if census is not None:
            self._adopt(plan, site, census, source.features.shape[1])
        self._hooks.remove()
        return source._replace(labels=labels), target

    def mixes_rows(self, source: Domain) -> bool:
        """Whether the step made these soft labels out of the loader's classes, as mixup does."""
        return self.plan is not None and self.plan.hard_labels and source.labels is not None and source.labels.ndim == 2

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
        hooks, head = self._hooks, self.overrides.head if self.plan is None else self.plan.head
        hooks.record_layers(self.model, self.overrides.layers(candidates(self.model) if head is None else [head]))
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

    def _reach(self, key: CallKey) -> Any:
        if self._census is not None:
            batch = self._batches.with_only(self._census.used | self._census.provenance.escaped)
        else:
            assert self.plan is not None
            batch = self._batches.for_step(self.plan)
        until = Until(module=key)
        with suppress(RefusedError):
            self._passes.run(self._source_pass.step, batch, until, self._joiner.target_gate)
        return until.arguments

    def _target(self, plan: Plan, site: Site) -> Domain:
        after_source = self.statistics.save() if self.policy == "source" else []
        if self.policy == "target":
            self.statistics.restore(self._before)
        is_watching = not self._trains_on_target and self.policy == "source"
        gate = self._joiner.target_gate if self._is_joint else unchanged
        in_eval = noisy_layers(self.model) if is_watching else []
        target = self._run_target(plan, site, self._batches.for_step(plan), gate, in_eval)
        self.statistics.restore(after_source)
        if not is_watching and not self._is_joint:
            self._after = after_source or self.statistics.save()
        return target if self._trains_on_target else detached(target)

    def _run_target(self, plan: Plan, site: Site, batch: Maker, gate: Gate, in_eval: list[nn.Module]) -> Domain:
        step, forward = self._source_pass.step, self.overrides.forward
        if forward is not None:
            step, batch, site = partial(forward, self.model), self._batches.as_it_came, site._replace(head_calls=(0,))
        try:
            recording = self._passes.run(step, batch, site.until(), gate, in_eval)
        except RefusedError as refused:
            raise self._batches.refusal(refused.__cause__, plan) from refused.__cause__
        if not site.is_reached_by(recording):
            mend = "Make `forward=` call it." if forward else f"Make the step treat both alike, or pass {PASS_FORWARD}."
            raise RuntimeError(f"The target's pass did not reach the head {plan.head!r} as the source's did. {mend}")
        return read_domain(recording, site, self.overrides.features, is_aligned=plan.is_aligned)

    def _adopt(self, plan: Plan, site: Site, census: Census, width: int) -> None:
        own = self._source_pass
        if self.overrides.forward is None:
            run = partial(self._run_target, plan, site, gate=unchanged, in_eval=self.statistics.layers)
            self._batches.check_unfollowed(plan, census.provenance, run)
        self._hooks.quiet = census.quiet_modules(plan, site, own.recording)
        self.plan, self._normalizes_vectors = plan, census.normalizes_vectors
        self._surveyor = Surveyor(
            self.model,
            self.overrides,
            plan,
            site._replace(losses=()),
            label_call=own.recording.losses.index(site.losses[0]) if site.losses else None,
            step=own.step,
            example=self._batches.source,
            hooks=self._hooks,
            passes=self._passes,
            batches=self._batches,
            device=own.device,
            precision=self._host.precision,
        )
        norm = f"batch_norm={self.policy!r}: {POLICIES[self.policy]}" if self.statistics.layers else "no BatchNorm"
        logits = "the logits that the loss gets" if plan.logits_from_loss else "its output as the logits"
        description = f"DomainAdaptation: head {plan.head!r}, {width} features, {logits}; {norm}."
        if description != self._description:
            self._description = description
            rank_zero_info(description)
