"""The joint form's weights, CTC's location-scale transform and its regulariser, and the target-information term."""

import torch
from torch import Tensor

from lightning_ctc.functional._kernel import squared_distances
from lightning_ctc.functional._portable import solve_ex
from lightning_ctc.functional._tensors import TINY, every_nth, normalize

#: The information term is cubic in the rows, so it reads an even subsample of at most this many.
MOST_INFORMATION_ROWS = 1024
INFORMATION_EPSILON = 0.01


def joint_factors(classes: Tensor, rows_of_class: Tensor, predicted: Tensor) -> Tensor:
    """V, ``(n + m, classes)``, such that ``Tr(V' K V)`` is the sum over the classes of ``alpha[c] MMD_c^2``.

    Args:
        classes: The source rows' weights in each class.
        rows_of_class: A class with less than one source row counts that much less.
        predicted: The target rows' probabilities, whose mean is alpha.
    """
    alpha = predicted.mean(0)
    signed = torch.cat([classes * (alpha / classes.sum(0).clamp_min(TINY)), predicted / -len(predicted)])
    # A class that the target's batch lacks is only the tails of other rows' predictions, so it fades out faster.
    return signed * (rows_of_class.clamp_max(1) / alpha.clamp_min(0.25 / len(alpha))).sqrt()


def predictor_weights(classes: Tensor, prior: Tensor) -> Tensor:
    """``alpha / (p_S + 1 / classes)``. Without the even share, one row of a rare class could outweigh the batch."""
    return prior / (normalize(classes.sum(0)) + 1 / len(prior))


def class_gaps(rows: Tensor, classes: Tensor, target_rows: Tensor, predicted: Tensor) -> Tensor:
    """Each class's mean in the target less its mean in the source: the H that a linear kernel would choose."""
    return normalize(predicted.T) @ target_rows - normalize(classes.T) @ rows


def between_sources(rows: Tensor, classes: Tensor, sources: Tensor, bandwidth: Tensor | float) -> Tensor:
    """The mean, over the rows, of the MMD² between a row's class in its own source and in all sources together."""
    rows, classes, sources = (every_nth(x, MOST_INFORMATION_ROWS) for x in (rows, classes, sources))
    rows = (rows - rows.detach().mean(0)) / bandwidth
    kernel, same_class = squared_distances(rows, rows).mul(-0.5).exp(), classes @ classes.T
    weights = normalize(same_class * (sources[:, None] == sources)) - normalize(same_class)
    return (kernel * weights).sum() / classes.sum().clamp_min(1)


def shift_classes(rows: Tensor, classes: Tensor, scale: Tensor, location: Tensor) -> Tensor:
    """Map a row z of class c to ``G[c] * z + H[c]``; an ignored row stays."""
    return rows + rows * (classes @ (scale - 1)) + classes @ location


def shift_penalty(
    classes: Tensor, scale: Tensor, location: Tensor, scale_penalty: float, location_penalty: float
) -> Tensor:
    """The mean over source rows of ``scale_penalty |G[y] - 1|^2 + location_penalty |H[y]|^2``."""
    per_class = scale_penalty * (scale - 1).square().sum(1) + location_penalty * location.square().sum(1)
    counts = classes.sum(0)
    return counts @ per_class / counts.sum().clamp_min(TINY)


def lost_information(rows: Tensor, classes: Tensor, bandwidth: Tensor | float, used: Tensor | None = None) -> Tensor:
    """``eps Tr[L (K + n eps I)^-1]``, with L the delta kernel on labels: low when the rows predict their labels."""
    used = classes.sum(1) if used is None else used
    rows, classes, used = (every_nth(x, MOST_INFORMATION_ROWS) for x in (rows, classes, used))
    rows = (rows - rows.detach().mean(0)) / bandwidth
    kernel = squared_distances(rows, rows).mul(-0.5).exp() * used[:, None] * used
    ridge = INFORMATION_EPSILON * used.sum().clamp_min(1) * torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
    return INFORMATION_EPSILON * (classes * solve_ex(kernel + ridge, classes).result).sum()
