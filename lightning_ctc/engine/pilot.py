"""Makes the default recipe's decisions: at the start of a run, at its checks, and at its end."""

import dataclasses
from functools import partial

import torch
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn

from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.distributed import gather_objects
from lightning_ctc.engine import rules
from lightning_ctc.engine.checkpoint import EndingState, Findings
from lightning_ctc.engine.class_ending import SOURCE_ROWS, ClassEnding
from lightning_ctc.engine.edits import Edits, Weights, no_ending
from lightning_ctc.engine.learner import Learner
from lightning_ctc.engine.looks import Looks
from lightning_ctc.engine.options import Options
from lightning_ctc.engine.share_ending import ShareEnding
from lightning_ctc.functional._final_prior import share_bounds
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.priors.running import Priors
from lightning_ctc.tap.tap import Tap
from lightning_ctc.tasks.base import Seen, Task

#: A diagnosis reads this many rows of each domain for each class, within these limits.
ROWS_A_CLASS, FEWEST_ROWS, MOST_ROWS = 8, 512, 2048
#: A source that can be read only once is diagnosed by this share of the run, however few rows it has given.
LONGEST_WAIT = 0.05
#: No run is checked before this many steps.
FEWEST_CHECKED_STEPS = 50
#: Without the source's rows, its prior counts for this many rows a class.
ASSUMED_ROWS = 100


class Pilot:
    """Every rank calls its methods at the same steps, and gets the same answers.

    Attributes:
        ending: The final estimate, and the model before its correction; ``None`` while training.
    """

    def __init__(self, options: Options, tap: Tap, looks: Looks) -> None:
        self._options, self._tap, self._looks = options, tap, looks
        self.diagnosis: Diagnosis | None = None
        self.findings: Findings = {} if self._has_source else {"has_source": False}
        self.ending: EndingState | None = None
        self._mixes: bool | None = None
        # The model before it was adapted. It stays on the host, and out of checkpoints, which it would double.
        self._first: Weights | None = None
        self._goes_back = False

    def decide(self, learner: Learner, task: Task, progress: float, mixed: bool) -> None:
        """Make any decision that is due, and act on it."""
        if not learner.recipe.diagnoses:
            return
        if self._mixes is None:
            self._mixes = mixed and task.has_one_class and self._mixes_in_eval_mode()
        found, findings = self.diagnosis, self.findings
        if found is None:
            if not (self._looks.has_enough_source or progress >= LONGEST_WAIT or not task.has_one_class):
                return
            found, findings = self._first_look(learner, task, mixed)
            if task.has_one_class:
                found = found if learner.recipe.is_default else rules.only_watching(found)
                if learner.recipe.reweight or learner.prior() is None:
                    found = rules.without_correction(
                        found, "reweight=True" if learner.recipe.reweight else "prior=None"
                    )
        elif found.action == "wait" and task.has_one_class and progress >= rules.SECOND_LOOK:
            found = rules.second_look(found, self._looks.target(task, _rows_for(task)))
        elif found.action in ("sharpen", "refine") and progress >= (*rules.CHECKS, 2)[findings.get("checks", -1)]:
            # A model that has made few steps is no better than chance yet, and has not gone wrong.
            is_early = int(learner.running.batches) < FEWEST_CHECKED_STEPS
            target = (
                None if is_early else self._looks.target(task, _rows_for(task), inputs="checks_by_view" in findings)
            )
            source = partial(self._looks.source, task, _rows_for(task), inputs="checks_by_view" in findings)
            found = (
                found
                if target is None
                else rules.check(found, findings, target, source if self._has_source else lambda: None)
            )
            findings = findings | {"checks": findings["checks"] + 1}
        elif task.multilabel and learner.recipe.losses and "checks" not in findings and progress >= rules.CHECKS[0]:
            # Entropy would blur the shape by which a change of balance alone is measured.
            if gather_objects(self._share_ending(learner, task, Edits(self._tap, "", no_ending())).is_balance())[0]:
                learner.drop_losses()
                self._tap.stop_training_on_target(chooses_policy=False)
            findings = findings | {"checks": 1}
        else:
            return
        # Ranks on unlike hardware may round differently.
        earlier, (self.diagnosis, self.findings) = self.diagnosis, gather_objects((found, findings))[0]
        if self.diagnosis != earlier:
            self._act(learner, task)
        if self.findings.get("checks", 0) >= rules.CHECKS_THAT_GO_BACK and not self._goes_back:
            self._first = None

    def end_step(self) -> None:
        """After the optimizer's step, which would otherwise apply this step's gradients to other weights."""
        if self._goes_back and self._first is not None:
            self._first.put_back()
            self._first, self._goes_back = None, False

    def priors(self, learner: Learner) -> Priors:
        running = learner.priors()
        if self.ending is not None and self.ending["prior"] is not None:
            return running._replace(target=self.ending["prior"], margin=None, bounds=self.ending["bounds"])
        usual = running.interval()
        if running.target is None or usual is None:
            return running
        # The running estimate's own margins cannot see mistakes that the model is sure of.
        inputs_differ = self.diagnosis is None or self.diagnosis.shift != "balance"
        wide = share_bounds(running.target, self._looks.target_rows, inputs_differ=inputs_differ)
        return running._replace(bounds=torch.stack([usual.minimum(wide)[:, 0], usual.maximum(wide)[:, 1]], 1))

    def finish(self, learner: Learner, task: Task, head: str) -> None:
        """Look at the target with the final weights. This may be called again."""
        if not task.has_logits or not self._tap.can_survey or (self.diagnosis is None and learner.unknown is None):
            return
        # Another callback may have put other weights in since, as weight averaging does.
        if self.ending is not None and Edits(self._tap, head, self.ending).are_in_place():
            return
        self.go_on(head)
        edits, found = Edits(self._tap, head, no_ending()), self.diagnosis
        if task.has_one_class:
            trouble = ClassEnding(self._looks, edits, learner, task, found, self.findings, bool(self._mixes)).finish()
        else:
            final, trouble = self._share_ending(learner, task, edits).finish()
            if final is not None:
                found = final
                rank_zero_info(f"DomainAdaptation: {final.reason}")
        if trouble is not None and (found is None or trouble not in found.reason):
            rank_zero_warn(trouble)
            found = found and dataclasses.replace(found, reason=f"{found.reason} {trouble}")
        self.ending, self.diagnosis = edits.ending, found

    def go_on(self, head: str) -> None:
        """Training continues from the model that it had reached."""
        ending, self.ending = self.ending, None
        if ending is not None:
            Edits(self._tap, head, ending).undo()

    @property
    def _has_source(self) -> bool:
        return self._options.trained is None or self._options.trained.has_source

    @property
    def _has_labels(self) -> bool:
        return self._options.labelled_target is not None

    def _share_ending(self, learner: Learner, task: Task, edits: Edits) -> ShareEnding:
        may_normalize = self._options.batch_norm == "auto" or not self._has_source
        return ShareEnding(self._looks, edits, learner, task, may_normalize, self._has_source)

    def _first_look(self, learner: Learner, task: Task, mixed: bool) -> tuple[Diagnosis, Findings]:
        trained, layers = self._options.trained, self._tap.statistics.layers
        if not task.has_logits:
            return rules.for_regression(), {}
        if trained is not None:
            self._count_source(learner, task)
        if not task.has_one_class:
            return rules.before_shares(), self.findings
        if self._mixes:
            return rules.unmeasured("the step mixes its rows even in eval mode"), {}
        # A step that mixes its rows in training leaves their raw inputs behind.
        inputs = learner.recipe.is_default and self._has_source and not mixed
        target = self._looks.target(task, _rows_for(task), inputs=inputs)
        if trained is not None and not trained.has_source and target is not None:
            return rules.look_without_source(target, trained.moments_left, has_batch_norm=bool(layers))
        source = self._looks.source(task, _rows_for(task), inputs=inputs)
        if source is None or target is None:
            return rules.unmeasured("the step gave no finite, labelled rows outside training"), self.findings
        has_batch_norm = any(layer.training or trained is not None for layer in layers)
        return rules.first_look(
            source, target, has_batch_norm=has_batch_norm, is_trained=trained is not None, has_labels=self._has_labels
        )

    def _count_source(self, learner: Learner, task: Task) -> None:
        """A trained model may need no more steps, from which to count the source's classes."""
        assert self._options.trained is not None
        if self._has_source:
            found = self._looks.source(task, SOURCE_ROWS, features=False)
            labels = None if found is None else found.labels
        else:
            given = self._options.trained.source_prior
            prior = torch.full((task.num_classes,), 1 / task.num_classes) if given is None else given
            labels = prior.expand(ASSUMED_ROWS * task.num_classes, -1)
        if labels is not None:
            learner.running.count(labels)

    def _act(self, learner: Learner, task: Task) -> None:
        assert self.diagnosis is not None
        action, is_auto = self.diagnosis.action, self._options.batch_norm == "auto"
        losses: list[AdaptationLoss] = []
        if action == "stand back":
            self._goes_back = self._first is not None
            outcome = rules.WENT_BACK if self._goes_back else rules.WENT_ON
            outcome = rules.LEFT_AS_IT_WAS if self._options.stops_without_losses else outcome
            self.diagnosis = dataclasses.replace(self.diagnosis, reason=f"{self.diagnosis.reason} {outcome}")
            rank_zero_warn(f"DomainAdaptation: {self.diagnosis.reason}")
            learner.drop_losses()
            self._tap.stop_training_on_target(chooses_policy=is_auto)
            return
        rank_zero_info(f"DomainAdaptation: {self.diagnosis.reason}")
        if task.has_one_class or not task.has_logits:
            view_width = self.findings["view"][1].shape[1] if "view" in self.findings else 0
            losses = rules.losses_for(action, self._looks.target_rows, view_width, has_labels=self._has_labels)
        elif learner.recipe.is_default:
            losses, is_auto = rules.losses_for_shares(task), False
        if losses:
            learner.add_losses(losses)
            self._first = Weights(self._tap.model) if "checks" in self.findings else None
            self._tap.start_training_on_target(chooses_policy=is_auto, joins=learner.unknown is not None)

    def _mixes_in_eval_mode(self) -> bool:
        """Labels that the step softens may be mixup's, or merely smoothed. Only mixup is random."""
        surveyor = self._tap.surveyor
        first, *others = (surveyor.source(surveyor.example, seed) for seed in range(3))
        return not all(gather_objects(all(_are_alike(first, other) for other in others)))


def _are_alike(first: Seen | None, second: Seen | None) -> bool:
    if first is None or second is None or first.features.shape != second.features.shape:
        return False
    return first.features.allclose(second.features, rtol=1e-2, atol=1e-3)


def _rows_for(task: Task) -> int:
    return min(max(ROWS_A_CLASS * task.num_classes, FEWEST_ROWS), MOST_ROWS)
