"""Fits a head's weights so that its logits move by given offsets, for a head that has no bias to carry them."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lightning_ctc._sharding import overwrite
from lightning_ctc.capture.replay import Replay
from lightning_ctc.correction.value import read

#: Gauss-Newton rounds, each of which reads the batches once, and conjugate-gradient steps in a round.
ROUNDS, STEPS = 4, 30
#: On rows that they were not fitted to, the weights must leave at most this share of the offsets' square...
MOST_LEFT = 0.5
#: ...and the fit ends once they leave this little.
CLOSE_ENOUGH = 0.01


def fit_weights(
    replay: Replay, names: list[str], offsets: Tensor, batches: Callable[[], Iterable[Any]], *, multilabel: bool
) -> dict[str, Tensor]:
    """What to add to the named parameters, by least squares on ``batches()``. The model is left as it was."""
    model = replay.extractor.model
    parameters = [model.get_parameter(name) for name in names]
    originals, best, least = [read(x) for x in parameters], {}, MOST_LEFT

    def contrasts(logits: Tensor) -> Tensor:
        return logits if multilabel or logits.shape[-1] == 1 else logits - logits.mean(-1, keepdim=True)

    with ExitStack() as stack:
        # So that a pass keeps only the head's activations.
        for other in (x for x in model.parameters() if x.requires_grad and all(x is not own for own in parameters)):
            stack.callback(other.requires_grad_, True)
            other.requires_grad_(False)
        for parameter, original in zip(parameters, originals, strict=True):
            stack.callback(overwrite, parameter, original)
        stack.enter_context(torch.enable_grad())
        for index in range(ROUNDS + 1):
            parts = [found[0] for found in map(replay.graph, batches()) if found is not None]
            logits = contrasts(torch.cat(parts).float()) if parts else None
            if logits is None or len(logits) < 4 or not logits.isfinite().all():
                break
            if index == 0:
                move = contrasts(offsets.diff() if logits.shape[1] == 1 else offsets).to(logits)
                wanted, is_fitted = logits.detach() + move, torch.arange(len(logits), device=logits.device) % 4 > 0
            gap = wanted - logits.detach()
            if (left := float(gap[~is_fitted].square().mean() / move.square().mean())) < least:
                best, least = (
                    {key: read(x) - old for key, x, old in zip(names, parameters, originals, strict=True)},
                    left,
                )
            if index == ROUNDS or least < CLOSE_ENOUGH:
                break
            for parameter, step in zip(parameters, _solve(logits[is_fitted], parameters, gap[is_fitted]), strict=True):
                overwrite(parameter, parameter.detach() + step)
    return best


def _solve(outputs: Tensor, parameters: list[Any], gap: Tensor) -> list[Tensor]:
    """The step d that minimises ``|J d - gap|``, by conjugate gradient. Stopping early keeps it small."""
    probe = torch.zeros_like(outputs, requires_grad=True)
    # J' probe is linear in the probe, so its own gradient gives J d.
    pulled = _flat(torch.autograd.grad(outputs, parameters, probe, create_graph=True, materialize_grads=True))

    def pull(values: Tensor) -> Tensor:
        return _flat(torch.autograd.grad(outputs, parameters, values, retain_graph=True, materialize_grads=True))

    step, gradient = torch.zeros_like(pulled.detach()), pull(gap)
    direction, first = gradient, gradient.square().sum()
    for _ in range(STEPS):
        if not (size := gradient.square().sum()) > 1e-8 * first:
            break
        (moved,) = torch.autograd.grad(pulled, probe, direction, retain_graph=True)
        length = size / moved.square().sum()
        step, gap = step + length * direction, gap - length * moved
        gradient = pull(gap)
        direction = gradient + gradient.square().sum() / size * direction
    return [
        part.view_as(x).to(x) for part, x in zip(step.split([x.numel() for x in parameters]), parameters, strict=True)
    ]


def _flat(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat([part.flatten().float() for part in parts])
