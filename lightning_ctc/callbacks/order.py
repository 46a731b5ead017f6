"""Makes the result the same wherever the callback stands in the Trainer's list."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_ctc.capture.patches import Patches


class HookOrder:
    """For the length of a fit, the callback runs before all others, and again after each where it must."""

    def __init__(self) -> None:
        self._given: list[Any] = []
        self._patches = Patches()

    def run_first(self, trainer: Any, callback: Any) -> None:
        """So a step is complete before another callback saves or averages the model."""
        self.restore(trainer)
        self._given = trainer.callbacks
        # A new list, as Lightning is going through the old one.
        trainer.callbacks = sorted(trainer.callbacks, key=lambda other: other is not callback)

    def after_others(self, trainer: Any, callback: Any, hook: str, action: Callable[[], None]) -> None:
        """From the callback's own ``hook``: call ``action`` after that hook of each other callback."""
        for other in trainer.callbacks:
            if other is not callback:
                self._follow(other, hook, action)

    def after_exception(self, trainer: Any, action: Callable[[], None]) -> None:
        """From ``on_exception``. Lightning tells the strategy once it has told every callback."""
        self._follow(trainer.strategy, "on_exception", action)

    def restore(self, trainer: Any) -> None:
        self._patches.undo()
        given, self._given = self._given, []
        if sorted(map(id, given)) == sorted(map(id, trainer.callbacks)):
            trainer.callbacks = given

    def _follow(self, owner: Any, name: str, action: Callable[[], None]) -> None:
        self._patches.set(owner, name, partial(_one_then_other, getattr(owner, name), action))


def _one_then_other(hook: Callable[..., Any], action: Callable[[], None], *args: Any, **kwargs: Any) -> None:
    hook(*args, **kwargs)
    action()
