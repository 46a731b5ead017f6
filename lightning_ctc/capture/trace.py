"""Where a step's features, logits and labels are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ctc._batches import Path, children
from lightning_ctc.capture.graph import Upstream
from lightning_ctc.capture.normalization import POLICIES
from lightning_ctc.capture.recording import FUNCTION, LayerCall, LossCall, Recording, Until
from lightning_ctc.tasks.base import Seen


@dataclass(frozen=True)
class Overrides:
    """The callback's arguments of these names."""

    head: str | None = None
    features: str | Callable[[Any], Tensor] | None = None
    forward: Callable[[Any, Any], Any] | None = None
    labels: Callable[[Any], Tensor] | None = None
    mask: Callable[[Any], Tensor] | None = None

    def layers(self, heads: Sequence[str | None]) -> list[str]:
        """The names of the modules to record."""
        names = (*heads, self.features)
        return list(dict.fromkeys(name for name in names if isinstance(name, str) and name != FUNCTION))


@dataclass(frozen=True)
class Grid:
    """How to read a head that gives logits at every pixel or token.

    Attributes:
        axis: Where its outputs have their classes: 1 or -1.
        layer: The module around the head whose output is the logits; ``None`` for the head itself.
        labels: The loss function's lie ``"in order"`` beside the logits; or on a ``"resampled"`` grid; or the step
            picks and reorders positions, which are ``"traced"`` by their gradients. With ``"entry"``, the batch's.
        ignored: The loss function's ``ignore_index``.
    """

    axis: int
    layer: str | None
    labels: str
    ignored: int


@dataclass
class Trace:
    """What tracing a step has shown about it.

    Attributes:
        head: The layer's name.
        reads_loss: Whether a loss function's call gives the labels.
        logits_from_loss: Whether it gives the logits too. If not, they are the head's output.
        is_aligned: Whether the head's rows are that call's rows, one for one.
        label_entry: Where the batch holds the labels, if they are used as they lie there.
        labels_from_gradient: For a cross-entropy written by hand, on rows that the step reorders or mixes.
        hard_labels: Whether the loader gives classes, so that any probabilities are the step's own mixing.
        other_losses: The number of the first step's loss calls, and which of them were not the task's.
        head_calls: Which of the head's calls were the task's.
        inputs: The loader's entries that reach the logits.
        withheld: The loader's entries that hold labels, which the target's step never gets.
        grid: ``None`` for one row of logits a sample.
        has_sigmoid: Whether the loss function treats each logit by itself.
        is_unbranched: Whether the step reads no input's values in Python, and so cannot branch on them.
        is_masked: Whether only some rows or positions count.
        other_sources: For each further source with a loss call of its own: that call's number, the numbers of the
            head's calls that feed it, and where the batch holds its labels.
        training_offsets: What the step adds to the model's logits for its loss alone, such as the source's log prior.
    """

    head: str
    reads_loss: bool = False
    logits_from_loss: bool = False
    is_aligned: bool = True
    label_entry: Path | None = None
    labels_from_gradient: bool = False
    hard_labels: bool = False
    other_losses: tuple[int, frozenset[int]] = (0, frozenset())
    head_calls: tuple[int, ...] = ()
    inputs: frozenset[Path] = frozenset()
    withheld: frozenset[Path] = frozenset()
    grid: Grid | None = None
    has_sigmoid: bool = False
    is_unbranched: bool = False
    is_masked: bool = False
    other_sources: tuple[tuple[int, tuple[int, ...], Path | None], ...] = ()
    training_offsets: Tensor | None = None

    @property
    def layers(self) -> list[str | None]:
        return [self.head, None if self.grid is None else self.grid.layer]

    def labels_in(self, batch: Any) -> Tensor | None:
        return _entry(batch, self.label_entry)

    def all_labels_in(self, batch: Any) -> Tensor | None:
        """Those of every source."""
        own = self.labels_in(batch)
        if own is None or not self.other_sources:
            return own
        others = [x for _, _, path in self.other_sources if (x := _entry(batch, path)) is not None]
        return torch.cat([own, *others]) if len(others) == len(self.other_sources) else None


def _entry(batch: Any, path: Path | None) -> Tensor | None:
    for key in path or ():
        batch = (children(batch) or {}).get(key)
    return batch if path is not None and isinstance(batch, Tensor) else None


class Site(NamedTuple):
    """The calls of one pass to read, by their numbers: they are the same in the source's pass and the target's.

    Attributes:
        head_calls: Among the head's calls.
        loss: Among the loss calls, the one that gives the logits; ``None`` for the head's output.
        losses: Every loss call that is the task's, earliest first. Only the source's pass has them all.
        around: The name and number of the call that gives a grid's logits, if that is not the head's.
    """

    head: str
    head_calls: tuple[int, ...]
    loss: int | None
    losses: tuple[LossCall, ...]
    around: tuple[str, int] | None = None

    def layers(self, recording: Recording) -> list[LayerCall]:
        calls = recording.of_layer(self.head)
        return [calls[index] for index in self.head_calls]

    def logits(self, recording: Recording) -> LayerCall:
        name, index = self._last
        return recording.of_layer(name)[index]

    def until(self) -> Until:
        return Until(layer=(self._last[0], self._last[1] + 1)) if self.loss is None else Until(losses=self.loss + 1)

    def is_reached_by(self, recording: Recording) -> bool:
        has_loss = self.loss is None or len(recording.losses) > self.loss
        return has_loss and len(recording.of_layer(self._last[0])) > self._last[1]

    @property
    def _last(self) -> tuple[str, int]:
        return self.around or (self.head, self.head_calls[-1])


def describe(trace: Trace, source: Seen, policy: str | None) -> str:
    """``policy`` is ``None`` for a model without BatchNorm."""
    logits = "the logits that the loss gets" if trace.logits_from_loss else "its output as the logits"
    if trace.grid is not None:
        layer = "its output" if trace.grid.layer is None else f"the output of {trace.grid.layer or 'the model'!r}"
        logits = f"{layer} as the logits at each position"
    norm = "no BatchNorm" if policy is None else f"batch_norm={policy!r}: {POLICIES[policy]}"
    return f"DomainAdaptation: head {trace.head!r}, {source.features.shape[1]} features, {logits}; {norm}."


def locate(trace: Trace, recording: Recording, loss: Tensor) -> Site | None:
    """This step's calls, which may be others than the first step's. ``None`` if the head has no part in ``loss``."""
    site = _locate(trace, recording, loss)
    if site is None or trace.grid is None or trace.grid.layer is None:
        return site
    name = trace.grid.layer
    later = sum(call.name == name for call in recording.after(site.layers(recording)[0]))
    return site._replace(around=(name, len(recording.of_layer(name)) - later)) if later else None


def _locate(trace: Trace, recording: Recording, loss: Tensor) -> Site | None:
    heads, upstream = recording.of_layer(trace.head), Upstream(loss)
    count, others = trace.other_losses
    found = [
        (index, fed)
        for index, call in enumerate(recording.losses if trace.reads_loss else ())
        if (index not in others or count != len(recording.losses))
        and call.output in upstream
        and (fed := _numbers(trace, heads, Upstream(call.prediction)))
    ]
    if not found:
        fed = _numbers(trace, heads, upstream)
        return (
            Site(trace.head, tuple(index for index in fed if index in trace.head_calls)[:1] or fed[:1], None, ())
            if fed
            else None
        )
    (first, fed), losses = found[0], tuple(recording.losses[index] for index, _ in found)
    return Site(trace.head, fed, first, losses) if trace.logits_from_loss else Site(trace.head, fed[:1], None, losses)


def _numbers(trace: Trace, heads: list[LayerCall], upstream: Upstream) -> tuple[int, ...]:
    fed = upstream.layers(heads)
    numbers = tuple(index for index, call in enumerate(heads) if any(call is other for other in fed))
    if len(numbers) > 1 and upstream.is_opaque:
        return tuple(index for index in numbers if index in trace.head_calls) or numbers
    return numbers
