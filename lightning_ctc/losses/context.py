"""What a loss is told besides the two batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_ctc.distributed import Shard
from lightning_ctc.functional._labels import class_weights, label_set_weights
from lightning_ctc.functional._predictions import certainty_weights, ramp
from lightning_ctc.functional._tensors import TINY, normalize

#: Class weights from an estimate keep at least this much of the source prior, so that no class is switched off.
SOURCE_PRIOR_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a loss knows besides the two batches. The library builds it, and later releases may add fields.

    Attributes:
        prior: The target's class shares, known or estimated so far; ``None`` when switched off.
        prior_is_known: Whether the user gave ``prior``.
        source_prior: The source's class shares so far.
        classes: ``(source rows, classes)`` memberships; a row labelled -100 is all zeros. Where pixels or tokens
            were drawn by class, a row sums to the weight that undoes that.
        progress: How much of the run is done, from 0 to 1.
        ramp: ``2 / (1 + exp(-10 progress)) - 1``, or 1 when there is no ramp.
        head: Maps features to logits, where that is known.
        sources: With several sources, a number for each source row that is equal within one source.
        regression: Whether the domains' ``logits`` and ``labels`` are numbers. ``classes`` then holds the labels' bins.
        multilabel: Whether a row may have any number of the classes. ``classes`` then holds its labels, and the priors
            each label's frequency.
    """

    prior: Tensor | None
    prior_is_known: bool
    source_prior: Tensor | None
    classes: Tensor | None
    progress: Tensor
    ramp: Tensor
    head: Callable[[Tensor], Tensor] | None = None
    sources: Tensor | None = None
    regression: bool = False
    multilabel: bool = False
    _ignores_balance: bool = False
    _has_cic: bool = False
    _shard: Shard | None = None
    _mass: Tensor | None = None

    def source_weights(self) -> Tensor | None:
        """For each source row ``alpha[y] / p_S[y]``, 1 without a prior, and 0 if ignored; ``None`` without labels."""
        if self.classes is None:
            return None
        if self.prior is None or self.source_prior is None:
            return row_mass(self)
        # An early estimate is mostly the model's mistakes, which weights would confirm.
        trust = 1.0 if self.prior_is_known else (1 - SOURCE_PRIOR_SHARE) * self.progress
        prior = self.source_prior + trust * (self.prior - self.source_prior)
        if self.multilabel:
            return label_set_weights(self.classes, row_mass(self), prior - self.source_prior)
        return self.classes @ class_weights(prior, self.source_prior)


def ignores_balance(context: Context) -> bool:
    """Whether the callback has ``prior=None``, which asks for the papers' methods without class weights."""
    return context._ignores_balance


def has_cic(context: Context) -> bool:
    """Whether CIC or CTC is among the callback's losses."""
    return context._has_cic


def ramp_after(delay: float | None, context: Context) -> Tensor:
    """The ramp over the part of the run that follows ``delay``. A loss without a ramp does not wait."""
    if not delay:
        return context.ramp
    return ramp(((context.progress - delay) / (1 - delay)).clamp_min(0)).where(context.ramp < 1, 1.0)


def target_classes(logits: Tensor, context: Context) -> Tensor:
    """The detached probabilities that stand in for the target's labels."""
    # The source's balance says something of the target's, but not all, so half of it is taken out.
    return probabilities(logits.detach() - source_bias(context) / (1 if context.prior_is_known else 2), context)


def source_bias(context: Context) -> Tensor | float:
    """What the source's class balance adds to the logits, beside a known prior or else an even one."""
    if context.multilabel or context.source_prior is None:
        return 0.0
    # The floor keeps a class that is very rare in the source from claiming the target.
    learned = (context.source_prior + 0.3 / len(context.source_prior)).log()
    return (
        learned - context.prior.clamp_min(1e-3).log()
        if context.prior_is_known and context.prior is not None
        else learned
    )


def row_mass(context: Context) -> Tensor:
    """How much each source row counts before any prior: 0 if it is ignored."""
    assert context.classes is not None
    return context.classes.sum(1) if context._mass is None else context._mass


def unweighted_classes(context: Context) -> Tensor:
    """Each source row's own classes, whatever the weight that it was drawn with."""
    assert context.classes is not None
    return context.classes if context.multilabel or context._mass is None else normalize(context.classes)


def probabilities(logits: Tensor, context: Context) -> Tensor:
    return logits.sigmoid() if context.multilabel else logits.softmax(1)


def certainty(logits: Tensor, context: Context) -> Tensor:
    """``1 + exp(-H)`` for each row; with several labels, their mean."""
    if not context.multilabel:
        return certainty_weights(logits)
    return certainty_weights(torch.stack([torch.zeros_like(logits), logits], 1)).mean(1)


def source_error(logits: Tensor, classes: Tensor, context: Context) -> Tensor:
    """The mean cross-entropy of logits for the source's rows, whose ``classes`` may carry weights."""
    if context.multilabel:
        mass = row_mass(context)
        errors = mass * F.binary_cross_entropy_with_logits(logits, classes, reduction="none").mean(1)
    else:
        mass, errors = classes.sum(1), -classes * logits.log_softmax(1)
    return errors.sum() / mass.sum().clamp_min(TINY)


def shard_of(context: Context) -> Shard | None:
    return context._shard


def unshared(context: Context) -> Context:
    """For a loss that every rank computes in whole."""
    if context._shard is None:
        return context
    fields: dict[str, Any] = vars(context) | {"_shard": None}
    return Context(**fields)


def progress_and_ramp(progress: float | Tensor | None, like: Tensor) -> tuple[Tensor, Tensor]:
    if progress is None:
        return like.new_ones(()), like.new_ones(())
    done = progress.to(like) if isinstance(progress, Tensor) else like.new_full((), progress)
    return done, ramp(done)
