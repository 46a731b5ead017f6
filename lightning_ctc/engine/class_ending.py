"""The end of a run with one class a sample: the final estimate of the prior, and the head's correction."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.engine import rules, unknown
from lightning_ctc.engine.checkpoint import Findings
from lightning_ctc.engine.edits import Edits
from lightning_ctc.engine.learner import Learner
from lightning_ctc.engine.looks import Look, Looks
from lightning_ctc.functional._final_prior import (
    bayes_offsets,
    calibration,
    calibration_slack,
    centring_offsets,
    likeliest_prior,
    share_bounds,
    within_spread,
)
from lightning_ctc.functional._probe import agreement, probe_logits, ridge_fit, shift_size
from lightning_ctc.functional._tensors import normalize
from lightning_ctc.functional._two_classes import Verdict, weigh_two_classes, widened
from lightning_ctc.tasks.base import Task

#: The final estimate reads at most this many rows, and no more than training did unless that is under `FEWEST_ROWS`.
TARGET_ROWS, SOURCE_ROWS, FEWEST_ROWS = 16_384, 4096, 2048
#: Where the inputs differ, each round of EM goes this part of the way back to the source's prior, and the logits move
#: by at most this many of their standard deviations: on the model's own logits, and on those of the inputs' probe.
DOUBT, MOST_MOVE, PROBE_DOUBT, PROBE_MOVE = 0.1, 1.0, 0.03, 2.0
#: The bias moves with more caution when the source's prior may be only assumed.
DOUBT_WITHOUT_SOURCE = 0.5
#: The probe is used when its logits correlate this well with the model's.
LEAST_AGREEMENT = 0.75
#: And when the source's neighbour cut is above this: where classes are further apart, the network does better.
LEAST_PROBED_CUT = 0.4
#: Under a shift as large as the distance between two classes, this share of the rows may have crossed unseen.
HIDDEN_SHARE = 0.2
#: The user is warned when a correction that a shift may have misled changes the class of more of the rows than this.
MOST_CHANGED = 0.2

NO_ROWS = (
    "The final model gave no finite logits on the target, so its prior was not estimated again, nor corrected for."
)
NO_BIAS = (
    "The head has no bias that can carry the correction for the target's class balance, so that is not in the model."
    " Pass its logits through the callback's `adjust_logits`."
)
MANY_CHANGED = (
    f"The correction changed the class of over {MOST_CHANGED:.0%} of the target's rows. It rests on an estimate that a"
    " shift of the inputs can mislead, so it may have lost as much accuracy as it could gain. Check it with `compare`"
    " and 50 labels, or pass the prior if you know it."
)


@dataclass
class ClassEnding:
    """``found`` is ``None`` with the user's own losses. ``mixes`` says that the step mixes its rows in eval mode."""

    looks: Looks
    edits: Edits
    learner: Learner
    task: Task
    found: Diagnosis | None
    findings: Findings
    mixes: bool

    def finish(self) -> str | None:
        """Fills in ``edits.ending``. Returns what the user must be warned of, if anything."""
        recipe, given = self.learner.recipe, self.learner.priors().target
        acts = self.found is not None and given is not None and not recipe.reweight
        corrects = acts and self._action == "correct"
        estimates = acts and recipe.reestimates and not self.mixes
        has_unknown = self.learner.unknown is not None
        if not (corrects or estimates or has_unknown):
            return None
        least_overlap = max(rules.MOST_OVERLAP, LEAST_PROBED_CUT / self.task.num_classes)
        probes = (
            corrects and self._inputs_differ and not self.mixes and self.findings.get("overlap", 0.0) > least_overlap
        )
        is_wide = probes or (estimates and self._weighs)
        needs = {"features": is_wide or has_unknown, "inputs": probes}
        target = self.looks.target(self.task, min(self._rows, TARGET_ROWS // (2 if is_wide else 1)), **needs)
        if target is None:
            return NO_ROWS
        needs_source = has_unknown or not (recipe.losses or self.mixes)
        source = self.looks.source(self.task, min(self._rows, SOURCE_ROWS), **needs) if needs_source else None
        known, share = self._known_rows(source, target)

        trouble = None
        if corrects or estimates:
            trouble = self._estimate(source, known, None if estimates else given, corrects=corrects)
        if has_unknown and source is not None:
            if corrects:
                source, target = (
                    look(self.task, unknown.BANK) or old
                    for look, old in ((self.looks.source, source), (self.looks.target, target))
                )
            self.edits.ending["unknown"] = unknown.remember(source, target, share, is_sharpened=self._is_sharpened)
        return trouble

    @property
    def _action(self) -> str | None:
        return None if self.found is None else self.found.action

    @property
    def _is_sharpened(self) -> bool:
        return self._action in ("sharpen", "refine")

    @property
    def _inputs_differ(self) -> bool:
        return self.found is None or self.found.shift != "balance"

    @property
    def _is_adapted(self) -> bool:
        return bool(self.learner.recipe.losses) or self._action == "stand back"

    @property
    def _weighs(self) -> bool:
        """Whether a change of balance is weighed against a move of the scores."""
        has_source = self.findings.get("has_source", True)
        return self.task.num_classes == 2 and self._inputs_differ and has_source and not self._is_adapted

    @property
    def _rows(self) -> int:
        return max(FEWEST_ROWS, int(self.learner.running.class_rows.sum()))

    def _known_rows(self, source: Look | None, target: Look) -> tuple[Look, float]:
        if self.learner.unknown is None or source is None:
            return target, 0.0
        aside = unknown.set_aside(source, target, is_sharpened=self._is_sharpened, inputs_differ=self._inputs_differ)
        return target if aside.all() else target.only(~aside), float(aside.float().mean())

    def _estimate(self, source: Look | None, target: Look, given: Tensor | None, *, corrects: bool) -> str | None:
        """``given`` takes the place of an estimate."""
        running, shifted = self.learner.running, self._inputs_differ
        source_rows = min(self.looks.source_rows, float(running.class_rows.sum()))
        source_prior = normalize(running.source_prior.float().cpu() * source_rows + 0.5)
        offsets, change = torch.zeros_like(source_prior), None
        probe = None if self._is_adapted else self._probe(source, target, source_prior)
        hidden = shifted * HIDDEN_SHARE * self.findings.get("distance", 0.0) / (len(source_prior) - 1) ** 2
        if given is None and (verdict := self._weigh(source, target, probe, source_prior)) is not None:
            self.edits.ending["prior"] = torch.stack([1 - verdict.share, verdict.share])
            self.edits.ending["bounds"] = widened(
                verdict.bounds, source_prior[1], self.findings.get("distance", 0.0), hidden
            )
            if probe is None:
                offsets[1] = -verdict.threshold
            else:
                wanted = verdict.slope * (probe[1].diff() - verdict.threshold) - target.logits.diff()
                change, offsets = ridge_fit(target.features, torch.cat([-wanted, wanted], 1) / 2)
            return self._correct(target, offsets, change, is_doubted=True) if corrects else None
        if self._is_adapted:
            # The adapted model has taken on the target's balance already.
            logits, prior = target.logits, target.logits.softmax(1).mean(0)
        elif probe is not None:
            prior, move = self._move(probe[1], source_prior, given, PROBE_DOUBT, PROBE_MOVE)
            change, offsets = ridge_fit(target.features, probe[1] + move - target.logits)
            logits = target.logits + target.features @ change.T + offsets
        else:
            factor, centring = self._calibration(source, source_prior)
            prior, move = self._move(factor * target.logits + centring, source_prior, given, DOUBT, MOST_MOVE)
            if not self.findings.get("has_source", True):
                move = self._move(target.logits, source_prior, given, DOUBT_WITHOUT_SOURCE, MOST_MOVE)[1]
            logits, offsets = factor * target.logits + centring + move, (centring + move) / factor
        if given is None:
            slack = calibration_slack(logits.softmax(1), max(1.0, source_rows)) + hidden
            self.edits.ending["prior"] = prior
            self.edits.ending["bounds"] = share_bounds(prior, len(logits), inputs_differ=shifted, slack=slack)
        return self._correct(target, offsets, change, is_doubted=shifted and given is None) if corrects else None

    def _correct(self, target: Look, offsets: Tensor, change: Tensor | None, *, is_doubted: bool) -> str | None:
        if not self.edits.move_logits(offsets, self.task):
            return NO_BIAS
        corrected = target.logits + offsets
        if change is not None:
            self.edits.add_to_weight(change)
            corrected += target.features @ change.T
        changed = (corrected.argmax(1) != target.logits.argmax(1)).float().mean()
        return MANY_CHANGED if is_doubted and changed > MOST_CHANGED else None

    def _weigh(
        self, source: Look | None, target: Look, probe: tuple[Tensor, Tensor] | None, source_prior: Tensor
    ) -> Verdict | None:
        if source is None or not self._weighs:
            return None
        labels = source.labels.argmax(1)
        shift = shift_size(source.features, F.one_hot(labels, 2).float(), target.features)
        own, theirs = (logits.diff()[:, 0] for logits in probe or (source.logits, target.logits))
        return weigh_two_classes(own, labels == 1, theirs, target.logits.argmax(1) == 1, source_prior[1], shift)

    def _move(
        self, logits: Tensor, source_prior: Tensor, given: Tensor | None, doubt: float, most: float
    ) -> tuple[Tensor, Tensor]:
        """The prior, and what it asks to add to calibrated logits."""
        shifted = self._inputs_differ
        prior = likeliest_prior(logits.softmax(1), source_prior, doubt * shifted) if given is None else given.float()
        move = bayes_offsets(prior, source_prior)
        return prior, within_spread(move, most * logits) if shifted else move

    def _calibration(self, source: Look | None, source_prior: Tensor) -> tuple[float, Tensor]:
        if source is None or self.mixes:
            return 1.0, torch.zeros_like(source_prior)
        if self._inputs_differ:
            # How sure the model should be on the source says little of the target, and `DOUBT` holds EM back.
            return 1.0, centring_offsets(source.logits, source.labels, source_prior)
        return calibration(source.logits, source.labels, source_prior)

    def _probe(self, source: Look | None, target: Look, source_prior: Tensor) -> tuple[Tensor, Tensor] | None:
        """Both domains' logits. Where classes overlap the network has fitted noise, and is too sure of it."""
        if source is None or not 0 < source.inputs.shape[1] == target.inputs.shape[1]:
            return None
        if len(target.logits) < 2 * target.logits.shape[1] or not self.edits.gives(target.features, target.logits):
            return None
        logits = probe_logits(source.inputs, source.labels, target.inputs, source_prior)
        return logits if agreement(logits[1], target.logits) > LEAST_AGREEMENT else None
