"""The kernel QP of Gong et al. 2016, on sums that accumulate over batches."""

import torch
from torch import Tensor

from lightning_ctc.distributed import Shard, sum_over_ranks
from lightning_ctc.domain import Domain
from lightning_ctc.functional._kernel import BATCH_MEDIAN_ROWS, DEFAULT_SCALES, GaussianKernel, median_distance
from lightning_ctc.functional._portable import cholesky_ex
from lightning_ctc.functional._simplex import minimize_on_simplex
from lightning_ctc.functional._tensors import TINY
from lightning_ctc.priors.base import PriorEstimator


class KernelQP(PriorEstimator):
    """``prior="mmd"``: the shares whose mixture of source classes is nearest to the target in MMD.

    It reads features and labels, and needs no logits. Kernel sums are taken within each batch, without self-pairs.
    Gong et al., "Domain Adaptation with Conditional Transferable Components", ICML 2016.
    """

    def _score(self, source: Domain, target: Domain, classes: Tensor, shard: Shard | None) -> dict[str, Tensor]:
        n, counts = len(classes), classes.sum(0)
        rows = [source.features.detach(), target.features.detach()]
        bandwidth = median_distance(source.features, classes.sum(1) > 0, BATCH_MEDIAN_ROWS)
        kernel = GaussianKernel(rows, bandwidth, DEFAULT_SCALES, own=shard, total=sum_over_ranks if shard else None)
        sums = kernel.times(torch.nn.functional.pad(classes, (0, 0, 0, len(target.features))))
        squares = sums[n:].square().sum(0) / counts.clamp_min(TINY)
        totals = kernel.over_ranks(torch.cat([classes.T @ sums[:n], sums[n:].sum(0, keepdim=True), squares[None]]))
        self_pairs = classes.T @ classes
        return {
            "class_scores": totals[:-2] - self_pairs,
            "class_score_rows": counts[:, None] * counts - self_pairs,
            "target_scores": totals[-2],
            "target_score_squares": totals[-1],
            "target_score_rows": counts * len(target.features),
        }

    def _means(self) -> tuple[Tensor, Tensor]:
        class_means, target_means = super()._means()
        # With many classes some pairs have never met in a batch; they get the mean of their kind.
        same = torch.eye(len(class_means), dtype=torch.bool, device=class_means.device)
        within, between = (
            (self.class_scores * kind).sum() / (self.class_score_rows * kind).sum().clamp_min(TINY)
            for kind in (same, ~same)
        )
        met = self.class_score_rows > 1e-3
        return torch.where(met, class_means, torch.where(same, within.maximum(between), between)), target_means

    def _solve(self) -> Tensor:
        class_means, target_means = self._means()
        return minimize_on_simplex(_without_negative_curvature(class_means), target_means, self.class_rows > 0)


def _without_negative_curvature(matrix: Tensor) -> Tensor:
    """Leaving out self-pairs removes a bias, but noise can then make the QP non-convex."""
    ridge = matrix.diagonal().mean() * torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    convex = matrix + len(matrix) * ridge
    for share in (1, 0.1, 0.01, 1e-6):
        candidate = matrix + share * ridge
        convex = torch.where(cholesky_ex(candidate + 1).info == 0, candidate, convex)
    return convex
