"""Diagnoses the shift at the start of a run, and at its end estimates the prior and corrects the head."""

import dataclasses
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor

from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.distributed import gather_objects
from lightning_ctc.domain import Domain
from lightning_ctc.engine import rules
from lightning_ctc.engine.bias import head_bias, move_logits
from lightning_ctc.engine.checkpoint import EndingState
from lightning_ctc.engine.learner import Learner
from lightning_ctc.engine.looks import Looks
from lightning_ctc.functional._final_prior import (
    bayes_offsets,
    calibration,
    calibration_slack,
    centring_offsets,
    likeliest_prior,
    share_bounds,
    within_spread,
)
from lightning_ctc.functional._tensors import normalize
from lightning_ctc.priors.running import Priors
from lightning_ctc.tap.tap import Tap
from lightning_ctc.tasks.base import Task

#: A diagnosis reads this many rows of each domain for each class, within these limits.
ROWS_A_CLASS, FEWEST_ROWS, MOST_ROWS = 8, 512, 2048
#: The final estimate reads at most this many, and no more than training did unless that is under `MOST_ROWS`.
FINAL_TARGET_ROWS, FINAL_SOURCE_ROWS = 16_384, 4096
#: Where the inputs differ, each round of EM goes this part of the way back to the source's prior.
DOUBT = 0.1
#: A source that can be read only once is diagnosed by this share of the run, however few rows it has given.
LONGEST_WAIT = 0.05


class Pilot:
    """Every rank calls its methods at the same steps, and gets the same answers.

    Attributes:
        ending: The final estimate and the bias before its correction; ``None`` while training.
    """

    def __init__(self, tap: Tap, looks: Looks) -> None:
        self._tap, self._looks = tap, looks
        self.diagnosis: Diagnosis | None = None
        self.ending: EndingState | None = None
        self._mixes: bool | None = None

    def decide(self, learner: Learner, task: Task, progress: float, mixed: bool) -> bool:
        """Make any decision that is due, and say whether one was made."""
        if not learner.recipe.diagnoses:
            return False
        if self._mixes is None:
            self._mixes = mixed and self._mixes_in_eval_mode()
        if self.diagnosis is None and (
            self._looks.has_enough_source or progress >= LONGEST_WAIT or not task.has_logits
        ):
            found = self._first_look(task)
            found = found if learner.recipe.is_default else rules.only_watching(found)
            if learner.recipe.reweight or learner.objective().prior() is None:
                found = rules.without_correction(found, "reweight=True" if learner.recipe.reweight else "prior=None")
        elif self.diagnosis is not None and self.diagnosis.action == "wait" and progress >= rules.SECOND_LOOK:
            found = rules.second_look(self.diagnosis, self._looks.target(self._tap.surveyor, task, _rows_for(task)))
        else:
            return False
        # Ranks on unlike hardware may round differently.
        self.diagnosis = gather_objects(found)[0]
        rank_zero_info(f"DomainAdaptation: {self.diagnosis.reason}")
        return True

    def priors(self, learner: Learner) -> Priors:
        running = learner.priors()
        if self.ending is not None and self.ending["prior"] is not None:
            return Priors(running.source, self.ending["prior"], None, self.ending["bounds"])
        usual = running.interval()
        if running.target is None or usual is None:
            return running
        # The running estimate's own margins cannot see mistakes that the model is sure of.
        inputs_differ = self.diagnosis is None or self.diagnosis.shift != "balance"
        wide = share_bounds(running.target, self._looks.target_rows, inputs_differ=inputs_differ)
        return running._replace(bounds=torch.stack([usual.minimum(wide)[:, 0], usual.maximum(wide)[:, 1]], 1))

    def finish(self, learner: Learner, task: Task) -> None:
        """Look at the target with the final weights. This may be called again."""
        found, recipe = self.diagnosis, learner.recipe
        if found is None or not task.has_logits or recipe.reweight or not self._tap.can_survey or self._is_finished():
            return
        self.ending = {"prior": None, "bounds": None, "bias": None, "corrected_bias": None}
        given, corrects = learner.priors().target, found.action == "correct"
        if given is None or not (corrects or recipe.reestimates):
            return
        seen = max(MOST_ROWS, int(learner.running.class_rows.sum()))
        target = self._looks.target(self._tap.surveyor, task, min(seen, FINAL_TARGET_ROWS), features=False)
        if target is None or target.logits is None:
            return
        logits, inputs_differ = target.logits, found.shift != "balance"
        source_rows = min(self._looks.source_rows, float(learner.running.class_rows.sum()))
        source_prior = normalize(learner.running.source_prior.float().cpu() * source_rows + 0.5)
        estimates = recipe.reestimates and not self._mixes

        if learner.recipe.losses:
            # The adapted model has taken on the target's balance already.
            factor, prior, offsets = 1.0, logits.softmax(1).mean(0), torch.zeros_like(source_prior)
        else:
            factor, offsets = self._calibration(task, source_prior, min(seen, FINAL_SOURCE_ROWS), inputs_differ)
            logits = factor * logits
            shares = (logits + offsets).softmax(1)
            prior = likeliest_prior(shares, source_prior, DOUBT * inputs_differ) if estimates else given.float()
            move = bayes_offsets(prior, source_prior)
            offsets = offsets + (within_spread(move, logits) if inputs_differ else move)
        if estimates:
            slack = calibration_slack((logits + offsets).softmax(1), max(1.0, source_rows))
            bounds = share_bounds(prior, len(logits), inputs_differ=inputs_differ, slack=slack)
            self.ending |= {"prior": prior, "bounds": bounds}
        if corrects:
            self._correct(offsets / factor, self.ending)

    def go_on(self, head: str) -> None:
        """Training continues from the bias that it had reached."""
        ending, self.ending = self.ending, None
        bias = head_bias(self._tap.model, head)
        if ending is not None and ending["bias"] is not None and bias is not None and _holds(bias, ending):
            bias.data.copy_(ending["bias"])

    def _first_look(self, task: Task) -> Diagnosis:
        if not task.has_logits:
            return rules.for_regression()
        if self._mixes:
            return rules.unmeasured("the step mixes its rows even in eval mode")
        source = self._looks.source(self._tap.surveyor, task, _rows_for(task))
        target = self._looks.target(self._tap.surveyor, task, _rows_for(task))
        if source is None or target is None:
            return rules.unmeasured("the step gave no finite, labelled rows outside training")
        return rules.first_look(source, target, has_batch_norm=any(x.training for x in self._tap.statistics.layers))

    def _mixes_in_eval_mode(self) -> bool:
        """Labels that the step softens may be mixup's, or merely smoothed. Only mixup is random."""
        surveyor = self._tap.surveyor
        first, *others = (surveyor.source(surveyor.example, seed) for seed in range(3))
        return not all(gather_objects(all(_are_alike(first, other) for other in others)))

    def _calibration(self, task: Task, source_prior: Tensor, rows: int, inputs_differ: bool) -> tuple[float, Tensor]:
        source = None if self._mixes else self._looks.source(self._tap.surveyor, task, rows, features=False)
        if source is None or source.logits is None or source.labels is None:
            return 1.0, torch.zeros_like(source_prior)
        if inputs_differ:
            # How sure the model should be on the source says little of the target, and `DOUBT` holds EM back.
            return 1.0, centring_offsets(source.logits, source.labels, source_prior)
        return calibration(source.logits, source.labels, source_prior)

    def _correct(self, offsets: Tensor, ending: EndingState) -> None:
        surveyor = self._tap.surveyor
        bias = head_bias(self._tap.model, surveyor.plan.head)
        before = None if bias is None else bias.detach().to("cpu", copy=True)
        if bias is not None and move_logits(bias, offsets, surveyor):
            ending["bias"], ending["corrected_bias"] = before, bias.detach().to("cpu", copy=True)
            return
        assert self.diagnosis is not None
        if _UNCORRECTED not in self.diagnosis.reason:
            rank_zero_warn(_UNCORRECTED)
            self.diagnosis = dataclasses.replace(self.diagnosis, reason=f"{self.diagnosis.reason} {_UNCORRECTED}")

    def _is_finished(self) -> bool:
        """Another callback may have put other weights in since, as weight averaging does."""
        if self.ending is None or self.ending["corrected_bias"] is None:
            return self.ending is not None
        return _holds(head_bias(self._tap.model, self._tap.surveyor.plan.head), self.ending)


_UNCORRECTED = (
    "The head has no bias that can carry the correction for the target's class balance, so the model is as it would be"
    " without adaptation. Pass its logits through the callback's `adjust_logits`."
)


def _are_alike(first: Domain | None, second: Domain | None) -> bool:
    if first is None or second is None or first.features.shape != second.features.shape:
        return False
    return first.features.allclose(second.features, rtol=1e-2, atol=1e-3)


def _holds(bias: Any, ending: EndingState) -> bool:
    corrected = ending["corrected_bias"]
    return corrected is not None and bias.detach().cpu().equal(corrected.to(bias.dtype))


def _rows_for(task: Task) -> int:
    return min(max(ROWS_A_CLASS * task.num_classes, FEWEST_ROWS), MOST_ROWS)
