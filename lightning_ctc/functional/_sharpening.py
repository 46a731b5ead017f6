"""The default recipe's terms, each with its gradient written out: autograd would take twice as many operators.

A term's ``pull`` is minus its derivative by the log-probabilities, which :func:`_by_logits` takes through the softmax.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ctc.functional._tensors import TINY

#: A class whose log-probability is below this is masked.
LEAST_LOG = -1e4


class Term(NamedTuple):
    """``gradient`` is that of ``rows * value`` by the logits. Neither has a graph."""

    value: Tensor
    gradient: Tensor


def confusion_term(logits: Tensor, temperature: float, earlier: Tensor | None, carried: float) -> tuple[Term, Tensor]:
    """MCC of running class masses, and those masses. The gradient is as if this batch were all of them.

    Args:
        earlier: The running masses so far, as ``class_masses`` gives them, of which the share ``carried`` stays.
    """
    shares = (logits / temperature).softmax(1)
    # Each row counts 1 + exp(-H), and exp(-H) is the product of p^p.
    weighted = shares.addcmul(shares, shares.pow(shares).prod(1, keepdim=True))
    masses = torch.stack([weighted * shares, weighted]).mean(1)
    masses = masses if earlier is None else masses.lerp(earlier, carried)
    diagonal, sums = masses.unbind()
    sums = sums.clamp_min(TINY)
    purity = diagonal / sums
    # A share p adds w p^2 to its class's diagonal and w p to its sum, so it moves the purity by w (2 p - purity) / sum.
    # Each class counts 1 / classes in the mean.
    pull = weighted * purity.sub(shares, alpha=2) / (sums * (-len(sums) * temperature))
    return Term(1 - purity.mean(), _by_logits(pull, shares)), masses


def agreement_term(shares: Tensor, votes: Tensor) -> Term:
    """One minus the mean chance that a row's prediction and its votes name the same class."""
    pull = shares * votes
    return Term(1 - pull.sum(1).mean(), _by_logits(pull, shares))


def cross_entropy_term(shares: Tensor, logs: Tensor, taught: Tensor) -> Term:
    """The mean cross-entropy with the probabilities ``taught``. Nothing pulls toward a masked class."""
    value = (taught * logs.clamp_min(LEAST_LOG)).sum() / -len(logs)
    return Term(value, _by_logits(taught * (logs >= LEAST_LOG), shares))


def weighted_sum(logits: Tensor, terms: Sequence[tuple[float, Term]]) -> Tensor:
    """Of terms of these logits, as one node of their graph. It has no second derivative."""
    return _WeightedSum.apply(logits, terms)


def _by_logits(pull: Tensor, shares: Tensor) -> Tensor:
    return shares * pull.sum(1, keepdim=True) - pull


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, terms: Sequence[tuple[float, Term]]) -> Tensor:
        (weight, first), *others = terms
        value, ctx.gradient = first.value * weight, first.gradient * (weight / len(logits))
        for weight, term in others:
            value.add_(term.value, alpha=weight)
            ctx.gradient.add_(term.gradient, alpha=weight / len(logits))
        return value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient * gradient, None
