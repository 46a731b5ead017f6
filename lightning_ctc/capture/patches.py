"""Methods replaced on an instance for the length of one step."""

from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches:
    """Shadows methods in instances' ``__dict__``, and puts back exactly what was there.

    Unlike a hook, this also catches ``module.forward(x)``, and ``torch.compile`` notices when it changes.
    """

    def __init__(self) -> None:
        self._originals: list[tuple[object, str, object]] = []
        self._wrappers: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def wrap_forward(self, module: Any, make: Callable[..., Callable[..., Any]], *arguments: Any) -> None:
        """Install ``make(module.forward, *arguments)``: the same function every time, or it would be recompiled."""
        key = (make, module.forward, *arguments)
        if key not in self._wrappers:
            self._wrappers[key] = make(*key[1:])
        self.set(module, "forward", self._wrappers[key])

    def set(self, owner: object, name: str, replacement: Any) -> None:
        self._originals.append((owner, name, vars(owner).get(name, _ABSENT)))
        vars(owner)[name] = replacement

    def undo(self) -> None:
        while self._originals:
            owner, name, original = self._originals.pop()
            if original is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = original
