"""Without the source's rows, two of the target's stand in their place with unknown labels, and add no loss.

So the engine runs as ever: it finds the head by them, and the losses read only the target.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_ctc._batches import LABEL_KEYS, map_entries
from lightning_ctc.engine.labelled import check_labelled
from lightning_ctc.functional._labels import IGNORED
from lightning_ctc.losses.adversarial import AdversarialLoss
from lightning_ctc.losses.cic import CIC
from lightning_ctc.losses.mmd import MMD
from lightning_ctc.trained.probe import Probe
from lightning_ctc.trained.steps import Steps

#: BatchNorm cannot train on fewer.
ROWS = 2


def check_options(options: Mapping[str, Any]) -> None:
    losses = options.get("losses")
    needing = [x for x in losses if isinstance(x, MMD | CIC | AdversarialLoss)] if isinstance(losses, Sequence) else []
    names = [type(loss).__name__ for loss in needing]
    prior = options.get("prior", "auto")
    names += [f"prior={prior!r}"] if isinstance(prior, str | nn.Module) and prior != "auto" else []
    names += ["reweight=True"] if options.get("reweight") is True else []
    names += ["unknown_classes=True"] if options.get("unknown_classes") else []
    names += ['task="regression"'] if options.get("task") == "regression" else []
    if names:
        raise ValueError(f"{' and '.join(names)} cannot work without the source's rows. Pass `source=`, or drop that.")


def with_defaults(options: Mapping[str, Any], found: Probe, steps: Steps) -> dict[str, Any]:
    filled, given = dict(options), options.get("labelled_target")
    if given is not None:
        check_labelled(given)
        marked = copy.copy(given)
        marked.collate_fn = partial(_mark, given.collate_fn)
        filled["labelled_target"] = marked
    if steps.task == "auto":
        filled["task"] = "binary" if steps.has_sigmoid(found.logits) else "multiclass"
    return filled


class _Labelled(NamedTuple):
    """Tells the step that this batch is no stand-in."""

    batch: Any


def _mark(collate: Callable[[Any], Any], rows: Any) -> _Labelled:
    return _Labelled(collate(rows))


class StandIn:
    """The target's layout, with an entry for labels at its end."""

    def __init__(self, target_batch: Any, rows: int, steps: Steps) -> None:
        def first_rows(_: Any, entry: Any) -> Any:
            is_batched = isinstance(entry, list | tuple) or (isinstance(entry, Tensor) and entry.ndim)
            if not is_batched or len(entry) != rows:
                return entry
            chosen = [row % rows for row in range(ROWS)]
            return entry[chosen] if isinstance(entry, Tensor) else [entry[row] for row in chosen]

        few, unknown = map_entries(target_batch, first_rows), torch.full((ROWS,), float(IGNORED))
        self._steps, self._is_bare = steps, not isinstance(few, Mapping | list | tuple) or _is_text(few)
        if isinstance(few, Mapping):
            self._batch: Any = {key: x for key, x in few.items() if key not in LABEL_KEYS} | {"labels": unknown}
        else:
            self._batch = [few, unknown] if self._is_bare else [*few, unknown]

    def loader(self, length: int) -> DataLoader[Any]:
        return DataLoader(range(length), batch_size=None, collate_fn=self._copy)  # type: ignore[arg-type]

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        if isinstance(batch, _Labelled):
            return self._steps.on_labelled(model, batch.batch)
        if isinstance(batch, Mapping):
            inputs, unknown = {key: x for key, x in batch.items() if key != "labels"}, batch["labels"]
        else:
            inputs, unknown = batch[0] if self._is_bare else batch[:-1], batch[-1]
        return self._steps.on_stand_in(model, inputs, unknown)

    def _copy(self, _: int) -> Any:
        return map_entries(self._batch, lambda _, entry: entry.clone() if isinstance(entry, Tensor) else entry)


def _is_text(batch: Any) -> bool:
    return isinstance(batch, list | tuple) and isinstance(batch[0], str)
