"""Noticing and naming values that are not finite."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_ctc.domain import Domain
from lightning_ctc.functional._tensors import YES, are_finite


class Faults:
    """Keeps each step's checks and terms unread, so that watching them launches nothing on an accelerator."""

    def __init__(self) -> None:
        self._checks: list[tuple[str, Tensor]] = []
        self._terms: list[tuple[str, Tensor]] = []

    def add(self, checks: Mapping[str, Tensor], terms: Mapping[str, Tensor]) -> None:
        self._checks += [(name, check) for name, check in checks.items() if check is not YES]
        self._terms += terms.items()

    def raise_any(self) -> None:
        """Report what went wrong since the last call, in one read."""
        checks, terms, self._checks, self._terms = self._checks, self._terms, [], []
        scalars = [scalar for _, scalar in checks + terms]
        is_on_host = all(scalar.is_cpu for scalar in scalars)
        values = [scalar.item() for scalar in scalars] if is_on_host else torch.stack(scalars).tolist()
        failed = {name: None for (name, _), value in zip(checks, values, strict=False) if not value}
        found = zip(terms, values[len(checks) :], strict=True)
        not_finite = {name: None for (name, _), value in found if not math.isfinite(value)}
        if "labels" in failed:
            raise ValueError(
                "Labels are out of range: a recent batch held something other than the head's classes, numbered from"
                " 0, -100, or probabilities that sum to 1."
            )
        if failed or not_finite:
            raise non_finite_error(list(not_finite or failed))


def all_finite(source: Domain, target: Domain) -> Tensor:
    # A logit of minus infinity masks a class, which is allowed.
    parts = [domain.features.detach().sum() for domain in (source, target)]
    parts += [domain.logits.detach().amax() for domain in (source, target) if domain.logits is not None]
    return are_finite(parts)


def non_finite_error(terms: Sequence[str]) -> FloatingPointError:
    return FloatingPointError(
        f"The adaptation term {', '.join(map(repr, terms))} is not finite; the prior estimate was left as it was."
        " Look for NaN or infinity in the inputs, or lower the learning rate or that loss's `weight`."
    )
