"""What both callbacks do to show how adaptation is going."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor

from lightning_ctc.callbacks.both_lightnings import Callback
from lightning_ctc.callbacks.history import History
from lightning_ctc.callbacks.reporting.html import render_report
from lightning_ctc.callbacks.reporting.summary import Priors, Summary
from lightning_ctc.callbacks.reporting.tracking import log_config, log_figures
from lightning_ctc.domain import Domain
from lightning_ctc.functional._predictions import entropy, information, neighborhood_density

FORMAT_VERSION = 1
#: Each class's share is logged as a scalar up to this many classes.
MOST_LOGGED_SHARES = 32
#: Unless something monitors them, the scores skip epochs until about this many batches have passed.
SCORE_PERIOD = 100


class Monitor(Callback):
    """Logs terms and label-free scores, and makes the plots."""

    def __init__(self) -> None:
        self._history = History()
        self._class_names: list[str] | None = None

    def write_report(self, path: str | os.PathLike[str], *, class_names: Sequence[str] | None = None) -> None:
        """Write one self-contained HTML file with the run's plots and warnings. This needs the ``plot`` extra.

        Args:
            path: The file; its folder is created.
            class_names: By default the source dataset's ``classes``, or else the class indices.
        """
        page = render_report(self._summary(class_names))
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(page, encoding="utf-8")

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # An epoch can be a few steps, which would cost less than its scores.
        watchers = (*trainer.callbacks, *trainer.lr_scheduler_configs)
        is_monitored = any(str(getattr(watcher, "monitor", "")).startswith("adapt/") for watcher in watchers)
        if (
            is_monitored
            or trainer.current_epoch % math.ceil(SCORE_PERIOD / min(trainer.num_training_batches, SCORE_PERIOD)) == 0
        ):
            self._log_scores(pl_module)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit":
            self._log_scores(pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._history.batches and trainer.is_global_zero:
            summary = self._summary(None)
            if not trainer.fast_dev_run:
                for message in summary.warnings():
                    rank_zero_warn(message)
            log_figures(trainer.loggers, summary, trainer.global_step)

    def _priors(self) -> Priors | None:
        raise NotImplementedError

    def _config(self) -> dict[str, Any]:
        raise NotImplementedError

    def _record(
        self,
        trainer: Any,
        pl_module: Any,
        terms: dict[str, Tensor],
        prior: Tensor | None,
        source: Domain,
        target: Domain,
    ) -> None:
        is_first = self._history.batches == 0
        if is_first:
            names = getattr(getattr(trainer.train_dataloader, "dataset", None), "classes", None)
            self._class_names = [str(name) for name in names] if isinstance(names, list | tuple) else None
            if trainer.is_global_zero:
                log_config(trainer.loggers, self._config())
        self._history.add(trainer.global_step, terms, prior, source, target)
        # Lightning's `log` is slow, so it is called only when a logger or an epoch-end reader will look.
        if is_first or trainer.is_last_batch or trainer._logger_connector.should_update_logs:
            values = {f"adapt/{name}": term for name, term in terms.items()}
            if prior is not None and len(prior) <= MOST_LOGGED_SHARES and trainer.loggers:
                values |= {f"adapt/prior/{index}": share for index, share in enumerate(prior)}
            pl_module.log_dict(values, on_step=True, on_epoch=False, batch_size=1)

    def _log_scores(self, pl_module: Any) -> None:
        logits = self._history.target_logits()
        if logits is not None and len(logits) > 1:
            scores = {
                "adapt/information": information(logits.softmax(1).mean(0), entropy(logits).mean()),
                "adapt/density": neighborhood_density(logits),
            }
            pl_module.log_dict({name: score.to(pl_module.device) for name, score in scores.items()}, sync_dist=True)

    def _summary(self, class_names: Sequence[str] | None) -> Summary:
        priors = self._priors()
        if not self._history.batches:
            raise RuntimeError("There is nothing to report yet: fit first, or load a checkpoint's state.")
        count = 0 if priors is None else len(priors.source)
        if class_names is not None and len(class_names) != count:
            raise ValueError(f"`class_names` must name all {count} classes, but has {len(class_names)} names.")
        names = class_names or self._class_names or []
        names = [str(name) for name in (names if len(names) == count else range(count))]
        return Summary(names, priors, History(on_cpu(self._history.state_dict())), self._config())

    def _monitor_state(self) -> dict[str, Any]:
        return {"format": FORMAT_VERSION, "history": self._history.state_dict(), "class_names": self._class_names}

    def _load_monitor_state(self, state: dict[str, Any]) -> None:
        if state.get("format") != FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint's {type(self).__name__} state has format {state.get('format')!r}, and this release"
                f" reads format {FORMAT_VERSION}. Upgrade lightning-ctc."
            )
        self._history, self._class_names = History(state["history"]), state["class_names"]


def on_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """A copy that shares no memory with the run, and holds no more than it shows."""
    return apply_to_collection(state, torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))
