"""Reads either domain out of a pass, by a trace: as rows or as grids, with its labels and its mask."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ctc.capture.grids import read_grids, with_labels, with_mask
from lightning_ctc.capture.labels import one_a_row
from lightning_ctc.capture.recording import LossCall, Recording
from lightning_ctc.capture.rows import read_rows
from lightning_ctc.capture.target_batches import Maker, TargetBatches
from lightning_ctc.capture.trace import Overrides, Site, Trace
from lightning_ctc.tasks.base import Seen


@dataclass(frozen=True)
class Extractor:
    model: nn.Module
    overrides: Overrides
    trace: Trace

    def read(self, recording: Recording, site: Site) -> Seen:
        if self.trace.grid is not None:
            return read_grids(recording, site, self.overrides.features, self.trace.grid)
        return read_rows(recording, site, self.overrides.features, is_aligned=self.trace.is_aligned)

    def labelled(self, recording: Recording, site: Site, call: LossCall | None, labels: Tensor | None) -> Seen:
        """A grid takes its labels from ``call`` where that shows them. Rows always take ``labels``."""
        seen = self.read(recording, site)
        if self.trace.grid is not None:
            return with_labels(seen, site.logits(recording), self.trace.grid, call, labels)
        assert labels is not None
        return seen._replace(labels=one_a_row(labels, len(seen.features)))

    def with_other_sources(self, seen: Seen, recording: Recording, site: Site) -> Seen:
        """The rows of each further source follow the first's."""
        parts = [seen]
        for loss, head_calls, _ in self.trace.other_sources:
            if loss < len(recording.losses) and max(head_calls) < len(recording.of_layer(site.head)):
                other = site._replace(head_calls=head_calls, loss=None if site.loss is None else loss)
                parts.append(self.labelled(recording, other, None, recording.losses[loss].labels.detach()))
        if len(parts) == 1 or seen.labels is None:
            return seen
        if len({part.labels.shape[1:] for part in parts if part.labels is not None}) > 1:
            raise ValueError(
                "The sources' labels have different shapes. Give them all as classes, or all as probabilities."
            )
        return Seen(*(torch.cat([part[field] for part in parts]) for field in range(3)))  # type: ignore[misc]

    def masked(self, seen: Seen, mask: Tensor | None) -> Seen:
        if mask is not None and not mask.any():
            raise ValueError("The mask leaves nothing of a batch. It must be true at the positions that count.")
        if mask is None or self.trace.grid is not None:
            return with_mask(seen, mask)
        if mask.numel() == len(seen.features):
            return seen._replace(mask=mask.flatten())
        if self.overrides.mask is None or seen.labels is not None:
            return seen
        raise ValueError(
            f"`mask` gives {tuple(mask.shape)} entries, but the head gives {len(seen.features)} rows of logits. For a"
            " head that pools its positions, leave `mask` out."
        )

    def for_target(
        self, step: Callable[[Any], Any], site: Site, batches: TargetBatches
    ) -> tuple[Callable[[Any], Any], Site, Maker]:
        """What the target runs, where it is read, and its batch: the source's step, unless `forward=` replaces it."""
        if self.overrides.forward is None:
            return step, site, batches.for_step(self.trace)
        return partial(self.overrides.forward, self.model), site._replace(head_calls=(0,)), batches.as_it_came
