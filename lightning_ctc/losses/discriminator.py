"""The default domain discriminator."""

import torch
from torch import Tensor, nn

from lightning_ctc._checks import check_count
from lightning_ctc.functional._tensors import normalize


class Discriminator(nn.Module):
    """Two hidden layers and one logit. With its defaults it is the same on any number of ranks.

    Args:
        in_features: The width of the features for DANN, or of the map for CDAN.
        hidden_units: Each hidden layer's width.
        batch_norm: Normalise over the global batch, with the loss's row weights. Without this it learns slowly.
        dropout: After each hidden layer.
    """

    def __init__(
        self, in_features: int, *, hidden_units: int = 256, batch_norm: bool = True, dropout: float = 0.0
    ) -> None:
        super().__init__()
        check_count(in_features=in_features, hidden_units=hidden_units)
        self.in_features, self.batch_norm = in_features, batch_norm
        widths = (in_features, hidden_units)
        self.hidden = nn.ModuleList(nn.Linear(width, hidden_units, bias=False, dtype=torch.float32) for width in widths)
        self.gains = nn.Parameter(torch.ones(len(widths), hidden_units))
        self.offsets = nn.Parameter(torch.zeros(len(widths), hidden_units))
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(hidden_units, 1, dtype=torch.float32)

    def forward(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """``(rows, 1)`` logits. A row whose weight is 0 stays out of the statistics."""
        weights = normalize(torch.ones_like(rows[:, 0]) if weights is None else weights)
        for layer, gain, offset in zip(self.hidden, self.gains, self.offsets, strict=True):
            rows = layer(rows)
            if self.batch_norm:
                rows = rows - weights @ rows
                gain = gain * (weights @ rows.square() + 1e-5).rsqrt()
            rows = self.dropout(torch.addcmul(offset, rows, gain).relu())
        return self.output(rows)
