"""Pseudo-labels for the target, which is this library's addition and not the paper's."""

import torch
from torch import Tensor

from lightning_ctc.functional._kernel import median_distance, squared_distances
from lightning_ctc.functional._labels import memberships
from lightning_ctc.functional._tensors import TINY, normalize

NEIGHBORS, SHARPNESS, BALANCING_STEPS, BANDWIDTH_FACTOR = 5, 10.0, 10, 0.6
#: Kernel ridge is cubic, so each round fits on a fixed random subsample of at most this many rows.
MOST_FITTED_ROWS = 4096
_CHUNK = 1024


def pseudo_labels(source: Tensor, labels: Tensor, target: Tensor, prior: Tensor, rounds: int) -> Tensor:
    """Each round predicts by kernel ridge, smooths over neighbours, rescales to ``prior``, and trusts more rows."""
    sigma, count = BANDWIDTH_FACTOR * median_distance(source), len(prior)
    nearest = min(NEIGHBORS + 1, len(target))
    neighbors = torch.cat(
        [squared_distances(part, target).topk(nearest, largest=False).indices for part in target.split(_CHUNK)]
    )
    generator = torch.Generator().manual_seed(0)

    def kernel(first: Tensor, second: Tensor) -> Tensor:
        return squared_distances(first, second).mul_(-0.5 / sigma**2).exp_()

    classes = memberships(labels, count)
    rows, known = source, classes
    for done in range(1, rounds + 2):
        chosen = torch.randperm(len(rows), generator=generator)[:MOST_FITTED_ROWS]
        rows, known = rows[chosen], known[chosen]
        weights = torch.linalg.solve(kernel(rows, rows) + torch.eye(len(rows)), known - 1 / count)
        scores = torch.cat([kernel(part, rows) @ weights for part in target.split(_CHUNK)])
        probabilities = (SHARPNESS * scores).softmax(1)[neighbors].mean(1)
        for _ in range(BALANCING_STEPS):
            probabilities = normalize(probabilities * prior / probabilities.mean(0).clamp_min(TINY))
        trusted = probabilities.amax(1).argsort(descending=True)[: len(target) * done // rounds]
        rows, known = (
            torch.cat([source, target[trusted]]),
            torch.cat([classes, normalize(probabilities[trusted].square())]),
        )
    return scores.argmax(1)
