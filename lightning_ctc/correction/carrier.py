"""Finds the parameters that can carry a correction, by their measured effect on the logits.

A bias carries offsets exactly, even if the step slices the head's output, divides it by a temperature or takes its
log-softmax. A head without one has its weights fitted to them instead.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ctc._sharding import Shards, overwrite
from lightning_ctc.capture.graph import leaves
from lightning_ctc.capture.replay import Replay
from lightning_ctc.correction.value import Carrier, read, tensors_of
from lightning_ctc.correction.weights import fit_weights
from lightning_ctc.distributed import gather_objects
from lightning_ctc.tasks.base import Draw, Task


def find_carrier(replay: Replay, task: Task) -> Carrier | None:
    """A bias that moves the logits by any offsets. One that trains comes first. The model is left as it was."""
    model, usual = replay.extractor.model, f"{replay.extractor.trace.head}.bias"
    tensors = tensors_of(model)
    bias = tensors.get(usual)
    is_usual = isinstance(bias, nn.Parameter) and max(1 + task.has_logits, bias.numel()) == task.width
    candidates = [(usual, torch.arange(bias.numel()))] if bias is not None and is_usual else []
    if not (bias is not None and is_usual and bias.requires_grad) and not Shards(model) and not task.has_positions:
        # A saved adapter holds no frozen parameter.
        candidates = _trained_vectors(replay) + ([] if _is_adapter(model) else candidates)
    found = (_measured(replay, task, name, columns) for name, columns in gather_objects(candidates)[0])
    return next((carrier for carrier in found if carrier is not None), None)


def weight_shifts(
    replay: Replay, task: Task, offsets: Tensor, batches: Callable[[], Iterable[Any]]
) -> dict[str, Tensor]:
    """For a head with no such bias: what to add to its trained weights. It is empty if they cannot follow."""
    model = replay.extractor.model
    if Shards(model) or task.has_positions or not task.has_logits:
        return {}
    own, nearest = _parameters_behind(model, replay.graph(replay.target_example))
    names = gather_objects(own or (nearest[:2] if _is_adapter(model) else []))[0]
    return gather_objects(fit_weights(replay, names, offsets, batches, multilabel=task.multilabel) if names else {})[0]


def _is_adapter(model: nn.Module) -> bool:
    return any(hasattr(module, "peft_config") for module in model.modules())


def _parameters_behind(model: nn.Module, found: tuple[Tensor, list[Tensor]] | None) -> tuple[list[str], list[str]]:
    """The trained parameters between the head's input and the logits; and all that reach those, nearest first."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    if found is None:
        return [], []
    own, every = ([names[x] for x in leaves(found[0], stop) if x in names] for stop in (found[1], []))
    return own, every


def _trained_vectors(replay: Replay) -> list[tuple[str, Tensor]]:
    """Each of the head's trained vectors that has one entry for each logit, with the places of those entries."""
    model, found, candidates = replay.extractor.model, replay.graph(replay.target_example), []
    names = [name for name in _parameters_behind(model, found)[0] if model.get_parameter(name).squeeze().ndim <= 1]
    if not names or found is None:
        return []
    logits = found[0]
    # Rising, and never 0. They sum to 0, so they pass through a log-softmax as they are.
    probe = (torch.arange(logits.shape[1]) + 0.3).square()
    probe = probe - probe.mean() * (len(probe) > 1)
    parameters = [model.get_parameter(name) for name in names]
    gradients = torch.autograd.grad(logits, parameters, probe.to(logits).expand_as(logits), materialize_grads=True)
    for name, gradient in zip(names, (x.flatten().float().cpu() for x in gradients), strict=True):
        if len(places := gradient.nonzero()[:, 0]) == len(probe):
            candidates.append((name, places[gradient[places].argsort()]))
    return candidates


def _measured(replay: Replay, task: Task, name: str, columns: Tensor) -> Carrier | None:
    tensors = tensors_of(replay.extractor.model)

    def contrasts(values: Tensor) -> Tensor:
        return values - values.mean(-1, keepdim=True) if task.is_softmax else values

    def logits_with(changes: dict[str, Tensor]) -> Tensor:
        originals = {key: read(tensors[key]) for key in changes}
        try:
            for key, value in changes.items():
                overwrite(tensors_of(replay.extractor.model)[key], value)
            seen = replay.source(replay.example)
        finally:
            for key, value in originals.items():
                overwrite(tensors_of(replay.extractor.model)[key], value)
        return contrasts(
            torch.nan * wanted[None]
            if seen is None
            else task.columns(seen._replace(labels=None), Draw(64, 0)).float().cpu()
        )

    def are_near(found: Tensor, expected: Tensor) -> bool:
        # The allowance is for half precision.
        allowed = 0.05 * wanted.norm() + 0.02 * expected.norm(dim=1) + 1e-4
        return all(gather_objects(bool(((found - expected).norm(dim=1) <= allowed).all())))

    wanted, bias = contrasts(torch.linspace(-1, 2, task.width)), read(tensors[name])
    carrier, before = Carrier(name, tuple(bias.shape), columns), logits_with({})
    moved = logits_with({name: bias + carrier.shift(wanted)})
    gain = gather_objects(float(((moved - before) @ wanted).mean() / wanted.square().sum()))[0]
    if abs(gain) > 1e-3 and abs(gain - 1) > 0.02:
        carrier = carrier._replace(gain=gain)
        moved = logits_with({name: bias + carrier.shift(wanted)})
    if not are_near(moved, before + wanted):
        return None
    weight = name.removesuffix("bias") + "weight"
    if (
        task.multilabel
        or task.has_positions
        or not name.endswith("bias")
        or weight not in tensors
        or tensors[weight].shape[:1] != bias.shape
    ):
        return carrier
    scaled = carrier._replace(weight=(weight, tensors[weight].ndim))
    doubled = logits_with({key: read(tensors[key]) * factor for key, factor in scaled.scales(2.0).items()})
    return scaled if are_near(doubled, 2 * before) else carrier
