"""The end of a run on pixels, tokens or sets of labels: the diagnosis, the prior, BatchNorm and the head's bias."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.distributed import gather_objects
from lightning_ctc.engine import rules
from lightning_ctc.engine.class_ending import NO_BIAS, NO_ROWS
from lightning_ctc.engine.edits import Edits
from lightning_ctc.engine.learner import Learner
from lightning_ctc.engine.looks import Look, Looks
from lightning_ctc.functional._mixture import matching_offsets
from lightning_ctc.functional._shares import Shares, Source, by_balance_alone, under_a_shift
from lightning_ctc.tasks.base import Task

ROWS = 16_384
#: A share that was not measured is still imposed on logits whose shape is this close to the source's.
MOST_MISFIT = 0.1


@dataclass
class ShareEnding:
    """``may_normalize`` says that BatchNorm holds the source's statistics, and that the user did not ask for those."""

    looks: Looks
    edits: Edits
    learner: Learner
    task: Task
    may_normalize: bool
    has_source: bool

    def finish(self) -> tuple[Diagnosis | None, str | None]:
        """Fills in ``edits.ending``. Returns the diagnosis, and what could not be done."""
        recipe, given = self.learner.recipe, self.learner.priors().target
        if not self.has_source:
            return self._without_source()
        source, target = self._source(), self._target()
        if source is None or target is None:
            return None, NO_ROWS
        shares = gather_objects(by_balance_alone(source, self._columns(target.logits)))[0]
        is_balance, is_normalized = shares is not None, False
        if shares is None:
            if is_normalized := self._normalize():
                target = self._target() or target
            shares = gather_objects(under_a_shift(source, self._columns(target.logits)))[0]
        logits = self._columns(target.logits)
        if recipe.reestimates:
            self._report(shares.prior, shares.bounds(source, logits, target.samples))
        known = None if recipe.reestimates or given is None else self._columns(given[None], are_logits=False)[0]
        offsets = self._offsets(logits, shares, known)
        assumed = 0 if known is not None else int((~shares.is_measured).sum())
        found = rules.for_shares(
            assumed / len(shares.prior),
            is_balance=is_balance,
            is_normalized=is_normalized,
            is_moved=bool(offsets.any()),
        )
        if not recipe.is_default:
            self.edits.undo_replacements()
            return rules.only_watching(found), None
        if given is None:
            return rules.without_correction(found, "prior=None"), None
        return found, None if self.edits.move_logits(offsets, self.task) else NO_BIAS

    def is_balance(self) -> bool:
        """Whether the balance alone explains the target, so far."""
        source, target = self._source() if self.has_source else None, self._target()
        return bool(source and target and by_balance_alone(source, self._columns(target.logits)))

    @property
    def _is_sigmoid(self) -> bool:
        return self.task.multilabel or self.task.num_classes == 2

    def _columns(self, values: Tensor, *, are_logits: bool = True) -> Tensor:
        """Two classes as one label."""
        if self.task.multilabel or not self._is_sigmoid:
            return values
        return values[:, 1:] - values[:, :1] if are_logits else values[:, 1:]

    def _source(self) -> Source | None:
        look = self.looks.source(self.task, ROWS, features=False)
        if look is None:
            return None
        return Source(
            self._columns(look.logits), self._columns(look.labels, are_logits=False), look.samples, self._is_sigmoid
        )

    def _target(self) -> Look | None:
        return self.looks.target(self.task, ROWS, features=False)

    def _normalize(self) -> bool:
        return self.may_normalize and self.edits.take_target_statistics(self.looks.target_batches(self.task, ROWS // 4))

    def _report(self, prior: Tensor, bounds: Tensor) -> None:
        if len(prior) == 1:
            prior, bounds = torch.cat([1 - prior, prior]), torch.cat([1 - bounds.flip(1), bounds])
        self.edits.ending["prior"], self.edits.ending["bounds"] = prior, bounds

    def _offsets(self, logits: Tensor, shares: Shares, known: Tensor | None) -> Tensor:
        by_count, prior = self.task.matches_counts, shares.prior if known is None else known.float()
        offsets = matching_offsets(logits, prior, multilabel=self._is_sigmoid, by_count=by_count)
        if known is None and not by_count:
            offsets = offsets * (shares.is_measured | (shares.misfit < MOST_MISFIT))
        return torch.cat([torch.zeros(1), offsets]) if len(offsets) == 1 else offsets

    def _without_source(self) -> tuple[Diagnosis | None, str | None]:
        is_normalized, target = self.learner.recipe.is_default and self._normalize(), self._target()
        if target is None:
            return None, NO_ROWS
        if self.learner.recipe.reestimates:
            logits = self._columns(target.logits)
            prior = (logits.sigmoid() if self._is_sigmoid else logits.softmax(1)).mean(0)
            self._report(prior, torch.tensor([0.0, 1.0]).repeat(len(prior), 1))
        return rules.for_shares_without_source(is_normalized), None
