"""Gets both domains' features and logits out of the user's step."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_ctc._batches import call_on_inputs, describe, pair_inputs
from lightning_ctc._isolation import evaluating
from lightning_ctc.callbacks.capture import Capture, Record, as_rows
from lightning_ctc.callbacks.head import candidates, choose_head, feeding, is_flat, not_flat_error
from lightning_ctc.callbacks.normalization import POLICIES, RunningStatistics
from lightning_ctc.callbacks.patches import Patches
from lightning_ctc.callbacks.route import Call, Route
from lightning_ctc.domain import Domain

_PASS_FORWARD = "Pass `forward=lambda pl_module, target_batch: ...`, which runs a target batch as far as the head."


class Passes:
    """The first step explores: it watches every module, to find the head and the route to it."""

    def __init__(
        self,
        model: nn.Module,
        *,
        head: str | None,
        features: str | Callable[[Any], Tensor] | None,
        forward: Callable[[Any, Any], Any] | None,
        policy: str,
        trains_on_target: bool,
    ) -> None:
        self.model, self.head, self.exploring = model, head, True
        self.capture = Capture(model)
        self._features, self._forward, self._trains_on_target = features, forward, trains_on_target
        self._route, self._patches, self._statistics = Route(self.capture), Patches(), RunningStatistics(model)
        self._watched = [m for m in model.modules() if not isinstance(m, Metric | nn.modules.loss._Loss)]
        self._before: Any = []
        self._after: Any = []
        self._batches: tuple[Any, Any] = None, None
        self._rows = 0
        self.policy = policy
        if policy == "auto":
            self.policy = "joint" if trains_on_target and self._statistics.layers else "source"

    def open(self, batch: Any, target_batch: Any, labels: Tensor) -> None:
        """Start watching the user's step."""
        self._batches, self._rows = (batch, target_batch), len(labels)
        self._before = self._statistics.save()
        self.capture.records = []
        for name in [self.head] if self.head else candidates(self.model):
            self.capture.tap(self._patches, name, is_head=name == self.head)
        if isinstance(self._features, str):
            self.capture.tap(self._patches, self._features, is_head=False)
        if self._forward is None:
            pairs = pair_inputs(batch, target_batch, labels)
            self._route.start(pairs, self._rows, self.head, joint=self.policy == "joint", exploring=self.exploring)
            for module in self._watched:
                self._route.watch(self._patches, module)

    def close(self, *, failed: bool = False) -> None:
        """Leave the model as it was. After a failure, the step's statistics are dropped too."""
        self._patches.undo()
        self._route.finish()
        self.capture.records, self._batches = [], (None, None)
        if failed:
            self._statistics.restore(self._before)
            self._after = []
        self._before = []

    def settle_statistics(self) -> None:
        """Activation checkpointing runs both domains again during backward; undo what that added."""
        self._statistics.restore(self._after)
        self._after = []

    def uses_head(self, loss: Tensor) -> bool:
        return any(self.head in (None, record.name) for record in feeding(loss, self.capture.records))

    def source_record(self, loss: Tensor, labels: Tensor) -> Record:
        if self.head is None:
            layers = [record for record in self.capture.records if record.name != self._features]
            self.head = choose_head(self.model, feeding(loss, layers), labels)
        index = self.capture.first(self.head)
        if index is None:
            raise RuntimeError(
                f"The head {self.head!r} did not run in this training_step. Name one that does in `head=`."
            )
        record = self.capture.records[index]
        if not is_flat(record.output):
            raise not_flat_error(record)
        return record

    def domains(self) -> tuple[Domain, Domain]:
        """Both domains, after :meth:`source_record`; the target runs now unless it shared the source's batch."""
        assert self.head is not None
        self._route.stop_watching()
        call = self._route.call_of(self.capture.first(self.head) or 0)
        path, source, rows = self._route.path_to(call), self._read(0), self._rows
        assert source is not None and source.logits is not None
        if self.exploring:
            self._check_input(path)
        if call is not None and call.joined:
            target = Domain(source.features[rows:], source.logits[rows:])
            source = Domain(source.features[:rows], source.logits[:rows])
        else:
            if self.policy == "joint":
                self._fall_back(path)
            if len(source.features) != rows:
                raise ValueError(
                    f"The head got {len(source.features)} rows, but the batch has {rows} labels. Per-token outputs are"
                    " not supported; if the step stacks several views, pass `labels=` a callable that stacks theirs."
                )
            target = self._run_target(path)
        if self.exploring:
            self.exploring, self._watched = False, list({call.module: None for call in path or []})
            norm = f"batch_norm={self.policy!r}: {POLICIES[self.policy]}" if self._statistics.layers else "no BatchNorm"
            rank_zero_info(f"DomainAdaptation: head {self.head!r}, {source.features.shape[1]} features; {norm}.")
        return source, target

    def _read(self, start: int) -> Domain | None:
        assert self.head is not None
        index = self.capture.first(self.head, start)
        if index is None:
            return None
        head = self.capture.records[index]
        if isinstance(self._features, str):
            index = self.capture.first(self._features, start)
            if index is None:
                raise RuntimeError(f"The layer `features={self._features!r}` did not run. Name one that does.")
            features = as_rows(self.capture.records[index].output, None)
        else:
            features = as_rows(head.input, self._features)
        if len(features) != len(head.output):
            raise ValueError(
                f"There are {len(features)} rows of features but {len(head.output)} of logits."
                " `features` must give one row a sample, from a layer that leads to the head."
            )
        return Domain(features, head.output.reshape(len(features), -1))

    def _run_target(self, path: list[Call] | None) -> Domain:
        start = len(self.capture.records)
        self.capture.row_weights = None
        after_source = self._statistics.save() if self.policy == "source" else []
        if self.policy == "target":
            self._statistics.restore(self._before)
        with ExitStack() as stack:
            if not self._trains_on_target:
                device = self.capture.records[0].output.device
                stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
                stack.enter_context(evaluating(self.model) if self.policy == "source" else torch.no_grad())
            self._call_model(path, start)
        self._statistics.restore(after_source)
        if self._trains_on_target or self.policy == "target":
            self._after = after_source or self._statistics.save()
        target = self._read(start)
        if target is None:
            raise RuntimeError(f"The target's forward pass did not reach the head {self.head!r}. {_PASS_FORWARD}")
        return target

    def _call_model(self, path: list[Call] | None, start: int) -> None:
        assert self.head is not None
        source_batch, target_batch = self._batches
        has_forward = not type(self.model).forward.__module__.startswith(("lightning.", "pytorch_lightning."))
        if self._forward is None and path is None and not has_forward:
            raise RuntimeError(
                f"{type(self.model).__name__} has no `forward`, and its training_step computes outside any module on"
                f" the way to the head, so the target cannot follow it. {_PASS_FORWARD}"
            )
        try:
            if self._forward is not None:
                self._forward(self.model, target_batch)
            elif path is not None:
                self._route.replay(path)
            else:
                call_on_inputs(self.model, target_batch)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:
            # A model that computes its own loss may fail for want of labels, after the head has done its part.
            if self.capture.first(self.head, start) is None:
                raise ValueError(
                    f"The model refused the target batch, of shape {describe(target_batch)}; the source's is"
                    f" {describe(source_batch)}. Give the target the source's transforms and layout, or pass"
                    f" `forward=`. The model said: {error}"
                ) from error

    def _fall_back(self, path: list[Call] | None) -> None:
        self.policy = "target"
        if self._forward is not None:
            reason = "`forward=` runs the target by itself"
        elif path is None:
            reason = "training_step computes outside any module on the way to the head"
        else:
            reason = "their shapes differ, or the model takes labels, is checkpointed, or returns more than rows"
        if self._statistics.layers:
            rank_zero_warn(
                f"The two domains cannot share one batch, because {reason}. DomainAdaptation fell back to"
                f" batch_norm='target': {POLICIES['target']}."
            )

    def _check_input(self, path: list[Call] | None) -> None:
        altered = self._route.altered_input(path)
        if altered is None:
            return
        (spread, centre), (batch_spread, batch_centre) = (torch.std_mean(x.detach().float()) for x in altered)
        cause = "The network's input is not the batch's: training_step preprocesses it, and the target bypasses that."
        mend = "Move the preprocessing into `forward` or the datasets, or pass `forward=`."
        if (centre - batch_centre).abs() > batch_spread / 2 or not batch_spread / 2 <= spread <= 2 * batch_spread:
            raise ValueError(f"{cause} The target would arrive on another scale. {mend}")
        rank_zero_warn(f"{cause} That is fine for an augmentation. Otherwise: {mend}")
