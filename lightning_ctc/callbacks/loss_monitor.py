"""Logging and plots for losses that the user calls in their own step."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_ctc.callbacks.monitor import Monitor, on_cpu
from lightning_ctc.callbacks.reporting.summary import Priors
from lightning_ctc.losses.base import AdaptationLoss


class LossMonitor(Monitor):
    """Gives the adaptation losses inside a LightningModule the logging, plots and report of ``DomainAdaptation``.

    It only reads, so training is the same with and without it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._losses: list[AdaptationLoss] = []

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._losses = [module for module in pl_module.modules() if isinstance(module, AdaptationLoss)]
        if not self._losses:
            raise ValueError(
                f"LossMonitor found no adaptation loss in {type(pl_module).__name__}. Keep one as an attribute, such"
                " as `self.align = CIC()`. DomainAdaptation needs no LossMonitor."
            )

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        called = [(loss, loss._last_batch) for loss in self._losses if loss._last_batch is not None]
        if not called:
            return
        terms = {name: term for loss, _ in called for name, term in loss.terms.items()}
        if isinstance(outputs, Mapping) and isinstance(outputs.get("loss"), Tensor):
            terms = {"total_loss": outputs["loss"].detach().float().mean()} | terms
        running = self._running()
        prior = running.estimate if running is not None and running.estimator is not None else None
        self._record(trainer, pl_module, terms, prior, *called[0][1])
        for loss, _ in called:
            loss._last_batch = None

    def state_dict(self) -> dict[str, Any]:
        return on_cpu(self._monitor_state())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._load_monitor_state(state_dict)

    def _running(self) -> Any:
        priors = [loss.running for loss in self._losses if loss.running is not None]
        return next((prior for prior in priors if prior.estimator is not None), priors[0] if priors else None)

    def _priors(self) -> Priors | None:
        running = self._running()
        return None if running is None else Priors.read(running, None)

    def _config(self) -> dict[str, Any]:
        return {"losses": [{"name": type(loss).__name__, "options": loss._options()} for loss in self._losses]}
