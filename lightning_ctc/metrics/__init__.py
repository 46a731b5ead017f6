"""Scores that rank checkpoints without target labels. Higher is better."""

from lightning_ctc.metrics.density import NeighborhoodDensity
from lightning_ctc.metrics.information import InformationMaximization
from lightning_ctc.metrics.weighted_accuracy import ImportanceWeightedAccuracy

__all__ = ["ImportanceWeightedAccuracy", "InformationMaximization", "NeighborhoodDensity"]
