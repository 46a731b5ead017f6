"""Attaches a run to one ``trainer.fit``."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

import torch
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_ctc._batches import find_labels
from lightning_ctc._isolation import derive_seed
from lightning_ctc.callbacks.loop_hooks import loop_hooks
from lightning_ctc.callbacks.progress import is_last_step, position, progress
from lightning_ctc.callbacks.support import check_optimizers, check_sharding
from lightning_ctc.capture.patches import Patches
from lightning_ctc.capture.recording import FUNCTION
from lightning_ctc.capture.tracing import no_head_error
from lightning_ctc.capture.validation import ValidationTap
from lightning_ctc.correction.value import Correction, Weights
from lightning_ctc.data.signature import is_another
from lightning_ctc.data.stream import TargetStream, as_loader
from lightning_ctc.diagnosis import Diagnosis
from lightning_ctc.distributed import alone, gather_objects
from lightning_ctc.engine import checkpoint
from lightning_ctc.engine.checkpoint import RunState
from lightning_ctc.engine.options import Options
from lightning_ctc.engine.request import diagnosis_of, fit_for, priors_of
from lightning_ctc.engine.run import Adapt, Loop, Run, Step
from lightning_ctc.engine.shipping import Shipped, Shipping
from lightning_ctc.policy.plan import Plan
from lightning_ctc.priors.running import Priors
from lightning_ctc.reporting.reporter import monitors_scores


class Fit:
    """The model is patched for one batch at a time, so that it can always be pickled and copied in between.

    Args:
        target: ``None`` for the datamodule's, or the model's, ``target_dataloader()``.
    """

    def __init__(
        self,
        options: Options,
        target: DataLoader[Any] | None,
        batch_size: int | None,
        callback: Any,
        trainer: Any,
        saved: RunState | None,
    ) -> None:
        model = trainer.lightning_module
        check_optimizers(trainer)
        check_sharding(trainer, model)
        self.trainer, self._model, self._callback = trainer, model, callback
        self._target, self._batch_size = target, batch_size
        self._patches, self._lasting = Patches(), Patches()
        self._validation: ValidationTap | None = None
        self._plan: Plan | None = None
        self._has_backward = self._is_last = self._is_interrupted = False
        #: Whether training is over, so that the model keeps its correction.
        self.has_ended = False

        seed = torch.initial_seed() if options.seed is None else options.seed
        seed = trainer.strategy.broadcast(derive_seed(seed)) if saved is None else saved["seed"]
        loader, saved = self._load_target(), checkpoint.on_cpu(saved)
        if saved and saved["signature"] and gather_objects(is_another(saved["signature"], loader, seed))[0]:
            rank_zero_info("DomainAdaptation: this is not the checkpoint's target, so it is diagnosed anew.")
            saved = checkpoint.for_another_target(saved)
        self._origin = None if saved is None else saved["origin"]
        start = (0, 0) if saved is None else saved["target_position"]
        self._convert = trainer.precision_plugin.convert_input
        loop = Loop(
            hooks=loop_hooks(trainer, model, self._convert),
            source=lambda: trainer.train_dataloader,
            device=model.device,
            skips_overflows=getattr(trainer.precision_plugin, "scaler", None) is not None,
            returns_loss=model.automatic_optimization,
            monitors_target=monitors_scores(trainer),
        )
        self.run = Run(
            options, model, loop, TargetStream(loader, seed, trainer.global_rank, trainer.world_size, start), saved
        )

        correction = saved and checkpoint.correction_in(saved)
        latest = (
            Shipped(correction, checkpoint.diagnosis_in(saved), saved["pictures"]) if saved and correction else None
        )
        self.shipping = Shipping(
            model, self._fit_correction, options.config, latest, saved["replaced"] if saved else []
        )
        self.shipping.take_out()
        # No hook sees a batch before the transfer hooks change it. This is the last call that does.
        self._lasting.set(trainer.precision_plugin, "convert_input", self._receive)

    def begin_epoch(self) -> None:
        """A target from the datamodule is reloaded whenever Lightning reloads the source."""
        if self._target is None and self._loaded_with != self._source_loads():
            self.run.stream = self.run.stream.continued_on(self._load_target())
            self.run.sign_target()

    def begin_batch(self, batch_idx: int) -> None:
        """Wrap the coming ``training_step``."""
        self._patches.undo()
        self.run.tap.stop_watching()
        self._origin = self._origin or position(self.trainer, batch_idx)
        done, step = (
            progress(self.trainer, batch_idx, self._origin, self.run.options.schedule_steps),
            self._model.training_step,
        )
        drive = self._drive_automatic if self._model.automatic_optimization else self._drive_manual

        @functools.wraps(step)
        def adapted_step(batch: Any, *args: Any, **kwargs: Any) -> Any:
            self._patches.undo()
            return self.run.training_step(lambda inputs: step(inputs, *args, **kwargs), batch, done, drive)

        self._patches.set(self._model, "training_step", adapted_step)

    def step_optimizer(self, model_optimizer: torch.optim.Optimizer) -> None:
        if self.run.optimizer is not None:
            self.run.optimizer.step(self.trainer, model_optimizer, has_backward=self._has_backward)

    def end_batch(self) -> Step | None:
        self._patches.undo()
        self._spare_the_head_from_pruning()
        if self.run.planner.plan is not self._plan:
            self._plan = self.run.planner.plan
            self.shipping.forget_fits()
        return self.run.end_step()

    def begin_validation(self) -> None:
        run = self.run
        # The checkpoint that follows may be the one that is shipped.
        self.shipping.forget_fits()
        if run.learner and run.task and run.task.has_one_class and run.head != FUNCTION:
            prior = run.learner.prior()
            prior = run.learner.running.source_prior if prior is None else prior
            self._validation = ValidationTap(self._model, run.head, prior)

    def begin_validation_batch(self) -> None:
        if self._validation is not None:
            self._validation.open()

    def end_validation_batch(self, batch: Any) -> None:
        if self._validation is not None:
            self._validation.close(self._validation_labels(batch))

    def end_validation(self) -> Tensor | None:
        """The accuracy on the validation rows, weighted by the prior."""
        validation, self._validation = self._validation, None
        return None if validation is None else validation.score()

    @contextmanager
    def saving(self) -> Iterator[Callable[[Weights], Weights]]:
        """The model holds its correction meanwhile. Gives what corrects any other weights that are being saved."""
        with ExitStack() as stack:
            if self._is_interrupted and not self.run.tap.shards:
                stack.enter_context(alone())
            elif not self._is_interrupted:
                self._is_last = self.has_ended or any(gather_objects(is_last_step(self.trainer)))
            if not self.has_ended:
                stack.callback(self.shipping.take_out)
                stack.callback(setattr, self, "_is_last", False)
            if self.run.learner is not None:
                self.run.learner.count_now()
            steps, is_final = self.run.steps, self._is_last
            self.shipping.put_in(steps, is_final=is_final)
            yield functools.partial(self.shipping.for_other_weights, step=steps, is_final=is_final)

    def ship(self) -> None:
        """Once training is over, leave the model corrected for the weights that it has now. It may be called again."""
        self.has_ended = True
        self.run.check()
        with self.saving():
            pass

    def interrupt(self, exception: BaseException) -> None:
        """Correct what there is of the model, if that can be done without the other ranks."""
        self._detach()
        self.run.close()
        if self.has_ended:
            return
        self._is_interrupted = self.has_ended = True
        # This must not hide the exception that is on its way.
        with suppress(Exception):
            if not isinstance(exception, FloatingPointError) and not self.run.tap.shards:
                self.ship()

    def diagnosis(self) -> Diagnosis | None:
        shipped = self._shipped()
        return diagnosis_of(self.run, None) if shipped is None else shipped.diagnosis

    def priors(self) -> Priors:
        shipped = self._shipped()
        return priors_of(self.run, None if shipped is None else shipped.correction)

    def state_dict(self) -> RunState | None:
        if self.run.learner is None:
            return None
        self.run.check()
        shipped = self._shipped()
        state = self.run.state_dict() | {
            "origin": self._origin,
            "is_finished": self._is_last,
            "priors": self.priors()._asdict(),
            "diagnosis": checkpoint.stored_diagnosis(self.diagnosis()),
            "correction": checkpoint.stored_correction(None if shipped is None else shipped.correction),
            "replaced": self.shipping.replaced,
            "pictures": [] if shipped is None else shipped.pictures,
        }
        return cast(RunState, state)

    def close(self) -> None:
        self._detach()
        self.run.close()

    def _detach(self) -> None:
        self._patches.undo()
        self._lasting.undo()
        if self._validation is not None:
            self._validation.close()

    def _shipped(self) -> Shipped | None:
        """``None`` while the model trains."""
        if self.shipping.current is None and self.has_ended:
            return Shipped(stopped := Correction(obstacle="stopped"), diagnosis_of(self.run, stopped), [])
        return self.shipping.current

    def _fit_correction(self, is_final: bool) -> Shipped | None:
        if self._is_interrupted and self.run.tap.shards:
            return None
        # The user's transfer hooks and step may ask the Trainer what it is doing, and get one answer every time.
        stage, self.trainer.training = self.trainer.state.stage, True
        try:
            return fit_for(self.run, is_final)
        except Exception:
            # What broke the run may break this too, and `save_on_exception` must still get its checkpoint.
            if self._is_interrupted:
                return None
            raise
        finally:
            self.trainer.state.stage = stage

    def _receive(self, batch: Any) -> Any:
        batch = self._convert(batch)
        # A learning rate finder trains for a while without the callbacks.
        if self.trainer.training and batch is not None and self._callback in self.trainer.callbacks:
            self.run.receive(batch)
        return batch

    def _drive_automatic(self, step: Callable[[], Any], adapt: Adapt) -> Any:
        output = step()
        loss = output.get("loss") if isinstance(output, Mapping) else output
        self._has_backward = isinstance(loss, Tensor)
        if not isinstance(loss, Tensor):
            return output
        total = adapt(loss)
        if total is None:
            head, tap = self.run.head, self.run.tap
            if tap.trace is None and (tap.objection or tap.overrides.head is None):
                raise tap.objection or no_head_error()
            raise RuntimeError(
                f"The head {head!r} did not run in this training_step, or does not lead straight to its loss. Name one"
                " that does in `head=`."
            )
        return {**output, "loss": total} if isinstance(output, Mapping) else total

    def _drive_manual(self, step: Callable[[], Any], adapt: Adapt) -> Any:
        backward, first_step, is_added = self._model.manual_backward, self.trainer.global_step, False

        @torch.compiler.disable
        def adapted_backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            nonlocal is_added
            total = None if is_added else adapt(loss)
            is_added = is_added or total is not None
            backward(loss if total is None else total, *args, **kwargs)

        self._has_backward = True
        self._patches.set(self._model, "manual_backward", adapted_backward)
        try:
            output = step()
        finally:
            self._patches.undo()
        if self.run.learner is None and self.trainer.global_step > first_step:
            raise self.run.tap.objection or RuntimeError(
                "The first step took an optimizer step, but no loss passed to `self.manual_backward` came from a head."
                " Call `self.manual_backward(loss)`, not `loss.backward()`, or name the head in `head=`."
            )
        return output

    def _validation_labels(self, batch: Any) -> Tensor | None:
        trace, given = self.run.tap.trace, self.run.options.overrides.labels
        if given is not None:
            return given(batch)
        found = None if trace is None else trace.labels_in(batch)
        may_search = trace is None or not trace.withheld or trace.label_entry
        return find_labels(batch) if found is None and may_search else found

    def _load_target(self) -> DataLoader[Any]:
        self._loaded_with = self._source_loads()
        owner = self.trainer.datamodule or self._model
        return as_loader(owner.target_dataloader(), self._batch_size) if self._target is None else self._target

    def _source_loads(self) -> Any:
        return self.trainer.fit_loop._last_train_dl_reload_epoch

    def _spare_the_head_from_pruning(self) -> None:
        head = self.run.learner and self.run.learner.folded_head
        for callback in self.trainer.callbacks if head else ():
            pruned = vars(callback).get("_parameters_to_prune", ())
            if (head, "weight") in pruned:
                # A copy takes its place, as the callback refers to the others by their positions.
                pruned = [(copy.deepcopy(head), "weight") if pair == (head, "weight") else pair for pair in pruned]
                vars(callback)["_parameters_to_prune"] = pruned
                rank_zero_warn(
                    f"{type(callback).__name__} will not prune the weight of the head {self.run.head!r}: that would"
                    " undo the projection which `components=` folds into it."
                )
