"""The global batch: every rank's rows, with gradients that DDP's averaging makes equal to one process's."""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ctc.domain import Domain
from lightning_ctc.functional._labels import memberships
from lightning_ctc.functional._tensors import scale_gradient

__all__: list[str] = []

T = TypeVar("T")

_host_groups: "WeakKeyDictionary[Any, Any]" = WeakKeyDictionary()
_is_alone = False


class Shard(NamedTuple):
    """Where this rank's rows lie in the global batch, source rows first."""

    source: slice
    target: slice


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() and not _is_alone else 1


@contextmanager
def alone() -> Iterator[None]:
    """Work as a single process would. After an exception, the other ranks may never come to a collective."""
    global _is_alone
    earlier, _is_alone = _is_alone, True
    try:
        yield
    finally:
        _is_alone = earlier


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def gather_objects(value: T) -> list[T]:
    """Every rank's value. It is pickled, so this is for the few moments of a run that may be slow."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def any_rank(holds: bool) -> bool:
    """Between the hosts, so that it does not wait for an accelerator."""
    return holds if world_size() == 1 else any(flag for (flag,) in _exchange_counts([holds]))


def sum_over_ranks(values: Tensor) -> Tensor:
    dist.all_reduce(values)
    return values


def copy_from_rank_zero(tensors: Iterable[Tensor]) -> None:
    if world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor.detach(), 0)


def average_over_ranks(tensors: Sequence[Tensor]) -> None:
    """Average in place, in one collective."""
    if world_size() > 1 and tensors:
        flat = sum_over_ranks(torch.cat([tensor.flatten() for tensor in tensors])) / world_size()
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def gather_domains(source: Domain, target: Domain) -> tuple[Domain, Domain, Shard | None]:
    own, other, shard, _ = gather_rows(source, target)
    return Domain(*own), Domain(*other), shard


def gather_rows(
    source: Sequence[Any], target: Sequence[Any], notes: Sequence[int] = ()
) -> tuple[Sequence[Any], Sequence[Any], Shard | None, list[list[int]]]:
    """Concatenate every rank's rows in rank order, in two collectives. Ranks may hold different numbers of rows.

    Each domain is its features, logits and labels, and then any other tensors with one entry a row. All but the first
    may be ``None``. Every rank's ``notes`` come back too, for choices that all must make alike.
    """
    ranks = world_size()
    if ranks == 1:
        return source, target, None, [list(notes)]
    own, labels = rank(), source[2]
    is_soft = labels is not None and labels.ndim == 2
    kinds = [(x is None, x is None or x.shape[1:]) for x in (*source[:2], *source[3:], *target)]
    kind = zlib.crc32(repr((kinds, labels is None, source[0].dtype)).encode())
    counts = _exchange_counts([len(source[0]), len(target[0]), labels.shape[1] if is_soft else 0, kind, *notes])
    if any(other[3] != kind for other in counts):
        raise RuntimeError(
            "The ranks' features or logits differ in width or type, or some rank lacks logits or labels. Give the loss"
            " the same kinds of tensor on every rank."
        )
    if not is_soft and (classes := max(other[2] for other in counts)):
        # Another rank has mixed its rows.
        source = [*source[:2], memberships(labels, classes).to(source[0]), *source[3:]]
    fields = {
        (side, i): x for side, domain in enumerate((source, target)) for i, x in enumerate(domain) if x is not None
    }
    sizes = [[rows[side] * math.prod(x.shape[1:]) for (side, _), x in fields.items()] for rows in counts]

    local = torch.cat([x.detach().flatten().to(source[0].dtype) for x in fields.values()])
    padded = torch.nn.functional.pad(local, (0, max(map(sum, sizes)) - len(local)))
    received = [torch.empty_like(padded) for _ in range(ranks)]
    dist.all_gather(received, padded)
    pieces = [flat[: sum(size)].split(size) for flat, size in zip(received, sizes, strict=True)]

    gathered: list[list[Any]] = [[None] * len(source), [None] * len(target)]
    for position, ((side, i), x) in enumerate(fields.items()):
        parts = [pieces[r][position].view(counts[r][side], *x.shape[1:]).to(x.dtype) for r in range(ranks)]
        # DDP will divide by the number of ranks, and only this rank can send gradient into these rows.
        parts[own] = scale_gradient(x, ranks)
        gathered[side][i] = torch.cat(parts)

    source_start = sum(rows[0] for rows in counts[:own])
    target_start = sum(rows[0] for rows in counts) + sum(rows[1] for rows in counts[:own])
    shard = Shard(
        slice(source_start, source_start + counts[own][0]), slice(target_start, target_start + counts[own][1])
    )
    return gathered[0], gathered[1], shard, [other[4:] for other in counts]


def _exchange_counts(counts: list[int]) -> list[list[int]]:
    """Row counts travel between the hosts, over gloo, so that reading them never waits for a GPU."""
    world = dist.group.WORLD
    if world not in _host_groups:
        _host_groups[world] = (
            None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=_timeout())
        )
    local = torch.tensor(counts, dtype=torch.long, device="cpu")
    received = [torch.empty_like(local) for _ in range(world_size())]
    dist.all_gather(received, local, group=_host_groups[world])
    return [rows.tolist() for rows in received]


def _timeout() -> timedelta | None:
    """That of the default group, which Lightning made with the strategy's."""
    world: Any = dist.group.WORLD
    options = getattr(world._get_backend(world._device_types[0]), "options", None)
    return getattr(options, "_timeout", None)
