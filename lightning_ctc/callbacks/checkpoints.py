"""Makes every checkpoint hold the model as it ships, and gives a resumed run the model as it trained.

Lightning's own hooks will not do. ``save_weights_only`` calls none of a callback's, and another callback may replace
the ``state_dict`` after ours has run, as ``WeightAveraging`` does. So two methods of the Trainer's checkpoint connector
are replaced. They stay after ``fit``, since the user may still save by hand.
"""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from lightning_ctc._sharding import Shards, own_part
from lightning_ctc.callbacks.results import Results
from lightning_ctc.correction.value import Weights, recorrected, tensors_of, uncorrected, write
from lightning_ctc.engine.migrations import opened
from lightning_ctc.engine.shipping import fingerprint


def attach(trainer: Any, callback: Any, results: Results) -> None:
    connector = trainer._checkpoint_connector
    connector.dump_checkpoint = partial(_dump, connector, callback, results)
    connector.restore_model = partial(_restore, connector, callback)


def _dump(connector: Any, callback: Any, results: Results, *args: Any, **kwargs: Any) -> dict[str, Any]:
    dump, trainer = partial(type(connector).dump_checkpoint, connector, *args, **kwargs), connector.trainer
    if callback not in trainer.callbacks:
        return dump()
    model, fit = trainer.lightning_module, results.fit
    if fit is not None:
        fit.run.check()
    if not Shards(model).on_every_rank(bool(fingerprint(model).isfinite().all())):
        raise FloatingPointError(
            "The model's weights or BatchNorm statistics are not finite, so no checkpoint was written over a good"
            " one. Resume from the last, with a lower learning rate or without the inputs that hold NaN."
        )
    if fit is None:
        # The model is corrected already, but an average of its weights is not.
        checkpoint = dump()
        replaced = [] if results.saved is None or Shards(model) else results.saved["replaced"]
        _change_weights(checkpoint, recorrected(checkpoint.get("state_dict", {}), replaced))
        return checkpoint

    with fit.saver.saving() as correct_others:
        checkpoint = dump()
        _unshare(checkpoint, tensors_of(model), [name for replaced in fit.saver.shipping.replaced for name in replaced])
        if changes := correct_others(checkpoint.get("state_dict", {})):
            _change_weights(checkpoint, changes)
        if len(fit.saver.shipping.replaced) > 1 and callback.state_key in checkpoint.get("callbacks", {}):
            checkpoint["callbacks"][callback.state_key] = callback.state_dict()
    return checkpoint


def _restore(connector: Any, callback: Any) -> None:
    """Hooks get the checkpoint's weights as they trained. The model keeps its correction until it trains."""
    checkpoint, trainer = connector._loaded_checkpoint, connector.trainer
    stored = checkpoint.get("callbacks", {}).get(callback.state_key)
    is_resuming = stored and trainer.state.fn == "fit" and callback in trainer.callbacks
    replaced = opened(stored, callback.state_key)["replaced"] if is_resuming else []
    _change_weights(checkpoint, uncorrected(checkpoint.get("state_dict", {}), replaced))
    type(connector).restore_model(connector)
    if any(replaced):
        write(tensors := tensors_of(trainer.lightning_module), recorrected(tensors, replaced))


def _change_weights(checkpoint: dict[str, Any], changes: Weights) -> None:
    """In a copy, as the mapping may be one that a callback keeps."""
    if changes:
        weights = checkpoint["state_dict"] = copy.copy(checkpoint["state_dict"])
        weights.update({name: value.to(weights[name], copy=True) for name, value in changes.items()})


def _unshare(checkpoint: dict[str, Any], tensors: Weights, corrected: list[str]) -> None:
    """A ``state_dict`` shares the model's memory, from which the correction is taken out before the file is written."""
    places = {own_part(tensors[name]).data_ptr() for name in corrected}
    for key, held in list(checkpoint.items()):
        items = held.items() if isinstance(held, Mapping) and places else ()
        if shared := {name: x.clone() for name, x in items if isinstance(x, Tensor) and _place(x) in places}:
            checkpoint[key] = copy.copy(held)
            checkpoint[key].update(shared)


def _place(tensor: Tensor) -> int | None:
    return None if tensor.is_sparse else own_part(tensor).data_ptr()
