"""What a trained model shows on a sample of the target, before any step."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_ctc._isolation import evaluating
from lightning_ctc.capture.normalization import is_norm
from lightning_ctc.functional._diagnosis import unexplained_moments
from lightning_ctc.functional._labels import as_class_logits
from lightning_ctc.trained.steps import Steps

ROWS = 512
#: Under a smaller shift than this, BatchNorm over single vectors would mostly take up the change of balance.
SMALL_SHIFT = 0.05


class Probe(NamedTuple):
    """What the sample shows.

    Attributes:
        batch: The first target batch, and ``logits`` the model's output for it.
        steady_norms: The BatchNorm layers that should keep the source's statistics.
        moments_left: How much of the first BatchNorm layer's shift no class balance explains; ``None`` if unknown.
    """

    batch: Any
    logits: Tensor
    steady_norms: set[nn.Module]
    moments_left: float | None


def probe(model: nn.Module, steps: Steps, batches: Iterable[Any]) -> Probe:
    device, flat, inputs = next(model.parameters()).device, set[nn.Module](), list[tuple[nn.Module, Tensor]]()
    first, moments, logits = None, [], []

    def note(layer: nn.Module, arguments: Any) -> None:
        flat.update([layer] if arguments[0].ndim == 2 else [])
        inputs.extend([] if inputs or layer.running_mean is None else [(layer, _moments(layer, arguments[0]))])

    with evaluating(model), ExitStack() as hooks:
        for layer in filter(is_norm, model.modules()):
            hooks.enter_context(layer.register_forward_pre_hook(note))
        for batch in batches:
            first = batch if first is None else first
            inputs.clear()
            logits.append(steps.logits(model, apply_to_collection(batch, Tensor, lambda x: x.to(device))).float().cpu())
            moments += [found for _, found in inputs if len(found) == len(logits[-1])]
            if logits[0].ndim > 2 or sum(map(len, logits)) >= ROWS:
                break
    if first is None:
        raise ValueError("The target is empty. Check the path or the filter that builds its dataset.")
    left = None
    if len(moments) == len(logits) and logits[0].ndim <= 2:
        left = float(unexplained_moments(torch.cat(moments), as_class_logits(torch.cat(logits)).softmax(1)))
    return Probe(first, logits[0], flat if left is not None and left < SMALL_SHIFT else set(), left)


def _moments(layer: Any, values: Tensor) -> Tensor:
    """Each row's mean and spread in each channel, which on the source average 0."""
    values = values.float().reshape(*values.shape[:2], -1)
    values = (values - layer.running_mean[:, None]) * (layer.running_var[:, None] + layer.eps).rsqrt()
    return torch.cat([values.mean(2), (values.square().mean(2) - 1) / 2], 1).cpu()
