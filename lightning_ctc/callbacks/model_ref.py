"""The model that a callback last ran on."""

from typing import Any

from torch import nn


class ModelRef:
    """A copy or a pickle of the callback does not take the model with it."""

    def __init__(self) -> None:
        self.model: nn.Module | None = None

    def __reduce__(self) -> Any:
        return ModelRef, ()

    def resolve(self, given: nn.Module | None) -> nn.Module:
        if (model := self.model if given is None else given) is None:
            raise RuntimeError("This callback did not run in this process, so pass it the fitted model, as `model=`.")
        return model
