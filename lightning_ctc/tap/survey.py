"""Looks at batches through the user's step in eval mode, outside training."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ctc._batches import cloned
from lightning_ctc._domains import detached
from lightning_ctc._isolation import seeded
from lightning_ctc.domain import Domain
from lightning_ctc.tap.hooks import Hooks
from lightning_ctc.tap.normalization import noisy_layers
from lightning_ctc.tap.plan import Overrides, Plan, Site
from lightning_ctc.tap.reading import plain, read_domain
from lightning_ctc.tap.recording import FUNCTION, Recording, Until
from lightning_ctc.tap.target_batches import TargetBatches
from lightning_ctc.tap.target_pass import RefusedError, TargetPasses


@dataclass
class Surveyor:
    """Repeats the first step's calls. A method gives ``None`` for a batch on which the step does something else.

    Attributes:
        label_call: The number of the loss call that has the labels, if one does.
        example: The first source batch, as its loader gave it.
        precision: Makes the context that the step runs in.
    """

    model: nn.Module
    overrides: Overrides
    plan: Plan
    site: Site
    label_call: int | None
    step: Callable[[Any], Any]
    example: Any
    hooks: Hooks
    passes: TargetPasses
    batches: TargetBatches
    device: torch.device
    precision: Callable[[], AbstractContextManager[Any]]

    def source(self, batch: Any, seed: int = 0) -> Domain | None:
        labels: list[Tensor | None] = []

        def transferred() -> Any:
            inputs = self.passes.transfer(cloned(batch))
            labels.append((self.overrides.labels or self.plan.labels_in)(inputs))
            return inputs

        until = self.site.until() if self.label_call is None else Until(losses=self.label_call + 1)
        recording = self._run(self.step, transferred, self.site, until, seed)
        if recording is None:
            return None
        if self.label_call is not None and self.overrides.labels is None:
            labels.append(recording.losses[self.label_call].labels)
        domain = self._read(recording, self.site)
        return None if labels[-1] is None else domain._replace(labels=plain(labels[-1].detach()))

    def target(self, batch: Any, seed: int = 0) -> Domain | None:
        batches, forward = self.batches.of(self.example, batch), self.overrides.forward
        site = self.site if forward is None else self.site._replace(head_calls=(0,))
        step = self.step if forward is None else partial(forward, self.model)
        maker = batches.for_step(self.plan) if forward is None else batches.as_it_came
        recording = self._run(step, maker, site, site.until(), seed)
        return None if recording is None else self._read(recording, site)

    def _read(self, recording: Recording, site: Site) -> Domain:
        return detached(read_domain(recording, site, self.overrides.features, is_aligned=self.plan.is_aligned))

    def _run(
        self, step: Callable[[Any], Any], batch: Callable[[], Any], site: Site, until: Until, seed: int
    ) -> Recording | None:
        hooks = self.hooks
        # A step may need training mode, as one that unpacks an auxiliary head's output does.
        for modules in (self.model.modules(), noisy_layers(self.model)):
            try:
                hooks.record_layers(self.model, self.overrides.layers([self.plan.head]))
                hooks.surround(hooks.quiet)
                hooks.recording = Recording(products=self.plan.head == FUNCTION)
                with seeded(seed), torch.enable_grad(), self.precision(), torch.compiler.set_stance("force_eager"):
                    self.passes.begin_step(self.device)
                    recording = self.passes.run(step, batch, until, in_eval=modules)
            except RefusedError:
                continue
            finally:
                hooks.remove()
                self.passes.end_step()
            if site.is_reached_by(recording) and len(recording.losses) >= (until.losses or 0):
                return recording
        return None
