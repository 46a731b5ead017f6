"""Turns the calls of a pass into features, logits and labels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_ctc._batches import tensors
from lightning_ctc.capture.graph import own_count, own_rows, plain, rows_fed
from lightning_ctc.capture.recording import LayerCall, Recording
from lightning_ctc.capture.trace import Site
from lightning_ctc.functional._tensors import TINY, full_precision, no_autocast, normalize
from lightning_ctc.tasks.base import Seen

Features = str | Callable[[Any], Tensor] | None


def read_rows(recording: Recording, site: Site, features: Features, *, is_aligned: bool) -> Seen:
    """One row of features for each row of logits."""
    heads = site.layers(recording)
    prediction = None if site.loss is None else recording.losses[site.loss].prediction
    parts = [_features_of(head, recording, features, prediction) for head in heads]
    if site.loss is None:
        return Seen(plain(parts[0]), plain(as_logit_rows(own_rows(heads[0], heads[0].output), site.head)))
    call = recording.losses[site.loss]
    logits = as_logit_rows((call.criterion.as_logits or plain)(call.prediction), site.head)
    rows = parts[0] if len(parts) == 1 else torch.cat(parts)
    if not is_aligned or len(rows) != len(logits):
        rows = _in_order_of(call.prediction, heads, rows)
    return Seen(plain(rows), plain(logits))


def as_logit_rows(logits: Any, head: str) -> Tensor:
    if not is_flat(logits):
        raise _not_flat_error(head, logits)
    return logits if logits.ndim == 2 else logits.reshape(len(logits), -1)


def is_flat(output: Any) -> bool:
    """One vector a row, perhaps with trailing dimensions of size 1."""
    return isinstance(output, Tensor) and output.ndim > 0 and all(size == 1 for size in output.shape[2:])


def feature_layer(head: LayerCall, recording: Recording, name: str) -> LayerCall:
    calls, later = recording.of_layer(name), sum(call.name == name for call in recording.after(head))
    if not calls:
        raise RuntimeError(f"The layer `features={name!r}` did not run before the head. Name one that does.")
    return calls[max(0, len(calls) - later - 1)]


def _features_of(head: LayerCall, recording: Recording, features: Features, prediction: Tensor | None) -> Tensor:
    if isinstance(features, str):
        call = feature_layer(head, recording, features)
        rows = own_rows(call, _as_rows(call.output, None))
    elif features is None and prediction is not None and prediction.requires_grad and _scores_tokens(head):
        rows = _at_scored_tokens(head, prediction)
    else:
        rows = own_rows(head, _as_rows(head.input, features))
    if not isinstance(head.output, Tensor):
        raise _not_flat_error(head.name, head.output)
    if len(rows) != (count := own_count(head, head.output)):
        raise ValueError(
            f"There are {len(rows)} rows of features but {count} of logits."
            " `features` must give one row a sample, from a layer that leads to the head."
        )
    return rows


def _scores_tokens(head: LayerCall) -> bool:
    pair = head.input, head.output
    return (
        all(isinstance(x, Tensor) and x.ndim == 3 for x in pair)
        and pair[0].shape[:2] == pair[1].shape[:2]
        and not is_flat(pair[0])
    )


def _at_scored_tokens(head: LayerCall, prediction: Tensor) -> Tensor:
    """The head scores every token, and the step keeps some, as a decoder keeps the last. The gradient shows which."""
    # Uneven, or a log-softmax would cancel it.
    direction = (
        torch.linspace(1, 2, prediction[0].numel(), device=prediction.device).square().view(prediction.shape[1:])
    )
    (gradient,) = torch.autograd.grad(
        prediction,
        head.output,
        direction.to(prediction).expand_as(prediction),
        retain_graph=True,
        materialize_grads=True,
    )
    weights = normalize(full_precision(own_rows(head, gradient)).abs().sum(2) + TINY)
    return (own_rows(head, head.input) * weights[:, :, None]).sum(1)


def _as_rows(captured: Any, pool: Callable[[Any], Tensor] | None) -> Tensor:
    """``(rows, features)``: by the user's callable, or the mean over tokens (3-D) or over positions (4-D and up)."""
    if pool is not None:
        rows = pool(captured)
        if not isinstance(rows, Tensor) or rows.ndim != 2:
            got = tuple(rows.shape) if isinstance(rows, Tensor) else type(rows).__name__
            raise ValueError(f"`features` must return a (rows, features) tensor, but returned {got}.")
        return rows
    rows = captured if isinstance(captured, Tensor) else (*tensors(captured), torch.empty(0))[0]
    if rows.ndim < 2:
        raise ValueError("The aligned layer gives no (rows, features) tensor. Name another layer in `features=`.")
    if rows.ndim == 3:
        return rows.flatten(1) if rows.shape[2] == 1 else rows.mean(1)
    return rows if rows.ndim == 2 else rows.flatten(2).mean(2)


def _in_order_of(prediction: Tensor, heads: list[LayerCall], features: Tensor) -> Tensor:
    """For a step that drops, reorders or averages rows after the head: the mean features behind each logit row."""
    fed = rows_fed(prediction, heads)
    if fed is None:
        raise _not_flat_error(heads[0].name, own_rows(heads[0], heads[0].output))
    shares = normalize((fed == torch.arange(len(prediction), device=fed.device)[:, None]).float())
    with no_autocast(features.device):
        return shares.to(full_precision(features)) @ full_precision(features)


def _not_flat_error(head: str, output: Any) -> ValueError:
    got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
    return ValueError(
        f"The head {head!r} leads to {got}, not to logits for each sample, pixel or token."
        " If a later module pools them, name that module in `head=`."
    )
