"""Conjugate gradient on the Stiefel manifold."""

from collections.abc import Callable

import geoopt
import torch
from torch import Tensor

_SUFFICIENT_DECREASE, _MOST_HALVINGS, _FIRST_STEP = 1e-4, 12, 0.25


def descend_on_stiefel(objective: Callable[[Tensor], Tensor], start: Tensor, steps: int) -> Tensor:
    """Riemannian Polak-Ribiere with a backtracking line search, so that the objective never rises."""
    manifold = geoopt.EuclideanStiefel()

    def evaluate(point: Tensor) -> tuple[float, Tensor]:
        point = point.detach().requires_grad_()
        value = objective(point)
        return value.item(), manifold.egrad2rgrad(point.detach(), torch.autograd.grad(value, point)[0])

    point, length = start, _FIRST_STEP
    value, gradient = evaluate(point)
    direction = -gradient
    for _ in range(steps):
        if (gradient * direction).sum() >= 0:
            direction = -gradient
        if not direction.any():
            break
        unit = direction / direction.norm()
        for _ in range(_MOST_HALVINGS):
            trial = manifold.retr(point, length * unit)
            trial_value, trial_gradient = evaluate(trial)
            if trial_value <= value + _SUFFICIENT_DECREASE * length * float((gradient * unit).sum()):
                break
            length /= 2
        else:
            break
        change = trial_gradient - manifold.transp(point, trial, gradient)
        momentum = ((trial_gradient * change).sum() / gradient.square().sum()).clamp_min(0)
        direction = momentum * manifold.transp(point, trial, direction) - trial_gradient
        point, value, gradient, length = trial, trial_value, trial_gradient, 1.5 * length
    return point
