"""One run of adaptation: its training step, and everything that a checkpoint must hold of it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn

from lightning_ctc._domains import detached
from lightning_ctc._isolation import derive_seed, seeded
from lightning_ctc._sharding import stored
from lightning_ctc.capture.graph import plain
from lightning_ctc.capture.head import check_layer
from lightning_ctc.capture.reader import Reader
from lightning_ctc.capture.recording import FUNCTION
from lightning_ctc.capture.tap import Tap
from lightning_ctc.capture.target_pass import LoopHooks
from lightning_ctc.data.sources import Sources, loaders_in
from lightning_ctc.data.targets import Targets
from lightning_ctc.distributed import copy_from_rank_zero
from lightning_ctc.domain import Domain
from lightning_ctc.engine.checkpoint import RunState, target_states
from lightning_ctc.engine.labelled import LabelledRows
from lightning_ctc.engine.learner import Learner, is_plain_head
from lightning_ctc.engine.loss_reset import note_final_state, reset_losses
from lightning_ctc.engine.optimizer import LossOptimizer
from lightning_ctc.engine.options import Options
from lightning_ctc.engine.planner import Findings, Planner
from lightning_ctc.engine.recipe import Recipe
from lightning_ctc.engine.rows import POSITIONS, Rows
from lightning_ctc.functional._tensors import YES, are_finite, both, is_free_to_read, no_autocast
from lightning_ctc.losses.faults import Faults, blamed, has_finite_inputs
from lightning_ctc.losses.objective import Outcome
from lightning_ctc.policy.diagnosis import Evidence
from lightning_ctc.tasks import Regression, infer_task, restore_task
from lightning_ctc.tasks.base import Draw, Seen, Task

#: On an accelerator, faults are read once in this many steps, and before every checkpoint.
CHECK_PERIOD = 50
#: The labels of several sources are kept for at most this many steps before they are counted.
COUNT_PERIOD = 1024

#: Adds our terms to a loss. It returns ``None`` for a loss that does not come from the head.
Adapt = Callable[[Tensor], Tensor | None]


class Step(NamedTuple):
    """What to log of one batch. The domains are global and detached, or ``None`` without a target batch."""

    terms: dict[str, Tensor]
    prior: Tensor | None
    source: Domain | None = None
    target: Domain | None = None
    multilabel: bool = False


@dataclasses.dataclass(frozen=True)
class Loop:
    """What a run needs of the training loop around it.

    Attributes:
        source: Gives the source's loader, and ``validation`` any that validate.
        skips_overflows: Whether a gradient scaler drops the steps that are not finite.
        returns_loss: Whether a step's first loss is sure to be the task's, as under automatic optimization.
        monitors_target: Whether something monitors our scores, which must then be fresh on every step.
    """

    hooks: LoopHooks
    source: Callable[[], Any]
    validation: Callable[[], Any]
    device: torch.device
    skips_overflows: bool
    returns_loss: bool
    monitors_target: bool


class Run:
    """``task`` and ``learner`` exist from the first step on, or at once when ``saved`` is given."""

    def __init__(
        self, options: Options, model: nn.Module, loop: Loop, targets: Targets, saved: RunState | None
    ) -> None:
        self.options, self.model, self.targets, self.loop = options, model, targets, loop
        self.task: Task | None = None
        self.learner: Learner | None = None
        self.optimizer: LossOptimizer | None = None
        self.steps, self.progress = 0, 0.0
        #: The BatchNorm layers that were training in the latest step.
        self.training_norms: list[nn.Module] = []
        self._faults, self._keeps_source = Faults(), True
        # Of the current step: whether a target batch passes, and whether the running prior sees the step.
        self._passes_target = self._updates_prior = True
        self._last: Step | None = None
        self._healthy: Tensor | None = None

        overrides = options.overrides
        for argument, name in (("head", overrides.head), ("features", overrides.features)):
            if isinstance(name, str):
                check_layer(model, argument, name)
        if saved is not None and saved["head"] != FUNCTION:
            overrides = dataclasses.replace(overrides, head=overrides.head or saved["head"])
        policy = saved["batch_norm"] if saved and options.batch_norm == "auto" else options.first_batch_norm
        self.tap = Tap(model, overrides, loop.hooks, policy, options.has_source)
        self.tap.trains_on_target = bool(options.losses)
        self.reader = Reader(self.tap, loop.source, loop.validation, targets.seed)
        self.planner = Planner(options, self.tap, self.reader, targets)
        self.sources = Sources(loop.source, options.source_domain, saved.get("source_counts", {}) if saved else {})
        self._has_sources = options.source_domain is not None or len(loaders_in(loop.source())) > 1
        given, start = options.labelled_target, saved and saved["labelled_position"]
        self._labelled = None if given is None else LabelledRows(given, targets.seed, start or (0, 0))
        if saved is not None:
            self._resume(saved)

    def receive(self, source_batch: Any) -> None:
        """Take the source's next batch as its loader gave it, and fetch the target's if this step needs one."""
        self._keeps_source = self._keeps_source and not self.reader.has_enough_source
        if self._keeps_source:
            self.reader.keep(source_batch)
        if self._has_sources:
            self.sources.receive(source_batch, self.tap.labels_in)
        self._updates_prior = self._is_prior_due()
        is_asked = self._keeps_source or self.loop.monitors_target or self.tap.will_trace(self.steps)
        self._passes_target = is_asked or self._updates_prior
        if self._passes_target:
            self.tap.receive(source_batch, self.targets.fetch(self.steps), self.steps)

    def training_step(
        self, step: Callable[[Any], Any], batch: Any, progress: float, drive: Callable[[Callable[[], Any], Adapt], Any]
    ) -> Any:
        """The user's ``step(batch)`` with our terms in its loss. ``drive`` runs it, and knows where that loss goes."""
        self.progress, labels = progress, None if self._passes_target else self._labels_in(batch)
        self.targets.mark_used()
        self.training_norms = [layer for layer in self.tap.statistics.layers if layer.training]

        def adapt(task_loss: Tensor) -> Tensor | None:
            outcome = self._with_target(task_loss) if self._passes_target else self._without_target(task_loss, batch)
            if outcome is None:
                return None
            assert self.learner is not None and self.task is not None
            if not self._updates_prior:
                self.learner.count_later(self._labels_in(self.tap.inputs()[0]) if self._passes_target else labels)
            if outcome.checks:
                self._faults.add(outcome.checks, outcome.terms)
            if self._faults and (is_free_to_read(task_loss) or self.steps % CHECK_PERIOD == 0):
                self.check()
            self.steps += 1
            if self._has_sources and self.steps % COUNT_PERIOD == 0:
                self.sources.count_now(self.task)
            if self.planner.is_due(self.task, progress):
                self._change_plan(self.learner, self.task)
            return task_loss if outcome.total is None else task_loss + outcome.total

        if not self._passes_target:
            return drive(lambda: step(batch), adapt)
        reweights = self.options.reweight is True if self.learner is None else self.learner.recipe.reweight
        with self.tap.following(step, batch, self.loop.device, weighs_rows=reweights):
            return drive(lambda: step(batch), adapt)

    def end_step(self) -> Step | None:
        """After backward and the optimizer. ``None`` if the step had no loss."""
        last, healthy, self._last, self._healthy = self._last, self._healthy, None, None
        if self._passes_target:
            self.tap.settle_statistics(healthy)
        if last is not None and self.learner is not None and self._passes_target:
            self.learner.fold_projections()
        return last

    def check(self) -> None:
        """Raise for a fault in any step since the last check. This waits for the accelerator."""
        try:
            self._faults.raise_any()
        except FloatingPointError as error:
            if not self.loop.skips_overflows:
                raise
            rank_zero_warn(f"{error} The gradient scaler skipped that step.")

    def close(self) -> None:
        self.tap.stop_watching()
        self.targets.close()
        if self._labelled is not None:
            self._labelled.stream.close()
        self.end_step()
        note_final_state(self.options.losses or ())

    def count_now(self) -> None:
        """Bring the source's class counts up to date. Every rank must call it."""
        if self.learner is not None and self.task is not None:
            self.learner.count_now()
            if self._has_sources:
                self.sources.count_now(self.task)

    def target_states(self) -> dict[str, dict[str, Any]]:
        found = self.planner.found
        return {
            name: own
            | {"evidence": found and dataclasses.asdict(found.evidence[name]), "rule": found and found.rules[name]}
            for name, own in self.targets.state_dict().items()
        }

    def state_dict(self) -> dict[str, Any]:
        """With :meth:`target_states`, the part of a ``RunState`` that training goes on from."""
        assert self.learner is not None and self.task is not None
        return {
            "seed": self.targets.seed,
            "steps": self.steps,
            "labelled_position": None if self._labelled is None else self._labelled.stream.position,
            "has_source": self.options.has_source,
            "head": self.head,
            "batch_norm": self.tap.policy,
            "task": self.task.state(),
            "num_features": self.learner.num_features,
            "recipe": self.learner.recipe.describe(),
            "objective": dict(self.learner.state_dict()),
            "optimizer": None if self.optimizer is None else self.optimizer.state_dict(),
            "source_counts": dict(self.sources.counts),
        }

    @property
    def head(self) -> str:
        return (self.tap.overrides.head or FUNCTION) if self.tap.trace is None else self.tap.trace.head

    def _is_prior_due(self) -> bool:
        """Whether this step goes into the running prior. Neither a resume nor a logger changes which steps do."""
        learner = self.learner
        if learner is None or learner.recipe.losses or learner.recipe.reweight:
            return True
        return self._labelled is not None or self.tap.is_joint or learner.running.sees(self.steps)

    def _with_target(self, task_loss: Tensor) -> Outcome | None:
        with self.tap.shards.kept_gathered():
            domains = self.tap.domains(task_loss)
        if domains is None:
            return None
        # Before any reading, which would end what the tap keeps of this step.
        own = None if self._labelled is None else self._labelled.loss(self.tap)
        with no_autocast(self.loop.device):
            task = self.task or self._find_task(domains[0])
            assert self.tap.trace is not None
            seed = derive_seed(self.targets.seed, self.steps) if task.has_positions else 0
            ids, is_hard = self.sources.ids if self._has_sources else None, self.tap.trace.hard_labels
            rows = Rows.gather(task, *domains, seed, ids, has_hard_labels=is_hard, is_apart=bool(self.tap.obstacle))
            if rows.is_apart:
                self.tap.keep_apart()
            learner = self.learner or self._start(rows.source.features)
            outcome = self._evaluate(learner, task, rows)
        if own is not None:
            weight = (self.planner.plan or self.options.config).labelled_weight
            outcome = outcome.plus("labelled_target", plain(own).mean(), weight)

        self.reader.count(*rows.samples)
        terms = {"task_loss": _as_scalar(task_loss)} | outcome.terms
        self._last = Step(terms, learner.prior(), detached(rows.source), detached(rows.target), task.multilabel)
        # A target that is only watched cannot spoil the model, so its faults do not stop the run.
        checks = dict(outcome.checks)
        source, target = checks.pop("source"), checks.pop("target")
        target = target if learner.recipe.losses or self.tap.is_joint else source
        self._healthy = both(source, target)
        return outcome._replace(checks=blamed(source, target, self.tap.inputs()) | checks)

    def _without_target(self, task_loss: Tensor, batch: Any) -> Outcome | None:
        """The step ran as it does without the callback."""
        assert self.learner is not None and self.task is not None
        if self._last is not None:
            return None
        loss = _as_scalar(task_loss)
        terms = {"task_loss": loss} if self.loop.returns_loss else {}
        self._last = Step(terms, self.learner.prior(), multilabel=self.task.multilabel)
        # A batch whose rows are all ignored has a loss of NaN, and does no harm.
        is_finite = are_finite([loss])
        return Outcome(None, {}, {} if is_finite is YES else {"source": is_finite | has_finite_inputs(batch)})

    def _evaluate(self, learner: Learner, task: Task, rows: Rows) -> Outcome:
        """Update the prior, and sum our losses on the rows that seem to be of a known class."""
        flattening, mixed, updates = None, rows.is_mixed, self._updates_prior
        self.planner.has_mixed |= mixed
        if learner.unknown is not None and learner.recipe.losses:
            sizes = (
                self.reader.source_rows,
                sum(self.planner.reader_of(name).target_rows for name in self.targets.in_turn),
            )
            aside, *flattening = learner.unknown(rows.source, rows.target, self.progress, sizes)
            rows = rows.without(aside)
        if updates:
            learner.count_now()
            learner.running.skip_to(self.steps)
        outcome = learner.objective().evaluate(
            *rows[:3],
            self.progress,
            training=updates,
            mixed=mixed,
            mass=rows.mass,
            sources=rows.sources,
            values=rows.values,
        )
        if learner.recipe.reweight:
            self.tap.weigh_rows(lambda labels: learner.row_weights(task.encode(labels)))
        return outcome if flattening is None else outcome.plus("unknown", *flattening)

    def _labels_in(self, batch: Any) -> Tensor | None:
        """The batch's classes, if they can be told without following the step."""
        if self.task is None or self.task.multilabel or self.task.has_positions:
            return None
        labels = self.tap.labels_in(batch)
        labels = self.sources.labels if labels is None else labels
        if not self.task.has_logits:
            return None if labels is None else self.task.encode(labels)
        are_classes = labels is not None and (labels.ndim <= 1 or labels.shape[1:] in ((1,), (self.task.num_classes,)))
        return labels.clone() if labels is not None and are_classes else None

    def _change_plan(self, learner: Learner, task: Task) -> None:
        is_review = self.planner.plan is not None
        with no_autocast(self.loop.device):
            self.planner.found = found = self.planner.next_plan(task, self.steps)
        plan, had_losses = found.plan, bool(learner.recipe.losses)
        self._follow(found, learner, task)
        # The user's losses have begun with joint batches, unless the step turned out not to allow those.
        is_new = learner.recipe.is_default or plan.batch_norm == "target"
        if is_new and self.options.batch_norm == "auto" and self.tap.statistics.layers:
            self.tap.set_policy(plan.batch_norm)
        if is_review and plan.losses and not had_losses:
            # So that the order of its rows does not depend on how often the target was watched.
            self.targets.restart()

    def _follow(self, found: Findings, learner: Learner, task: Task) -> None:
        self.targets.in_turn, plan = found.adapted, found.plan
        if self.options.losses:
            return
        learner.follow(plan)
        self.tap.trains_on_target, config = bool(plan.losses), self.options.config
        # A regression's loss and `reweight=True` read the running estimate.
        is_read = learner.recipe.reweight or (plan.losses and not task.has_logits)
        spacing = config.estimate_period if plan.losses else config.estimate_period_without_losses
        learner.running.spacing = 1 if is_read else spacing

    def _find_task(self, source: Seen) -> Task:
        assert self.tap.trace is not None
        task = infer_task(self.options.task, source, has_sigmoid=self.tap.trace.has_sigmoid)
        if isinstance(task, Regression):
            # The first batch of a sorted source would show few of its values.
            with self.tap.replay.as_in_training():
                sample = self.reader.source_labels(self.options.config.checkpoint_rows)
            task = task if sample is None else Regression.from_labels(sample, task.width)
        labels = task.rows(source.detached(), Draw(POSITIONS, 0))[0].labels
        assert labels is not None
        # Now, as an accelerator's are otherwise read some steps later.
        if task.has_logits:
            task.encode(labels.cpu())
        self.task = task
        return task

    def _start(self, features: Tensor) -> Learner:
        self.tap.replay.check_target()
        learner = self._build(features.shape[1], features.detach(), None)
        learner.start_projections()
        copy_from_rank_zero([*learner.parameters(), *learner.buffers()])
        return learner

    def _resume(self, saved: RunState) -> None:
        self.task, self.steps = restore_task(saved["task"]), saved["steps"]
        like = saved["objective"]["running.estimate"].to(self.loop.device)
        learner = self._build(saved["num_features"], like, saved)
        each = target_states(saved)
        if all(own["evidence"] is not None and own["rule"] is not None for own in each.values()):
            evidence = {name: Evidence(**own["evidence"]) for name, own in each.items()}
            self.planner.resume(evidence, {name: own["rule"] for name, own in each.items()}, self.task)
        if self.planner.found is not None:
            self._follow(self.planner.found, learner, self.task)
        learner.restore(saved["objective"], [loss["name"] for loss in saved["recipe"]["losses"]])
        if self.optimizer is not None and saved["optimizer"] is not None:
            self.optimizer.load_state_dict(saved["optimizer"])

    def _build(self, num_features: int, like: Tensor, saved: RunState | None) -> Learner:
        options, task = self.options, self.task
        assert task is not None
        self.tap.shards.release()
        head = None if self.head == FUNCTION else self.model.get_submodule(self.head)
        head = head if options.overrides.features is None and is_plain_head(head, task) else None
        with seeded(self.targets.seed), no_autocast(like.device):
            recipe = Recipe.resolve(options.losses, options.prior, options.reweight, task, saved and saved["recipe"])
            reset_losses(options.losses or (), self.model)
            self.learner = Learner(
                recipe, num_features, task, stored(head), like, unknown_classes=options.unknown_classes
            )
        parameters = [parameter for parameter in self.learner.parameters() if parameter.requires_grad]
        self.optimizer = LossOptimizer(parameters, options.optimizer) if parameters else None
        return self.learner


def _as_scalar(loss: Tensor) -> Tensor:
    value = plain(loss.detach())
    return (value.mean() if value.ndim else value).float()
