"""The callback."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_ctc._checks import check_count
from lightning_ctc.callbacks import checkpoints
from lightning_ctc.callbacks.adapted import AdaptedModel
from lightning_ctc.callbacks.fit import Fit
from lightning_ctc.callbacks.model_ref import ModelRef
from lightning_ctc.callbacks.monitor import Monitor
from lightning_ctc.callbacks.order import HookOrder
from lightning_ctc.callbacks.results import Results
from lightning_ctc.callbacks.spawn import SpawnedState
from lightning_ctc.callbacks.support import check_setup
from lightning_ctc.capture.trace import Overrides
from lightning_ctc.correction.explanation import OBSTACLES
from lightning_ctc.correction.labels import rows_to_label
from lightning_ctc.correction.prior import PriorCorrection
from lightning_ctc.correction.unknown import UnknownState, unknown_score
from lightning_ctc.data.targets import as_loaders
from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.engine.checkpoint import RunState, correction_in, on_cpu, with_small_pools
from lightning_ctc.engine.finished import for_one_target, labelled
from lightning_ctc.engine.migrations import opened
from lightning_ctc.engine.optimizer import OptimizerFactory
from lightning_ctc.engine.options import Options
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.policy.config import Config
from lightning_ctc.priors.base import PriorEstimator
from lightning_ctc.priors.running import Priors
from lightning_ctc.reporting.reporter import Reporter


class DomainAdaptation(Monitor):
    """Adapts an unchanged LightningModule to unlabelled target data, and estimates that data's class balance.

    Every checkpoint, and the model that ``fit`` leaves, is corrected for the target. Training, validation and a
    resumed run see the model without that correction.

    Args:
        target: A DataLoader, or a Dataset with ``batch_size``; ``None`` is the datamodule's ``target_dataloader()``.
            Labels in its batches are never used. A dict of them names several targets: see :meth:`for_target`.
        losses: ``None`` diagnoses the shift and acts on that; a list runs as it is, and gets the diagnosis and the
            correction; ``[]`` only watches.
        prior: ``"auto"``, ``"mmd"``, ``"bbse"``, ``"rlls"``, ``"mlls"``, an estimator, the known class shares, or
            ``None`` for no class weights and no correction.
        reweight: Whether the model's own loss is weighted by ``target_prior / source_prior``. ``"auto"`` is no.
        batch_norm: ``"joint"`` (one batch of both domains), ``"target"`` or ``"source"`` (separate batches, with that
            domain's running statistics in the model that is saved), or ``"auto"``, which says what it chose.
        task: What the labels of a sample, pixel or token are: ``"multiclass"``, ``"binary"``, ``"multilabel"``,
            ``"regression"`` or ``"auto"``.
        head: The name of the final classifier, whose input is the features. By default it is found.
        features: The name of another layer whose output to align, or a callable that pools the head's input.
        forward: ``forward(pl_module, target_batch)`` runs a target batch at least as far as the head. By default
            the target goes through ``training_step`` itself, as far as its loss.
        labels: ``labels(source_batch)`` returns the labels. By default they are those that the step's loss gets.
        optimizer: ``optimizer(parameters)`` returns the optimizer of the losses' own parameters, or that and a
            scheduler, which is stepped with it. The default is Adam at 2e-3.
        batch_size: Target rows a step on each rank, when ``target`` is a Dataset.
        seed: For the target's order and the losses' initial parameters. The default derives from torch's seed.
        mask: ``mask(target_batch)`` is true at the tokens or pixels that count. It gets the batch as the loader gives
            it. By default it is the entry ``attention_mask``, or else all count.
        labelled_target: A DataLoader of a few labelled target rows, in the source's layout. One batch of them goes
            through your own loss on every step. They need not be a random sample.
        unknown_classes: Whether the target may hold classes that the source lacks. Rows that seem to are left out of
            the losses and the prior.
        source_domain: ``source_domain(source_batch)`` names each row's source, where one loader holds several. It gets
            the batch as the loader gives it. Sources with a loader each are told apart without it.
        class_names: For the report, the plots and wandb. By default the source dataset's ``classes``.
    """

    #: The default recipe's numbers. It is for benchmarks, and is not public.
    config = Config()

    def __init__(
        self,
        target: DataLoader[Any] | Dataset[Any] | Mapping[str, DataLoader[Any] | Dataset[Any]] | None = None,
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
        mask: Callable[[Any], Tensor] | None = None,
        labelled_target: DataLoader[Any] | None = None,
        unknown_classes: bool = False,
        source_domain: Callable[[Any], Any] | None = None,
        class_names: Sequence[str] | None = None,
    ) -> None:
        check_count(batch_size=batch_size)
        overrides = Overrides(head, features, forward, labels, mask)
        self._options = Options(
            losses,
            prior,
            reweight,
            batch_norm,
            task,
            overrides,
            optimizer,
            seed,
            labelled_target,
            unknown_classes,
            source_domain,
        )
        self._target = None if target is None else as_loaders(target, batch_size)
        self._options.check_targets(self._target or ())
        self._model = ModelRef()
        self._batch_size = batch_size
        self._results, self._spawned, self._order = Results(), SpawnedState(), HookOrder()
        self._was_loaded = False
        self._announced: object = None
        super().__init__(self._results, class_names)

    @property
    def source_prior(self) -> Tensor | None:
        """The class shares of the source rows seen in training, on the CPU; ``None`` before the first step."""
        priors = self._priors()
        return None if priors is None else priors.source.clone()

    @property
    def source_priors(self) -> dict[str, Tensor]:
        """With several sources, each one's class shares by its name, once the model is saved or final."""
        return {} if self._collected().state() is None else self._results.facts().source_priors

    @property
    def target_prior(self) -> Tensor | None:
        """Alpha, on the CPU: a share a class or a frequency a label. ``None`` with ``prior=None``, or before a fit."""
        priors = self._priors()
        prior = self._options.prior if priors is None else priors.target
        return prior.detach().cpu().clone() if isinstance(prior, Tensor) else None

    @property
    def target_prior_interval(self) -> Tensor | None:
        """``(classes, 2)``: a lower and an upper bound for each share; ``None`` unless the prior is estimated."""
        priors = self._priors()
        return None if priors is None or priors.interval is None else priors.interval.clone()

    @property
    def diagnosis(self) -> Diagnosis | None:
        """What kind of shift was found, what was done, and why; ``None`` before the first step."""
        return self._collected().diagnosis()

    @property
    def correction(self) -> PriorCorrection | None:
        """What the final model holds, or during training the latest checkpoint. Fold it into a copy that you keep."""
        return self._collected().prior_correction()

    @property
    def unknown_share(self) -> float | None:
        """With ``unknown_classes=True``, once the model is saved or final: the target's share that fits no class."""
        found = self._unknown()
        return None if found is None else found["share"]

    def unknown_score(self, logits: Tensor, features: Tensor | None = None) -> Tensor:
        """One number a row, higher for a row of no known class. It ranks rows, and is no probability.

        Args:
            logits: The final model's, in eval mode.
            features: The head's input for the same rows.
        """
        found = self._unknown()
        if found is None:
            raise RuntimeError("There is no score yet: pass `unknown_classes=True`, and let `fit` end.")
        return unknown_score(found, logits, features)

    def adjust_logits(self, logits: Tensor) -> Tensor:
        """Move logits from the source's class balance to the target's, unless the model already has that balance.

        It has after ``reweight=True``, when the default recipe has adapted it, and when its head's bias is corrected.
        """
        return self._collected().adjust_logits(logits)

    def rows_to_label(self, n: int = 20) -> list[int]:
        """After ``fit``: up to ``n`` indices into the target's dataset, of rows that have no label yet.

        They are spread evenly over the model's predictions. Label them all, and pass them to :meth:`add_labels`.
        """
        return rows_to_label(correction_in(self._finished(for_labels=True)), n)

    def add_labels(self, labels: Mapping[Any, Any], *, model: nn.Module | None = None) -> None:
        """Settle the correction, the model's calibration and the prior by ``{row: class index}``, with no training.

        The model that ``fit`` left changes in place, so save it again. Labels from earlier calls still count.

        Args:
            model: The fitted model, where it trained in another process.
        """
        state, model = self._finished(for_labels=True), self._model.resolve(model)
        self._results.saved = labelled(state, model, labels, self.config)
        if (obstacle := getattr(self._results.correction(), "obstacle", None)) is not None:
            rank_zero_warn(OBSTACLES[obstacle])

    def for_target(self, name: str, *, model: nn.Module | None = None) -> AdaptedModel:
        """After a ``fit`` on several targets: a copy of the model that is corrected for this one, with its results.

        The model that ``fit`` leaves, and each checkpoint's ``state_dict``, is corrected for none of them.

        Args:
            model: The fitted model, where it trained in another process.
        """
        state, shipped = for_one_target(self._finished(), self._model.resolve(model), name)
        callback = DomainAdaptation()
        callback.config = self.config
        callback.load_state_dict({**state, **self._reporter.state_dict()})
        return AdaptedModel(shipped, callback)

    @property
    def state_key(self) -> str:
        return "DomainAdaptation"

    def state_dict(self) -> dict[str, Any]:
        state = self._collected().state()
        return {} if state is None else {**on_cpu(with_small_pools(state)), **self._reporter.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:
            state, fit = opened(state_dict, self.state_key), self._results.fit
            self._results.close()
            self._reporter.load_state_dict(state)
            self._results.saved, self._was_loaded = state, True
            # A learning rate finder restores a checkpoint in the middle of a fit.
            if fit is not None and not fit.saver.has_ended:
                self._start(fit.trainer)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._model.model = pl_module
        if stage == "fit":
            check_setup(trainer, pl_module, has_target=self._target is not None)
            self._results.close(failed=True)
            self._order.run_first(trainer, self)
            checkpoints.attach(trainer, self, self._results)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # State continues from a checkpoint or in a Trainer that goes on; a new Trainer starts afresh.
        if not self._was_loaded and (trainer.global_step == 0 or trainer.ckpt_path is not None):
            self._collected().saved = None
            self._reporter.load_state_dict(None)
        self._start(trainer)
        super().on_train_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._fit.begin_epoch()
        super().on_train_epoch_start(trainer, pl_module)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._fit.begin_batch(batch_idx)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: torch.optim.Optimizer) -> None:
        self._fit.step_optimizer(optimizer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (step := (fit := self._fit).end_batch()) is not None:
            if fit.run.planner.plan is not self._announced:
                self._announced = fit.run.planner.plan
                fit.saver.shipping.forget_fits()
                self._announce(trainer)
            self._reporter.record(trainer, pl_module, step)

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_training:
            self._fit.begin_validation()

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._is_training and dataloader_idx == 0:
            self._fit.begin_validation_batch()

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._is_training and dataloader_idx == 0:
            self._fit.end_validation_batch(batch)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._is_training:
            if (score := self._fit.end_validation()) is not None:
                pl_module.log("adapt/weighted_accuracy", score, sync_dist=True)
            super().on_validation_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._fit.end_batch()
        super().on_train_epoch_end(trainer, pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._ship()
        # Weight averaging puts its weights in here, and the next callback may save them.
        self._order.after_others(trainer, self, "on_train_end", self._ship)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._results.fit is not None:
            self._ship_once_more()
            obstacle = getattr(self._results.correction(), "obstacle", None)
            if obstacle is not None:
                rank_zero_warn(OBSTACLES[obstacle])
            self._announce(trainer)
            self._reporter.end_training(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # What `trainer.test(ckpt_path=...)` loaded can be read, but is no start for a later fit.
        self._was_loaded = False
        if stage == "fit":
            has_trained = self._results.fit is not None
            self._ship_once_more()
            self._close(trainer, failed=False)
            if has_trained and (saved := self._results.saved) is not None:
                self._spawned.send(trainer, {**saved, **self._reporter.state_dict()})

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._was_loaded = False
        if self._results.fit is None:
            self._order.restore(trainer)
            return
        self._fit.close()
        self._fit.saver.interrupt(exception)
        with suppress(Exception):
            self._announce(trainer)
        # The other callbacks come first, as one may still save a checkpoint.
        self._order.after_exception(trainer, partial(self._close, trainer, failed=True))

    def _start(self, trainer: Any) -> None:
        options, self._was_loaded = dataclasses.replace(self._options, config=self.config), False
        self._results.fit = Fit(options, self._target, self._batch_size, self, trainer, self._results.saved)

    def _ship(self) -> None:
        if self._results.fit is not None:
            self._fit.saver.ship()

    def _ship_once_more(self) -> None:
        """In case a later hook has changed the weights. Sharded ones cannot be read once Lightning has moved them."""
        if self._results.fit is not None and self._fit.saver.has_ended and not self._fit.run.tap.shards:
            self._fit.saver.ship()

    def _close(self, trainer: Any, *, failed: bool) -> None:
        self._announced = None
        self._order.restore(trainer)
        self._results.close(failed=failed)

    def _announce(self, trainer: Any) -> None:
        if (found := self.diagnosis) is not None:
            rank_zero_info(f"DomainAdaptation: {found.reason}")
        self._reporter.log_config(trainer)

    def _finished(self, *, for_labels: bool = False) -> RunState:
        state = self._collected().saved
        if state is None or self._results.fit is not None:
            raise RuntimeError("This needs a finished fit. Let `fit` end, or load a checkpoint's state.")
        if for_labels and state.get("targets"):
            raise RuntimeError("Each of several targets has its own rows. Label those of `for_target(name)`.")
        return state

    def _unknown(self) -> UnknownState | None:
        correction = self._collected().correction()
        return None if correction is None else correction.unknown

    @property
    def _is_training(self) -> bool:
        return self._results.fit is not None and not self._fit.saver.has_ended

    @property
    def _fit(self) -> Fit:
        assert self._results.fit is not None
        return self._results.fit

    def _priors(self) -> Priors | None:
        return self._collected().priors()

    def _current_reporter(self) -> Reporter:
        self._collected()
        return self._reporter

    def _collected(self) -> Results:
        """The results, with whatever a spawned rank has sent back."""
        if (received := self._spawned.receive()) is not None:
            self._results.saved = opened(received, self.state_key)
            self._reporter.load_state_dict(self._results.saved)
        return self._results
