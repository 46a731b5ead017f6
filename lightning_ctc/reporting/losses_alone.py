"""What ``LossMonitor`` reports on."""

from collections.abc import Mapping
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor

from lightning_ctc.engine.run import Step
from lightning_ctc.losses.base import AdaptationLoss, options_of, take_last_batch
from lightning_ctc.losses.objective import merge_terms
from lightning_ctc.priors.running import Priors, RunningPrior
from lightning_ctc.reporting.summary import Facts


class LossesAlone:
    """The adaptation losses that a model calls in its own step."""

    def __init__(self) -> None:
        self._losses: list[AdaptationLoss] = []

    def find_in(self, model: Any, optimizers: list[Any]) -> None:
        self._losses = [module for module in model.modules() if isinstance(module, AdaptationLoss)]
        if not self._losses:
            raise ValueError(
                f"LossMonitor found no adaptation loss in {type(model).__name__}. Keep one as an attribute, such"
                " as `self.align = CIC()`. DomainAdaptation needs no LossMonitor."
            )
        optimized = {x for optimizer in optimizers for group in optimizer.param_groups for x in group["params"]}
        for loss in self._losses:
            if any(x.requires_grad and x not in optimized for x in loss.parameters()):
                rank_zero_warn(
                    f"No optimizer holds the parameters of {type(loss).__name__}, so they will never train. Add them in"
                    " `configure_optimizers`."
                )

    def last_step(self, outputs: Any) -> Step | None:
        batches = [take_last_batch(loss) for loss in self._losses]
        first = next((batch for batch in batches if batch is not None), None)
        if first is None:
            return None
        terms = merge_terms(loss.terms if batch else {} for loss, batch in zip(self._losses, batches, strict=True))
        if isinstance(outputs, Mapping) and isinstance(outputs.get("loss"), Tensor):
            terms = {"total_loss": outputs["loss"].detach().float().mean()} | terms
        running = self._running()
        return Step(terms, running.estimate if running is not None and running.estimator is not None else None, *first)

    def priors(self) -> Priors | None:
        running = self._running()
        return None if running is None else Priors.read(running, None)

    def diagnosis(self) -> None:
        return None

    def targets(self) -> dict[str, Any]:
        return {}

    def facts(self) -> Facts:
        return Facts({"losses": [{"name": type(loss).__name__, "options": options_of(loss)} for loss in self._losses]})

    def _running(self) -> RunningPrior | None:
        priors = [loss.running for loss in self._losses if loss.running is not None]
        return next((prior for prior in priors if prior.estimator is not None), priors[0] if priors else None)
