"""The command line. Its flags, its files and ``Predictor`` are public; its other Python names are not."""

from typing import TYPE_CHECKING, Any

from lightning_ctc._checks import import_extra

if TYPE_CHECKING:
    from lightning_ctc.app.predictor import Predictor

__all__ = ["Predictor"]


def __getattr__(name: str) -> Any:
    """Imported on demand, as ``lightning-ctc demo`` must run without timm."""
    if name in __all__:
        return getattr(import_extra("lightning_ctc.app.predictor", "images"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
