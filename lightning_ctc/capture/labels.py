"""The labels that a step's loss acted on, and weights for its rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ctc.capture.graph import Upstream, own_rows, plain
from lightning_ctc.capture.recording import LayerCall, LossCall, Recording
from lightning_ctc.capture.rows import as_logit_rows
from lightning_ctc.capture.trace import Site, Trace
from lightning_ctc.functional._labels import IGNORED, as_class_logits, check_label_shape, memberships
from lightning_ctc.functional._tensors import full_precision, normalize

PASS_LABELS = "Pass `labels=lambda batch: ...`, returning one label a row as a tensor."


def read_labels(trace: Trace, site: Site, recording: Recording, batch: Any, loss: Tensor) -> Tensor:
    if site.losses:
        return labels_of_calls(site.losses, loss)
    if trace.labels_from_gradient:
        return normalize(labels_by_gradient(site.layers(recording)[0], loss).clamp_min(0))
    labels = trace.labels_in(batch)
    if labels is None:
        raise ValueError(f"This step calls no loss function on the head's output, as the first did. {PASS_LABELS}")
    return labels


def one_a_row(labels: Tensor, rows: int) -> Tensor:
    if labels.shape[:1] != (rows,):
        raise ValueError(
            f"The head got {rows} rows, but the labels have shape {tuple(labels.shape)}."
            " If the step stacks several views, pass `labels=` a callable that stacks theirs."
        )
    return plain(labels)


def weigh_rows(
    site: Site, recording: Recording, loss: Tensor, labels: Tensor, weights_of: Callable[[Tensor], Tensor]
) -> None:
    """Multiply each row's gradient from ``loss`` by ``weights_of(labels)``, leaving the values."""
    hooked = [(call.passed_on, 0, plain(call.labels)) for call in site.losses]
    for head in () if hooked else site.layers(recording):
        if head.passed_on not in Upstream(loss):
            raise ValueError(
                "`reweight=True` cannot reach the logits of a loss that is written by hand inside a compiled"
                " graph. Use `F.cross_entropy`, or compile only the network."
            )
        # In a joint batch the target's rows follow, and the user's loss never sees them.
        hooked.append((head.passed_on, len(head.passed_on) - len(labels), labels))
    for logits, padding, own in hooked:
        weights = nn.functional.pad(weights_of(own), (0, padding), value=1.0).view(-1, *[1] * (logits.ndim - 1))
        logits.register_hook(lambda gradient, weights=weights: gradient * weights.to(gradient))


def labels_of_calls(calls: tuple[LossCall, ...], loss: Tensor) -> Tensor:
    """The first call's labels. Mixup makes a second call on the same logits, and each counts as in ``loss``."""
    first = calls[0]
    mixed = [
        call
        for call in calls
        if call.prediction is first.prediction
        and (call.criterion, call.given.dtype, call.given.shape)
        == (first.criterion, first.given.dtype, first.given.shape)
    ]
    if all(call.given is first.given for call in mixed):
        return plain(first.labels)
    gradients = torch.autograd.grad(loss.sum(), [call.output for call in mixed], retain_graph=True)
    # One share for each call, or for each of its rows under `reduction="none"`.
    shares = [full_precision(x).reshape(len(x) if x.ndim else 1, -1).mean(1, keepdim=True) for x in gradients]
    labels = [plain(call.labels) for call in mixed]
    if first.criterion.takes_indices and labels[0].ndim == 1:
        labels = [memberships(x, first.prediction.shape[1]) for x in labels]
    total = sum(share * x.reshape(len(x), -1) for share, x in zip(shares, labels, strict=True)) / sum(shares)
    assert isinstance(total, Tensor)
    return normalize(total) if first.criterion.takes_indices else total


def labels_by_gradient(head: LayerCall, loss: Tensor) -> Tensor:
    """For a mean cross-entropy, ``softmax(logits) - n d loss / d logits`` is the labels that it acted on."""
    (gradient,) = torch.autograd.grad(loss.sum(), head.output, retain_graph=True)
    logits, gradient = (full_precision(as_logit_rows(own_rows(head, x), head.name)) for x in (head.output, gradient))
    gradient = torch.cat([-gradient, gradient], 1) if gradient.shape[1] == 1 else gradient
    return plain(as_class_logits(logits.detach()).softmax(1) - len(logits) * gradient)


def top_classes(labels: Tensor, rows: int, classes: int) -> Tensor:
    labels = check_label_shape(labels, rows, classes)
    return labels if labels.ndim == 1 else labels.argmax(1).where(labels.any(1), IGNORED)
