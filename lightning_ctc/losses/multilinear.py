"""CDAN's randomized multilinear map."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_ctc._checks import check_choice, check_count

DISTRIBUTIONS = ("uniform", "gaussian", "bernoulli")


class RandomizedMultilinearMap(nn.Module):
    """A narrow stand-in for an outer product, whose inner products it keeps on average.

    The matrices R are drawn once, with mean 0 and variance 1, and saved in the ``state_dict``. With each product taken
    over the factors, and m4 the fourth moment of R's entries:

        T(f, g)           = (R_f f) * (R_g g) / sqrt(d)
        E <T(z), T(z')>   = prod <z, z'>
        Var <T(z), T(z')> = (prod[|z|^2 |z'|^2 + 2 <z, z'>^2 + (m4 - 3) sum_j z_j^2 z'_j^2]
                             - prod <z, z'>^2) / d

    Long et al., "Conditional Adversarial Domain Adaptation", NeurIPS 2018.

    Args:
        in_features: The width of each factor.
        out_features: d.
        distribution: ``"uniform"`` on +-sqrt(3), ``"gaussian"``, or ``"bernoulli"`` on +-1. Their m4 is 1.8, 3 and 1.
        seed: Draw from this seed instead of torch's global generator.

    Example:
        >>> f, g = torch.tensor([[1.0, 1.0]]), torch.tensor([[1.0, 0.0, 0.0]])
        >>> mapped = RandomizedMultilinearMap([2, 3], seed=0)(f, g)
        >>> mapped.shape, round(mapped.square().sum().item())  # <f, f> <g, g> = 2
        (torch.Size([1, 1024]), 2)
    """

    def __init__(
        self,
        in_features: Sequence[int],
        out_features: int = 1024,
        *,
        distribution: str = "uniform",
        seed: int | None = None,
    ) -> None:
        super().__init__()
        check_choice("distribution", distribution, DISTRIBUTIONS)
        if not isinstance(in_features, Sequence) or not in_features:
            raise ValueError(
                f"`in_features` must list each factor's width, such as [256, 10], but got {in_features!r}."
            )
        check_count(out_features=out_features, **{f"in_features[{i}]": width for i, width in enumerate(in_features)})
        self.in_features, self.out_features = tuple(in_features), out_features
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        for index, width in enumerate(in_features):
            matrix = torch.empty(width, out_features, dtype=torch.float32, device="cpu")
            if distribution == "uniform":
                matrix.uniform_(-math.sqrt(3), math.sqrt(3), generator=generator)
            elif distribution == "gaussian":
                matrix.normal_(generator=generator)
            else:
                matrix.bernoulli_(0.5, generator=generator).mul_(2).sub_(1)
            self.register_buffer(f"matrix_{index}", matrix)

    def forward(self, *factors: Tensor) -> Tensor:
        """Map factors of shape ``(rows, in_features[i])`` to ``(rows, out_features)``."""
        widths = tuple(factor.shape[-1] for factor in factors)
        if widths != self.in_features:
            raise ValueError(f"Expected factors of widths {self.in_features}, but got {widths}.")
        first, *others = (factor @ getattr(self, f"matrix_{i}").to(factor.dtype) for i, factor in enumerate(factors))
        product = first / math.sqrt(self.out_features)
        for other in others:
            product = product * other
        return product
