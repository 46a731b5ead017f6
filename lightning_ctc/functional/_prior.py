"""The target's class balance from the kernel QP."""

import torch
from torch import Tensor

from lightning_ctc.functional._kernel import GaussianKernel, median_distance
from lightning_ctc.functional._labels import check_label_shape, check_label_values, memberships
from lightning_ctc.functional._mmd import check_samples
from lightning_ctc.functional._simplex import minimize_on_simplex
from lightning_ctc.functional._tensors import TINY, full_precision, no_autocast


def estimate_prior(source_features: Tensor, source_labels: Tensor, target_features: Tensor) -> Tensor:
    """The class shares alpha that minimise the MMD between the reweighted source and the target (Gong et al. 2016).

    The kernel's sigma is the median distance between source rows. Memory grows linearly with the rows.

    Args:
        source_features: ``(n, features)``.
        source_labels: ``(n,)`` classes, with -100 for rows to ignore, or ``(n, classes)`` probabilities.
        target_features: ``(m, features)``.

    Returns:
        One share for each class up to the largest label; a class without source rows gets 0.

    Example:
        >>> source = torch.tensor([[0.0], [9.0]])
        >>> estimate_prior(source, torch.tensor([0, 1]), source[[0, 0, 0, 1]])
        tensor([0.7500, 0.2500])
    """
    check_samples(source_features, target_features)
    if not (source_features.isfinite().all() and target_features.isfinite().all()):
        raise ValueError("The features hold NaN or infinity. Remove or fill those rows.")
    num_classes = count_classes(source_labels)
    labels = check_label_shape(source_labels, len(source_features), num_classes)
    check_label_values(labels, num_classes)
    with torch.no_grad(), no_autocast(source_features.device):
        rows = torch.cat([full_precision(source_features), full_precision(target_features)])
        classes = memberships(labels, num_classes).to(rows)
        if not classes.any():
            raise ValueError("Every source row is labelled -100. The prior needs labelled rows.")
        kernel = GaussianKernel([rows], median_distance(rows[: len(labels)], classes.sum(1) > 0))
        return solve_prior(kernel, classes, exact=True)


def count_classes(labels: Tensor) -> int:
    return labels.shape[1] if labels.ndim == 2 and labels.shape[1] > 1 else max(2, int(labels.max()) + 1)


def solve_prior(kernel: GaussianKernel, classes: Tensor, *, exact: bool = False) -> Tensor:
    """The QP, for a kernel whose rows are those of ``classes`` and then the target's."""
    counts, target_rows = classes.sum(0), kernel.size - len(classes)
    groups = torch.block_diag(classes / counts.clamp_min(TINY), classes.new_full((target_rows, 1), 1 / target_rows))
    means = kernel.group_sums(groups)
    return minimize_on_simplex(means[:-1, :-1], means[:-1, -1], counts > 0, exact=exact)


def row_weights(classes: Tensor, prior: Tensor) -> Tensor:
    """``alpha[c] / n_c`` for each source row; the shares of absent classes are left out."""
    counts = classes.sum(0)
    return classes @ torch.where(counts > 0, prior / counts.clamp_min(TINY), 0.0)
