"""Works out a ``Trace`` from the first step's source pass."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ctc._batches import Path, describe, entries, find_labels, names_labels, spelled
from lightning_ctc.capture.graph import Upstream, own_rows, rows_fed
from lightning_ctc.capture.grids import class_axis, has_positions, how_labels_lie, logit_layer
from lightning_ctc.capture.head import PASS_HEAD, candidates, choose_head
from lightning_ctc.capture.labels import PASS_LABELS, labels_by_gradient, top_classes
from lightning_ctc.capture.provenance import Origins, Provenance
from lightning_ctc.capture.recording import FUNCTION, LayerCall, LossCall, Recording
from lightning_ctc.capture.rows import is_flat
from lightning_ctc.capture.target_pass import PASS_FORWARD
from lightning_ctc.capture.trace import Grid, Overrides, Trace
from lightning_ctc.functional._labels import IGNORED


@dataclass
class FirstStep:
    """``loader_batch`` is the source batch before the transfer hooks, and ``batch`` what the step got."""

    model: nn.Module
    overrides: Overrides
    recording: Recording
    provenance: Provenance
    loader_batch: Any
    batch: Any
    loss: Tensor

    def trace(self) -> Trace | None:
        """``None`` if no layer leads straight to the loss."""
        upstream = Upstream(self.loss)
        layers = upstream.layers(self._possible_heads())
        if not layers:
            return None
        fed = {
            call: Upstream(call.prediction).layers(layers) for call in self.recording.losses if call.output in upstream
        }
        fed = {call: heads for call, heads in fed.items() if heads}
        # What reaches the loss without going through the network: labels, or weights for the rows.
        beside = self._of(self.loss) - frozenset.intersection(*(self._of(layer.input) for layer in layers))
        supervised = [call for call in fed if self._of(call.labels) - self._of([x.input for x in fed[call]])]
        if not supervised and not beside - self._of([call.labels for call in fed]):
            # The labels came through Python, or they reach the features too.
            unfollowed = self.provenance.escaped - self._of([layer.input for layer in layers])
            supervised = [call for call in fed if unfollowed or self._of(call.labels)]

        head = self._choose(layers, {call: fed[call] for call in supervised})
        calls = [call for call in supervised if any(layer.name == head for layer in fed[call])]
        trace = Trace(head)
        heads = [layer for layer in layers if layer.name == head]
        trace.has_sigmoid = any(call.criterion.is_sigmoid for call in calls)
        if self._has_positions(head, layers, {call: fed[call] for call in supervised}):
            self._read_grid(trace, calls, fed, heads)
        elif calls and not _flattens_labels(calls[0], heads[0]):
            self._read_calls(trace, calls, fed)
        else:
            self._read_head(trace, heads)
        written = any(self.provenance.was_written(x) for _, x in entries(self.batch) if isinstance(x, Tensor))
        trace.is_unbranched = not written and trace.inputs.isdisjoint(self.provenance.escaped)
        loader_entries = dict(entries(self.loader_batch))
        trace.hard_labels = not any(
            torch.is_floating_point(x) for p in trace.withheld if torch.is_tensor(x := loader_entries[p])
        )
        return trace

    def _of(self, value: Any) -> Origins:
        return self.provenance.of(value)

    def _possible_heads(self) -> list[LayerCall]:
        if self.overrides.head is not None:
            return self.recording.of_layer(self.overrides.head)
        names = candidates(self.model)
        modules = {self.model.get_submodule(name) for name in names}
        return [
            call
            for call in self.recording.layers
            if call.name in names
            or (call.name == FUNCTION and not modules.intersection(call.inside) and self._may_be_rows(call.input))
        ]

    def _may_be_rows(self, value: Any) -> bool:
        return isinstance(value, Tensor) and bool(self._of(value) or self.provenance.escaped)

    def _choose(self, layers: list[LayerCall], supervised: dict[LossCall, list[LayerCall]]) -> str:
        def fed_by(calls: Any) -> set[str]:
            return {layer.name for call in calls for layer in supervised[call]}

        names = list(dict.fromkeys(layer.name for layer in layers))
        usual = (self.overrides.labels or find_labels)(self.batch)
        explained = [call for call in supervised if self._of(call.labels) & self._of(usual)]
        if supervised and (explained or not self._of(usual) & self._of(self.loss)):
            # No loss that is written by hand can be the task's.
            names = [name for name in names if name in fed_by(supervised)]
        is_named = self.overrides.labels is not None or any(map(names_labels, self._of(usual)))
        if is_named and explained:
            names = [name for name in names if name in fed_by(explained)]
        flat = {layer.name for layer in layers if is_flat(layer.output)}
        wide = {layer.name for layer in layers if _could_predict(layer.output, usual)}
        classifying = fed_by(call for call in supervised if call.criterion.as_logits is not None)
        # A segmentation may have a classifier on the side, whose labels are made from the masks.
        has_masks = isinstance(usual, Tensor) and usual.ndim > 2
        dense = [name for name in names if name not in flat and (has_masks or "segmentation_head" in name)]
        dense = [name for name in dense if self._has_positions(name, layers, supervised)]
        names = dense or [name for name in names if name in flat] or names
        names = [name for name in names if name in wide or name in classifying] or names
        tie_breakers = [classifying.__contains__, FUNCTION.__ne__, wide.__contains__]
        if all(self._has_positions(name, layers, supervised) for name in names):
            # The last layer itself, not a block around it; and of those for deep supervision, the finest.
            names = [name for name in names if not any(other.startswith(f"{name}.") for other in names)]
            sizes = {
                x.name: (own_rows(x, x.output).numel(), place) for place, x in enumerate(layers) if x.name in names
            }
            main = [name for name in names if "aux" not in name.lower()] or names
            widths = {x.output.shape[class_axis(x, self._module(x.name))] for x in layers if x.name in main}
            if len(widths) == 1 and len({self._of(call.labels) for call in supervised}) < 2:
                return max(main, key=sizes.__getitem__)
        return choose_head(self.model, names, tie_breakers)

    def _module(self, name: str) -> nn.Module | None:
        return None if name == FUNCTION else self.model.get_submodule(name)

    def _has_positions(self, name: str, layers: list[LayerCall], fed: dict[LossCall, list[LayerCall]]) -> bool:
        pairs = [(layer, call) for call, heads in fed.items() for layer in heads if layer.name == name]
        head, call = pairs[0] if pairs else (next(layer for layer in layers if layer.name == name), None)
        if call is not None and sum(other is call for _, other in pairs) > 1 and is_flat(call.prediction):
            return len(call.prediction) > sum(len(layer.output) for layer, other in pairs if other is call)
        return has_positions(head, self._module(name), call, (self.overrides.labels or find_labels)(self.batch))

    def _read_grid(
        self, trace: Trace, calls: list[LossCall], fed: dict[LossCall, list[LayerCall]], heads: list[LayerCall]
    ) -> None:
        calls = [call for call in calls if call.criterion.as_logits is not None] or calls
        head = next(layer for layer in fed[calls[0]] if layer.name == trace.head) if calls else heads[0]
        axis = class_axis(head, self._module(trace.head))
        is_followed = axis == 1 and self.overrides.forward is None
        layer = logit_layer(head, self.recording, self.loss) if is_followed else None
        logits = next((call for call in self.recording.after(head) if call.name == layer), head)
        labels = how_labels_lie(calls[0], logits, axis) if calls and self.overrides.labels is None else "entry"
        trace.grid = Grid(axis, layer, labels, calls[0].ignored if calls else IGNORED)
        if labels != "entry":
            losses = self.recording.losses
            self._take_heads(trace, [head], self._label_entries(self._of(calls[0].labels), self._of(head.input)))
            trace.other_losses = len(losses), frozenset(index for index, call in enumerate(losses) if call not in calls)
            trace.reads_loss = True
        else:
            self._read_head(trace, [head])
            moved = self.provenance.moved
            if self.overrides.labels is None and moved & trace.withheld and moved & trace.inputs:
                raise ValueError(
                    "The step flips or reorders its inputs and labels, and no loss function shows where the labels end"
                    " up. Move that into the loader or `on_after_batch_transfer`."
                )
        trace.inputs |= self._of(logits.output)

    def _read_calls(self, trace: Trace, calls: list[LossCall], fed: dict[LossCall, list[LayerCall]]) -> None:
        def heads_of(call: LossCall) -> list[LayerCall]:
            return [layer for layer in fed[call] if layer.name == trace.head]

        calls = [call for call in calls if call.criterion.as_logits is not None] or calls
        labels = self._label_entries(
            self._of(calls[0].labels), self._of([x.input for call in calls for x in heads_of(call)])
        )
        # An adversarial step also has calls on inputs that the labels have moved.
        calls = [call for call in calls if not labels & self._of([x.output for x in heads_of(call)])] or calls
        call, heads, losses = calls[0], heads_of(calls[0]), self.recording.losses
        self._take_heads(trace, heads, labels)
        trace.reads_loss = True
        trace.other_losses = len(losses), frozenset(index for index, other in enumerate(losses) if other not in calls)
        trace.is_aligned = _is_aligned(call.prediction, heads)
        trace.label_entry = next(
            (path for path, entry in self._entries(labels).items() if _same_values(entry, call.labels)), None
        )
        used = labels | self._of([head.input for head in heads])
        for other in calls[1:]:
            own, inputs = self._of(other.labels), self._of([head.input for head in heads_of(other)])
            if (
                own
                and inputs
                and used.isdisjoint(own | inputs)
                and _are_siblings(labels, own)
                and len(heads_of(other)) == 1
            ):
                used |= own | inputs
                number = next(i for i, x in enumerate(self.recording.of_layer(trace.head)) if x is heads_of(other)[0])
                entry = next((path for path, x in self._entries(own).items() if _same_values(x, other.labels)), None)
                trace.other_sources += ((losses.index(other), (number,), entry),)
        has_margin = bool(labels & self._of(call.prediction))
        needs_head = has_margin or self.overrides.forward is not None
        trace.logits_from_loss = not needs_head and (not trace.is_aligned or call.criterion.as_logits is not None)
        if not trace.is_aligned and (needs_head or self.overrides.labels is not None):
            trace.reads_loss = trace.logits_from_loss = False
            self._read_head(trace, heads)
        elif self._needs_no_watching(trace, call, heads[0]):
            trace.reads_loss = trace.logits_from_loss = False
        elif trace.logits_from_loss:
            trace.inputs = self._of(call.prediction) | trace.inputs

    def _needs_no_watching(self, trace: Trace, call: LossCall, head: LayerCall) -> bool:
        """Watching a loss inside a compiled model would split its graph, and Hugging Face's show nothing new."""
        entry = trace.labels_in(self.batch)
        if self.recording.weighs_rows or entry is None or not any(hasattr(x, "_orig_mod") for x in call.inside):
            return False
        pairs = (call.prediction, head.output), (call.labels, entry)
        return trace.is_aligned and all(used.flatten().equal(held.flatten().to(used)) for used, held in pairs)

    def _read_head(self, trace: Trace, heads: list[LayerCall]) -> None:
        """With no loss function to see, the logits are the head's output, and the labels an entry of the batch."""
        inputs = frozenset.intersection(*(self._of(head.input) for head in heads))
        if self.overrides.labels is not None:
            labels = self._of(self.overrides.labels(self.batch)) - inputs
        else:
            trace.label_entry, entry = self._entry_beside(inputs)
            labels = self._of(entry)
        heads = [head for head in heads if not labels & self._of(head.output)] or heads
        if self.overrides.labels is None:
            heads = [head for head in heads if len(own_rows(head, head.output)) == len(entry)] or heads
            if labels & self.provenance.moved and is_flat(heads[0].output) and not (trace.grid or trace.has_sigmoid):
                trace.labels_from_gradient = self._needs_gradient(heads[0], entry)
        self._take_heads(trace, heads[:1], labels)

    def _take_heads(self, trace: Trace, heads: list[LayerCall], labels: Origins) -> None:
        everything = self.recording.of_layer(trace.head)
        trace.head_calls = tuple(i for i, call in enumerate(everything) if any(call is head for head in heads))
        trace.inputs, trace.withheld = self._of([head.output for head in heads]), labels
        if labels & trace.inputs and self.overrides.forward is None:
            raise labels_reach_head_error(labels & trace.inputs, trace.head)

    def _label_entries(self, origins: Origins, inputs: Origins) -> Origins:
        """Of the entries that a loss function's labels came from, those that are labels."""
        if not origins:
            unfollowed = frozenset(self.provenance.escaped) - inputs
            return unfollowed if len(unfollowed) == 1 else frozenset(filter(names_labels, unfollowed))
        return origins - inputs or frozenset(filter(names_labels, origins)) or origins

    def _entries(self, origins: Origins) -> dict[Path, Tensor]:
        """The step's entries that came from those of the loader alone."""
        return {path: x for path, x in entries(self.batch) if self._of(x) and self._of(x) <= origins}

    def _entry_beside(self, inputs: Origins) -> tuple[Path, Tensor]:
        reaching = self._of(self.loss) | self.provenance.selecting
        found = self._entries(reaching - inputs) or self._entries(frozenset(self.provenance.escaped) - inputs)
        found = found or {path: x for path, x in self._entries(inputs).items() if x is find_labels(self.batch)}
        found = {path: x for path, x in found.items() if x.ndim}
        found = {path: x for path, x in found.items() if names_labels(path)} or found
        found = {path: x for path, x in found.items() if not x.is_floating_point() and x.dtype != torch.bool} or found
        if not found:
            raise no_labels_error(self.batch)
        if len(found) > 1:
            raise ValueError(
                f"The step's loss is written by hand, and {spelled(found)} could each be its labels. {PASS_LABELS}"
            )
        return found.popitem()

    def _needs_gradient(self, head: LayerCall, entry: Tensor) -> bool:
        """The step moved the labels about, so the batch's may no longer belong to the head's rows."""
        acted_on = labels_by_gradient(head, self.loss)
        tolerance = 0.02 if head.output.element_size() > 2 else 0.1
        if acted_on.min() > -tolerance:
            return True
        pull = acted_on - labels_by_gradient(head, 0 * self.loss)
        felt = pull.any(1)
        if len(entry) == len(pull) and (pull.argmax(1) == top_classes(entry, *pull.shape))[felt].float().mean() > 0.9:
            return False
        raise ValueError(
            "The step reorders or mixes its labels, and its loss is written by hand and is no plain cross-entropy, so"
            " the labels of the head's rows are unknown. Compute the loss with `F.cross_entropy`, perhaps with"
            f" `reduction='none'`, or move the reordering into the loader."
            f" Or, if the rows keep their order: {PASS_LABELS}"
        )


def no_labels_error(batch: Any) -> ValueError:
    return ValueError(f"No labels were found in the source batch, which holds {describe(batch)}. {PASS_LABELS}")


def no_head_error() -> ValueError:
    return ValueError(f"No head was found: no layer that the batch trains leads straight to the loss. {PASS_HEAD}")


def labels_reach_head_error(labels: Any, head: str) -> ValueError:
    return ValueError(
        f"The labels, {spelled(labels)}, reach the output of the head {head!r}, as with a margin head or an"
        f" adversarial example, and the target has none. Pass {PASS_FORWARD} without labels."
    )


def _are_siblings(first: Origins, second: Origins) -> bool:
    """Whether they lie in the same place of two parts of the batch, as two loaders' labels do."""
    return any(len(a) == len(b) > 1 and a[-1] == b[-1] for a in first for b in second)


def _flattens_labels(call: LossCall, head: LayerCall) -> bool:
    """A multi-label loss on ``logits.view(-1)``, or on the entries that are known."""
    is_wide = is_flat(head.output) and head.output[0].numel() > 1
    return (
        is_wide
        and call.criterion.is_sigmoid
        and call.prediction.ndim == 1
        and rows_fed(call.prediction, [head]) is None
    )


def _is_aligned(prediction: Tensor, heads: list[LayerCall]) -> bool:
    if len(heads) > 1 or not isinstance(heads[0].output, Tensor):
        return False
    if len(prediction) != len(own_rows(heads[0], heads[0].output)):
        return False
    fed = rows_fed(prediction, heads)
    # A row feeds every other when the logits are standardised over the batch.
    return fed is None or bool(((fed == torch.arange(len(fed), device=fed.device)) | (fed < 0)).all())


def _same_values(entry: Tensor, labels: Tensor) -> bool:
    """In any order, or as the classes of smoothed or mixed rows."""
    if entry.numel() != labels.numel():
        return labels.is_floating_point() and len(entry) == len(labels)
    return entry.flatten().float().sort().values.equal(labels.flatten().float().sort().values)


def _could_predict(output: Any, labels: Tensor | None) -> bool:
    if not is_flat(output) or not isinstance(labels, Tensor) or not labels.numel():
        return False
    width = output[0].numel()
    return width == labels.shape[1] if labels.ndim == 2 and labels.shape[1] > 1 else max(width, 2) > labels.max().item()
