"""A Gaussian mixture on the target's features, started from the model's predictions."""

import torch
from torch import Tensor

from lightning_ctc.functional._portable import qr, solve_ex
from lightning_ctc.functional._tensors import TINY

ROUNDS = 3
#: This part of the mean variance is added in every direction.
SHRINKAGE = 0.5


def cluster_head(features: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """A few rounds of EM with one shared covariance. Its posterior is ``softmax(features @ weight + bias)``.

    Args:
        features: ``(rows, features)``.
        probabilities: ``(rows, classes)``. A row of zeros is left out.
    """
    used, width = probabilities.sum(1, keepdim=True), features.shape[1]
    # Centred, or large means would round the scatter away, most of all under TF32.
    centre = (used * features).sum(0) / used.sum().clamp_min(TINY)
    features = (features - centre) * used.sign()
    # The means and the scatter lie in the span of the rows, so wide features need no wide matrix.
    basis = qr(features.T).Q if width > len(features) else None
    rows = features if basis is None else features @ basis
    moments, identity = rows.T @ (used * rows), torch.eye(rows.shape[1], dtype=rows.dtype, device=rows.device)
    for _ in range(ROUNDS):
        counts = probabilities.sum(0)
        means = probabilities.T @ rows / (counts[:, None] + 1e-6)
        within = (moments - (means.T * counts) @ means) / used.sum().clamp_min(TINY)
        ridge = SHRINKAGE * within.trace().clamp_min(0) / width + 1e-8
        weight = solve_ex(within + ridge * identity, means.T).result.nan_to_num(0, 0, 0)
        bias = counts.log1p() - (means.T * weight).sum(0) / 2
        probabilities = torch.addmm(bias, rows, weight).softmax(1) * used
    # Contiguous, as it will be once loaded from a checkpoint, so that a resumed run rounds alike.
    weight = weight.contiguous() if basis is None else basis @ weight
    return weight, bias - centre @ weight
