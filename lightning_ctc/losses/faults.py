"""Noticing and naming values that are not finite."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_ctc.domain import Domain


def all_finite(source: Domain, target: Domain) -> Tensor:
    # A logit of minus infinity masks a class, which is allowed.
    parts = [domain.features.detach().sum() for domain in (source, target)]
    parts += [domain.logits.detach().amax() for domain in (source, target) if domain.logits is not None]
    return torch.stack(parts).isfinite().all()


def non_finite_error(terms: Sequence[str]) -> FloatingPointError:
    return FloatingPointError(
        f"The adaptation term {', '.join(map(repr, terms))} is not finite; the prior estimate was left as it was."
        " Look for NaN or infinity in the inputs, or lower the learning rate or that loss's `weight`."
    )
