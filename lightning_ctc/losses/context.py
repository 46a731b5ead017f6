"""What a loss is told besides the two batches."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lightning_ctc.distributed import Shard
from lightning_ctc.functional._labels import class_weights
from lightning_ctc.functional._predictions import ramp

#: Class weights from an estimate keep at least this much of the source prior, so that no class is switched off.
SOURCE_PRIOR_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a loss knows besides the two batches. The library builds it, and later releases may add fields.

    Attributes:
        prior: The target's class shares, known or estimated so far; ``None`` when switched off.
        prior_is_known: Whether the user gave ``prior``.
        source_prior: The source's class shares so far.
        classes: ``(source rows, classes)`` memberships; a row labelled -100 is all zeros.
        progress: How much of the run is done, from 0 to 1.
        ramp: ``2 / (1 + exp(-10 progress)) - 1``, or 1 when there is no ramp.
        head: Maps features to logits, where that is known.
    """

    prior: Tensor | None
    prior_is_known: bool
    source_prior: Tensor | None
    classes: Tensor | None
    progress: Tensor
    ramp: Tensor
    head: Callable[[Tensor], Tensor] | None = None
    _shard: Shard | None = None

    def source_weights(self) -> Tensor | None:
        """For each source row ``alpha[y] / p_S[y]``, 1 without a prior, and 0 if ignored; ``None`` without labels."""
        return source_weights(self, self.progress)


def source_weights(context: Context, maturity: Tensor) -> Tensor | None:
    """``Context.source_weights``, with an estimated prior trusted by ``maturity``, from 0 to 1."""
    if context.classes is None:
        return None
    if context.prior is None or context.source_prior is None:
        return context.classes.sum(1)
    # An early estimate is mostly the model's mistakes, which weights would confirm.
    trust = 1.0 if context.prior_is_known else (1 - SOURCE_PRIOR_SHARE) * maturity
    prior = context.source_prior + trust * (context.prior - context.source_prior)
    return context.classes @ class_weights(prior, context.source_prior)


def shard_of(context: Context) -> Shard | None:
    return context._shard


def progress_and_ramp(progress: float | Tensor | None, like: Tensor) -> tuple[Tensor, Tensor]:
    if progress is None:
        return like.new_ones(()), like.new_ones(())
    done = progress.to(like) if isinstance(progress, Tensor) else like.new_full((), progress)
    return done, ramp(done)
