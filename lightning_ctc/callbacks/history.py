"""A bounded record of a run, from which its scores and plots are made."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from lightning_ctc.domain import Domain
from lightning_ctc.functional._tensors import every_nth

#: The curves keep at most this many points, by thinning evenly.
MOST_POINTS = 256
#: About this many of each domain's latest rows are kept.
WINDOW_ROWS = 512
#: The "before" picture uses the first batches, up to this many.
EARLY_BATCHES = 4


class History:
    """Holds references to detached tensors, so recording never waits for an accelerator."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        state = state or {}
        self.batches: int = state.get("batches", 0)
        self.period: int = state.get("period", 1)
        self.points: list[dict[str, Any]] = list(state.get("points", []))
        self.early: list[tuple[Tensor, Tensor]] = list(state.get("early", []))
        self.recent: deque[tuple[Tensor, Tensor, Tensor | None]] = deque(state.get("recent", []))

    def add(self, step: int, terms: dict[str, Tensor], prior: Tensor | None, source: Domain, target: Domain) -> None:
        if self.batches % self.period == 0:
            self.points.append({"step": step, "terms": dict(terms), "prior": prior})
            if len(self.points) > MOST_POINTS:
                self.points, self.period = self.points[::2], 2 * self.period
        self.batches += 1
        rows, target_rows = every_nth(source.features, WINDOW_ROWS), every_nth(target.features, WINDOW_ROWS)
        if len(self.early) < EARLY_BATCHES and len(self.early) * len(rows) < WINDOW_ROWS // 2:
            self.early.append((rows, target_rows))
        self.recent.append(
            (rows, target_rows, None if target.logits is None else every_nth(target.logits, WINDOW_ROWS))
        )
        while (len(self.recent) - 1) * max(len(rows), len(target_rows)) >= WINDOW_ROWS:
            self.recent.popleft()

    def target_logits(self) -> Tensor | None:
        """The latest target rows' logits, on the CPU."""
        parts = [logits.cpu() for _, _, logits in self.recent if logits is not None and logits.isfinite().all()]
        return torch.cat(parts) if parts else None

    def state_dict(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, list | deque) else value for name, value in vars(self).items()}
