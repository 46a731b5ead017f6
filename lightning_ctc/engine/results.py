"""What a callback knows between and during fits: the live run, or the state of the last."""

from typing import Any

from torch import Tensor

from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.engine.checkpoint import Findings, RunState, UnknownState, on_cpu
from lightning_ctc.engine.fit import Fit
from lightning_ctc.engine.run import Run
from lightning_ctc.priors.running import Priors
from lightning_ctc.tasks import restore_task


class Results:
    """Reads the live fit while there is one, and ``saved`` otherwise."""

    def __init__(self) -> None:
        self.fit: Fit | None = None
        self.saved: RunState | None = None

    def state(self) -> RunState | None:
        live = None if self.fit is None else self.fit.state_dict()
        return self.saved if live is None else on_cpu(live)

    def close(self, *, failed: bool = False) -> None:
        """Keep what the fit ended with, and let go of the model and the Trainer."""
        try:
            self.saved = self.state()
        except (RuntimeError, ValueError, FloatingPointError):
            # After a failure the device may be unreadable, and this must not hide the exception that is on its way.
            if not failed:
                raise
        fit, self.fit = self.fit, None
        if fit is not None:
            fit.close(failed=failed)

    def priors(self) -> Priors | None:
        if self.fit is not None and self.fit.run.learner is not None:
            return self.fit.run.pilot.priors(self.fit.run.learner)
        return None if self.saved is None else Priors(**self.saved["priors"])

    def diagnosis(self) -> Diagnosis | None:
        if self.fit is not None:
            return self.fit.run.pilot.diagnosis
        return None if self.saved is None or self.saved["diagnosis"] is None else Diagnosis(**self.saved["diagnosis"])

    def findings(self) -> Findings:
        return self._run.pilot.findings if self._run else {} if self.saved is None else self.saved["findings"]

    def unknown(self) -> UnknownState | None:
        ending = self._run.pilot.ending if self._run else self.saved and self.saved["ending"]
        return ending["unknown"] if ending else None

    def pictures(self) -> list[tuple[Tensor, Tensor]]:
        return self._run.pictures if self._run else [] if self.saved is None else self.saved["pictures"]

    def config(self) -> dict[str, Any]:
        state = self.saved if self.fit is None else self.fit.state_dict()
        assert state is not None
        recipe = state["recipe"]
        known = None if recipe["known_prior"] is None else "known"
        return {
            "losses": recipe["losses"],
            "prior": recipe["estimator"]["name"] if recipe["estimator"] else known,
            "reweight": recipe["reweight"],
            "task": state["task"]["kind"],
            "batch_norm": state["batch_norm"],
            "head": state["head"],
            "num_features": state["num_features"],
            "labelled_target": state["labelled_position"] is not None,
            "unknown_classes": "unknown.source" in state["objective"],
        }

    def adjust_logits(self, logits: Tensor) -> Tensor:
        priors, run, saved = self.priors(), self._run, self.saved
        if run is not None and run.learner is not None:
            task, reweight, ending = run.task, run.learner.recipe.reweight, run.pilot.ending
        elif saved is not None:
            task, reweight, ending = restore_task(saved["task"]), saved["recipe"]["reweight"], saved["ending"]
        if priors is None or priors.target is None or task is None or not task.has_logits:
            raise RuntimeError("There is no class prior to adjust to: fit a classifier first, and not with prior=None.")
        if reweight or (ending is not None and ending["bias"] is not None):
            return logits
        return task.adjusted(logits, priors.source, priors.target)

    @property
    def _run(self) -> Run | None:
        return None if self.fit is None or self.fit.run.learner is None else self.fit.run
