"""Labels as class memberships, and the weights that move them to another prior."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_ctc.functional._portable import portable, solve_ex
from lightning_ctc.functional._tensors import TINY, full_precision, is_free_to_read, normalize

IGNORED = -100


def memberships(labels: Tensor, num_classes: int) -> Tensor:
    """``(rows, classes)``: one-hot or soft rows; an ignored row is all zeros."""
    if labels.ndim == 2:
        return full_precision(labels)
    return (labels[:, None] == torch.arange(num_classes, device=labels.device)).float()


def check_label_shape(labels: Tensor, rows: int, num_classes: int) -> Tensor:
    """Return integer classes ``(rows,)`` or probabilities ``(rows, classes)``, without reading any value."""
    if labels.shape == (rows, 1):
        labels = labels[:, 0]
    if labels.shape == (rows, num_classes):
        return full_precision(labels.detach())
    if labels.shape != (rows,):
        raise ValueError(
            f"Labels must have shape ({rows},), or ({rows}, {num_classes}) for probabilities, but got"
            f" {tuple(labels.shape)}. Flatten any pixels or tokens into rows."
        )
    if not labels.is_floating_point():
        return labels.long()
    if num_classes != 2:
        raise ValueError(
            f"Got float labels of shape ({rows},) for {num_classes} classes, and floats are never cast to classes."
            ' Pass class indices as integers (`labels.long()`), or use task="regression" in DomainAdaptation.'
        )
    positive = full_precision(labels.detach())[:, None]
    return torch.cat([1 - positive, positive], 1) * (positive != IGNORED)


def labels_are_valid(labels: Tensor, num_classes: int) -> Tensor:
    if labels.ndim == 1:
        return ((labels >= 0) & (labels < num_classes) | (labels == IGNORED)).all()
    sums = labels.sum(1)
    return (labels >= 0).all() & (((sums - 1).abs() < 0.02) | (sums == 0)).all()


def check_label_values(labels: Tensor, num_classes: int) -> None:
    if labels.ndim == 1 and 0 <= min(values := labels.tolist(), default=0) <= max(values, default=0) < num_classes:
        return
    if labels_are_valid(labels, num_classes):
        return
    if labels.ndim == 2:
        raise ValueError(
            "Float or 2-D labels must be probabilities: between 0 and 1, with each row summing to 1."
            ' Multi-label targets need task="multilabel" in DomainAdaptation, and numbers task="regression".'
        )
    used = labels[labels != IGNORED]
    raise ValueError(
        f"Labels are out of range: they run from {int(used.min())} to {int(used.max())}, but there are {num_classes}"
        f" classes. Number the classes 0 to {num_classes - 1}, and use {IGNORED} for rows to ignore."
    )


def as_label_sets(labels: Tensor, num_labels: int) -> Tensor:
    """``(rows, labels)`` from 0 to 1. An entry that is negative or NaN is unknown, and becomes -100."""
    if labels.shape[1:] != (num_labels,):
        raise ValueError(
            f'task="multilabel" needs one 0 or 1 for each of the {num_labels} logits, but the labels have shape'
            f" {tuple(labels.shape)}."
        )
    labels = full_precision(labels.detach())
    if is_free_to_read(labels) and (labels > 1).any():
        raise ValueError(f"Labels are out of range: they reach {float(labels.nan_to_num().max()):g}. Use 0 and 1.")
    return labels.where(labels >= 0, IGNORED)


def as_frequencies(prior: Tensor | Sequence[float], num_labels: int | None = None) -> Tensor:
    shares = full_precision(torch.as_tensor(prior).detach())
    if shares.ndim != 1 or num_labels not in (None, len(shares)) or not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(
            f"`prior` must hold a frequency from 0 to 1 for each of the {num_labels or 'several'} labels, but got"
            f" {shares.tolist()}."
        )
    return shares


def label_set_weights(labels: Tensor, mass: Tensor, change: Tensor) -> Tensor:
    """Weights near ``mass`` under which each label's frequency moves by about ``change``.

    They are linear in the labels, so that two which go together are not corrected twice. The ridge is two rows' worth.
    """
    shares = normalize(mass)
    centred = labels - shares @ labels
    ridge = torch.eye(labels.shape[1], dtype=labels.dtype, device=labels.device) * (2 / len(labels))
    tilt = solve_ex((centred.T * shares) @ centred + ridge, change).result
    return mass * (1 + centred @ tilt).clamp_min(0)


def as_class_logits(logits: Tensor) -> Tensor:
    """A binary head's one logit z becomes ``(0, z)``, whose softmax is its sigmoid."""
    if logits.ndim == 1:
        logits = logits[:, None]
    if logits.ndim != 2:
        raise ValueError(
            f"Logits must be (rows, classes), but got {tuple(logits.shape)}. Flatten any pixels or tokens into rows."
        )
    return torch.nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def are_probabilities(outputs: Tensor) -> bool:
    """Whether they have been through a softmax over their second dimension."""
    is_wide = outputs.ndim > 1 and outputs.shape[1] > 1 and outputs.numel() > 0
    return is_wide and bool(outputs.min() >= 0 and (outputs.sum(1) - 1).abs().max() < 0.01)


def as_prior(prior: Tensor | Sequence[float], num_classes: int | None = None) -> Tensor:
    shares = full_precision(torch.as_tensor(prior).detach())
    if shares.ndim != 1 or len(shares) < 2 or num_classes not in (None, len(shares)):
        raise ValueError(
            f"`prior` must hold one share for each of the {num_classes or 'two or more'} classes,"
            f" but has shape {tuple(shares.shape)}."
        )
    if is_free_to_read(shares) and not (shares.min() >= 0 and (shares.sum() - 1).abs() < 0.02):
        raise ValueError(
            f"`prior` must be shares that are not negative and sum to 1, but got {shares.tolist()}."
            ' Divide counts by their total; for one frequency a label, pass task="multilabel".'
        )
    return normalize(shares)


def class_weights(target_prior: Tensor, source_prior: Tensor) -> Tensor:
    """``alpha / p_S``, and 0 for a class that the source lacks."""
    return torch.where(source_prior > 0, target_prior / source_prior.clamp_min(TINY), 0.0)


@portable
def quantile_edges(values: Tensor, bins: int) -> Tensor:
    """The ``bins - 1`` inner edges that split the values into equally full bins."""
    return values.quantile(torch.linspace(0, 1, bins + 1, dtype=values.dtype, device=values.device)[1:-1])
