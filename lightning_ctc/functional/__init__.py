"""Pure tensor functions. They hold no state and never communicate between ranks."""

from lightning_ctc.functional._mmd import mmd2
from lightning_ctc.functional._prior import estimate_prior

__all__ = ["estimate_prior", "mmd2"]
