"""A torch function mode that can step aside."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode


class PausableMode(TorchFunctionMode):
    """While any mode is entered, every function is slower and attention layers leave their fast path."""

    _is_on = False

    @contextmanager
    def running(self) -> Iterator[None]:
        self.resume()
        try:
            yield
        finally:
            self.pause()

    def resume(self) -> None:
        self.__enter__()
        self._is_on = True

    def pause(self) -> bool:
        """Whether that changed anything: another mode may lie on top of this one."""
        if not self._is_on or torch.overrides._get_current_function_mode() is not self:
            return False
        self.__exit__(None, None, None)
        self._is_on = False
        return True
