"""A bounded record of a run, from which its scores and plots are made."""

import math
from collections import deque
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lightning_ctc._batches import map_entries
from lightning_ctc.domain import Domain
from lightning_ctc.engine.checkpoint import HistoryState
from lightning_ctc.functional._tensors import every_nth

#: The curves keep at most this many points, by thinning evenly.
MOST_POINTS = 256
#: About this many of each domain's latest rows are kept.
WINDOW_ROWS = 512
#: The "before" picture uses the first batches, up to this many.
EARLY_BATCHES = 4
#: Wider features are projected at random to this width, which keeps their largest principal components.
WIDTH = 64


class History:
    """Holds small copies on the device, so recording never waits for an accelerator.

    A view would keep all of a ViT's tokens alive, and CUDA graphs would overwrite it.
    """

    def __init__(self, saved: HistoryState | None = None) -> None:
        state: dict[str, Any] = dict(saved or {})
        self.batches: int = state.get("batches", 0)
        self.period: int = state.get("period", 1)
        self.points: list[dict[str, Any]] = list(state.get("points", []))
        early, recent = state.get("early", []), state.get("recent", [])
        self.early: list[tuple[Tensor, Tensor]] = [(_narrowed(a), _narrowed(b)) for a, b in early]
        self.recent: deque[tuple[Tensor, Tensor, Tensor | None]] = deque(
            (_narrowed(a), _narrowed(b), logits) for a, b, logits in recent
        )

    def add(
        self, step: int, terms: dict[str, Tensor], prior: Tensor | None, source: Domain | None, target: Domain | None
    ) -> None:
        if self.batches % self.period == 0:
            self.points.append(
                {
                    "step": step,
                    "terms": {name: term.clone() for name, term in terms.items()},
                    "prior": prior if prior is None else prior.clone(),
                }
            )
            if len(self.points) > MOST_POINTS:
                self.points, self.period = self.points[::2], 2 * self.period
        self.batches += 1
        if source is None or target is None:
            return
        rows, target_rows = _narrowed(_sample(source.features)), _narrowed(_sample(target.features))
        if len(self.early) < EARLY_BATCHES and len(self.early) * len(rows) < WINDOW_ROWS // 2:
            self.early.append((rows, target_rows))
        self.recent.append((rows, target_rows, None if target.logits is None else _sample(target.logits)))
        while (len(self.recent) - 1) * max(len(rows), len(target_rows)) >= WINDOW_ROWS:
            self.recent.popleft()

    def target_logits(self) -> Tensor | None:
        """The latest target rows' logits, on the CPU."""
        parts = [_unmasked(logits).cpu() for _, _, logits in self.recent if logits is not None]
        parts = [logits for logits in parts if logits.isfinite().all()]
        return torch.cat(parts) if parts else None

    def state_dict(self) -> HistoryState:
        """Without the batches that overflowed."""
        # As floats, since a checkpoint would store each tensor as a file of its own.
        points: list[dict[str, Any]] = [
            point | {"terms": {name: float(x) for name, x in point["terms"].items()}} for point in self.points
        ]
        return {
            "batches": self.batches,
            "period": self.period,
            "points": [x for x in points if math.isfinite(sum(x["terms"].values())) and _is_finite([x["prior"]])],
            "early": [batch for batch in map(_unmasked, self.early) if _is_finite(batch)],
            "recent": [batch for batch in map(_unmasked, self.recent) if _is_finite(batch)],
        }


def _sample(rows: Tensor) -> Tensor:
    return every_nth(rows, WINDOW_ROWS).clone()


def _narrowed(rows: Tensor) -> Tensor:
    return rows if rows.shape[1] <= WIDTH else rows @ _projection(rows.shape[1], rows.device, rows.dtype)


@lru_cache(maxsize=2)
def _projection(width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return (torch.randn(width, WIDTH, generator=torch.Generator().manual_seed(0)) / WIDTH**0.5).to(device, dtype)


def _unmasked(held: Any) -> Any:
    """A masked class's logit is minus infinity, which is no fault."""
    return map_entries(held, lambda _, x: x if x is None else x.nan_to_num(torch.nan, torch.inf, -1e4))


def _is_finite(held: Iterable[Tensor | None]) -> bool:
    return all(math.isfinite(x.sum()) for x in held if x is not None)
