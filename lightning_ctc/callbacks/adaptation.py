"""The callback."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_ctc._checks import check_choice, check_count
from lightning_ctc.callbacks.handoff import Handoff
from lightning_ctc.callbacks.head import check_layer
from lightning_ctc.callbacks.history import History
from lightning_ctc.callbacks.monitor import Monitor, on_cpu
from lightning_ctc.callbacks.normalization import POLICIES
from lightning_ctc.callbacks.optimizer import OptimizerFactory
from lightning_ctc.callbacks.reporting.summary import Priors
from lightning_ctc.callbacks.run import Options, Run
from lightning_ctc.callbacks.stream import as_loader
from lightning_ctc.callbacks.support import check_optimizers, check_setup
from lightning_ctc.callbacks.task import TASKS
from lightning_ctc.callbacks.validation import ValidationTap
from lightning_ctc.functional._labels import as_prior
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.priors.base import PriorEstimator
from lightning_ctc.priors.correction import PriorCorrection
from lightning_ctc.priors.running import ESTIMATORS


class DomainAdaptation(Monitor):
    """Adapts an unchanged LightningModule to unlabelled target data, and estimates that data's class balance.

    Args:
        target: A DataLoader, or a Dataset with ``batch_size``; ``None`` is the datamodule's ``target_dataloader()``.
            Labels in its batches are never used.
        losses: ``None`` is the default recipe, and ``[]`` is none.
        prior: ``"auto"``, ``"mmd"``, ``"bbse"``, ``"rlls"``, ``"mlls"``, an estimator, the known class shares, or
            ``None`` for no prior.
        reweight: Whether the model's own loss is weighted by ``target_prior / source_prior``. ``"auto"`` is no.
        batch_norm: ``"joint"`` (one batch of both domains), ``"target"`` or ``"source"`` (separate batches, with
            running statistics from that domain), or ``"auto"``, which says what it chose.
        task: ``"multiclass"``, ``"binary"``, ``"regression"`` or ``"auto"``.
        head: The name of the final classifier, whose input is the features. By default it is found.
        features: The name of another layer whose output to align, or a callable that pools the head's input.
        forward: ``forward(pl_module, target_batch)`` runs a target batch at least as far as the head.
        labels: ``labels(source_batch)`` returns the labels.
        optimizer: ``optimizer(parameters)`` returns the optimizer of the losses' own parameters, or that and a
            scheduler, which is stepped with it. The default is Adam at 2e-3.
        batch_size: Target rows a step on each rank, when ``target`` is a Dataset.
        seed: For the target's order and the losses' initial parameters. The default derives from torch's seed.
    """

    def __init__(
        self,
        target: DataLoader[Any] | Dataset[Any] | None = None,
        *,
        losses: Sequence[AdaptationLoss] | None = None,
        prior: Sequence[float] | str | PriorEstimator | Tensor | None = "auto",
        reweight: bool | str = "auto",
        batch_norm: str = "auto",
        task: str = "auto",
        head: str | None = None,
        features: str | Callable[[Any], Tensor] | None = None,
        forward: Callable[[Any, Any], Any] | None = None,
        labels: Callable[[Any], Tensor] | None = None,
        optimizer: OptimizerFactory | None = None,
        batch_size: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        check_choice("reweight", reweight, ("auto", True, False))
        check_choice("batch_norm", batch_norm, ("auto", *POLICIES))
        check_choice("task", task, TASKS)
        check_count(batch_size=batch_size)
        if isinstance(prior, str):
            check_choice("prior", prior, ("auto", *ESTIMATORS))
        elif prior is not None and not isinstance(prior, PriorEstimator):
            prior = as_prior(prior)
        if reweight is True and prior is None:
            raise ValueError("`reweight=True` needs a prior, but `prior` is None. Drop one of them.")
        if losses is not None and not (
            isinstance(losses, Sequence | nn.ModuleList) and all(isinstance(loss, AdaptationLoss) for loss in losses)
        ):
            raise TypeError(f"`losses` must be a list of loss instances, such as [CIC(), CDAN()], but got {losses!r}.")
        if head is not None and not isinstance(head, str):
            raise TypeError(f"`head` must be a layer's name, as in `named_modules()`, but got {type(head).__name__}.")
        for name, value in (("forward", forward), ("labels", labels), ("optimizer", optimizer)):
            if value is not None and not callable(value):
                raise TypeError(f"`{name}` must be a callable, but got {value!r}.")
        if isinstance(features, nn.Module) and any(True for _ in features.parameters()):
            raise TypeError("`features` must be a layer's name or a pooling function, but got a layer. Pass its name.")
        self._target = None if target is None else as_loader(target, batch_size)
        self._batch_size = batch_size
        self._options = Options(
            losses, prior, reweight, batch_norm, task, head, features, forward, labels, optimizer, seed
        )
        self._run: Run | None = None
        self._validation: ValidationTap | None = None
        self._saved: dict[str, Any] | None = None
        self._was_loaded = False
        self._handoff = Handoff()

    @property
    def source_prior(self) -> Tensor | None:
        """The class shares of the source rows seen in training, on the CPU; ``None`` before the first step."""
        priors = self._priors()
        return None if priors is None else priors.source.clone()

    @property
    def target_prior(self) -> Tensor | None:
        """Alpha: one share a class, on the CPU; ``None`` with ``prior=None``, or while there is no estimate yet."""
        priors = self._priors()
        prior = self._options.prior if priors is None else priors.target
        return prior.detach().cpu().clone() if isinstance(prior, Tensor) else None

    @property
    def target_prior_interval(self) -> Tensor | None:
        """``(classes, 2)``: a lower and an upper bound for each share; ``None`` unless the prior is estimated."""
        priors = self._priors()
        return None if priors is None else priors.interval()

    def adjust_logits(self, logits: Tensor) -> Tensor:
        """Move logits from the source's class balance to the target's. After ``reweight=True`` they already are."""
        priors = self._priors()
        if priors is None or priors.target is None or self._config()["task"] == "regression":
            raise RuntimeError("There is no class prior to adjust to: fit a classifier first, and not with prior=None.")
        if self._config()["reweight"]:
            return logits
        return PriorCorrection(priors.source, priors.target).adjust_logits(logits)

    @property
    def state_key(self) -> str:
        return "DomainAdaptation"

    def state_dict(self) -> dict[str, Any]:
        if self._run is None or self._run.objective is None:
            return self._stored() or {}
        self._run.check()
        priors = self._priors()
        assert priors is not None
        return on_cpu(self._monitor_state() | self._run.state_dict() | {"priors": priors._asdict()})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:
            self._close()
            self._load_monitor_state(state_dict)
            self._saved, self._was_loaded = state_dict, True

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            check_setup(trainer, pl_module)
            if self._target is None and not hasattr(trainer.datamodule or pl_module, "target_dataloader"):
                raise ValueError(
                    "DomainAdaptation has no target. Pass it a DataLoader, or give the datamodule a"
                    " `target_dataloader()` method."
                )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        check_optimizers(trainer)
        for argument, name in (("head", self._options.head), ("features", self._options.features)):
            if isinstance(name, str):
                check_layer(pl_module, argument, name)
        # State continues from a checkpoint or in a Trainer that goes on; a new Trainer starts afresh.
        if not self._was_loaded and (trainer.global_step == 0 or trainer.ckpt_path is not None):
            self._saved, self._history = None, History()
        self._was_loaded = False

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._run is None:
            loader = self._target
            if loader is None:
                loader = as_loader((trainer.datamodule or pl_module).target_dataloader(), self._batch_size)
            self._run = Run(self._options, trainer, pl_module, loader, self._saved and on_cpu(self._saved))
        self._run.arm(batch_idx)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: torch.optim.Optimizer) -> None:
        if self._run is not None and self._run.optimizer is not None:
            self._run.optimizer.step(trainer, optimizer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        run = self._run
        if run is None:
            return
        run.disarm()
        if run.last_step is not None and run.objective is not None:
            (task_loss, source, target), run.last_step = run.last_step, None
            run.objective.fold_projections()
            terms = {"task_loss": task_loss.float().mean()} | run.objective.terms
            self._record(trainer, pl_module, terms, run.objective.prior, source, target)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.disarm()
        super().on_train_epoch_end(trainer, pl_module)

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        run = self._run
        if run and run.objective and run.passes.head and run.task and run.task.kind != "regression":
            prior = run.objective.prior
            prior = run.objective.running.source_prior if prior is None else prior
            self._validation = ValidationTap(pl_module, run.passes.head, prior)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._validation is not None and dataloader_idx == 0:
            self._validation.open()

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._validation is not None and self._run is not None and dataloader_idx == 0:
            self._validation.close(self._run.read_labels(batch))

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        validation, self._validation = self._validation, None
        if validation is not None and (score := validation.score()) is not None:
            pl_module.log("adapt/weighted_accuracy", score, sync_dist=True)
        super().on_validation_epoch_end(trainer, pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._saved = self.state_dict() or None
        self._close()
        if (
            self._saved
            and trainer.local_rank == 0
            and type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher"
        ):
            self._handoff.send(self._saved)
        super().on_train_end(trainer, pl_module)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        try:
            self._saved = self.state_dict() or None
        except (RuntimeError, ValueError, FloatingPointError):
            # The device may be unreadable now, and this must not hide the exception that is on its way.
            pass
        finally:
            self._close()

    def _close(self) -> None:
        if self._validation is not None:
            self._validation.close()
        if self._run is not None:
            self._run.close()
        self._run = self._validation = None

    def _stored(self) -> dict[str, Any] | None:
        received = self._handoff.receive()
        if received is not None:
            self._load_monitor_state(received)
            self._saved = received
        return self._saved

    def _priors(self) -> Priors | None:
        if self._run is not None and self._run.objective is not None:
            return Priors.read(self._run.objective.running, self._run.objective.known_prior)
        saved = self._stored()
        return None if saved is None else Priors(**saved["priors"])

    def _config(self) -> dict[str, Any]:
        state = self._run.state_dict() if self._run is not None and self._run.objective is not None else self._saved
        assert state is not None
        recipe = state["recipe"]
        prior = (
            recipe["estimator"]["name"] if recipe["estimator"] else None if recipe["known_prior"] is None else "known"
        )
        chosen = {
            "losses": recipe["losses"],
            "prior": prior,
            "reweight": recipe["reweight"],
            "task": state["task"]["kind"],
        }
        return chosen | {name: state[name] for name in ("batch_norm", "head", "num_features")}
