"""The few labelled target rows, which train the model through the user's own loss."""

from collections.abc import Sized
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from lightning_ctc._isolation import derive_seed
from lightning_ctc.capture.tap import Tap
from lightning_ctc.capture.target_pass import RefusedError
from lightning_ctc.data.sample import is_indexed
from lightning_ctc.data.stream import Position, TargetStream
from lightning_ctc.distributed import rank, world_size


def check_labelled(loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"`labelled_target` must be a DataLoader in the source's layout, but got {type(loader).__name__}."
        )
    if is_indexed(loader) and isinstance(loader.dataset, Sized) and not len(loader.dataset):
        raise ValueError("`labelled_target` is empty. Leave it out, or check what builds its dataset.")


class LabelledRows:
    def __init__(self, loader: DataLoader[Any], seed: int, position: Position) -> None:
        rows = len(loader.sampler) if is_indexed(loader) and isinstance(loader.sampler, Sized) else None
        # So few would not divide evenly among the ranks, so each takes them all.
        is_whole = rows is not None and rows <= (loader.batch_size or 0) * world_size() and world_size() > 1
        if is_whole and not hasattr(loader.sampler, "num_replicas"):
            loader = DataLoader(loader.dataset, rows, sampler=loader.sampler, collate_fn=loader.collate_fn)
            self.stream = TargetStream(loader, derive_seed(seed, 1), 0, 1, position)
        else:
            self.stream = TargetStream(loader, derive_seed(seed, 1), rank(), world_size(), position)

    def loss(self, tap: Tap) -> Tensor | None:
        try:
            return tap.loss_on(next(self.stream))
        except RefusedError as refused:
            raise ValueError(
                "The step refused a batch of `labelled_target`, which needs the source's layout, transforms and class"
                f" numbers. It said: {refused.__cause__}"
            ) from refused.__cause__
