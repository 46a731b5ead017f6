"""What a callback knows between and during fits: the live run, or the state of the last."""

from typing import Any

from torch import Tensor

from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.engine.checkpoint import RunState, on_cpu
from lightning_ctc.engine.fit import Fit
from lightning_ctc.priors.correction import PriorCorrection
from lightning_ctc.priors.running import Priors
from lightning_ctc.tasks import TASKS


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

    def config(self) -> dict[str, Any]:
        state = self.state()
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
        }

    def adjust_logits(self, logits: Tensor) -> Tensor:
        priors, state = self.priors(), self.state()
        if state is None or priors is None or priors.target is None or not TASKS[state["task"]["kind"]].has_logits:
            raise RuntimeError("There is no class prior to adjust to: fit a classifier first, and not with prior=None.")
        if state["recipe"]["reweight"] or (state["ending"] is not None and state["ending"]["bias"] is not None):
            return logits
        return PriorCorrection(priors.source, priors.target).adjust_logits(logits)
