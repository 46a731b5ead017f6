"""Which of two models is better on a target, from a few labels."""

from lightning_ctc.comparison.comparing import compare
from lightning_ctc.comparison.result import Comparison

__all__ = ["Comparison", "compare"]
