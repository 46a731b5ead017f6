"""Runs the user's traced step on one batch, in eval mode and without side effects."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ctc._batches import cloned, tensors
from lightning_ctc.capture.extraction import Extractor
from lightning_ctc.capture.hooks import Hooks
from lightning_ctc.capture.normalization import RunningStatistics, noisy_layers
from lightning_ctc.capture.recording import FUNCTION, Recording, Until
from lightning_ctc.capture.target_batches import TargetBatches
from lightning_ctc.capture.target_pass import PASS_FORWARD, RefusedError, TargetPasses
from lightning_ctc.capture.trace import Site
from lightning_ctc.tasks.base import Seen


@dataclass
class Replay:
    """Repeats the calls of the latest tracing step. It gives ``None`` for a batch on which the step does others.

    Attributes:
        label_call: The number of the loss call that has the labels, if one does.
        batches: That step's, as their loaders gave them.
        precision: Makes the context that the step runs in.
        training: The modules that were in training mode in that step.
        quiet: The modules inside which no function is watched.
    """

    extractor: Extractor
    site: Site
    label_call: int | None
    step: Callable[[Any], Any]
    hooks: Hooks
    passes: TargetPasses
    batches: TargetBatches
    device: torch.device
    precision: Callable[[], AbstractContextManager[Any]]
    training: Collection[nn.Module]
    quiet: set[nn.Module]

    @property
    def example(self) -> Any:
        return self.batches.source

    @property
    def target_example(self) -> Any:
        return self.batches.target

    def source(self, batch: Any, seed: int = 0) -> Seen | None:
        trace, overrides, found = self.extractor.trace, self.extractor.overrides, list[Tensor | None]()

        def transferred() -> Any:
            inputs = self.passes.transfer(cloned(batch))
            found.append((overrides.labels or trace.labels_in)(inputs))
            return inputs

        calls = [call for call in (self.label_call, *(x[0] for x in trace.other_sources)) if call is not None]
        until = Until(losses=max(calls) + 1) if calls else self.site.until()
        recording = self._run(self.step, transferred, self.site, until, seed)
        if recording is None:
            return None
        call = None if self.label_call is None or overrides.labels is not None else recording.losses[self.label_call]
        labels = found[-1] if call is None else call.labels
        if labels is None:
            return None
        with torch.enable_grad():
            seen = self.extractor.labelled(recording, self.site, call, labels.detach())
            seen = self._as_it_predicts(self.extractor.with_other_sources(seen, recording, self.site).detached())
        return self.extractor.masked(seen, self.batches.of(source=batch).source_mask(overrides.mask, trace))

    def target(self, batch: Any, seed: int = 0) -> Seen | None:
        batches = self.batches.of(target=batch)
        recording, site = self._run_target(batches, seed)
        if recording is None:
            return None
        mask = batches.target_mask(self.extractor.overrides.mask, self.extractor.trace)
        return self.extractor.masked(self._as_it_predicts(self.extractor.read(recording, site).detached()), mask)

    def graph(self, target_batch: Any) -> tuple[Tensor, list[Tensor]] | None:
        """The logits with their gradient, and the head's inputs."""
        recording, site = self._run_target(self.batches.of(target=target_batch), 0)
        if recording is None:
            return None
        with torch.enable_grad():
            logits = self.extractor.read(recording, site).logits
        return (logits, tensors([call.input for call in site.layers(recording)])) if logits.requires_grad else None

    def check_target(self) -> None:
        """Raise if the step gives the same rows for a target batch as for the source's, though the two differ."""
        with self.as_in_training():
            source, target = self.source(self.example), self.target(self.target_example)
        if source is None or target is None or source.features.shape != target.features.shape:
            return
        rows = source.features
        if rows.equal(target.features) and not rows.equal(rows[:1].expand_as(rows)) and self.batches.differ():
            raise RuntimeError(
                "The target's batch does not reach the model: the step gave the source's logits for it. Make"
                f" `training_step` read its inputs from its `batch` argument, or pass {PASS_FORWARD}."
            )

    def target_input(self, batch: Any) -> Tensor | None:
        return self.batches.of(target=batch).main_input(self.extractor.trace)

    @contextmanager
    def as_in_training(self) -> Iterator[None]:
        """Around a series of passes, which may come during validation. BatchNorm's statistics are put back."""
        statistics = RunningStatistics(self.extractor.model)
        modes = [(module, module.training) for module in self.training]
        for module in self.training:
            module.training = True
        saved = statistics.save()
        try:
            yield
        finally:
            statistics.restore(saved)
            for module, mode in modes:
                module.training = mode

    def _as_it_predicts(self, seen: Seen) -> Seen:
        offsets = self.extractor.trace.training_offsets
        return seen if offsets is None else seen._replace(logits=seen.logits - offsets.to(seen.logits))

    def _run_target(self, batches: TargetBatches, seed: int) -> tuple[Recording | None, Site]:
        step, site, maker = self.extractor.for_target(self.step, self.site, batches)
        return self._run(step, maker, site, site.until(), seed), site

    def _run(
        self,
        step: Callable[[Any], Any],
        batch: Callable[[], Any],
        site: Site,
        until: Until,
        seed: int,
    ) -> Recording | None:
        hooks, model, trace = self.hooks, self.extractor.model, self.extractor.trace
        # A step may need training mode, as one that unpacks an auxiliary head's output does.
        for modules in (list(model.modules()), noisy_layers(model)):
            usual, hooks.quiet = hooks.quiet, self.quiet
            try:
                hooks.follow(
                    model, self.extractor.overrides.layers(trace.layers), Recording(products=trace.head == FUNCTION)
                )
                with torch.enable_grad(), self.precision(), torch.compiler.set_stance("force_eager"):
                    self.passes.begin_step(self.device, seed)
                    recording = self.passes.run(step, batch, until, in_eval=modules)
            except RefusedError:
                continue
            finally:
                hooks.remove()
                hooks.quiet = usual
                self.passes.end_step()
            if site.is_reached_by(recording) and len(recording.losses) >= (until.losses or 0):
                return recording
        return None
