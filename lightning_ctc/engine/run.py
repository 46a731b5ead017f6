"""One run of adaptation: its training step, and everything that a checkpoint must hold of it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn

from lightning_ctc._domains import detached
from lightning_ctc._isolation import derive_seed, seeded
from lightning_ctc._sharding import stored
from lightning_ctc.data.stream import TargetStream
from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.distributed import copy_from_rank_zero, world_size
from lightning_ctc.domain import Domain
from lightning_ctc.engine import rules
from lightning_ctc.engine.checkpoint import RunState
from lightning_ctc.engine.labelled import LabelledRows
from lightning_ctc.engine.learner import Learner, is_plain_head
from lightning_ctc.engine.loan import borrow, give_back
from lightning_ctc.engine.looks import Looks
from lightning_ctc.engine.optimizer import LossOptimizer
from lightning_ctc.engine.options import Options
from lightning_ctc.engine.pilot import Pilot
from lightning_ctc.engine.recipe import Recipe
from lightning_ctc.engine.rows import POSITIONS, Rows
from lightning_ctc.engine.view import View
from lightning_ctc.functional._tensors import is_free_to_read, no_autocast
from lightning_ctc.losses.faults import Faults
from lightning_ctc.losses.objective import Outcome
from lightning_ctc.losses.sharpening import Sharpening
from lightning_ctc.tap.graph import plain
from lightning_ctc.tap.head import check_layer
from lightning_ctc.tap.recording import FUNCTION
from lightning_ctc.tap.tap import Tap
from lightning_ctc.tap.target_pass import Host
from lightning_ctc.tasks import infer_task, restore_task
from lightning_ctc.tasks.base import Draw, Seen, Task

#: On an accelerator, faults are read once in this many steps, and before every checkpoint.
CHECK_PERIOD = 50

#: Adds our terms to a loss. It returns ``None`` for a loss that does not come from the head.
Adapt = Callable[[Tensor], Tensor | None]


class Step(NamedTuple):
    """What there is to log of one batch. The domains are global and detached."""

    terms: dict[str, Tensor]
    prior: Tensor | None
    source: Domain
    target: Domain
    multilabel: bool = False


class Run:
    """``task`` and ``learner`` exist from the first step on, or at once when ``saved`` is given.

    Args:
        source: Gives the source's loader, or ``None`` if that may not be sampled.
        skips_overflows: Whether a gradient scaler drops the steps that are not finite.
    """

    def __init__(
        self,
        options: Options,
        model: nn.Module,
        host: Host,
        source: Callable[[], Any],
        stream: TargetStream,
        device: torch.device,
        saved: RunState | None,
        *,
        skips_overflows: bool = False,
    ) -> None:
        self.options, self.model, self.stream, self._device = options, model, stream, device
        self.task: Task | None = None
        self.learner: Learner | None = None
        self.optimizer: LossOptimizer | None = None
        self._skips_overflows, self._faults, self._steps = skips_overflows, Faults(), 0
        self.pictures: list[tuple[Tensor, Tensor]] = []
        self._last: Step | None = None
        self._healthy: Tensor | None = None
        self._viewed: Tensor | None = None

        overrides = options.overrides
        for argument, name in (("head", overrides.head), ("features", overrides.features)):
            if isinstance(name, str):
                check_layer(model, argument, name)
        if saved is not None and saved["head"] != FUNCTION:
            overrides = dataclasses.replace(overrides, head=overrides.head or saved["head"])
        policy = saved["batch_norm"] if saved and options.batch_norm == "auto" else options.batch_norm
        has_losses = bool(options.losses) or bool(saved and saved["recipe"]["losses"])
        self.tap = Tap(model, overrides, host, policy, trains_on_target=has_losses)
        self._looks = Looks(self.tap, source, lambda: self.stream.loader, stream.seed)
        self.pilot = Pilot(options, self.tap, self._looks)
        given, start = options.labelled_target, saved and saved["labelled_position"]
        self._labelled = None if given is None else LabelledRows(given, stream.seed, start or (0, 0))
        if saved is not None:
            self._resume(saved)

    def receive(self, source_batch: Any) -> None:
        """Take the source's next batch as its loader gave it, and fetch the target's."""
        if not self.options.losses:
            self._looks.offer(source_batch)
        self.tap.receive(source_batch, next(self.stream), self._steps)
        # Before the step can change the inputs in place. One that explores works on copies.
        self._viewed = self._read_view()

    def training_step(
        self, step: Callable[[Any], Any], batch: Any, progress: float, drive: Callable[[Callable[[], Any], Adapt], Any]
    ) -> Any:
        """The user's ``step(batch)`` with our terms in its loss. ``drive`` runs it, and knows where that loss goes."""

        def adapt(task_loss: Tensor) -> Tensor | None:
            with self.tap.shards.kept_gathered():
                domains = self.tap.domains(task_loss)
            if domains is None:
                return None
            in_full_precision = no_autocast(self._device)
            with in_full_precision:
                task = self.task or self._find_task(domains[0])
                seed = derive_seed(self.stream.seed, self._steps) if task.has_positions else 0
                rows = Rows.gather(task, *domains, self._read_view() if self._viewed is None else self._viewed, seed)
                mixed = self.tap.mixes_rows(rows.source.labels)
                outcome = self._evaluate(task, rows, progress, mixed)
            if self._labelled is not None and (own := self._labelled.loss(self.tap)) is not None:
                outcome = outcome.plus(
                    "labelled_target", plain(own).mean(), rules.labelled_weight(self.pilot.diagnosis, task)
                )
            self._faults.add(outcome.checks, outcome.terms)
            if is_free_to_read(rows.source.features) or self._steps % CHECK_PERIOD == 0:
                self.check()
            assert self.learner is not None
            samples = world_size() * len(domains[0].logits) if task.has_positions else len(rows.source.features)
            self._looks.count(samples, math.prod(domains[1].logits.shape[2:]))
            with in_full_precision:
                self.pilot.decide(self.learner, task, progress, mixed)
            terms = {"task_loss": _as_scalar(task_loss)} | outcome.terms
            self._last = Step(
                terms, self.learner.prior(), detached(rows.source), detached(rows.target), task.multilabel
            )
            self._healthy, self._steps = outcome.checks["features"], self._steps + 1
            return task_loss if outcome.total is None else task_loss + outcome.total

        reweights = self.options.reweight is True if self.learner is None else self.learner.recipe.reweight
        with self.tap.following(step, batch, self._device, weighs_rows=reweights):
            return drive(lambda: step(batch), adapt)

    def end_step(self) -> Step | None:
        """After backward and the optimizer. ``None`` if the step had no loss."""
        last, healthy, self._last, self._healthy = self._last, self._healthy, None, None
        self.tap.settle_statistics(healthy)
        self.pilot.end_step()
        if last is not None and self.learner is not None:
            self.learner.fold_projections()
        return last

    def finish(self) -> None:
        """When training ends. ``pilot.go_on`` undoes it."""
        if self.learner is not None and self.task is not None:
            self.check()
            self.learner.running.catch_up()
            with no_autocast(self._device):
                self.pilot.finish(self.learner, self.task, self.head)
                if self.task.has_positions and self.tap.can_survey:
                    self.pictures = self._looks.pictures(self.task)

    def check(self) -> None:
        """Raise for a fault in any step since the last check. This waits for the accelerator."""
        try:
            self._faults.raise_any()
        except FloatingPointError as error:
            if not self._skips_overflows:
                raise
            rank_zero_warn(f"{error} The gradient scaler skipped that step.")

    def close(self) -> None:
        self.tap.stop_watching()
        self.stream.close()
        if self._labelled is not None:
            self._labelled.stream.close()
        self.end_step()
        give_back(self.options.losses or ())

    def state_dict(self, origin: tuple[int, float]) -> RunState:
        assert self.learner is not None and self.task is not None
        priors, found = self.pilot.priors(self.learner), self.pilot.diagnosis
        return {
            "seed": self.stream.seed,
            "origin": origin,
            "target_position": self.stream.position,
            "labelled_position": None if self._labelled is None else self._labelled.stream.position,
            "head": self.head,
            "batch_norm": self.tap.policy,
            "task": self.task.state(),
            "num_features": self.learner.num_features,
            "recipe": self.learner.recipe.describe(),
            "objective": dict(self.learner.state_dict()),
            "optimizer": None if self.optimizer is None else self.optimizer.state_dict(),
            "priors": {
                "source": priors.source,
                "target": priors.target,
                "margin": priors.margin,
                "bounds": priors.bounds,
                "multilabel": priors.multilabel,
            },
            "diagnosis": None if found is None else dataclasses.asdict(found),
            "findings": self.pilot.findings,
            "ending": self.pilot.ending,
            "pictures": self.pictures,
        }

    @property
    def head(self) -> str:
        return (self.tap.overrides.head or FUNCTION) if self.tap.plan is None else self.tap.plan.head

    def _find_task(self, source: Seen) -> Task:
        assert self.tap.plan is not None
        task = infer_task(self.options.task, source, has_sigmoid=self.tap.plan.has_sigmoid)
        labels = task.rows(source.detached(), Draw(POSITIONS, 0))[0].labels
        assert labels is not None
        # Now, as an accelerator's are otherwise read some steps later.
        if task.has_logits:
            task.encode(labels.cpu())
        self.task = task
        return task

    def _read_view(self) -> Tensor | None:
        found, losses = self.pilot.findings.get("view"), self.learner.recipe.losses if self.learner else ()
        is_read = any(isinstance(loss, Sharpening) and loss.agrees_next for loss in losses)
        return View(*found).of_inputs(self.tap.target_input()) if found and is_read and self.tap.plan else None

    def _evaluate(self, task: Task, rows: Rows, progress: float, mixed: bool) -> Outcome:
        """Update the prior, and sum our losses on the rows that seem to be of a known class."""
        learner = self.learner or self._start(rows.source.features)
        flattening = None
        if learner.unknown is not None and learner.recipe.losses:
            sizes = self._looks.source_rows, self._looks.target_rows
            aside, *flattening = learner.unknown(rows.source, rows.target, progress, sizes)
            rows = rows.without(aside)
        outcome = learner.objective().evaluate(*rows[:3], progress, mixed=mixed, mass=rows.mass, view=rows.view)
        if learner.recipe.reweight:
            self.tap.weigh_rows(lambda labels: learner.row_weights(task.encode(labels)))
        return outcome if flattening is None else outcome.plus("unknown", *flattening)

    def _start(self, features: Tensor) -> Learner:
        learner = self._build(features.shape[1], features.detach(), None)
        learner.start_projections()
        copy_from_rank_zero([*learner.parameters(), *learner.buffers()])
        return learner

    def _resume(self, saved: RunState) -> None:
        self.task = restore_task(saved["task"])
        self.pictures = saved["pictures"]
        learner = self._build(saved["num_features"], saved["objective"]["running.estimate"].to(self._device), saved)
        if (learner.unknown is not None) != any(name.startswith("unknown.") for name in saved["objective"]):
            raise ValueError(
                f"The checkpoint was trained with unknown_classes={learner.unknown is None}. Pass the same to resume."
            )
        learner.load_state_dict(saved["objective"])
        self.pilot.diagnosis = None if saved["diagnosis"] is None else Diagnosis(**saved["diagnosis"])
        self._steps = int(learner.running.batches)
        self.pilot.findings, self.pilot.ending = saved["findings"], saved["ending"]
        for loss in learner.recipe.losses:
            if loss.ramp_steps is not None and not loss.calls:
                # The first release did not count them in the callback.
                loss.calls = learner.running.batches.clone()
        if self.optimizer is not None and saved["optimizer"] is not None:
            self.optimizer.load_state_dict(saved["optimizer"])

    def _build(self, num_features: int, like: Tensor, saved: RunState | None) -> Learner:
        options, task = self.options, self.task
        assert task is not None
        self.tap.shards.release()
        head = None if self.head == FUNCTION else self.model.get_submodule(self.head)
        head = head if options.overrides.features is None and is_plain_head(head, task) else None
        with seeded(self.stream.seed), no_autocast(like.device):
            recipe = Recipe.resolve(options.losses, options.prior, options.reweight, task, saved and saved["recipe"])
            borrow(options.losses or (), self.model)
            self.learner = Learner(
                recipe, num_features, task, stored(head), like, unknown_classes=options.unknown_classes
            )
        parameters = [parameter for parameter in self.learner.parameters() if parameter.requires_grad]
        self.optimizer = LossOptimizer(parameters, options.optimizer) if parameters else None
        return self.learner


def _as_scalar(loss: Tensor) -> Tensor:
    value = plain(loss.detach()).float()
    return value.mean() if value.ndim else value
