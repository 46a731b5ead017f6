"""Follows the user's training step on the source, and then runs the same step on the target."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_ctc._batches import entries, map_entries, tensors
from lightning_ctc._domains import detached
from lightning_ctc._isolation import in_eval_mode
from lightning_ctc.domain import Domain
from lightning_ctc.functional._tensors import normalize
from lightning_ctc.tap.explore import PASS_LABELS, FirstStep, no_labels_error
from lightning_ctc.tap.graph import Upstream
from lightning_ctc.tap.head import candidates
from lightning_ctc.tap.hooks import Entered, Gate, Hooks, unchanged
from lightning_ctc.tap.joining import Joiner, Position
from lightning_ctc.tap.normalization import POLICIES, RunningStatistics, Saved, is_norm, noisy_layers
from lightning_ctc.tap.plan import Overrides, Plan, Site, locate
from lightning_ctc.tap.provenance import Provenance
from lightning_ctc.tap.reading import labels_by_gradient, labels_of_calls, plain, read_domain
from lightning_ctc.tap.recording import FUNCTION, CallKey, Recording, Until
from lightning_ctc.tap.survey import Surveyor
from lightning_ctc.tap.target_batches import TargetBatches
from lightning_ctc.tap.target_pass import PASS_FORWARD, Host, RefusedError, TargetPasses

#: Their insides cannot be seen, or would take a slower path that rounds differently if they were watched.
_OPAQUE = (torch.jit.ScriptModule, nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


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
        #: Whether some BatchNorm layer takes one vector a row, and not a signal or a picture.
        self._normalizes_vectors = False
        self._passes = TargetPasses(model, host, self._hooks, self.statistics)
        self._joiner = Joiner(self._hooks, self._passes, self.statistics.layers)
        self._batches = TargetBatches(self._passes)
        self._provenance: Provenance | None = None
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

    def receive(self, source_batch: Any, target_batch: Any) -> None:
        """Take both loaders' batches, before the source's goes through the transfer hooks."""
        self.stop_watching()
        if self._explores_again and self.plan is not None:
            head = None if self.plan.head == FUNCTION else self.plan.head
            self.overrides, self.plan, self._explores_again = (
                dataclasses.replace(self.overrides, head=head),
                None,
                False,
            )
        self._batches.begin_step(source_batch, target_batch, self.plan)
        self._provenance = self._passes.provenance = None
        if self.plan is None:
            self._provenance = self._passes.provenance = Provenance()
            self._provenance.start_from(source_batch)
            self._explore()

    def stop_watching(self) -> None:
        self._watching.close()

    @contextmanager
    def following(
        self, step: Callable[[Any], Any], batch: Any, device: torch.device, *, weighs_rows: bool
    ) -> Iterator[None]:
        """Watch the source's ``step(batch)``. After a failure, that step's statistics are dropped too."""
        self.stop_watching()
        self._device, self._step, self._before = device, step, self.statistics.save()
        self._read_batch(batch)
        self._passes.begin_step(device)
        is_exploring = self.plan is None
        products = self.overrides.head is None if self.plan is None else self.plan.head == FUNCTION
        self._source = Recording(products=products, exploring=is_exploring, weighs_rows=weighs_rows)
        self._seen: list[tuple[nn.Module, tuple[nn.Module, ...]]] = []
        try:
            self._hook_modules()
            if is_exploring:
                self._explore()
            self._watching.enter_context(self._source.running())
            yield
        except BaseException as error:
            self.statistics.restore(self._before)
            self._after = []
            if is_exploring and isinstance(error, LookupError) and len(list(entries(self._batch))) == 1:
                raise no_labels_error(self._batch) from error
            raise
        finally:
            self._finish()

    def domains(self, loss: Tensor) -> tuple[Domain, Domain] | None:
        """Both domains, with the source's labels as the step has them; ``None`` if ``loss`` is not the head's."""
        was_on = [mode for mode in (self._source, self._provenance) if mode is not None and mode.pause()]
        plan = self.plan or self._try_to_plan(loss)
        site = None if plan is None else locate(plan, self._source, loss)
        if plan is None or site is None:
            for mode in reversed(was_on):
                mode.resume()
            return None
        source = read_domain(self._source, site, self.overrides.features, is_aligned=plan.is_aligned)
        source = source._replace(labels=self._labels(plan, site, loss, len(source.features)))
        self._site, self._loss = site, loss
        obstacle = self._obstacle_to_joining(site)
        self.policy = self.policy if obstacle is None else "target"
        if self.plan is None:
            assert self._provenance is not None
            self._batches.learn(plan, self._provenance, site)
        target = self._target(plan, site)
        if obstacle is not None:
            rank_zero_warn(
                f"The two domains cannot share one batch, because {obstacle}. DomainAdaptation fell back to"
                f" batch_norm='target': {POLICIES['target']}."
            )
        if self.plan is None:
            self._adopt(plan, site, source)
        self._hooks.remove()
        return source, target

    def mixes_rows(self, source: Domain) -> bool:
        """Whether the step made these soft labels out of the loader's classes, as mixup does."""
        return self.plan is not None and self.plan.hard_labels and source.labels is not None and source.labels.ndim == 2

    def weigh_rows(self, source: Domain, weights_of: Callable[[Tensor], Tensor]) -> None:
        """Multiply each row's gradient from the user's own loss by ``weights_of(labels)``, leaving the values."""
        assert source.labels is not None
        hooked = [(call.passed_on, 0, plain(call.labels)) for call in self._site.losses]
        for head in () if hooked else self._site.layers(self._source):
            if head.passed_on not in Upstream(self._loss):
                raise ValueError(
                    "`reweight=True` cannot reach the logits of a loss that is written by hand inside a compiled"
                    " graph. Use `F.cross_entropy`, or compile only the network."
                )
            # In a joint batch the target's rows follow, and the user's loss never sees them.
            hooked.append((head.passed_on, len(head.passed_on) - len(source.labels), source.labels))
        for logits, padding, labels in hooked:
            weights = nn.functional.pad(weights_of(labels), (0, padding), value=1.0).view(-1, *[1] * (logits.ndim - 1))
            logits.register_hook(lambda gradient, weights=weights: gradient * weights.to(gradient))

    def settle_statistics(self, healthy: Tensor | None) -> None:
        """After backward: undo what activation checkpointing's second run added, and a step that overflowed."""
        self.statistics.restore(self._after)
        if healthy is not None:
            self.statistics.restore_unless_finite(self._before, healthy)
        self._before = self._after = []

    def _explore(self) -> None:
        assert self._provenance is not None
        # Watching every module and function would shatter a compiled graph.
        self._watching.enter_context(torch.compiler.set_stance("force_eager"))
        self._watching.enter_context(self._provenance.running())

    def _read_batch(self, batch: Any) -> None:
        """Now, because the step may take the labels out of its batch."""
        self._batch = map_entries(batch, lambda _, entry: entry)
        self._given = None if self.overrides.labels is None else self.overrides.labels(batch)
        if self.overrides.labels is not None and not (isinstance(self._given, Tensor) and self._given.ndim):
            raise ValueError(f"No labels were found: `labels` returned {type(self._given).__name__}. {PASS_LABELS}")

    def _hook_modules(self) -> None:
        hooks, head = self._hooks, self.overrides.head if self.plan is None else self.plan.head
        names = candidates(self.model) if head is None else [] if head == FUNCTION else [head]
        features = [self.overrides.features] if isinstance(self.overrides.features, str) else []
        hooks.record_layers(self.model, dict.fromkeys(names + features))
        hooks.recording, hooks.gate = self._source, unchanged
        joins = self.policy == "joint" and bool(self.statistics.layers) and self.overrides.forward is None
        if joins:
            self._joiner.begin_step(self._reach, exploring=self.plan is None)
            hooks.gate = self._joiner.source_gate
        if self.plan is None:
            modules = [module for module in self.model.modules() if not isinstance(module, Metric)]
            hooks.quiet = {module for module in modules if isinstance(module, _OPAQUE)}
            hooks.gate = self._exploring_gate(hooks.gate)
            hooks.surround(modules)
        else:
            hooks.surround(hooks.quiet | {module for module, _ in self._joiner.planned if joins})

    def _exploring_gate(self, gate: Gate) -> Gate:
        provenance = self._provenance
        assert provenance is not None

        def exploring_gate(key: CallKey, forward: Callable[..., Any], arguments: Any) -> Entered:
            self._seen.append((key[0], self._source.inside))
            origins = provenance.of(tensors(arguments))
            self._batches.used |= origins
            self._normalizes_vectors |= is_norm(key[0]) and any(x.ndim == 2 for x in tensors(arguments))
            entered = gate(key, forward, arguments)
            was_on = isinstance(key[0], _OPAQUE) and provenance.pause()

            def finish(output: Any) -> Any:
                if was_on:
                    provenance.pass_on(origins, output)
                    provenance.resume()
                return entered.finish(output)

            return Entered(entered.arguments, finish)

        return exploring_gate

    def _finish(self) -> None:
        self.stop_watching()
        self._hooks.remove()
        self._joiner.end_step()
        self._batches.end_step()
        for name in ("_source", "_site", "_loss", "_batch", "_given", "_step", "_seen"):
            vars(self).pop(name, None)

    def _try_to_plan(self, loss: Tensor) -> Plan | None:
        """Under manual optimization this may be some other loss, with the task's still to come."""
        assert self._provenance is not None
        loader_batch = self._batches.source
        first = FirstStep(self.model, self.overrides, self._source, self._provenance, loader_batch, self._batch, loss)
        try:
            return first.plan()
        except ValueError as error:
            self.objection = error
            return None

    def _labels(self, plan: Plan, site: Site, loss: Tensor, rows: int) -> Tensor:
        if self._given is not None:
            labels: Tensor | None = self._given
        elif site.losses:
            labels = labels_of_calls(site.losses, loss)
        elif plan.labels_from_gradient:
            labels = normalize(labels_by_gradient(site.layers(self._source)[0], loss).clamp_min(0))
        else:
            labels = plan.labels_in(self._batch)
        if labels is None:
            raise ValueError(f"This step calls no loss function on the head's output, as the first did. {PASS_LABELS}")
        if labels.shape[:1] != (rows,):
            raise ValueError(
                f"The head got {rows} rows, but the labels have shape {tuple(labels.shape)}. Per-token outputs are not"
                " supported; if the step stacks several views, pass `labels=` a callable that stacks theirs."
            )
        return plain(labels)

    def _obstacle_to_joining(self, site: Site) -> str | None:
        if self.policy != "joint" or not self.statistics.layers:
            return None
        last = site.layers(self._source)[-1]
        layers = next(index for index, call in enumerate(self._source.layers) if call is last)
        layers = layers if site.loss is None else self._source.losses[site.loss].layers_before
        end = Position(layers, len(self._source.losses) if site.loss is None else site.loss)
        return "`forward=` runs the target by itself" if self.overrides.forward else self._joiner.keep_until(end)

    def _reach(self, key: CallKey) -> Any:
        until = Until(module=key)
        try:
            self._passes.run(
                self._step, self._batches.for_joining(self.plan, self._provenance), until, self._joiner.target_gate
            )
        except RefusedError:
            return None
        return until.arguments

    def _target(self, plan: Plan, site: Site) -> Domain:
        is_joint = self.policy == "joint" and bool(self.statistics.layers)
        after_source = self.statistics.save() if self.policy == "source" else []
        if self.policy == "target":
            self.statistics.restore(self._before)
        is_watching = not self._trains_on_target and self.policy == "source"
        with in_eval_mode(noisy_layers(self.model) if is_watching else ()):
            target = self._run_target(plan, site, self._batches.for_step(plan), is_joint)
        self.statistics.restore(after_source)
        if not is_watching and not is_joint:
            self._after = after_source or self.statistics.save()
        return target if self._trains_on_target else detached(target)

    def _run_target(self, plan: Plan, site: Site, batch: Callable[[], Any], is_joint: bool = False) -> Domain:
        step, forward = self._step, self.overrides.forward
        if forward is not None:
            step, batch = (lambda inputs: forward(self.model, inputs)), self._batches.as_it_came
            site = site._replace(head_calls=(0,))
        until = site.until()
        try:
            recording = self._passes.run(step, batch, until, self._joiner.target_gate if is_joint else unchanged)
        except RefusedError as refused:
            raise self._batches.refusal(refused.__cause__, plan) from refused.__cause__
        if not site.is_reached_by(recording):
            mend = "Make `forward=` call it." if forward else f"Make the step treat both alike, or pass {PASS_FORWARD}."
            raise RuntimeError(f"The target's pass did not reach the head {plan.head!r} as the source's did. {mend}")
        return read_domain(recording, site, self.overrides.features, is_aligned=plan.is_aligned)

    def _adopt(self, plan: Plan, site: Site, source: Domain) -> None:
        assert self._provenance is not None
        if self.overrides.forward is None:
            with in_eval_mode(self.statistics.layers):
                self._batches.check_unfollowed(
                    plan, self._provenance, lambda batch: self._run_target(plan, site, batch)
                )
        self._hooks.quiet = _quiet_modules(plan, site, self._source, self._seen)
        self.plan, is_news = plan, self._surveyor is None
        self._surveyor = Surveyor(
            self.model,
            self.overrides,
            plan,
            site._replace(losses=()),
            label_call=self._source.losses.index(site.losses[0]) if site.losses else None,
            step=self._step,
            example=self._batches.source,
            hooks=self._hooks,
            passes=self._passes,
            batches=self._batches,
            device=self._device,
            precision=self._host.precision,
        )
        norm = f"batch_norm={self.policy!r}: {POLICIES[self.policy]}" if self.statistics.layers else "no BatchNorm"
        logits = "the logits that the loss gets" if plan.logits_from_loss else "its output as the logits"
        found = f"head {plan.head!r}, {source.features.shape[1]} features, {logits}; " if is_news else ""
        rank_zero_info(f"DomainAdaptation: {found}{norm}.")


def _quiet_modules(
    plan: Plan, site: Site, recording: Recording, seen: list[tuple[nn.Module, tuple[nn.Module, ...]]]
) -> set[nn.Module]:
    """The outermost modules that hold none of the functions to see."""
    watched: list[Any] = [
        *(recording.losses if plan.reads_loss else ()),
        *(site.layers(recording) if plan.head == FUNCTION else ()),
    ]
    noisy = {module for call in watched for module in call.inside}
    return {module for module, outside in seen if module not in noisy and noisy.issuperset(outside)}
