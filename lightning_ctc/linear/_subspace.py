"""Where W starts, and how wide it is."""

import torch
from torch import Tensor


def principal_axes(rows: Tensor) -> Tensor:
    """``(features, min(rows, features))`` orthonormal columns, by falling variance."""
    rows = (rows - rows.mean(0)).double()
    if len(rows) < rows.shape[1]:
        return torch.linalg.svd(rows, full_matrices=False).Vh.T
    return torch.linalg.eigh(rows.T @ rows).eigenvectors.flip(1)


def disagreement_dimension(source: Tensor, target: Tensor, joint_axes: Tensor, most: int) -> int:
    """The subspace disagreement measure of Gong et al. 2012.

    It is the mean sine of the widest angle between each domain's top-d principal subspace and the joint one. The
    result is the largest d before it first comes within 1% of 1, where some direction is no longer shared.
    """
    overlaps = [principal_axes(rows)[:, :most].T @ joint_axes[:, :most] for rows in (source, target)]
    most = min(most, *(min(overlap.shape) for overlap in overlaps))
    for size in range(1, most + 1):
        cosines = torch.stack([torch.linalg.svdvals(overlap[:size, :size])[-1] for overlap in overlaps])
        if (1 - cosines.square()).clamp_min(0).sqrt().mean() > 0.99:
            return max(1, size - 1)
    return most
