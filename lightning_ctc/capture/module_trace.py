"""What a tracing step learns of the model's modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from lightning_ctc._batches import Path, tensors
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
                return entered.finish(output)

            return Entered(entered.arguments, finish)

        return counting_gate
