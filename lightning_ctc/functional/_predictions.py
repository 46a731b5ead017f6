"""Formulas on a model's predictions."""

import torch
from torch import Tensor

from lightning_ctc.functional._tensors import TINY


def entropy(logits: Tensor) -> Tensor:
    """Each row's entropy, in nats."""
    logs = logits.log_softmax(1)
    return -(logs.exp() * logs.clamp_min(-1e4)).sum(1)


def certainty_weights(logits: Tensor) -> Tensor:
    """``1 + exp(-H)`` for each row, detached."""
    return 1 + torch.exp(-entropy(logits.detach()))


def class_confusion(logits: Tensor, temperature: float) -> Tensor:
    """MCC: the off-diagonal mass of the row-normalised class-by-class matrix, over the class count.

    Row c of that matrix sums to class c's weighted mass, so only the diagonal has to be computed.
    """
    soft = logits / temperature
    shares = soft.softmax(1)
    weighted = shares * certainty_weights(soft)[:, None]
    return 1 - ((weighted * shares).sum(0) / weighted.sum(0).clamp_min(TINY)).mean()


def ramp(progress: Tensor) -> Tensor:
    """``2 / (1 + exp(-10 p)) - 1``, which rises from 0 to nearly 1."""
    return torch.tanh(5 * progress)


def information(mean_shares: Tensor, mean_entropy: Tensor) -> Tensor:
    """The mutual information between a row and its predicted class: ``H(mean p) - mean H(p)``."""
    return torch.special.entr(mean_shares).sum() - mean_entropy


def neighborhood_density(logits: Tensor, temperature: float = 0.05) -> Tensor:
    """The mean entropy of each row's softmax over its cosine similarity to the other rows' predictions."""
    unit = torch.nn.functional.normalize(logits.softmax(1), dim=1)
    return entropy((unit @ unit.T / temperature).fill_diagonal_(-1e4)).mean()
