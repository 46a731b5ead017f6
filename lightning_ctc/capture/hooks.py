"""The wrappers that stand in for modules' ``forward`` during one step."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_ctc.capture.patches import Patches
from lightning_ctc.capture.recording import CallKey, LayerCall, Recording, Stop


class Entered(NamedTuple):
    """A call that has begun. With no ``arguments`` the module does not run; ``finish`` gives the call's result."""

    arguments: Any
    finish: Callable[[Any], Any]


#: Decides what a hooked module is given, and what its caller gets back.
Gate = Callable[[CallKey, Callable[..., Any], Any], Entered]


def unchanged(key: CallKey, forward: Callable[..., Any], arguments: Any) -> Entered:
    return Entered(arguments, lambda output: output)


class Hooks:
    """Writes to ``recording``, and asks ``gate``. Each pass puts its own in those places.

    Attributes:
        quiet: Modules that hold no loss function. No function is watched inside them, so they run, and compile, as
            they would without us.
        wanted: Once a tracing step knows them, the only layers that are still recorded.
    """

    def __init__(self) -> None:
        self.recording = Recording()
        self.gate: Gate = unchanged
        self.quiet: set[nn.Module] = set()
        self.wanted: list[str] | None = None
        self._patches = Patches()

    def record_layers(self, model: nn.Module, names: Iterable[str], *, most_copied: int | None = None) -> None:
        """The step gets a copy of each output of up to ``most_copied`` values, which it may change in place."""
        for name in names:
            self._patches.wrap_forward(_submodule(model, name), self._recorded, name, most_copied)

    def surround(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            self._patches.wrap_forward(module, self._surrounded, module)

    def follow(self, model: nn.Module, layers: Iterable[str], recording: Recording) -> None:
        """For a pass by itself, once a step has shown which layers to record and which modules are quiet."""
        self.record_layers(model, layers)
        self.surround(self.quiet)
        self.recording = recording

    def remove(self) -> None:
        self._patches.undo()
        self.recording, self.gate, self.wanted = Recording(), unchanged, None

    def _recorded(self, forward: Callable[..., Any], name: str, most_copied: int | None) -> Callable[..., Any]:
        # A head often lies inside a compiled network, so this uses only what torch.compile can trace.
        def recorded_forward(*args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            if self.wanted is not None and name not in self.wanted:
                return output
            is_copied = isinstance(output, Tensor) and (most_copied is None or output.numel() <= most_copied)
            passed_on = output.clone() if is_copied else output
            first = args[0] if args else next(iter(kwargs.values()), None)
            self.recording.layers.append(LayerCall(name, first, output, passed_on))
            return passed_on

        return recorded_forward

    def _surrounded(self, forward: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
        def surrounded_forward(*args: Any, **kwargs: Any) -> Any:
            arguments, leave = self._enter(module, forward, (args, kwargs))
            return self._leave(leave, None if arguments is None else forward(*arguments[0], **arguments[1]))

        return surrounded_forward

    @torch.compiler.disable
    def _enter(self, module: nn.Module, forward: Callable[..., Any], arguments: Any) -> tuple[Any, Any]:
        recording = self.recording
        key, outside = (module, recording.calls[module]), recording.inside
        recording.calls[module] += 1
        if key == recording.until.module:
            recording.until.arguments = arguments
            raise Stop
        was_on = recording.pause()
        entered = self.gate(key, forward, arguments)
        recording.inside = (*outside, module)
        if was_on and module not in self.quiet:
            recording.resume()

        def leave(output: Any) -> Any:
            recording.inside = outside
            result = entered.finish(output)
            recording.stop_if_done()
            if was_on and module in self.quiet:
                recording.resume()
            return result

        return entered.arguments, leave

    @torch.compiler.disable
    def _leave(self, leave: Callable[[Any], Any], output: Any) -> Any:
        return leave(output)


def _submodule(model: nn.Module, name: str) -> nn.Module:
    """``get_submodule``, which is slow because it looks among attributes and parameters first."""
    module = model
    try:
        for part in name.split("."):
            module = vars(module)["_modules"][part]
    except (KeyError, TypeError):
        return model.get_submodule(name)
    return module
