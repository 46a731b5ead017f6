"""What tasks with a label at every position share: a sample of those positions, as rows."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_ctc.domain import Domain
from lightning_ctc.functional._labels import IGNORED, as_label_sets
from lightning_ctc.functional._portable import upload
from lightning_ctc.functional._tensors import every_nth
from lightning_ctc.tasks.base import Draw, Seen, Task

#: By convention, the label of a pixel that has no class.
VOID = 255
#: This many of the first batch's positions, and every value that it holds, decide the task.
EVIDENCE_ROWS = 65_536


class GridTask(Task):
    """Every sample gets the same random numbers, so that it gives the same rows on whichever rank it lies."""

    has_positions = True

    def encode(self, labels: Tensor) -> Tensor:
        return as_label_sets(labels, self.num_classes) if self.multilabel else super().encode(labels)

    def rows(self, seen: Seen, draw: Draw) -> tuple[Domain, Tensor | None]:
        over = seen.logits if seen.labels is None else seen.labels
        samples, grid = len(over), over.shape[2:]
        mask = None if seen.mask is None else _resized(seen.mask, grid).flatten(1)
        kept = None if mask is None else mask.flatten().nonzero()[:, 0].cpu()
        count, weights = samples * math.prod(grid) if kept is None else len(kept), None
        steps = torch.arange(draw.each) + torch.rand(draw.each, generator=torch.Generator().manual_seed(draw.seed))
        if count <= samples * draw.each:
            places = torch.arange(count) if kept is None else kept
        elif seen.labels is None or not draw.by_class:
            evenly = (torch.arange(samples)[:, None] + steps.double() / draw.each).flatten() * (count / samples)
            places = evenly.long().clamp_max(count - 1)
            places = places if kept is None else kept[places]
        else:
            places, weights = _by_class(*self._strata(seen.labels.flatten(2), mask), steps / draw.each)
        where = _unravel(places, (samples, *grid))
        features, logits = (_at(values, where, grid) for values in seen[:2])
        if seen.labels is None:
            return Domain(features, logits), None
        labels = _at(seen.labels, where, grid)
        labels = _without_void(labels, self.num_classes)
        if labels.shape[1] == 1 and labels.is_floating_point() and self.num_classes > 2:
            # MONAI keeps class numbers as floats. A fraction becomes a class that is out of range.
            labels = labels.long().where(labels == labels.round(), self.num_classes)
        labels = self.encode(labels if self.multilabel or labels.shape[1] == 1 else labels.clamp_min(0))
        return Domain(features, logits, labels), torch.ones(
            len(logits), device=logits.device
        ) if weights is None else weights

    def _strata(self, labels: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, int]:
        """Each position's group, whether it counts, and the number of groups."""
        last = self.num_classes
        if labels.shape[1] == 1:
            labels = _without_void(labels[:, 0], last)
            # A label that is out of range gets a group of its own, so that it is drawn and reported.
            groups, counts = (labels + 0.5).long().clamp(0, last), labels != IGNORED
        elif self.multilabel:
            # By its rarest label, as a common one may cover it.
            present = (labels > 0.5) & (labels <= 1)
            rarity = present / present.sum(2, keepdim=True).clamp_min(1)
            groups, counts = rarity.argmax(1).where(present.any(1), last), (labels >= 0).any(1)
        else:
            groups, counts = labels.to(torch.promote_types(labels.dtype, torch.uint8)).argmax(1), (labels > 0).any(1)
        return groups, counts if mask is None else counts & mask.to(counts.device), last + 1


def labels_as_rows(labels: Tensor, num_classes: int) -> Tensor:
    """Enough of a grid's labels to tell the task by."""
    rows = _without_void(labels, num_classes).movedim(1, -1).flatten(0, -2)
    if rows.shape[1] > 1:
        sums = rows.sum(1)
        return torch.cat([every_nth(rows, EVIDENCE_ROWS), rows[torch.stack([sums.argmin(), sums.argmax()])]])
    if num_classes <= 2 and (labels == VOID).any() and not (rows > 0).any():
        raise ValueError(
            f"The masks hold only 0 and {VOID}, and {VOID} marks a pixel to ignore. If it is the foreground, pass"
            " `labels=lambda batch: ...`, which gives masks of 0 and 1."
        )
    return every_nth(rows.unique()[:, None], EVIDENCE_ROWS)


def _without_void(labels: Tensor, num_classes: int) -> Tensor:
    labels = labels if labels.is_floating_point() else labels.long()
    is_void = (labels < 0) | (labels == VOID) if num_classes <= VOID else labels < 0
    return labels.masked_fill(is_void, IGNORED)


def _by_class(groups: Tensor, counts: Tensor, size: int, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Half of a sample's draws go evenly to the classes that it holds, so that a rare one is never missed."""
    samples, positions = groups.shape
    sizes = torch.zeros(samples, size, device=groups.device).scatter_add_(1, groups, counts.float())
    by_group = (1 / sizes.sum(1, keepdim=True) + 1 / ((sizes > 0).sum(1, keepdim=True) * sizes)) / 2
    chances = by_group.nan_to_num(0, 0).gather(1, groups) * counts
    total = chances.cumsum(1)
    places = torch.searchsorted(
        total, upload(steps.to(total.dtype), total.device) * total[:, -1:], right=True
    ).clamp_max(positions - 1)
    weights = (1 / (positions * chances.gather(1, places))).nan_to_num(0, 0)
    return (places + positions * torch.arange(samples, device=places.device)[:, None]).flatten(), weights.flatten()


def _unravel(places: Tensor, shape: Sequence[int]) -> tuple[Tensor, ...]:
    return tuple(places // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))


def _at(values: Tensor, where: Sequence[Tensor], grid: Sequence[int]) -> Tensor:
    """``(rows, channels)``: the cells of ``values`` that hold those positions of a grid of another resolution."""
    cells = [_nearest(place, *sizes) for place, *sizes in zip(where[1:], grid, values.shape[2:], strict=True)]
    return values.movedim(1, -1)[tuple(upload(index, values.device) for index in (where[0], *cells))]


def _nearest(places: Tensor, size: int, other_size: int) -> Tensor:
    return places if size == other_size else (2 * places + 1) * other_size // (2 * size)


def _resized(mask: Tensor, grid: Sequence[int]) -> Tensor:
    for dim, size in enumerate(grid, 1):
        if mask.shape[dim] != size:
            mask = mask.index_select(dim, _nearest(torch.arange(size, device=mask.device), size, mask.shape[dim]))
    return mask
