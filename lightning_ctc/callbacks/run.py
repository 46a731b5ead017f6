"""One ``fit``: adds the objective to each training step, and holds everything that a checkpoint must."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_ctc._batches import describe, find_labels
from lightning_ctc._domains import detached, standardize
from lightning_ctc._isolation import derive_seed, seeded
from lightning_ctc.callbacks.capture import Record
from lightning_ctc.callbacks.objective import Objective
from lightning_ctc.callbacks.optimizer import LossOptimizer, OptimizerFactory
from lightning_ctc.callbacks.passes import Passes
from lightning_ctc.callbacks.patches import Patches
from lightning_ctc.callbacks.progress import position, progress
from lightning_ctc.callbacks.recipe import PriorOption, Recipe
from lightning_ctc.callbacks.stream import TargetStream
from lightning_ctc.callbacks.task import Task
from lightning_ctc.distributed import copy_from_rank_zero, gather_domains
from lightning_ctc.domain import Domain
from lightning_ctc.functional._labels import check_label_values, memberships
from lightning_ctc.functional._tensors import is_free_to_read, no_autocast
from lightning_ctc.losses.base import AdaptationLoss

#: On an accelerator, faults are read once in this many steps, and before every checkpoint.
CHECK_PERIOD = 50


@dataclass(frozen=True)
class Options:
    """The callback's arguments, checked."""

    losses: Sequence[AdaptationLoss] | None
    prior: PriorOption
    reweight: bool | str
    batch_norm: str
    task: str
    head: str | None
    features: str | Callable[[Any], Tensor] | None
    forward: Callable[[Any, Any], Any] | None
    labels: Callable[[Any], Tensor] | None
    optimizer: OptimizerFactory | None
    seed: int | None


class Run:
    """``last_step`` holds a step's task loss and detached global batches until the callback has recorded them."""

    def __init__(
        self, options: Options, trainer: Any, model: Any, loader: DataLoader[Any], saved: dict[str, Any] | None
    ) -> None:
        self._options, self._trainer, self._model = options, trainer, model
        self._patches = Patches()
        self.task: Task | None = None
        self.objective: Objective | None = None
        self.optimizer: LossOptimizer | None = None
        self.last_step: tuple[Tensor, Domain, Domain] | None = None
        self._labels = self._encoded = torch.empty(0)
        self._progress, self._attached, self._steps = 0.0, False, 0

        seed = torch.initial_seed() if options.seed is None else options.seed
        self._seed = trainer.strategy.broadcast(derive_seed(seed)) if saved is None else saved["seed"]
        self._origin = None if saved is None else saved["origin"]
        start = (0, 0) if saved is None else saved["target_position"]
        self._stream = TargetStream(loader, self._seed, trainer.global_rank, trainer.world_size, start)
        self.passes = Passes(
            model,
            head=options.head or (saved and saved["head"]) or None,
            features=options.features,
            forward=options.forward,
            policy=saved["batch_norm"] if saved and options.batch_norm == "auto" else options.batch_norm,
            trains_on_target=options.losses is None or len(options.losses) > 0,
        )
        if saved is not None:
            self.task = Task(**saved["task"])
            like = saved["objective"]["running.estimate"].to(model.device)
            self._build(saved["num_features"], like, saved)

    def arm(self, batch_idx: int) -> None:
        """Fetch a target batch, and wrap the coming ``training_step``."""
        trainer, model = self._trainer, self._model
        self.disarm()
        self._origin = self._origin or position(trainer, batch_idx)
        self._progress = progress(trainer, batch_idx, self._origin)
        target_batch = trainer.precision_plugin.convert_input(next(self._stream))
        target_batch = trainer.strategy.batch_to_device(model._on_before_batch_transfer(target_batch), dataloader_idx=0)
        step = model.training_step

        @functools.wraps(step)
        def adapted_step(batch: Any, *args: Any, **kwargs: Any) -> Any:
            self._patches.undo()
            return self._run_step(lambda: step(batch, *args, **kwargs), batch, target_batch)

        self._patches.set(model, "training_step", adapted_step)

    def disarm(self) -> None:
        self._patches.undo()
        self.passes.settle_statistics()

    def close(self) -> None:
        self.disarm()
        self._stream.close()

    def state_dict(self) -> dict[str, Any]:
        assert self.objective is not None and self.task is not None
        return {
            "seed": self._seed,
            "origin": self._origin,
            "target_position": self._stream.position,
            "head": self.passes.head,
            "batch_norm": self.passes.policy,
            "task": dict(vars(self.task)),
            "num_features": self.objective.num_features,
            "recipe": self.objective.recipe.describe(),
            "objective": dict(self.objective.state_dict()),
            "optimizer": None if self.optimizer is None else self.optimizer.state_dict(),
        }

    def check(self) -> None:
        """Raise for a fault in any step since the last check."""
        if self.objective is None:
            return
        try:
            self.objective.raise_faults()
        except FloatingPointError as error:
            if getattr(self._trainer.precision_plugin, "scaler", None) is None:
                raise
            rank_zero_warn(f"{error} The gradient scaler skipped that step.")

    def read_labels(self, batch: Any) -> Tensor | None:
        return (self._options.labels or find_labels)(batch)

    def _run_step(self, step: Callable[[], Any], batch: Any, target_batch: Any) -> Any:
        labels = self.read_labels(batch)
        if not isinstance(labels, Tensor) or labels.ndim == 0:
            raise ValueError(
                f"No labels were found in the source batch, which holds {describe(batch)}."
                " Pass `labels=lambda batch: ...`, returning one label a row as a tensor."
            )
        self._labels, self._attached = labels, False
        exploring, first_step = self.passes.exploring, self._trainer.global_step
        # Once a bad label has tripped a GPU's assertion, nothing can be read from that GPU.
        host_labels = labels.cpu() if self.task is None else None
        try:
            if self.task is not None:
                self._encoded = self.task.encode(labels)
                self.passes.capture.row_weights = self._row_weights()
            self.passes.open(batch, target_batch, labels)
            # Exploring watches every module, which would shatter a compiled graph.
            with torch.compiler.set_stance("force_eager") if exploring else nullcontext():
                output = self._automatic(step) if self._model.automatic_optimization else self._manual(step)
        except BaseException as error:
            records = self.passes.capture.records
            self.passes.close(failed=True)
            if host_labels is not None and self.task is None and isinstance(error, IndexError | RuntimeError):
                self._blame_labels(host_labels, records)
            raise
        self.passes.close()
        if self.objective is None and self._trainer.global_step > first_step:
            raise RuntimeError(
                "The first step took an optimizer step, but no loss passed to `self.manual_backward` came from a head."
                " Call `self.manual_backward(loss)`, not `loss.backward()`, or name the head in `head=`."
            )
        return output

    def _automatic(self, step: Callable[[], Any]) -> Any:
        output = step()
        if isinstance(output, Mapping) and isinstance(output.get("loss"), Tensor):
            return {**output, "loss": self._add_objective(output["loss"])}
        return self._add_objective(output) if isinstance(output, Tensor) else output

    def _manual(self, step: Callable[[], Any]) -> Any:
        backward = self._model.manual_backward

        @torch.compiler.disable
        def adapted_backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            if not self._attached and self.passes.uses_head(loss):
                loss = self._add_objective(loss)
            backward(loss, *args, **kwargs)

        self._patches.set(self._model, "manual_backward", adapted_backward)
        try:
            return step()
        finally:
            self._patches.undo()

    def _add_objective(self, task_loss: Tensor) -> Tensor:
        self._attached = True
        record = self.passes.source_record(task_loss, self._labels)
        is_first = self.task is None
        if self.task is None:
            task = Task.infer(self._options.task, record.output[0].numel(), self._labels)
            self._encoded = task.encode(self._labels)
            check_label_values(self._encoded, task.num_classes)
            self.task = task
        source, target = self.passes.domains()
        if self.task.kind == "regression":
            source, target = Domain(source.features), Domain(target.features)
        with no_autocast(source.features.device):
            source, target, shard = gather_domains(*standardize(source._replace(labels=self._encoded), target))
            if self.objective is None:
                self._build(source.features.shape[1], source.features.detach(), None)
            assert self.objective is not None
            total = self.objective(source, target, shard, self._progress)
        if is_first and (weights := self._row_weights()) is not None:
            padded = nn.functional.pad(weights, (0, len(record.output) - len(weights)), value=1.0)
            record.passed_on.register_hook(lambda grad: grad * padded.to(grad).view(-1, *[1] * (grad.ndim - 1)))
        if is_free_to_read(source.features) or self._steps % CHECK_PERIOD == 0:
            self.check()
        self._steps += 1
        self.last_step = task_loss.detach(), detached(source), detached(target)
        return task_loss if total is None else task_loss + total

    def _row_weights(self) -> Tensor | None:
        if self.objective is None or not self.objective.recipe.reweight:
            return None
        weights = self.objective.class_weights()
        classes = memberships(self._encoded, len(weights)).to(weights)
        return (classes @ weights).where(classes.sum(1) > 0, 1.0)

    def _build(self, num_features: int, like: Tensor, saved: dict[str, Any] | None) -> None:
        options = self._options
        assert self.task is not None and self.passes.head is not None
        head = self._model.get_submodule(self.passes.head)
        is_plain = type(head) is nn.Linear and options.features is None and self.task.kind != "regression"
        with seeded(self._seed), no_autocast(like.device):
            recipe = Recipe.resolve(
                options.losses, options.prior, options.reweight, self.task.kind, saved and saved["recipe"]
            )
            self.objective = Objective(recipe, num_features, self.task.num_classes, head if is_plain else None, like)
        if saved is None:
            self.objective.start_projections()
            copy_from_rank_zero([*self.objective.parameters(), *self.objective.buffers()])
        else:
            self.objective.load_state_dict(saved["objective"])
            self.objective.to(like.device)
        parameters = [parameter for parameter in self.objective.parameters() if parameter.requires_grad]
        self.optimizer = LossOptimizer(parameters, options.optimizer) if parameters else None
        if saved is not None and self.optimizer is not None:
            self.optimizer.load_state_dict(saved["optimizer"])

    def _blame_labels(self, labels: Tensor, records: list[Record]) -> None:
        """The user's own loss usually trips over bad labels first, with a less helpful message."""
        widths = [r.output.shape[1] for r in records if isinstance(r.output, Tensor) and r.output.ndim == 2]
        if widths and widths[-1] > 1 and self._options.task != "regression":
            Task("multiclass", widths[-1]).encode(labels)
