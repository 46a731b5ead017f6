"""Reads the domains when the policy needs evidence, and holds the plan that it makes."""

import dataclasses
from functools import partial
from typing import NamedTuple

from lightning_ctc.capture.outputs import Outputs
from lightning_ctc.capture.reader import Reader
from lightning_ctc.capture.tap import Tap
from lightning_ctc.correction.dense import balance_alone
from lightning_ctc.correction.fitting import corrected
from lightning_ctc.correction.statistics import target_statistics
from lightning_ctc.correction.value import Correction
from lightning_ctc.data.targets import Targets
from lightning_ctc.distributed import gather_objects
from lightning_ctc.engine.options import Options
from lightning_ctc.policy.diagnosis import (
    Evidence,
    allow_for_augmentation,
    allow_for_order,
    allow_for_rare_classes,
    diagnose,
    diagnose_without_source,
    for_regression,
    prediction_disagreement,
)
from lightning_ctc.policy.plan import RULES, Plan, Setting, choose_rule, make_plan
from lightning_ctc.tasks.base import Task


class Findings(NamedTuple):
    """Each target's evidence and rule, by its name, and the plan of the one that needs most."""

    evidence: dict[str, Evidence]
    rules: dict[str, str]
    plan: Plan

    @property
    def adapted(self) -> list[str]:
        """The targets that the plan is for."""
        return [name for name, rule in self.rules.items() if rule == self.plan.rule]

    @property
    def lead(self) -> Evidence:
        return max((self.evidence[name] for name in self.adapted), key=lambda evidence: evidence.distance)


class Planner:
    """Every rank calls it at the same steps, and gets the same plan. ``found`` is ``None`` until then."""

    def __init__(self, options: Options, tap: Tap, reader: Reader, targets: Targets) -> None:
        self._options, self._config, self._tap, self._reader = options, options.config, tap, reader
        self._targets = targets
        self.found: Findings | None = None
        #: Whether the step has mixed its rows in training, as mixup does.
        self.has_mixed = False

    @property
    def plan(self) -> Plan | None:
        return None if self.found is None else self.found.plan

    def reader_of(self, name: str) -> Reader:
        is_sorted = self.found is None or self.found.evidence[name].is_sorted
        return self._reader.aimed_at(self._targets.loaders[name], may_be_sorted=is_sorted)

    def resume(self, evidence: dict[str, Evidence], rules: dict[str, str], task: Task) -> None:
        self.found = self._findings(evidence, rules, self._setting(task, 0))

    def is_due(self, task: Task, progress: float) -> bool:
        if self.plan is None:
            return (
                self._reader.has_enough_source
                or progress >= self._config.diagnosis_delay
                or task.has_positions
                or task.multilabel
            )
        return self.plan.review_at is not None and progress >= self.plan.review_at

    def next_plan(self, task: Task, steps: int) -> Findings:
        """Read the model as it is now. This changes nothing, so the caller may keep the result or not."""
        with self._tap.replay.as_in_training():
            own = {
                name: self._review(self.found.evidence[name], task, reader)
                if self.found
                else self._diagnose(task, reader)
                for name, reader in ((name, self.reader_of(name)) for name in self._targets.loaders)
            }
        # Ranks on unlike hardware may round differently.
        evidence, setting = gather_objects((own, self._setting(task, steps)))[0]
        return self._findings(
            evidence, {name: choose_rule(x, setting, self._config) for name, x in evidence.items()}, setting
        )

    def _findings(self, evidence: dict[str, Evidence], rules: dict[str, str], setting: Setting) -> Findings:
        """One model has one plan, for all the targets whose own plans would change its features."""
        changing = [name for name, rule in rules.items() if RULES[rule][0] != "correct"]
        lead = max(changing or rules, key=lambda name: evidence[name].distance)
        setting = dataclasses.replace(setting, has_one_target=len(changing) <= 1)
        plan = make_plan(rules[lead], evidence[lead], setting, self._config)
        return Findings(evidence, rules | dict.fromkeys(changing, plan.rule), plan)

    def _diagnose(self, task: Task, reader: Reader) -> Evidence:
        trained, rows = self._options.trained, self._config.diagnosed_rows(task.num_classes)
        if task.has_logits and not task.has_one_class:
            return Evidence(basis="pending" if self._options.has_source else "no source")
        if self.has_mixed and reader.step_mixes_rows():
            return Evidence(basis="mixing")
        target = reader.target(task, rows, features=True)
        if trained is not None and not trained.has_source and target is not None:
            evidence = diagnose_without_source(target, trained.moments_left, self._config)
            return self._in_order(self._with_own_statistics(evidence, task, reader), None, target, reader)
        source = reader.source(task, rows, features=True)
        if source is None or target is None:
            return Evidence(basis="no rows")
        evidence = gather_objects(diagnose(source, target, self._config))[0]
        more = partial(reader.source, task, self._config.most_source_rows, features=True)
        evidence = gather_objects(allow_for_rare_classes(evidence, source, more, target, self._config))[0]
        if evidence.shift != "balance":
            views = source, reader.source(task, rows, features=True, view=1)
            validation = partial(reader.validation, task, rows)
            evidence = allow_for_augmentation(evidence, views, validation, target, self._config)
        evidence = evidence if task.has_logits else for_regression(evidence, source, target)
        return self._in_order(evidence, source, target, reader)

    def _with_own_statistics(self, evidence: Evidence, task: Task, reader: Reader) -> Evidence:
        """Through the source's BatchNorm statistics, a far target is all one class, and seems to overlap."""
        model, rows = self._tap.model, self._config.diagnosed_rows(task.num_classes)
        tracking = {x for x in self._tap.statistics.layers if x.training and x.running_mean is not None}
        if evidence.shift != "inputs" or evidence.target_disagreement is None or not tracking:
            return evidence
        norms = {name: layer for name, layer in model.named_modules() if layer in tracking}
        with corrected(model, Correction(statistics=target_statistics(norms, partial(reader.pass_target, task, rows)))):
            target = reader.target(task, rows, features=True)
        own = 1.0 if target is None else prediction_disagreement(target)
        return dataclasses.replace(evidence, target_disagreement=min(evidence.target_disagreement, own))

    def _in_order(self, evidence: Evidence, source: Outputs | None, target: Outputs, reader: Reader) -> Evidence:
        if not reader.is_stream:
            return evidence
        return allow_for_order(evidence, source, target, self._config, is_whole=reader.reaches_end)

    def _review(self, earlier: Evidence, task: Task, reader: Reader) -> Evidence:
        evidence = dataclasses.replace(earlier, is_reviewed=True)
        if task.has_one_class:
            target = reader.target(task, self._config.diagnosed_rows(task.num_classes), features=True)
            disagreement = None if target is None else prediction_disagreement(target)
            return dataclasses.replace(evidence, target_disagreement=disagreement)
        if self._options.has_source:
            rows = self._config.most_target_rows
            source, target = reader.source(task, rows), reader.target(task, rows)
            if source is not None and target is not None and balance_alone(source, target, task) is not None:
                return dataclasses.replace(evidence, basis="logits", shift="balance")
        return evidence

    def _setting(self, task: Task, steps: int) -> Setting:
        options, config = self._options, self._config
        has_norms = any(layer.training or options.trained is not None for layer in self._tap.statistics.layers)
        # As when a resumed run meets another target.
        is_late = self.found is None and steps > 1 + config.diagnosis_delay * config.schedule_steps
        return Setting(
            task=task,
            only_watches=options.only_watches,
            has_losses=bool(options.losses),
            has_prior=options.prior is not None,
            has_labels=options.labelled_target is not None,
            unknown_classes=options.unknown_classes,
            has_source=options.has_source,
            is_trained=options.trained is not None or is_late,
            batch_norm=("vectors" if self._tap.normalizes_vectors else "positions") if has_norms else "none",
            target_rows=sum(self.reader_of(name).target_rows for name in self._targets.loaders),
        )
