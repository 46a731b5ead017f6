"""What a model gives for a sample of one domain, in eval mode. The diagnosis and the correction read only this."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_ctc._batches import PASS_FORWARD, call_on_inputs, describe, logits_in, map_entries
from lightning_ctc._isolation import evaluating
from lightning_ctc.functional._labels import as_class_logits, check_label_shape, check_label_values, memberships

Forward = Callable[[Any, Any], Any]


class Outputs(NamedTuple):
    """On the CPU, with one row a sample, pixel or token.

    Attributes:
        features: The head's input. It has no columns unless it was asked for.
        logits: One column a class; a one-logit head has two.
        labels: One-hot or soft rows, or a multi-label task's labels. The target's have no columns.
        samples: The number of the sample that each row comes from.
    """

    features: Tensor
    logits: Tensor
    labels: Tensor
    samples: Tensor

    @classmethod
    def from_logits(cls, logits: Tensor, labels: Tensor | None = None) -> "Outputs":
        """The logits also stand for the features. Rows labelled -100 are left out."""
        # A masked class has a logit of minus infinity.
        logits = as_class_logits(logits.detach()).float().cpu().clamp_min(-1e4)
        if not logits.isfinite().all():
            raise ValueError(f"The {'target' if labels is None else 'source'}'s logits hold NaN or infinity.")
        outputs = cls(logits, logits, logits[:, :0], torch.arange(len(logits)))
        if labels is None:
            return outputs
        labels = check_label_shape(labels.cpu(), *logits.shape)
        check_label_values(labels, logits.shape[1])
        classes = memberships(labels, logits.shape[1]).float()
        return outputs._replace(labels=classes).only(classes.any(1))

    @classmethod
    def joined(cls, parts: Iterable["Outputs"]) -> "Outputs":
        return cls(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def only(self, rows: Tensor) -> "Outputs":
        return Outputs(*(column[rows] for column in self))


def read_module(
    model: nn.Module, batches: Iterable[Any], forward: Forward | None, labels: Callable[[Any], Any] | None = None
) -> Outputs | None:
    """Run a plain module over the batches, with ``labels(batch)`` for a source. ``None`` if there are none."""
    with evaluating(model):
        parts = [(module_logits(model, batch, forward), labels(batch) if labels else None) for batch in batches]
    if not parts:
        return None
    logits, truth = zip(*parts, strict=True)
    return Outputs.from_logits(torch.cat(logits), torch.cat(truth) if labels else None)


def module_logits(model: nn.Module, batch: Any, forward: Forward | None) -> Tensor:
    """A plain module's logits for one batch, on the CPU."""
    device = next((tensor.device for tensor in chain(model.parameters(), model.buffers())), None)
    # A copy, as the model may change its inputs in place.
    own = map_entries(batch, lambda _, entry: entry.to(device, copy=True) if isinstance(entry, Tensor) else entry)
    try:
        output = (forward or call_on_inputs)(model, own)
    except (TypeError, NotImplementedError) as error:
        if forward is not None:
            raise
        raise TypeError(
            f"{type(model).__name__} could not be called on a batch of {describe(batch)} ({error}). {PASS_FORWARD}"
        ) from error
    return logits_in(output).to("cpu", copy=True)
