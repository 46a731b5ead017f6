"""Noticing and naming values that are not finite."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_ctc._batches import tensors
from lightning_ctc.domain import Domain
from lightning_ctc.functional._tensors import YES, are_finite, both, full_precision


class Faults:
    """Keeps each step's checks and terms unread, so that watching them launches nothing on an accelerator."""

    def __init__(self) -> None:
        self._checks: list[tuple[str, Tensor]] = []
        self._terms: list[tuple[str, Tensor]] = []

    def __bool__(self) -> bool:
        return bool(self._checks or self._terms)

    def add(self, checks: Mapping[str, Tensor], terms: Mapping[str, Tensor]) -> None:
        """A check is true where nothing is wrong. The first that fails is taken for the cause."""
        self._checks += [(name, check) for name, check in checks.items() if check is not YES]
        self._terms += terms.items()

    def raise_any(self) -> None:
        """Report what went wrong since the last call, in one read."""
        checks, terms, self._checks, self._terms = self._checks, self._terms, [], []
        scalars = [scalar for _, scalar in checks + terms]
        is_on_host = all(scalar.is_cpu for scalar in scalars)
        values = [scalar.item() for scalar in scalars] if is_on_host else torch.stack(scalars).tolist()
        failed = [name for (name, _), value in zip(checks, values, strict=False) if not value]
        found = zip(terms, values[len(checks) :], strict=True)
        not_finite = {name: None for (name, _), value in found if not math.isfinite(value)}
        if "labels" in failed:
            raise ValueError(
                "Labels are out of range: a recent batch held something other than the head's classes, numbered from"
                " 0, -100, or probabilities that sum to 1."
            )
        if failed or not_finite:
            domain = failed[0] if failed and failed[0] in ("source", "target") else None
            raise non_finite_error(list(not_finite or ["features"]), domain)


def is_finite(domain: Domain) -> Tensor:
    # A logit of minus infinity masks a class, which is allowed.
    logits = [] if domain.logits is None else [domain.logits.detach().amax()]
    return are_finite([domain.features.detach().sum(), *logits])


def has_finite_inputs(batch: Any) -> Tensor:
    sums = [full_precision(x.detach()).sum() for x in tensors(batch) if x.is_floating_point()]
    return are_finite([x.as_subclass(Tensor).to(sums[0]) for x in sums]) if sums else YES


def blamed(source: Tensor, target: Tensor, inputs: tuple[Any, Any]) -> dict[str, Tensor]:
    """Checks that name the domain at fault, from whether each one's outputs are finite, and from its batch.

    A joint batch spreads one row's NaN to both domains, and so do spoiled weights. Then only the inputs can tell.
    """
    if source is YES and target is YES:
        return {"features": YES}
    return {
        "source": source | both(~target, has_finite_inputs(inputs[0])),
        "target": target | both(~source, has_finite_inputs(inputs[1])),
        "features": source & target,
    }


def non_finite_error(terms: Sequence[str], domain: str | None = None) -> FloatingPointError:
    mend = (
        "Look for NaN or infinity in the inputs, or lower the learning rate or that loss's `weight`."
        if domain is None
        else f"A {domain} batch gave NaN or infinity: look for such values in the {domain}'s inputs."
    )
    return FloatingPointError(
        f"The adaptation term {', '.join(map(repr, terms))} is not finite; the prior was left as it was. {mend}"
    )
