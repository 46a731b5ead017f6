"""The correction as a stored value, which is put into a model's tensors and taken out again exactly."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from lightning_ctc._sharding import Shards, overwrite, whole
from lightning_ctc.correction.unknown import UnknownState

#: Tensors by their names in a ``state_dict``.
Weights = Mapping[str, Tensor]
#: For each tensor that a correction changed, its values before and after.
Replaced = dict[str, tuple[Tensor, Tensor]]


class Estimate(NamedTuple):
    """The target's prior, and what to add to the logits for it. Each is ``None`` where there is none.

    Attributes:
        is_limited: Whether the offsets were scaled down, so that they change the class of few rows.
        assumed: The share of the classes for which no change could be measured, so that the source's prior stands.
    """

    prior: Tensor | None = None
    interval: Tensor | None = None
    offsets: Tensor | None = None
    is_limited: bool = False
    assumed: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Correction:
    """Fitted to one set of weights.

    Attributes:
        shifts: What to add to parameters, so that the logits move by the estimate's offsets.
        statistics: The target's running statistics, for BatchNorm's buffers.
        obstacle: Why the offsets are not in the model, though they should be.
        unknown: With ``unknown_classes=True``, what scores a row.
    """

    estimate: Estimate = field(default_factory=Estimate)
    shifts: dict[str, Tensor] = field(default_factory=dict)
    statistics: dict[str, Tensor] = field(default_factory=dict)
    obstacle: Literal["no bias", "no rows", "stopped"] | None = None
    unknown: UnknownState | None = None

    def put_into(self, weights: Weights) -> Replaced:
        """Change those tensors in place."""
        replaced = {}
        for name in (*self.shifts, *self.statistics):
            before = read(weights[name])
            after = before + self.shifts[name] if name in self.shifts else self.statistics[name]
            replaced[name] = before, after.to(before.dtype)
        write(weights, {name: after for name, (_, after) in replaced.items()})
        return replaced


def tensors_of(model: nn.Module) -> Weights:
    """The model's own parameters and buffers, not copies."""
    Shards(model).release()
    found = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name: tensor for name, tensor in found if not nn.parameter.is_lazy(tensor)}


def uncorrected(weights: Weights, history: Iterable[Replaced]) -> Weights:
    """The earlier values of the tensors that still hold a correction. One that has changed since is left out."""
    return {
        name: before
        for replaced in history
        for name, (before, after) in replaced.items()
        if name in weights and holds(weights[name], after)
    }


def recorrected(weights: Weights, history: Iterable[Replaced]) -> Weights:
    """The inverse of :func:`uncorrected`."""
    return uncorrected(weights, ({name: (after, before) for name, (before, after) in x.items()} for x in history))


def write(weights: Weights, values: Weights) -> None:
    for name, value in values.items():
        overwrite(weights[name], value)


def read(tensor: Tensor) -> Tensor:
    return whole(tensor.detach()).to("cpu", copy=True)


def holds(tensor: Tensor, values: Tensor) -> bool:
    """Whether it equals the values, once they are rounded to its precision."""
    found = whole(tensor.detach())
    # Lightning loads a float64 checkpoint into the model while that is still float32.
    found = found.float() if found.dtype == torch.float64 else found
    return found.shape == values.shape and torch.equal(found.nan_to_num(), values.detach().to(found).nan_to_num())
