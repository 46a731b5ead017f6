"""Statistics that tell the kinds of shift apart."""

import torch
from torch import Tensor

from lightning_ctc.functional._kernel import squared_distances
from lightning_ctc.functional._predictions import directions
from lightning_ctc.functional._simplex import minimize_on_simplex
from lightning_ctc.functional._tensors import TINY

NEIGHBORS = 5


def residual_shift(source: Tensor, classes: Tensor, target: Tensor) -> Tensor:
    """The unbiased MMD² that the best class shares leave, in standard deviations of what chance alone would leave.

    It is near or below 0 when only the class balance differs (Gong et al. 2016).

    Args:
        source: ``(n, features)``.
        classes: ``(n, classes)`` memberships.
        target: ``(m, features)``.
    """
    n, rows = len(source), torch.cat([source, target]).double()
    rows = rows - rows.mean(0)
    squares = squared_distances(rows, rows)
    wide = (squares / (-2 * squares[:n, :n].median().clamp_min(TINY))).exp()
    # Sigma is the median distance, and half of it.
    kernel = (wide + wide**4) / 2

    groups = torch.block_diag(classes[:, classes.sum(0) > 0].double(), rows.new_ones(len(target), 1))
    counts, self_pairs = groups.sum(0), groups.T @ groups
    pairs = counts[:, None] * counts
    # A group of one row has no other pair to go by.
    self_pairs = self_pairs * (pairs - self_pairs > 1e-6)
    means = (groups.T @ kernel @ groups - self_pairs) / (pairs - self_pairs)
    shares = minimize_on_simplex(_nearest_convex(means[:-1, :-1]), means[:-1, -1], exact=True)
    signs = torch.constant_pad_nd(shares, (0, 1), -1)

    weights = groups @ (signs / counts)
    pooled = weights.abs() / 2
    centred = kernel - pooled @ kernel
    centred = (centred - (centred @ pooled)[:, None]).fill_diagonal_(0)
    chance = (2 * weights.square() @ centred.square() @ weights.square()).sqrt()
    return signs @ means @ signs / chance.clamp_min(TINY)


def neighbor_cut(features: Tensor, labels: Tensor) -> Tensor:
    """How often a row's nearest neighbours have another label: 0 for classes that lie apart, and 1 for chance."""
    unit = directions(features)
    nearest = (unit @ unit.T).fill_diagonal_(-2).topk(min(NEIGHBORS, len(unit) - 1)).indices
    by_chance = 1 - (labels.bincount() / len(labels)).square().sum()
    # The constant makes a single class count as chance, not as perfectly apart.
    return ((labels[nearest] != labels[:, None]).float().mean().nan_to_num(1.0) + 0.01) / (by_chance + 0.01)


def _nearest_convex(quadratic: Tensor) -> Tensor:
    """Leaving out self-pairs can bend the QP downward. This flattens those directions, as seen from even shares."""
    centring = torch.eye(len(quadratic)).to(quadratic) - 1 / len(quadratic)
    values, vectors = torch.linalg.eigh(centring @ quadratic @ centring)
    return quadratic - (vectors * values.clamp_max(0)) @ vectors.T
