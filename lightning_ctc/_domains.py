"""Checks a pair of batches, and brings them to the one form that losses and estimators read."""

import torch
from torch import Tensor

from lightning_ctc.domain import Domain
from lightning_ctc.functional._labels import as_class_logits, check_label_shape, check_label_values
from lightning_ctc.functional._mmd import check_samples
from lightning_ctc.functional._tensors import full_precision, is_free_to_read


def standardize(source: Domain, target: Domain) -> tuple[Domain, Domain]:
    """Full precision, one logit a class, and no target labels."""
    if not isinstance(source, Domain) or not isinstance(target, Domain):
        raise TypeError(
            "Pass each domain as `Domain(features, logits, labels)`, but got"
            f" {type(source).__name__} and {type(target).__name__}."
        )
    check_samples(source.features, target.features)
    features = full_precision(source.features)
    pair = []
    for name, domain, labels in (("source", source, source.labels), ("target", target, None)):
        logits = None if domain.logits is None else _as_type(as_class_logits(domain.logits), features.dtype)
        if logits is not None and logits.shape[0] != domain.features.shape[0]:
            raise ValueError(f"The {name} has {len(domain.features)} rows of features but {len(logits)} of logits.")
        if logits is not None and not domain.logits.is_floating_point():  # type: ignore[union-attr]
            raise TypeError(f"The {name}'s logits are integers. To pass labels, write `Domain(features, labels=y)`.")
        pair.append(Domain(_as_type(domain.features, features.dtype), logits, labels))
    return pair[0], pair[1]


def detached(domain: Domain) -> Domain:
    return Domain(domain.features.detach(), None if domain.logits is None else domain.logits.detach())


def with_checked_labels(source: Domain, num_classes: int) -> Domain:
    if source.logits is not None and source.logits.shape[1] != num_classes:
        raise ValueError(f"Expected logits for {num_classes} classes, but got {source.logits.shape[1]}.")
    if source.labels is None:
        return source
    labels = check_label_shape(source.labels, len(source.features), num_classes)
    if is_free_to_read(labels):
        check_label_values(labels, num_classes)
    return Domain(source.features, source.logits, labels)


def _as_type(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values if values.dtype is dtype else values.to(dtype)
