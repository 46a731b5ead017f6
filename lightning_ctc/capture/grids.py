"""Reads a head that gives logits at every pixel or token, and lays the step's labels on the same grid."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from lightning_ctc._batches import tensors
from lightning_ctc.capture.graph import Upstream, own_rows, plain, positions_fed, rows_fed
from lightning_ctc.capture.recording import LayerCall, LossCall, Recording
from lightning_ctc.capture.rows import Features, feature_layer, is_flat
from lightning_ctc.capture.trace import Grid, Site
from lightning_ctc.functional._labels import IGNORED
from lightning_ctc.tasks.base import Seen

_PASS_MAP = "Pass `labels=lambda batch: ...`, returning one label for each of the head's pixels or tokens."


def has_positions(head: LayerCall, module: nn.Module | None, call: LossCall | None, labels: Tensor | None) -> bool:
    """Whether the loss reads the head's positions one by one, and not pooled. ``labels`` are the batch's usual ones."""
    if not isinstance(head.output, Tensor) or head.output.ndim < 3:
        return False
    output = own_rows(head, head.output)
    if is_flat(output):
        # One score a token. Under a softmax they are the choices of one question.
        fits = isinstance(labels, Tensor) and labels.shape[:2] == output.shape[:2]
        return (
            isinstance(module, nn.Linear)
            and output.shape[1] > 1
            and (fits if call is None else call.criterion.is_sigmoid)
        )
    if call is None:
        return not isinstance(labels, Tensor) or labels.ndim > 1
    prediction = call.prediction
    if not is_flat(prediction):
        return True
    if len(prediction) == len(output):
        return call.criterion.is_sigmoid and prediction[0].numel() not in (output.shape[1], output.shape[-1])
    return len(prediction) > len(output) or rows_fed(prediction, [head]) is None


def class_axis(head: LayerCall, module: nn.Module | None) -> int:
    given = (*tensors(head.input), torch.empty(0))[0]
    return -1 if not isinstance(module, _ConvNd) and given.shape[:-1] == head.output.shape[:-1] else 1


def logit_layer(head: LayerCall, recording: Recording, loss: Tensor) -> str | None:
    """The outermost module around a convolution that still gives logits: it may upsample, or add a skip connection."""
    upstream, found = Upstream(loss), None
    for call in recording.after(head):
        encloses = head.name.startswith(f"{call.name}.") or not call.name
        if encloses and isinstance(call.output, Tensor) and call.output.ndim == head.output.ndim:
            own, given = Upstream(call.output), own_rows(call, call.output)
            is_alike = given.shape[:2] == own_rows(head, head.output).shape[:2]
            if is_alike and call.output in upstream and own.layers([head]) and not own.is_squashed:
                found = call.name
    return found


def read_grids(recording: Recording, site: Site, features: Features, grid: Grid) -> Seen:
    head = site.layers(recording)[0]
    layer = feature_layer(head, recording, features) if isinstance(features, str) else head
    given = layer.output if isinstance(features, str) else layer.input
    values = own_rows(layer, features(given) if callable(features) else (*tensors(given), torch.empty(0))[0])
    call = site.logits(recording)
    logits = own_rows(call, call.output)
    if values.ndim != logits.ndim or len(values) != len(logits):
        raise ValueError(
            f"The logits have shape {tuple(logits.shape)}, so the features need a vector at each position too, but"
            f" they have shape {tuple(values.shape)}. Name another layer in `features=` or `head=`."
        )
    return Seen(plain(values).movedim(grid.axis, 1), plain(logits).movedim(grid.axis, 1))


def how_labels_lie(call: LossCall, logits: LayerCall, axis: int) -> str:
    """One of ``Grid.labels``."""
    output = own_rows(logits, logits.output)
    rows = _as_rows(call, call.prediction, output, axis)
    if rows is None:
        return "entry"
    is_same = call.prediction is logits.passed_on
    fed = None if is_same or rows.numel() > output.numel() else positions_fed(rows, logits, axis)
    if is_same or (fed is not None and len(fed) == len(rows) and fed.equal(torch.arange(len(fed), device=fed.device))):
        return "in order"
    if fed is not None:
        return "traced"
    return "resampled" if call.prediction.ndim > 2 and len(call.prediction) == len(output) else "entry"


def with_labels(seen: Seen, logits: LayerCall, grid: Grid, call: LossCall | None, entry: Tensor | None) -> Seen:
    """The labels come from the loss's ``call`` if there is one, and else from the batch's ``entry``."""
    if call is None or grid.labels == "entry":
        if entry is None:
            raise ValueError(f"This step calls no loss function on the head's output, as the first did. {_PASS_MAP}")
        labels = plain(entry.detach())
        labels = labels if grid.ignored == IGNORED else labels.long().masked_fill(labels == grid.ignored, IGNORED)
        return _laid_on(seen, labels, grid.axis, is_exact=True)
    if grid.labels == "resampled":
        return _laid_on(seen, plain(call.labels.detach()), grid.axis, is_exact=False)
    output = own_rows(logits, logits.output)
    given, rows = plain(call.labels.detach()), _as_rows(call, call.prediction, output, grid.axis)
    assert rows is not None
    soft = _as_rows(call, given, output, grid.axis) if given.shape == call.prediction.shape else None
    labels = given.reshape(-1, 1) if soft is None else soft
    if grid.labels == "traced" or len(labels) != seen.logits[:, 0].numel():
        fed = positions_fed(rows, logits, grid.axis)
        if fed is None:
            raise ValueError(
                f"The step now blends the head's positions before its loss, as at first it did not. {_PASS_MAP}"
            )
        labels = labels[fed].masked_fill(fed[:, None] < 0, IGNORED) if len(labels) else fed[:, None] * 0 + IGNORED
    return seen._replace(labels=labels.view(len(seen.logits), *seen.logits.shape[2:], -1).movedim(-1, 1))


def with_mask(seen: Seen, mask: Tensor | None) -> Seen:
    """``mask`` in the shape of the grid, which for some sequence models has time first."""
    if mask is None:
        return seen
    shape = seen.logits[:, 0].shape
    mask = mask[:, 0] if mask.ndim == len(shape) + 1 and mask.shape[1] == 1 else mask
    mask = mask.T if mask.shape != shape and mask.shape == shape[::-1] and mask.ndim == 2 else mask
    mask = mask.view(-1, *[1] * (len(shape) - 1)) if mask.ndim == 1 else mask
    is_resized = mask.ndim == len(shape) and (len(shape) > 2 or mask.shape[1] == 1 or seen.logits.stride(2) == 1)
    if mask.shape != shape and not (is_resized and len(mask) == shape[0]):
        raise ValueError(
            f"The mask has shape {tuple(mask.shape)}, but the head gives logits at {tuple(shape)} positions. Pass"
            " `mask=lambda batch: ...`, which is true at each of those that counts."
        )
    return seen._replace(mask=mask)


def _as_rows(call: LossCall, values: Tensor, output: Tensor, axis: int) -> Tensor | None:
    """The loss function's prediction or labels as ``(positions, classes)``; ``None`` if it takes a class at a time."""
    width = output.shape[axis]
    if width == 1:
        return values.reshape(-1, 1)
    if call.criterion.takes_indices or values.shape != output.shape:
        axis = 1
    return values.movedim(axis, -1).reshape(-1, width) if values.ndim > 1 and values.shape[axis] == width else None


def _laid_on(seen: Seen, labels: Tensor, axis: int, *, is_exact: bool) -> Seen:
    """``is_exact`` says that nothing has shown how a sequence of labels lies beside one of another length."""
    (samples, width, *sides), given = seen.logits.shape, tuple(labels.shape)
    if len(sides) == 1 and labels.ndim == 2 and given != (samples, *sides) == given[::-1]:
        labels = labels.T
    if len(sides) == 1 and labels.ndim > 2 and axis == -1 and labels.shape[1] != sides[0]:
        # The patches of a vision transformer.
        sides, axis = _folded(sides[0], labels.shape[-2:]), 1
        seen = Seen(seen.features.unflatten(2, sides), seen.logits.unflatten(2, sides)) if sides else seen
    if labels.ndim == len(sides) + 1:
        labels = labels[:, None]
    elif labels.ndim > 1:
        is_last = labels.shape[1] not in (1, width) or (axis == -1 and labels.shape[-1] in (1, width))
        labels = labels.movedim(-1, 1) if is_last else labels
    scales = [size / side for size, side in zip(labels.shape[2:], sides, strict=False)]
    fits = sides and labels.ndim == len(sides) + 2 and len(labels) == samples and labels.shape[1] in (1, width)
    if not fits or max(scales) > 2 * min(scales) or (is_exact and len(sides) == 1 and scales != [1]):
        raise ValueError(
            f"The head gives logits at {(samples, *seen.logits.shape[2:])} positions, but the labels have shape"
            f" {given}. {_PASS_MAP} If a later module pools the positions, name that module in `head=`."
        )
    return seen._replace(labels=labels)


def _folded(patches: int, picture: Sequence[int]) -> list[Any]:
    height = round(math.sqrt(patches * picture[0] / picture[1]))
    return [height, patches // height] if height and patches % height == 0 else []
