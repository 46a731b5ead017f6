"""Which positions of a batch count. They are read from the loader's batch, so that no accelerator is waited for."""

from collections.abc import Callable, Collection
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor

from lightning_ctc._batches import Path, entries
from lightning_ctc.capture.graph import plain
from lightning_ctc.data.layout import with_other_values
from lightning_ctc.tasks.base import Seen

Mask = Callable[[Any], Tensor] | None

PASS_MASK = "`mask=lambda batch: ...`, which is true at the target's positions that count"


def attention_mask(batch: Any) -> Tensor | None:
    found = (x for path, x in entries(batch) if path[-1:] == ("attention_mask",) and isinstance(x, Tensor))
    mask = next(found, None)
    return None if mask is None else plain(mask) != 0


def target_mask(given: Mask, source: Any, target: Any) -> Tensor | None:
    mask = attention_mask(target) if given is None else _called(given, target)
    if mask is None and attention_mask(source) is not None:
        raise ValueError(
            "The source's batches have an `attention_mask` and the target's do not, so its padding would count as"
            f" tokens. Give them one, or pass {PASS_MASK}."
        )
    return mask


def source_mask(given: Mask, source: Any, target: Any, labels: Collection[Path]) -> Tensor | None:
    """The user's function is written for the target, so it reads the source only where that has the same entries."""
    own, other = ({path for path, _ in entries(batch)} for batch in (source, target))
    if given is None or not other <= own:
        return attention_mask(source)
    mask = _called(given, source)
    # In a tuple, the target's mask may lie where the source's labels do.
    reads_labels = not other.isdisjoint(labels) and not mask.equal(_called(given, with_other_values(source, labels)))
    return attention_mask(source) if reads_labels else mask


def warn_of_padding(source: Seen, target: Seen) -> None:
    if source.logits.ndim == 3 and target.mask is None and source.labels is not None and source.labels.lt(0).any():
        rank_zero_warn(
            "The source has tokens without a label, but the target has no `attention_mask`, so all of its positions"
            f" count. If some are padding, pass {PASS_MASK}."
        )


def _called(given: Callable[[Any], Tensor], batch: Any) -> Tensor:
    mask = given(batch)
    if not isinstance(mask, Tensor) or not mask.ndim:
        raise TypeError(f"`mask` must return a tensor with one entry a position, but returned {type(mask).__name__}.")
    return plain(mask) != 0
