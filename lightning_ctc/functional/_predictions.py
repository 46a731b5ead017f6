"""Formulas on a model's predictions."""

import math

import torch
from torch import Tensor

from lightning_ctc.functional._tensors import TINY, normalize, unit_rows


def entropy(logits: Tensor) -> Tensor:
    """Each row's entropy, in nats."""
    logs = logits.log_softmax(1)
    return -(logs.exp() * logs.clamp_min(-1e4)).sum(1)


def certainty_weights(logits: Tensor) -> Tensor:
    """``1 + exp(-H)`` for each row, detached."""
    return 1 + torch.exp(-entropy(logits.detach()))


def class_masses(logits: Tensor, temperature: float) -> Tensor:
    """``(2, classes)``: the diagonal and the row sums of MCC's class-by-class matrix, which is all that it needs."""
    soft = logits / temperature
    probabilities = soft.softmax(1)
    weighted = probabilities * certainty_weights(soft)[:, None]
    return torch.stack([weighted * probabilities, weighted]).mean(1)


def class_confusion(masses: Tensor) -> Tensor:
    """MCC: the off-diagonal mass of the row-normalised matrix, over the class count."""
    return 1 - (masses[0] / masses[1].clamp_min(TINY)).mean()


def directions(features: Tensor) -> Tensor:
    return unit_rows(features - features.mean(0))


def balanced_votes(votes: Tensor, balance: float) -> Tensor:
    """Each class's votes over its share of all votes, to the power ``balance``."""
    return normalize(votes / (normalize(votes.sum(0)) + 1e-3) ** balance)


def neighbor_votes(queries: Tensor, keys: Tensor, votes: Tensor, neighbors: int, balance: float) -> Tensor:
    """Each query's mean vote among its most similar keys. A vote of zeros marks an empty slot."""
    filled = votes.sum(1)
    votes = balanced_votes(votes, balance)
    # Cosines lie between -1 and 1, so empty slots come last.
    nearest = torch.addmm(3 * filled, queries, keys.T).topk(neighbors, sorted=False).indices
    return normalize(votes[nearest].sum(1))


def neighbor_label_votes(queries: Tensor, keys: Tensor, votes: Tensor, neighbors: int) -> tuple[Tensor, Tensor]:
    """Each query's mean vote on each label, and whether any key has voted. A key of zeros marks an empty slot."""
    filled = keys.any(1).to(keys)
    nearest = torch.addmm(3 * filled, queries, keys.T).topk(neighbors, sorted=False).indices
    voters = filled[nearest].sum(1)
    return votes[nearest].sum(1) / voters[:, None].clamp_min(1), voters.clamp_max(1)


def ramp(progress: Tensor) -> Tensor:
    """``2 / (1 + exp(-10 p)) - 1``, which rises from 0 to nearly 1."""
    return torch.tanh(5 * progress)


def delayed_ramp(done: float, delay: float) -> float:
    """The same on the host, over the part of the run that follows ``delay``."""
    return math.tanh(5 * max(0.0, done - delay) / (1 - delay))


def information(mean_probabilities: Tensor, mean_entropy: Tensor) -> Tensor:
    """The mutual information between a row and its predicted class: ``H(mean p) - mean H(p)``."""
    return torch.special.entr(mean_probabilities).sum() - mean_entropy


def neighborhood_density(logits: Tensor, temperature: float = 0.05) -> Tensor:
    """The mean entropy of each row's softmax over its cosine similarity to the other rows' predictions."""
    unit = torch.nn.functional.normalize(logits.softmax(1), dim=1)
    return entropy((unit @ unit.T / temperature).fill_diagonal_(-1e4)).mean()
