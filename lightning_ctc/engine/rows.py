"""One step's global batch, as the losses get it."""

from typing import NamedTuple

from torch import Tensor

from lightning_ctc._domains import standardize
from lightning_ctc.distributed import Shard, gather_rows, world_size
from lightning_ctc.domain import Domain
from lightning_ctc.tasks.base import Draw, Seen, Task

#: Losses read about this many pixels or tokens of each domain's global batch, and at least so many of each sample.
POSITIONS, FEWEST_EACH = 1024, 8


class Rows(NamedTuple):
    """Both domains, from all ranks.

    Attributes:
        mass: The weights of source rows that were drawn by class.
    """

    source: Domain
    target: Domain
    shard: Shard | None
    mass: Tensor | None

    @classmethod
    def gather(cls, task: Task, source: Seen, target: Seen, seed: int) -> "Rows":
        if source.logits.ndim > 2 and not task.has_positions:
            raise ValueError(f"The checkpoint's task is {task.kind!r}, but this model gives logits at many positions.")
        (own, mass), (other, _) = (
            task.rows(seen, Draw(max(FEWEST_EACH, -(-POSITIONS // (world_size() * len(seen.logits)))), seed))
            for seen in (source, target)
        )
        own, other = standardize(own, other)
        (*own_rows, mass), other_rows, shard = gather_rows((*own, mass), other)
        return cls(Domain(*own_rows), Domain(*other_rows), shard, mass)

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
