"""One step's global batch, as the losses get it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from lightning_ctc._domains import standardize
from lightning_ctc.distributed import Shard, gather_rows, world_size
from lightning_ctc.domain import Domain
from lightning_ctc.functional._portable import upload
from lightning_ctc.tasks.base import Draw, Seen, Task

#: Losses read about this many pixels or tokens of each domain's global batch, and at least so many of each sample.
POSITIONS, FEWEST_EACH = 1024, 8


class Rows(NamedTuple):
    """Both domains, from all ranks.

    Attributes:
        mass: The weights of source rows that were drawn by class.
        sources: A number for each source row's source, where there are several.
        values: Of a regression, both domains with their outputs and labels in place of logits and bins.
        samples: The number of the source's samples, and the most pixels or tokens in one of the target's.
        is_mixed: Whether some rank blended its rows, and ``is_apart`` whether some rank could not join the domains.
    """

    source: Domain
    target: Domain
    shard: Shard | None
    mass: Tensor | None
    sources: Tensor | None
    values: tuple[Domain, Domain] | None
    samples: tuple[int, int]
    is_mixed: bool
    is_apart: bool

    @classmethod
    def gather(
        cls,
        task: Task,
        source: Seen,
        target: Seen,
        seed: int,
        ids: Callable[[int], Tensor] | None,
        *,
        has_hard_labels: bool,
        is_apart: bool,
    ) -> "Rows":
        """``has_hard_labels`` is about the loader's, so that soft ones are the step's own mixing."""
        if source.logits.ndim > 2 and not task.has_positions:
            raise ValueError(f"The checkpoint's task is {task.kind!r}, but this model gives logits at many positions.")
        (own, mass), (other, _) = (
            task.rows(seen, Draw(max(FEWEST_EACH, -(-POSITIONS // (world_size() * len(seen.logits)))), seed))
            for seen in (source, target)
        )
        own, other = standardize(own, other)
        sources = None if ids is None else upload(ids(len(own.features)), own.features.device)
        is_mixed = has_hard_labels and own.labels is not None and own.labels.ndim == 2
        samples = len(source.logits if task.has_positions else own.features)
        notes = samples, math.prod(target.logits.shape[2:]), is_mixed, is_apart
        whole, others, shard, every = gather_rows(
            (*own, mass, sources, *task.values(source)), (*other, task.values(target)[0]), notes
        )
        values = None if others[3] is None else (Domain(whole[0], *whole[5:]), Domain(others[0], others[3]))
        counts, positions, mixed, apart = zip(*every, strict=True)
        sizes = sum(counts), max(positions)
        return cls(
            Domain(*whole[:3]), Domain(*others[:3]), shard, whole[3], whole[4], values, sizes, any(mixed), any(apart)
        )

    def without(self, aside: Tensor) -> "Rows":
        """Without those target rows. Their number is read on the host, which waits for an accelerator."""
        is_kept, shard = ~aside.cpu(), self.shard
        if is_kept.sum() < 2:
            return self
        kept = is_kept.nonzero()[:, 0].to(aside.device)
        if shard is not None:
            first = len(self.source.features)
            ends = (first + int(is_kept[: end - first].sum()) for end in (shard.target.start, shard.target.stop))
            shard = Shard(shard.source, slice(*ends))
        target = [None if x is None else x[kept] for x in self.target]
        return self._replace(target=Domain(*target), shard=shard)  # type: ignore[arg-type]
