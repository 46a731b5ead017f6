"""A run's targets, by name. They take turns, one batch a step."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset

from lightning_ctc._isolation import derive_seed
from lightning_ctc.data.signature import Signature, signature_of
from lightning_ctc.data.stream import Position, TargetStream, as_loader

#: The name of a target that was given by itself.
ONLY = ""
Loaders = dict[str, DataLoader[Any]]


def as_loaders(target: Any, batch_size: int | None) -> Loaders:
    items = list(target.values()) if isinstance(target, Mapping) else target
    holds_loaders = isinstance(items, list | tuple) and bool(items) and isinstance(items[0], DataLoader | Dataset)
    if type(target).__name__ == "CombinedLoader" or (holds_loaders and not isinstance(target, Mapping)):
        raise TypeError('Several targets need names. Pass a dict, such as {"north": loader, "south": other_loader}.')
    if not holds_loaders:
        return {ONLY: as_loader(target, batch_size)}
    loaders = {}
    for name, given in target.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"A target's name must be a string that is not empty, but got {name!r}.")
        try:
            loaders[name] = as_loader(given, None if isinstance(given, DataLoader) else batch_size)
        except (TypeError, ValueError) as error:
            raise type(error)(f"Target {name!r}: {error}") from error
    # So that the dict's order does not matter to a resumed run.
    return dict(sorted(loaders.items()))


class Targets:
    """``saved`` has each one's ``target_position`` and ``signature``, where a checkpoint gives them.

    Attributes:
        in_turn: The names of those that take turns.
    """

    def __init__(self, loaders: Loaders, seed: int, rank: int, ranks: int, saved: Mapping[str, Any]) -> None:
        self.seed, self.in_turn = seed, list(loaders)
        self._streams: dict[str, TargetStream] = {}
        self._signatures: dict[str, Signature | None] = {}
        for index, (name, loader) in enumerate(loaders.items()):
            state, own_seed = saved.get(name, {}), seed if name == ONLY else derive_seed(seed, 2, index)
            self._streams[name] = TargetStream(loader, own_seed, rank, ranks, state.get("target_position", (0, 0)))
            self._signatures[name] = state.get("signature") or signature_of(loader, seed)
        # The position before a batch that was fetched, until its step begins.
        self._unused_from: dict[str, Position] = {}

    @property
    def loaders(self) -> Loaders:
        return {name: stream.loader for name, stream in self._streams.items()}

    def fetch(self, step: int) -> Any:
        name = self.in_turn[step % len(self.in_turn)]
        self._unused_from = {name: self._streams[name].position}
        return next(self._streams[name])

    def mark_used(self) -> None:
        self._unused_from = {}

    def reload(self, loaders: Loaders) -> None:
        if loaders.keys() != self._streams.keys():
            raise ValueError(
                f"`target_dataloader()` gave the targets {list(self._streams)}, and now gives {list(loaders)}. Keep"
                " their names through a fit."
            )
        for name, loader in loaders.items():
            self._streams[name] = self._streams[name].continued_on(loader)
            self._signatures[name] = signature_of(loader, self.seed)

    def restart(self) -> None:
        self._streams = {name: x.continued_on(x.loader, first_pass=0) for name, x in self._streams.items()}

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()

    def state_dict(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"target_position": self._unused_from.get(name, stream.position), "signature": self._signatures[name]}
            for name, stream in self._streams.items()
        }
