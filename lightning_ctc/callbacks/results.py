"""What a callback knows between and during fits: the live run, or the state of the last."""

from typing import Any

from torch import Tensor

from lightning_ctc.callbacks.fit import Fit
from lightning_ctc.correction.prior import PriorCorrection
from lightning_ctc.correction.value import Correction
from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.engine.checkpoint import RunState, as_only_target, correction_in, diagnosis_in, on_cpu
from lightning_ctc.functional._tensors import normalize
from lightning_ctc.priors.running import Priors
from lightning_ctc.reporting.summary import Facts
from lightning_ctc.tasks import restore_task


class Results:
    """Reads the live fit while there is one, and ``saved`` otherwise."""

    def __init__(self) -> None:
        self.fit: Fit | None = None
        self.saved: RunState | None = None

    def state(self) -> RunState | None:
        live = None if self.fit is None else self.fit.state_dict()
        return self.saved if live is None else live

    def close(self, *, failed: bool = False) -> None:
        """Keep what the fit ended with, and let go of the model and the Trainer."""
        try:
            self.saved = on_cpu(self.state())
        except (RuntimeError, ValueError, FloatingPointError):
            # After a failure the device may be unreadable, and this must not hide the exception that is on its way.
            if not failed:
                raise
        fit, self.fit = self.fit, None
        if fit is not None:
            fit.close()

    def priors(self) -> Priors | None:
        if self.fit is not None and self.fit.run.learner is not None:
            return self.fit.saver.priors()
        return None if self.saved is None else Priors(**self.saved["priors"])

    def diagnosis(self) -> Diagnosis | None:
        if self.fit is not None:
            return self.fit.saver.diagnosis()
        return None if self.saved is None else diagnosis_in(self.saved)

    def correction(self) -> Correction | None:
        """The one that is in the model."""
        return None if (state := self.state()) is None else correction_in(state)

    def prior_correction(self) -> PriorCorrection | None:
        """While the model trains, that of the latest save."""
        state, latest = self.state(), self.fit and self.fit.saver.shipping.latest
        found = latest.correction if latest else self.correction()
        if state is None or found is None or state.get("targets") or not restore_task(state["task"]).has_logits:
            return None
        priors, diagnosis = Priors(**state["priors"]), latest.diagnosis if latest else diagnosis_in(state)
        if found.estimate.prior is not None:
            priors = priors._replace(target=found.estimate.prior, interval=found.estimate.interval)
        target = priors.source if priors.target is None else priors.target
        return PriorCorrection(priors.source, target, priors.interval, diagnosis=diagnosis, _fitted=found)

    def targets(self) -> dict[str, "Results"]:
        """With several, each one's own results."""
        state: Any = self.state() or {}
        each = {}
        for name in state.get("targets", {}):
            each[name] = Results()
            each[name].saved = as_only_target(state, name)
        return each

    def facts(self) -> Facts:
        state = self.state()
        assert state is not None
        recipe, correction = state["recipe"], correction_in(state)
        known = None if recipe["known_prior"] is None else "known"
        config: dict[str, Any] = {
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
        return Facts(
            config,
            correction,
            has_source=state["has_source"],
            is_finished=state["is_finished"],
            pictures=state["pictures"],
            source_priors={name: normalize(counts) for name, counts in state.get("source_counts", {}).items()},
            edges=state["task"].get("edges"),
        )

    def adjust_logits(self, logits: Tensor) -> Tensor:
        state = self.state()
        if state is not None and state.get("targets"):
            raise RuntimeError("Each of several targets has its own prior. Use `for_target(name).adjust_logits`.")
        priors, task = (None, None) if state is None else (Priors(**state["priors"]), restore_task(state["task"]))
        if state is None or priors is None or priors.target is None or task is None or not task.has_logits:
            raise RuntimeError("There is no class prior to adjust to: fit a classifier first, and not with prior=None.")
        correction, recipe = correction_in(state) or Correction(), state["recipe"]
        is_sharpened = recipe["is_default"] and recipe["losses"] and task.has_one_class
        offsets = correction.estimate.offsets
        if correction.shifts and correction.obstacle and correction.pool and offsets is not None:
            # The weights have the offsets from before any label.
            return correction.estimate.factor * task.adjusted(logits, offsets - correction.pool["offsets"])
        if correction.shifts or (offsets is None and (recipe["reweight"] or is_sharpened)):
            return logits
        offsets = task.bayes_offsets(priors.source, priors.target) if offsets is None else offsets
        return correction.estimate.factor * task.adjusted(logits, offsets)
