"""Quadratic programs on the probability simplex."""

import torch
from torch import Tensor

from lightning_ctc.functional._portable import portable
from lightning_ctc.functional._tensors import TINY, is_free_to_read, normalize

#: Pivots made where the optimality test cannot be read for free. Batches of real features need 2 to 5.
BLIND_PIVOTS = 8


@portable
def minimize_on_simplex(
    quadratic: Tensor, linear: Tensor, allowed: Tensor | None = None, *, exact: bool = False
) -> Tensor:
    """Minimise ``x' A x - 2 b' x`` over ``x >= 0, sum(x) = 1``, by block principal pivoting.

    Each pivot solves for the coordinates guessed to be positive, then moves every wrong guess to the other side.

    Args:
        quadratic: A, ``(n, n)``, positive semi-definite. Ties go to the most even solution.
        linear: b, ``(n,)``.
        allowed: ``(n,)`` booleans; the other coordinates are 0.
        exact: Pivot until the optimum is proved, even if that waits for an accelerator.
    """
    size, result_type = len(linear), linear.dtype
    a, b = quadratic.double(), linear.double()
    scale = a.diagonal().abs().max().clamp_min(TINY)
    identity = torch.eye(size, dtype=a.dtype, device=a.device)
    # A constant changes nothing on the simplex, and makes the matrix invertible along the ones vector.
    a = (a / scale + 1).add_(identity, alpha=1e-10)
    b = b / scale
    sides = torch.stack([b, torch.ones_like(b)], 1)
    allowed = torch.ones_like(b, dtype=torch.bool) if allowed is None else allowed

    watching = exact or is_free_to_read(b)
    free, fewest_wrong, patience = allowed, size + 1, 0
    for _ in range(100 + 20 * size if watching else BLIND_PIVOTS):
        system = torch.where(free[:, None] & free, a, identity)
        fit, lift = torch.linalg.solve_ex(system, sides * free[:, None]).result.unbind(1)
        multiplier = (1 - fit.sum()) / lift.sum()
        x = fit + multiplier * lift
        wrong = (torch.where(free, x, a @ x - b - multiplier) < -TINY) & allowed
        if watching:
            count = int(wrong.sum())
            if count == 0:
                break
            fewest_wrong, patience = (count, 3) if count < fewest_wrong else (fewest_wrong, patience - 1)
            if patience < 0:
                # Moving whole blocks can cycle; moving only the first wrong guess cannot (Murty's rule).
                wrong = wrong & (wrong.cumsum(0) == 1)
        free = free ^ wrong
    return normalize(x.nan_to_num().clamp_min(0) * allowed).to(result_type)
