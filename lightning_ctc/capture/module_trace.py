"""What a tracing step learns of the model's modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_ctc._batches import Path, tensors
from lightning_ctc.capture.graph import leaves, plain
from lightning_ctc.capture.hooks import Entered, Gate, Hooks
from lightning_ctc.capture.normalization import is_norm
from lightning_ctc.capture.provenance import Provenance
from lightning_ctc.capture.recording import FUNCTION, CallKey, Recording
from lightning_ctc.capture.trace import Site, Trace

#: Their insides cannot be seen, or would take a slower path that rounds differently if they were watched.
_OPAQUE = (torch.jit.ScriptModule, nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class ModuleTrace:
    """Hooks every module for one step.

    Attributes:
        used: The batch's entries that have reached some module so far.
        normalizes_vectors: Whether some BatchNorm layer takes one vector a row, and not a signal or a picture.
    """

    def __init__(self, source_batch: Any) -> None:
        self.provenance = Provenance()
        self.provenance.start_from(source_batch)
        self.used: set[Path] = set()
        self.normalizes_vectors = False
        # What the outermost modules gave the step, if it could be logits.
        self._returned: list[Tensor] = []
        self._calls: list[tuple[nn.Module, tuple[nn.Module, ...]]] = []

    def hook(self, model: nn.Module, hooks: Hooks) -> None:
        modules = [module for module in model.modules() if not isinstance(module, Metric)]
        hooks.quiet = {module for module in modules if isinstance(module, _OPAQUE)}
        hooks.gate = self._counting(hooks.gate, hooks.recording)
        hooks.surround(modules)

    def quiet_modules(self, trace: Trace, site: Site, recording: Recording) -> set[nn.Module]:
        """The outermost modules that hold none of the functions to see."""
        losses = recording.losses if trace.reads_loss else []
        products = site.layers(recording) if trace.head == FUNCTION else []
        noisy = {module for inside in (*(x.inside for x in losses), *(x.inside for x in products)) for module in inside}
        return {module for module, outside in self._calls if module not in noisy and noisy.issuperset(outside)}

    def training_offsets(self, logits: Tensor) -> Tensor | None:
        """The constant that the step's own lines added to a module's output, to give the loss those logits."""
        outputs = [x for x in self._returned if x.numel() == logits.numel() and len(x) == len(logits) > 1]
        for output in outputs[::-1]:
            with torch.no_grad():
                added = logits.float() - plain(output).float().view_as(logits)
                is_constant = (added - added[:1]).abs().max() <= 4 * torch.finfo(output.dtype).eps * logits.abs().max()
            if is_constant:
                # A parameter is part of the model, wherever it is added.
                return None if not added.any() or leaves(logits, [output]) else added.mean(0)
        return None

    def _counting(self, gate: Gate, recording: Recording) -> Gate:
        def counting_gate(key: CallKey, forward: Callable[..., Any], arguments: Any) -> Entered:
            module, inputs = key[0], tensors(arguments)
            origins = self.provenance.of(inputs)
            self._calls.append((module, recording.inside))
            self.used |= origins
            self.normalizes_vectors |= is_norm(module) and any(x.ndim == 2 for x in inputs)
            entered = gate(key, forward, arguments)
            was_on = isinstance(module, _OPAQUE) and self.provenance.pause()

            def finish(output: Any) -> Any:
                if was_on:
                    self.provenance.pass_on(origins, output)
                    self.provenance.resume()
                result = entered.finish(output)
                self._returned += [
                    x for x in tensors(result) if not recording.inside and x.ndim in (1, 2) and x.is_floating_point()
                ]
                return result

            return Entered(entered.arguments, finish)

        return counting_gate
