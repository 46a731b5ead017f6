"""Attaches a run to one ``trainer.fit``."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor

from lightning_ctc._batches import find_labels
from lightning_ctc._isolation import derive_seed
from lightning_ctc.callbacks.loop_hooks import loop_hooks
from lightning_ctc.callbacks.progress import position, progress
from lightning_ctc.callbacks.saver import Saver
from lightning_ctc.callbacks.support import check_cuda_graphs, check_optimizers, check_sharding
from lightning_ctc.capture.patches import Patches
from lightning_ctc.capture.recording import FUNCTION
from lightning_ctc.capture.tracing import no_head_error
from lightning_ctc.capture.validation import ValidationTap
from lightning_ctc.data.lookahead import with_lookahead
from lightning_ctc.data.signature import is_another
from lightning_ctc.data.targets import Loaders, Targets, as_loaders
from lightning_ctc.distributed import gather_objects
from lightning_ctc.engine import checkpoint
from lightning_ctc.engine.checkpoint import RunState
from lightning_ctc.engine.options import Options
from lightning_ctc.engine.run import Adapt, Loop, Run, Step
from lightning_ctc.reporting.reporter import monitors_scores


class Fit:
    """The model is patched for one batch at a time, so that it can always be pickled and copied in between.

    Args:
        target: ``None`` for the datamodule's, or the model's, ``target_dataloader()``.
    """

    def __init__(
        self,
        options: Options,
        target: Loaders | None,
        batch_size: int | None,
        callback: Any,
        trainer: Any,
        saved: RunState | None,
    ) -> None:
        model = trainer.lightning_module
        check_optimizers(trainer)
        check_sharding(trainer, model)
        check_cuda_graphs(model, model.device)
        self.trainer, self._model, self._callback = trainer, model, callback
        self._target, self._batch_size = target, batch_size
        self._patches, self._lasting = Patches(), Patches()
        self._validation: ValidationTap | None = None
        self._has_backward = False

        seed = torch.initial_seed() if options.seed is None else options.seed
        seed = trainer.strategy.broadcast(derive_seed(seed)) if saved is None else saved["seed"]
        loaders, saved = self._load_target(), checkpoint.on_cpu(saved)
        options.check_targets(loaders)
        if saved and gather_objects(_are_others(checkpoint.target_states(saved), loaders, seed))[0]:
            rank_zero_info("DomainAdaptation: this is not the checkpoint's target, so it is diagnosed anew.")
            saved = checkpoint.for_another_target(saved)
        self._origin = None if saved is None else saved["origin"]
        self._convert = trainer.precision_plugin.convert_input
        loop = Loop(
            hooks=loop_hooks(trainer, model, self._convert),
            source=lambda: trainer.train_dataloader,
            validation=self._load_validation,
            device=model.device,
            skips_overflows=getattr(trainer.precision_plugin, "scaler", None) is not None,
            returns_loss=model.automatic_optimization,
            monitors_target=monitors_scores(trainer),
        )
        targets = Targets(loaders, seed, trainer.global_rank, trainer.world_size, checkpoint.target_states(saved))
        self.run = Run(options, model, loop, targets, saved)
        self.saver = Saver(self.run, trainer, saved)
        # No hook sees a batch before the transfer hooks change it. This is the last call that does.
        self._lasting.set(trainer.precision_plugin, "convert_input", self._receive)

    def begin_epoch(self) -> None:
        """A target from the datamodule is reloaded whenever Lightning reloads the source."""
        if self._target is None and self._loaded_with != self._source_loads():
            self.run.targets.reload(self._load_target())

    def begin_batch(self, batch_idx: int) -> None:
        """Wrap the coming ``training_step``."""
        self._patches.undo()
        self.run.tap.stop_watching()
        step, done = self._model.training_step, self.run.progress
        if done < 1:
            self._origin = self._origin or position(self.trainer, batch_idx)
            done = progress(self.trainer, batch_idx, self._origin, self.run.options.config.schedule_steps)
        drive = self._drive_automatic if self._model.automatic_optimization else self._drive_manual

        def adapted_step(batch: Any, *args: Any, **kwargs: Any) -> Any:
            self._patches.undo()
            return self.run.training_step(lambda inputs: step(inputs, *args, **kwargs), batch, done, drive)

        # Lightning reads the step's signature through this.
        adapted_step.__wrapped__ = step  # type: ignore[attr-defined]
        self._patches.set(self._model, "training_step", adapted_step)

    def step_optimizer(self, model_optimizer: torch.optim.Optimizer) -> None:
        if self.run.optimizer is not None:
            self.run.optimizer.step(self.trainer, model_optimizer, has_backward=self._has_backward)

    def end_batch(self) -> Step | None:
        self._patches.undo()
        self._spare_the_head_from_pruning()
        return self.run.end_step()

    def begin_validation(self) -> None:
        run = self.run
        # The checkpoint that follows may be the one that is shipped.
        self.saver.shipping.forget_fits()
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

    def state_dict(self) -> RunState | None:
        if self.run.learner is None:
            return None
        self.run.check()
        shared = self.run.state_dict() | self.saver.state_dict() | {"origin": self._origin}
        return cast(RunState, checkpoint.with_targets(shared, self.run.target_states(), self.saver.target_states()))

    def close(self) -> None:
        self._patches.undo()
        self._lasting.undo()
        if self._validation is not None:
            self._validation.close()
        self.run.close()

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

    def _load_target(self) -> Loaders:
        self._loaded_with = self._source_loads()
        owner = self.trainer.datamodule or self._model
        given = as_loaders(owner.target_dataloader(), self._batch_size) if self._target is None else self._target
        return {name: with_lookahead(loader) for name, loader in given.items()}

    def _load_validation(self) -> Any:
        """Not ``trainer.val_dataloaders``, which may be unset yet, or be those of an earlier ``validate``."""
        given = self.trainer.fit_loop.epoch_loop.val_loop._data_source
        return given.dataloader() if given.is_defined() else None

    def _source_loads(self) -> Any:
        return self.trainer.fit_loop._last_train_dl_reload_epoch

    def _spare_the_head_from_pruning(self) -> None:
        head = self.run.options.losses and self.run.learner and self.run.learner.folded_head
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


def _are_others(saved: Mapping[str, Any], loaders: Loaders, seed: int) -> bool:
    if saved.keys() != loaders.keys():
        return True
    return any(own["signature"] and is_another(own["signature"], loaders[name], seed) for name, own in saved.items())
