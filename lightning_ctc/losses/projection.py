"""The orthonormal projection W."""

import torch
from torch import Tensor, nn

from lightning_ctc.functional._portable import portable, qr, svd


class Projection(nn.Module):
    """A point on the Stiefel manifold that any optimizer can train.

    The parameter is a free matrix, retracted onto the manifold on every call, because weight decay and Adam's
    scaling would carry a ``ManifoldParameter`` off it.
    """

    def __init__(self, num_features: int, components: int) -> None:
        super().__init__()
        if components > num_features:
            raise ValueError(f"`components` is {components}, but there are only {num_features} features. Lower it.")
        import geoopt  # Slow to import, and most runs have no projection.

        start = geoopt.Stiefel().projx(torch.randn(num_features, components, dtype=torch.float32))
        self.free = nn.Parameter(start.contiguous())

    def forward(self) -> Tensor:
        return _orthonormal(self.free)

    @torch.no_grad()
    def start_from(self, head_weight: Tensor) -> None:
        """Span the head's strongest directions first, so that folding W into a trained head costs it least."""
        directions = svd(head_weight.to(self.free), full_matrices=False).Vh[: self.free.shape[1]]
        self.free[:, : len(directions)] = directions.T
        self.free.copy_(self())

    @torch.no_grad()
    def fold_into(self, head_weight: Tensor) -> None:
        """Make a linear head blind to whatever W drops."""
        head_weight.copy_(_projected(head_weight, self.free))


@portable
def _projected(rows: Tensor, free: Tensor) -> Tensor:
    # In float64: TF32 would round the head a little more on every fold.
    basis = _orthonormal(free.double())
    return (rows.to(basis) @ basis @ basis.T).to(rows.dtype)


def _orthonormal(free: Tensor) -> Tensor:
    # This is geoopt's QR retraction, whose own version works in place and so cannot be differentiated.
    basis, triangle = qr(free)
    return basis * torch.where(triangle.diagonal() < 0, -1, 1)
