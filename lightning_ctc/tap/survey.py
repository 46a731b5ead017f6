"""Looks at batches through the user's step in eval mode, outside training."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ctc._batches import cloned
from lightning_ctc._isolation import seeded
from lightning_ctc.tap.hooks import Hooks
from lightning_ctc.tap.normalization import noisy_layers
from lightning_ctc.tap.plan import Site
from lightning_ctc.tap.reader import Reader
from lightning_ctc.tap.recording import FUNCTION, Recording, Until
from lightning_ctc.tap.target_batches import TargetBatches
from lightning_ctc.tap.target_pass import RefusedError, TargetPasses
from lightning_ctc.tasks.base import Seen


@dataclass
class Surveyor:
    """Repeats the calls of the latest exploring step. It gives ``None`` for a batch on which the step does others.

    Attributes:
        label_call: The number of the loss call that has the labels, if one does.
        batches: That step's, as their loaders gave them.
        precision: Makes the context that the step runs in.
    """

    reader: Reader
    site: Site
    label_call: int | None
    step: Callable[[Any], Any]
    hooks: Hooks
    passes: TargetPasses
    batches: TargetBatches
    device: torch.device
    precision: Callable[[], AbstractContextManager[Any]]

    @property
    def example(self) -> Any:
        return self.batches.source

    def source(self, batch: Any, seed: int = 0) -> Seen | None:
        plan, overrides, found = self.reader.plan, self.reader.overrides, list[Tensor | None]()

        def transferred() -> Any:
            inputs = self.passes.transfer(cloned(batch))
            found.append((overrides.labels or plan.labels_in)(inputs))
            return inputs

        until = self.site.until() if self.label_call is None else Until(losses=self.label_call + 1)
        recording = self._run(self.step, transferred, self.site, until, seed)
        if recording is None:
            return None
        call = None if self.label_call is None or overrides.labels is not None else recording.losses[self.label_call]
        labels = found[-1] if call is None else call.labels
        if labels is None:
            return None
        with torch.enable_grad():
            seen = self.reader.labelled(recording, self.site, call, labels.detach()).detached()
        return self.reader.masked(seen, self.batches.of(source=batch).source_mask(overrides.mask, plan))

    def target(self, batch: Any, seed: int = 0, training: Collection[nn.Module] = ()) -> Seen | None:
        """The modules in ``training`` stay as they are."""
        batches = self.batches.of(target=batch)
        step, site, maker = self.reader.for_target(self.step, self.site, batches)
        recording = self._run(step, maker, site, site.until(), seed, training)
        if recording is None:
            return None
        mask = batches.target_mask(self.reader.overrides.mask, self.reader.plan)
        return self.reader.masked(self.reader.read(recording, site).detached(), mask)

    def main_input(self, batch: Any, *, of_source: bool) -> Tensor | None:
        batches = self.batches.of(source=batch) if of_source else self.batches.of(target=batch)
        return batches.main_input(self.reader.plan, of_source=of_source)

    def _run(
        self,
        step: Callable[[Any], Any],
        batch: Callable[[], Any],
        site: Site,
        until: Until,
        seed: int,
        training: Collection[nn.Module] = (),
    ) -> Recording | None:
        hooks, model, plan = self.hooks, self.reader.model, self.reader.plan
        # A step may need training mode, as one that unpacks an auxiliary head's output does.
        for modules in (model.modules(), noisy_layers(model)):
            try:
                hooks.follow(
                    model, self.reader.overrides.layers(plan.layers), Recording(products=plan.head == FUNCTION)
                )
                with seeded(seed), torch.enable_grad(), self.precision(), torch.compiler.set_stance("force_eager"):
                    self.passes.begin_step(self.device)
                    recording = self.passes.run(step, batch, until, in_eval=[x for x in modules if x not in training])
            except RefusedError:
                continue
            finally:
                hooks.remove()
                self.passes.end_step()
            if site.is_reached_by(recording) and len(recording.losses) >= (until.losses or 0):
                return recording
        return None
