"""The alternating solver of section 2.5 of Gong et al. 2016."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_ctc.functional._kernel import GaussianKernel, median_distance
from lightning_ctc.functional._mmd import signed_weights
from lightning_ctc.functional._prior import row_weights, solve_prior
from lightning_ctc.functional._tensors import normalize
from lightning_ctc.functional._transfer import lost_information, shift_classes, shift_penalty
from lightning_ctc.linear._descent import descend_on_stiefel

PROJECTION_STEPS, SHIFT_STEPS = 5, 10


@dataclass
class Alignment:
    """The objective's data and its unknowns. Each ``update_*`` lowers it in one block of them.

    Attributes:
        basis: W, or ``None`` for no projection.
        penalties: The regulariser's weights for G and for H.
    """

    source: Tensor
    classes: Tensor
    target: Tensor
    basis: Tensor | None
    penalties: tuple[float, float]
    preserve: float
    prior: Tensor = field(init=False)
    scale: Tensor = field(init=False)
    location: Tensor = field(init=False)

    def __post_init__(self) -> None:
        projected = self._project(self.basis)[0]
        # Sigma stays as it starts, so that the rounds' objectives can be compared.
        self.bandwidth = median_distance(projected)
        self.prior = normalize(self.classes.sum(0))
        self.scale = projected.new_ones(self.classes.shape[1], projected.shape[1])
        self.location = torch.zeros_like(self.scale)

    def objective(self) -> float:
        return self._value(*self._project(self.basis), self.scale, self.location).item()

    def aligned(self) -> tuple[Tensor, Tensor]:
        """The transformed source rows and the projected target rows."""
        source, target = self._project(self.basis)
        return shift_classes(source, self.classes, self.scale, self.location), target

    def update_prior(self) -> None:
        self.prior = solve_prior(GaussianKernel(self.aligned(), self.bandwidth), self.classes, exact=True)

    def update_projection(self) -> None:
        assert self.basis is not None
        self.basis = descend_on_stiefel(
            lambda basis: self._value(*self._project(basis), self.scale, self.location), self.basis, PROJECTION_STEPS
        )

    def update_shift(self) -> None:
        source, target = self._project(self.basis)
        # H is searched in units of the features' spread, so that it and G have gradients of like size.
        spread, start = source.std(0).mean().clamp_min(1e-12), max(self.objective(), 1e-12)
        scale, location = self.scale.clone().requires_grad_(), (self.location / spread).requires_grad_()
        optimizer = torch.optim.LBFGS([scale, location], max_iter=SHIFT_STEPS, line_search_fn="strong_wolfe")

        def relative_objective() -> Tensor:
            optimizer.zero_grad()
            value = self._value(source, target, scale, location * spread) / start
            value.backward()
            return value

        optimizer.step(relative_objective)
        self.scale, self.location = scale.detach(), location.detach() * spread

    def _project(self, basis: Tensor | None) -> tuple[Tensor, Tensor]:
        return (self.source, self.target) if basis is None else (self.source @ basis, self.target @ basis)

    def _value(self, source: Tensor, target: Tensor, scale: Tensor, location: Tensor) -> Tensor:
        source = shift_classes(source, self.classes, scale, location)
        weights = signed_weights(row_weights(self.classes, self.prior), len(target))
        value = GaussianKernel([source, target], self.bandwidth).quadratic_form(weights)
        if self.preserve:
            value = value + self.preserve * lost_information(source, self.classes, self.bandwidth)
        return value + shift_penalty(self.classes, scale, location, *self.penalties)
