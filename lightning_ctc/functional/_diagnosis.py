"""Statistics that tell the kinds of shift apart."""

import torch
from torch import Tensor

from lightning_ctc.functional._predictions import directions
from lightning_ctc.functional._simplex import minimize_on_simplex
from lightning_ctc.functional._tensors import TINY, normalize

NEIGHBORS = 5


def residual_shift(source: Tensor, classes: Tensor, target: Tensor) -> tuple[float, float, float]:
    """The unbiased MMD² that the best class shares leave, in standard deviations of what chance alone would leave.

    It is near or below 0 when only the class balance differs (Gong et al. 2016). The second number is the root
    of that MMD² over the mean one between two classes: how far the target lies, in the classes' own distances.
    The third is the same for the change of balance, from the source's own shares to the best ones.

    Args:
        source: ``(n, features)``.
        classes: ``(n, classes)`` memberships.
        target: ``(m, features)``.
    """
    kernel = _kernel(source, target)
    groups = torch.block_diag(classes[:, classes.sum(0) > 0].double(), kernel.new_ones(len(target), 1))
    counts, self_pairs = groups.sum(0), groups.T @ groups
    pairs = counts[:, None] * counts
    # A group of one row has no other pair to go by.
    self_pairs = self_pairs * (pairs - self_pairs > 1e-6)
    sums = groups.T @ kernel @ groups
    means, biased = (sums - self_pairs) / (pairs - self_pairs), sums / pairs
    # The shares are chosen with the self-pairs, which keep a shift from hiding in a class of one or two rows.
    shares = minimize_on_simplex(biased[:-1, :-1], biased[:-1, -1], exact=True)
    signs = torch.constant_pad_nd(shares, (0, 1), -1)

    weights = groups @ (signs / counts)
    pooled = weights.abs() / 2
    centred = kernel.sub_(pooled @ kernel)
    centred = centred.sub_((centred @ pooled)[:, None]).fill_diagonal_(0)
    chance = (2 * weights.square() @ centred.square_() @ weights.square()).sqrt()
    left, within = signs @ means @ signs, biased[:-1, :-1]
    apart = 2 * (within.trace() - within.sum() / len(within)) / max(1, len(within) - 1)
    change = shares - normalize(counts[:-1])
    inputs, balance = (torch.stack([left, change @ within @ change]).clamp_min(0) / apart.clamp_min(TINY)).sqrt()
    return float(left / chance.clamp_min(TINY)), float(inputs), float(balance)


def shift_over_augmentation(source: Tensor, again: Tensor, classes: Tensor, target: Tensor) -> float:
    """That shift, in standard deviations of how far augmentation moves a source row in the same direction.

    ``again`` holds the source's rows, augmented anew. The direction is the MMD's witness function.
    """
    n, size, classes = len(source), len(source) + len(target), classes[:, classes.sum(0) > 0]
    kernel = _kernel(source, target, again)[:, :size]
    groups = torch.block_diag(normalize(classes.T).T, classes.new_full((len(target), 1), 1 / len(target))).double()
    means = groups.T @ kernel[:size] @ groups
    shares = minimize_on_simplex(means[:-1, :-1], means[:-1, -1], exact=True)
    weights = groups @ torch.constant_pad_nd(shares, (0, 1), -1)
    for own_pairs in (kernel[:size], kernel[size:]):
        own_pairs.fill_diagonal_(0)
    witness = kernel @ weights
    return float(weights @ witness[:size] / ((witness[:n] - witness[size:]).square().mean() / 2).sqrt().clamp_min(TINY))


def neighbor_disagreement(features: Tensor, labels: Tensor) -> float:
    """How often a row's nearest neighbours have another label: 0 for classes that lie apart, and 1 for chance."""
    unit = directions(features)
    nearest = (unit @ unit.T).fill_diagonal_(-2).topk(min(NEIGHBORS, len(unit) - 1)).indices
    by_chance = 1 - (labels.bincount() / len(labels)).square().sum()
    # The constant makes a single class count as chance, not as perfectly apart.
    return float(((labels[nearest] != labels[:, None]).float().mean().nan_to_num(1.0) + 0.01) / (by_chance + 0.01))


def serial_likeness(features: Tensor, lag: int = 16) -> float:
    """How much more alike rows are to those ``lag`` places on than to any other, in standard deviations of chance."""
    unit = directions(features)
    products = (unit[lag:] * unit[:-lag]).sum(1)
    return float(products.sum() / products.norm().clamp_min(TINY))


def unexplained_moments(moments: Tensor, probabilities: Tensor) -> Tensor:
    """The mean square of ``(rows, moments)`` that is left by the best mixture of the predicted classes."""
    means = (probabilities.T @ moments / probabilities.sum(0).clamp_min(TINY)[:, None]).double()
    mixture = minimize_on_simplex(means @ means.T, torch.zeros_like(means[:, 0]), exact=True)
    return (mixture @ means).square().mean()


def _kernel(source: Tensor, *others: Tensor) -> Tensor:
    """Between all rows. Sigma is the source's median distance, and half of it."""
    n, rows = len(source), torch.cat([source, *others]).double()
    rows = rows - rows.mean(0)
    # In place where it can be, as fresh memory for these matrices takes longer than the arithmetic.
    norms = rows.square().sum(1)
    squares = (rows @ rows.T).mul_(-2).add_(norms).add_(norms[:, None]).clamp_min_(0)
    kernel = squares.div_(-2 * squares[:n, :n].median().clamp_min(TINY)).exp_()
    return kernel.square().square_().add_(kernel).div_(2)
