"""What is changed in the model when training ends, kept so that a run which goes on can take it back."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ctc._sharding import overwrite, own_type, whole
from lightning_ctc.distributed import average_over_ranks, gather_objects
from lightning_ctc.engine.checkpoint import EndingState
from lightning_ctc.functional._labels import as_class_logits
from lightning_ctc.tap.normalization import RunningStatistics
from lightning_ctc.tap.patches import Patches
from lightning_ctc.tap.tap import Tap
from lightning_ctc.tasks.base import Draw, Task


def no_ending() -> EndingState:
    return {"prior": None, "bounds": None, "bias": None, "corrected_bias": None, "replaced": {}, "unknown": None}


class Weights:
    """A copy, on the host, of what training changes in a model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._values = {name: read(x) for name, x in self._tensors().items() if not nn.parameter.is_lazy(x)}

    def put_back(self) -> None:
        for name, tensor in self._tensors().items():
            if name in self._values and self._values[name].shape == tensor.shape:
                overwrite(tensor, self._values[name])

    def _tensors(self) -> dict[str, Tensor]:
        norms = {id(x) for x in RunningStatistics(self._model).buffers()}
        statistics = {name: x for name, x in self._model.named_buffers() if id(x) in norms}
        return {name: x for name, x in self._model.named_parameters() if x.requires_grad} | statistics


class Edits:
    """Writes to the model, and notes each change in ``ending``."""

    def __init__(self, tap: Tap, head: str, ending: EndingState) -> None:
        self._tap, self.ending = tap, ending
        tap.shards.release()
        self._head_name, self._head = head, dict(tap.model.named_modules()).get(head)
        bias = getattr(self._head, "bias", None)
        self._bias = bias if isinstance(bias, nn.Parameter) else None

    def move_logits(self, offsets: Tensor, task: Task) -> bool:
        """Change the head's bias so that the logits which the loss gets move by ``offsets``; or return false.

        The step may divide the head's output by a temperature, or do something that no bias can pass through, so the
        effect is measured on one batch.
        """
        bias, surveyor = self._bias, self._tap.surveyor
        if bias is None or max(2, bias.numel()) != len(offsets):
            return False

        def contrasts(values: Tensor) -> Tensor:
            return values if task.multilabel else values - values.mean(-1, keepdim=True)

        original, wanted = read(bias), contrasts(offsets.float())
        step = wanted[1:] - wanted[:1] if bias.numel() == 1 else wanted

        def logits_at(size: float) -> Tensor:
            overwrite(bias, original + size * step.view_as(original))
            seen = surveyor.source(surveyor.example)
            logits = None if seen is None else task.rows(seen._replace(labels=None), Draw(64, 0))[0].logits
            return contrasts(torch.nan * wanted[None] if logits is None else as_class_logits(logits).float().cpu())

        before = logits_at(0)
        gain = float(((logits_at(1) - before) @ wanted).mean() / wanted.square().sum().clamp_min(1e-12))
        size = 1 / gain if abs(gain) > 1e-3 and abs(gain - 1) > 0.02 else 1.0
        # The allowance is for half precision.
        allowed = 0.05 * wanted.norm() + 0.02 * before.norm(dim=1) + 1e-4
        worked = bool(((logits_at(size) - before - wanted).norm(dim=1) <= allowed).all())
        worked, size = gather_objects((worked, size))[0]
        overwrite(bias, gather_objects(original + size * step.view_as(original))[0] if worked else original)
        if worked:
            self.ending["bias"], self.ending["corrected_bias"] = original, read(bias)
        return worked

    def gives(self, features: Tensor, logits: Tensor) -> bool:
        """Whether the head is a linear layer that takes those features straight to those logits."""
        head: Any = self._head
        if own_type(head) is not nn.Linear or self._bias is None or not isinstance(head.weight, nn.Parameter):
            return False
        if features.shape[1] != head.in_features or not head.weight.requires_grad:
            return False
        own = as_class_logits(nn.functional.linear(features, read(head.weight).float(), read(self._bias).float()))
        return own.shape == logits.shape and bool((own - logits).norm() <= 0.02 * logits.norm())

    def add_to_weight(self, change: Tensor) -> None:
        """``change`` has one row a class."""
        assert isinstance(self._head, nn.Linear)
        before = read(self._head.weight)
        after = before + (change[1:] - change[:1] if len(before) == 1 else change)
        overwrite(self._head.weight, gather_objects(after)[0])
        self.ending["replaced"][f"{self._head_name}.weight"] = before, read(self._head.weight)

    def take_target_statistics(self, batches: Iterable[Any]) -> bool:
        """Give the BatchNorm layers that train the target's running statistics. False if there are none."""
        layers = [x for x in self._tap.statistics.layers if x.training and x.track_running_stats]
        if not layers:
            return False
        held = {id(x) for layer in layers for x in layer.buffers(recurse=False)}
        buffers = {name: x for name, x in self._tap.model.named_buffers() if id(x) in held}
        before, patches = {name: read(x) for name, x in buffers.items()}, Patches()
        try:
            for layer in layers:
                patches.set(layer, "momentum", 1.0)
            with self._tap.shards.in_step(partial(self._tap.surveyor.target, training=layers)) as look:
                for count, batch in enumerate(batches, 1):
                    look(batch, count)
                    for layer in layers:
                        # Every batch counts alike.
                        patches.set(layer, "momentum", 1 / (count + 1))
        finally:
            patches.undo()
        average_over_ranks([x for x in buffers.values() if x.is_floating_point()])
        self.ending["replaced"] |= {name: (before[name], read(x)) for name, x in buffers.items()}
        has_changed = not all(first.equal(last) for first, last in self.ending["replaced"].values())
        if not has_changed or not all(x.isfinite().all() for x in buffers.values()):
            self.undo_replacements()
        return bool(self.ending["replaced"])

    def undo_replacements(self) -> None:
        model = self._tap.model
        tensors = dict(model.named_parameters()) | dict(model.named_buffers()) if self.ending["replaced"] else {}
        for name, (before, after) in self.ending["replaced"].items():
            if name in tensors and _holds(tensors[name], after):
                overwrite(tensors[name], before)
        self.ending["replaced"] = {}

    def undo(self) -> None:
        """Whatever something else has changed since, as weight averaging does, stays."""
        if self._bias is not None and self.ending["bias"] is not None and self.are_in_place():
            overwrite(self._bias, self.ending["bias"])
        self.undo_replacements()

    def are_in_place(self) -> bool:
        corrected = self.ending["corrected_bias"]
        return corrected is None or (self._bias is not None and _holds(self._bias, corrected))


def read(tensor: Tensor) -> Tensor:
    return whole(tensor.detach()).to("cpu", copy=True)


def _holds(tensor: Tensor, values: Tensor) -> bool:
    return read(tensor).nan_to_num().equal(values.to(tensor.dtype).nan_to_num())
