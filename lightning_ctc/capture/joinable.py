"""Whether a module can take both domains in one batch."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ctc._batches import cloned, entries, map_entries, tensors
from lightning_ctc._isolation import in_eval_mode
from lightning_ctc.capture.normalization import is_norm
from lightning_ctc.capture.recording import LayerCall, Recording, Stop, Until
from lightning_ctc.capture.snapshot import Snapshot
from lightning_ctc.capture.target_pass import TargetPasses

#: This many random draws must leave the source's rows independent of the target's.
TRIALS = 4


class _LastLayer(list[LayerCall]):
    """Keeps the latest layer, not the modules around it. Every layer's output would take as much as a step does."""

    def append(self, call: LayerCall) -> None:
        if not self or not f".{self[0].name}".startswith(f".{call.name}." if call.name else "."):
            self[:] = [call]


def keeps_rows_apart(
    passes: TargetPasses, module: nn.Module, forward: Callable[..., Any], own: Any, other: Any
) -> bool:
    """Tries on a few rows that, BatchNorm aside, a joint batch gives what separate ones give, and leaves nothing."""
    inner = list(module.modules())
    if any(vars(part)["_forward_hooks"] or vars(part)["_forward_pre_hooks"] for part in inner[1:]):
        return False

    def call(arguments: Any) -> list[Tensor]:
        recording = Recording(Until(losses=1))
        recording.layers = _LastLayer()
        with passes.recorded_by(recording), recording.running():
            output = forward(*cloned(arguments[0]), **cloned(arguments[1]))
        # The last layer may be the head, whose rows are read too.
        results = [output, *(layer.output for layer in recording.layers)]
        return tensors(results) if is_rows(results, len(tensors(results)[0])) else []

    with passes.isolated(), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        few, other_few = _first_rows(own, other, 3), _first_rows(other, own, 2)
        joint, decoy = concatenate(few, other_few), concatenate(few, _first_rows(other, own, 2, instead=own))
        if joint is None or decoy is None:
            return False
        copies = Snapshot(module).lend_copies(lambda tensor: tensor)
        state, silenced = Snapshot(module), passes.silenced_calls
        try:
            with in_eval_mode(inner):
                apart = [torch.cat(pair) for pair in zip(call(few), call(other_few), strict=True)]
                # Loosely, as another batch size may take another kernel.
                if not _are_close(apart, call(joint[0]), 0.03):
                    return False
            with in_eval_mode(filter(is_norm, inner)):
                for _ in range(TRIALS):
                    draws, first = passes.random_state(), call(joint[0])
                    draws.restore()
                    beside_target, beside_decoy = take_rows((first, call(decoy[0])), slice(joint[1]))
                    if not is_rows(first, joint[1] + joint[2]) or not _are_close(beside_target, beside_decoy, 1e-4):
                        return False
        except (Stop, Exception):
            return False
        is_untouched = not state.differs() and all(copy.equal(original) for original, copy in copies)
        return is_untouched and passes.silenced_calls == silenced


def concatenate(own: Any, other: Any) -> tuple[Any, int, int] | None:
    """Both calls' arguments as one, and each one's rows; ``None`` unless all that is not rows is the same in both."""
    mine, theirs = dict(entries(own)), dict(entries(other))
    if mine.keys() != theirs.keys():
        return None
    pairs, counts = {}, set()
    for path, x in mine.items():
        if x is (y := theirs[path]):
            continue
        if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x.ndim and y.ndim):
            if not _is_same(x, y):
                return None
        elif x.shape[1:] != y.shape[1:] or x.dtype != y.dtype:
            return None
        else:
            pairs[path] = x, y
            counts.add((x.shape[0], y.shape[0]))
    if len(counts) != 1:
        return None
    return map_entries(own, lambda path, x: torch.cat(pairs[path]) if path in pairs else x), *counts.pop()


def _is_same(first: Any, second: Any) -> bool:
    is_plain = all(isinstance(x, bool | int | float | str | tuple | torch.dtype) for x in (first, second))
    return is_plain and first == second


def _first_rows(arguments: Any, other: Any, rows: int, instead: Any = None) -> Any:
    """The first few rows of each tensor that ``other`` does not share; or as many of ``instead``'s."""
    theirs, chosen = dict(entries(other)), dict(entries(arguments if instead is None else instead))

    def first(path: Any, x: Any) -> Any:
        if not isinstance(x, Tensor) or x is theirs[path]:
            return x
        return torch.cat([chosen[path].narrow(0, row % len(chosen[path]), 1) for row in range(min(rows, len(x)))])

    return map_entries(arguments, first)


def is_rows(output: Any, total: int) -> bool:
    found = [x for _, x in entries(output) if x is not None]
    return bool(found) and all(isinstance(x, Tensor) and x.shape[:1] == (total,) for x in found)


def take_rows(output: Any, rows: slice) -> Any:
    # Not by indexing, which makes MONAI's tensors look up metadata that a joint batch does not have.
    return map_entries(
        output, lambda _, x: x if x is None else x.narrow(0, rows.start or 0, rows.stop - (rows.start or 0))
    )


def _are_close(first: list[Tensor], second: list[Tensor], tolerance: float) -> bool:
    return all(
        a.shape == b.shape and (a.float() - b.float()).norm() <= tolerance * a.float().norm()
        for a, b in zip(first, second, strict=True)
    )
