"""The correction as a stored value, which is put into a model's tensors and taken out again exactly."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypedDict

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
        factor: Multiplies the logits once they have the offsets, to calibrate them. A regression has one an output.
        labels: The number of labelled target rows that it rests on.
    """

    prior: Tensor | None = None
    interval: Tensor | None = None
    offsets: Tensor | None = None
    is_limited: bool = False
    assumed: float = 0.0
    factor: Tensor | float = 1.0
    labels: int = 0


class Carrier(NamedTuple):
    """A bias that moves the logits exactly.

    Attributes:
        columns: For each logit, its entry of the bias.
        gain: How far a logit moves with its entry.
        weight: The name and the number of dimensions of the weight that, with the bias, scales the logits.
    """

    bias: str
    shape: tuple[int, ...]
    columns: Tensor
    gain: float = 1.0
    weight: tuple[str, int] | None = None

    def shift(self, offsets: Tensor) -> Tensor:
        step = offsets.diff() if len(self.columns) < len(offsets) else offsets
        return torch.zeros(self.shape).put(self.columns, step.float() / self.gain)

    def scales(self, factor: Tensor | float) -> dict[str, Tensor]:
        if self.weight is None or (isinstance(factor, float) and factor == 1):
            return {}
        factors = torch.ones(self.shape).put(self.columns, factor * torch.ones(len(self.columns)))
        return {self.bias: factors, self.weight[0]: factors.view(-1, *[1] * (self.weight[1] - 1))}


class Pool(TypedDict):
    """The target's rows that can be labelled, and what was estimated without labels."""

    #: The number of the target's rows, and the indices of those that were read.
    size: int
    rows: Tensor
    #: Before any offsets.
    logits: Tensor
    #: A class, or -100.
    labels: Tensor
    offsets: Tensor
    interval: Tensor | None
    source_prior: Tensor
    #: Whether only the balance differs, or the prior is known.
    is_sure: bool


@dataclass(frozen=True, kw_only=True)
class Correction:
    """Fitted to one set of weights.

    Attributes:
        shifts: What to add to parameters, so that the logits move by the estimate's offsets.
        scales: What to multiply them by afterwards, for its factor.
        statistics: The target's running statistics, for BatchNorm's buffers.
        obstacle: Why the offsets are not in the model, though they should be.
        unknown: With ``unknown_classes=True``, what scores a row.
    """

    estimate: Estimate = field(default_factory=Estimate)
    shifts: dict[str, Tensor] = field(default_factory=dict)
    scales: dict[str, Tensor] = field(default_factory=dict)
    statistics: dict[str, Tensor] = field(default_factory=dict)
    obstacle: Literal["no bias", "no rows", "stopped"] | None = None
    unknown: UnknownState | None = None
    carrier: Carrier | None = None
    pool: Pool | None = None

    @property
    def names(self) -> list[str]:
        """Of the tensors that it changes."""
        return [*(self.shifts | self.scales), *self.statistics]

    def carried(self, *, is_softmax: bool = True) -> "Correction":
        """With the changes by which the carrier follows the estimate."""
        offsets = self.estimate.offsets
        if (
            self.carrier is None
            or offsets is None
            or (self.carrier.weight is None and isinstance(self.estimate.factor, Tensor))
        ):
            # Weights that were fitted to earlier offsets stay.
            return replace(self, obstacle="no bias")
        shifts = {self.carrier.bias: self.carrier.shift(offsets - offsets.mean() if is_softmax else offsets)}
        return replace(self, shifts=shifts, scales=self.carrier.scales(self.estimate.factor), obstacle=None)

    def put_into(self, weights: Weights) -> Replaced:
        """Change those tensors in place."""
        replaced = {}
        for name in self.names:
            before = read(weights[name])
            after = self.statistics.get(name, (before + self.shifts.get(name, 0)) * self.scales.get(name, 1))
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
