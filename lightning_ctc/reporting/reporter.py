"""Keeps a run's history, and decides what goes to the loggers and when."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from lightning_utilities.core.rank_zero import rank_zero_warn

from lightning_ctc._files import replacing
from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.engine.checkpoint import FORMAT, MonitorState, on_cpu
from lightning_ctc.engine.run import Step
from lightning_ctc.functional._predictions import entropy, information, neighborhood_density
from lightning_ctc.priors.running import Priors
from lightning_ctc.reporting.history import History
from lightning_ctc.reporting.html import render_report
from lightning_ctc.reporting.summary import Facts, Summary
from lightning_ctc.reporting.tracking import log_config, log_figures

PREFIX = "adapt/"
#: Each class's share is logged as a scalar up to this many classes.
MOST_LOGGED_SHARES = 32
#: Unless something monitors them, the scores skip epochs until about this many batches have passed.
SCORE_PERIOD = 100
_SCORES = {f"{PREFIX}information", f"{PREFIX}density"}


class Subject(Protocol):
    """What is reported on."""

    def priors(self) -> Priors | None: ...

    def diagnosis(self) -> Diagnosis | None: ...

    def facts(self) -> Facts: ...

    def targets(self) -> Mapping[str, "Subject"]: ...


class Reporter:
    def __init__(self, subject: Subject, class_names: Sequence[str] | None) -> None:
        if isinstance(class_names, str):
            raise TypeError(f"`class_names` must be a list of names, but got the string {class_names!r}.")
        self._subject, self._history = subject, History()
        self._given_names = None if class_names is None else [str(name) for name in class_names]
        self._is_watched = False
        self.load_state_dict(None)

    def begin_training(self, trainer: Any) -> None:
        self._is_watched = bool(_watchers(trainer))

    def record(self, trainer: Any, model: Any, step: Step) -> None:
        if self._history.batches == 0:
            names = getattr(getattr(trainer.train_dataloader, "dataset", None), "classes", None)
            self._class_names = [str(name) for name in names] if isinstance(names, list | tuple) else None
            self._class_names = self._given_names or self._class_names
            if self._given_names is not None:
                self._check_names(self._given_names)
            self.log_config(trainer)
        self._history.add(done := trainer.global_step, step.terms, step.prior, step.source, step.target)
        self._is_multilabel, watchers = step.multilabel, _watchers(trainer) if self._is_watched else []
        is_due = trainer.is_last_batch or self._history.batches == 1 or done == trainer.max_steps
        if not (is_due or watchers or (trainer.loggers and trainer._logger_connector.should_update_logs)):
            return
        values = {PREFIX + name: term for name, term in step.terms.items()}
        if not (trainer.loggers or watchers):
            # Lightning's `log` takes as long as a small model's step, and slows the steps after it too.
            trainer.callback_metrics.update(values)
            return
        if step.prior is not None and len(step.prior) <= MOST_LOGGED_SHARES:
            values |= {f"{PREFIX}prior/{index}": share for index, share in enumerate(step.prior)}
        if any(watcher.monitor in _SCORES and _reads_between_epochs(watcher) for watcher in watchers):
            values |= self._scores(model)
        model.log_dict(values, on_step=True, on_epoch=False, batch_size=1)

    def begin_epoch(self, trainer: Any) -> None:
        """Lightning keeps a key's last value for ever, and a checkpoint would be ranked by it."""
        metrics = trainer.callback_metrics
        for key in [key for key in metrics if key.startswith(PREFIX)]:
            del metrics[key]

    def end_epoch(self, trainer: Any, model: Any) -> None:
        # An epoch can be a few steps, which would cost less than its scores.
        period = math.ceil(SCORE_PERIOD / min(trainer.num_training_batches, SCORE_PERIOD))
        is_last = trainer.current_epoch + 1 == trainer.max_epochs or trainer.global_step == trainer.max_steps
        if self._is_watched or is_last or (trainer.loggers and trainer.current_epoch % period == 0):
            self.log_scores(model)

    def log_scores(self, model: Any) -> None:
        model.log_dict(self._scores(model), sync_dist=True)

    def end_training(self, trainer: Any) -> None:
        if self._history.batches and trainer.is_global_zero:
            summary = self.summary(None)
            for message in () if trainer.fast_dev_run else summary.warnings():
                rank_zero_warn(message)
            log_figures(trainer.loggers, summary, trainer.global_step)

    def summary(self, class_names: Sequence[str] | None) -> Summary:
        priors = self._subject.priors()
        if not self._history.batches:
            raise RuntimeError("There is nothing to report yet: fit first, or load a checkpoint's state.")
        count = self._check_names(class_names)
        facts = self._subject.facts()
        names = class_names or self._given_names or self._class_names or facts.bin_names()
        names = [str(name) for name in (names if len(names) == count else range(count))]
        history = History(self.state_dict()["history"])
        each = {
            name: Summary(names, x.priors(), history, x.diagnosis(), x.facts())
            for name, x in self._subject.targets().items()
        }
        return Summary(names, priors, history, self._subject.diagnosis(), facts, each)

    def write_report(self, path: str | os.PathLike[str], class_names: Sequence[str] | None) -> None:
        page = render_report(self.summary(class_names))
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path)) as temporary:
            temporary.write_text(page, encoding="utf-8")

    def state_dict(self) -> MonitorState:
        return {"format": FORMAT, "history": on_cpu(self._history.state_dict()), "class_names": self._class_names}

    def load_state_dict(self, state: MonitorState | None) -> None:
        """``None`` starts afresh."""
        self._logged: list[Diagnosis | None] = []
        self._is_multilabel = False
        self._history = History(None if state is None else state["history"])
        self._class_names = None if state is None else state["class_names"]

    def log_config(self, trainer: Any) -> None:
        """The settings and the diagnosis, unless the loggers have those already."""
        found = self._subject.diagnosis()
        if self._logged != [found] and trainer.is_global_zero and trainer.loggers:
            each = [{"name": name, **_shown(own.diagnosis())} for name, own in self._subject.targets().items()]
            shown = ({"diagnosis": _shown(found)} if found else {}) | ({"targets": each} if each else {})
            log_config(trainer.loggers, self._subject.facts().config | shown)
        self._logged = [found]

    def _check_names(self, names: Sequence[str] | None) -> int:
        """Gives the number of classes."""
        count = 0 if (priors := self._subject.priors()) is None else len(priors.source)
        if names is not None and len(names) != count:
            raise ValueError(f"`class_names` must name all {count} classes, but has {len(names)} names.")
        return count

    def _scores(self, model: Any) -> dict[str, Any]:
        logits = self._history.target_logits()
        if logits is None or len(logits) < 2 or self._is_multilabel:
            return {}
        scores = {
            "information": information(logits.softmax(1).mean(0), entropy(logits).mean()),
            "density": neighborhood_density(logits),
        }
        return {PREFIX + name: score.to(model.device) for name, score in scores.items()}


def monitors_scores(trainer: Any) -> bool:
    """Whether a callback or a scheduler goes by a score of the target's predictions."""
    return any(watcher.monitor in _SCORES for watcher in _watchers(trainer))


def _shown(found: Diagnosis | None) -> dict[str, Any]:
    return {name: getattr(found, name) for name in ("shift", "action", "reason", "residual") if found}


def _watchers(trainer: Any) -> list[Any]:
    """The callbacks and schedulers that monitor one of our keys."""
    everything = (*trainer.callbacks, *trainer.lr_scheduler_configs)
    return [watcher for watcher in everything if str(getattr(watcher, "monitor", "")).startswith(PREFIX)]


def _reads_between_epochs(watcher: Any) -> bool:
    options = vars(watcher)
    by_steps = options.get("_every_n_train_steps") or options.get("_train_time_interval")
    return bool(by_steps) or options.get("interval") == "step"
