"""What can still change once a run has ended: labels for its correction, and the choice of one of its targets."""

import copy
from collections.abc import Mapping
from typing import Any, cast

from torch import nn

from lightning_ctc._sharding import Shards
from lightning_ctc.correction.explanation import explain_labels
from lightning_ctc.correction.labels import with_labels
from lightning_ctc.correction.value import Correction, holds, read, tensors_of, uncorrected, write
from lightning_ctc.engine.checkpoint import (
    RunState,
    as_only_target,
    correction_in,
    diagnosis_in,
    stored_correction,
    stored_diagnosis,
)
from lightning_ctc.engine.shipping import are_same, fingerprint
from lightning_ctc.policy.config import Config


def labelled(state: RunState, model: nn.Module, labels: Mapping[Any, Any], config: Config) -> RunState:
    """Changes the model in place. After an error, it is as it was."""
    correction = with_labels(correction_in(state), labels, config)
    diagnosis = diagnosis_in(state)
    if not correction.estimate.labels or diagnosis is None:
        return state
    _check_weights(state, model)
    tensors = tensors_of(model)
    write(tensors, uncorrected(tensors, state["replaced"]))
    replaced, estimate = correction.put_into(tensors), correction.estimate
    priors = {} if estimate.prior is None else {"target": estimate.prior, "interval": estimate.interval}
    changes = {
        "correction": stored_correction(correction),
        "diagnosis": stored_diagnosis(explain_labels(diagnosis, correction, is_in_model=True)),
        "priors": state["priors"] | priors,
        # Other weights, such as those beside an average, keep the correction that they have.
        "replaced": [x for x in state["replaced"] if not _is_in(x, replaced)] + [replaced],
        "fingerprint": fingerprint(model),
    }
    return cast(RunState, state | changes)


def for_one_target(state: RunState, model: nn.Module, name: str) -> tuple[RunState, nn.Module]:
    """The state as if the run had had that target alone, and a copy of the model with its correction."""
    targets = state.get("targets") or {}
    if name not in targets:
        mend = (
            f"Its targets are {list(targets)}." if targets else "It had one, for which the model is corrected already."
        )
        raise ValueError(f"This run has no target named {name!r}. {mend}")
    if Shards(model):
        raise RuntimeError(
            "A sharded model cannot be copied. Load a checkpoint into a whole one, and pass it as `model=`."
        )
    _check_weights(state, model)
    own = as_only_target(state, name)
    shipped = without_trainer(model)
    own["replaced"] = [(correction_in(own) or Correction()).put_into(tensors_of(shipped))]
    own["fingerprint"] = fingerprint(shipped)
    return own, shipped


def without_trainer(model: nn.Module) -> nn.Module:
    """A copy. A LightningModule keeps the Trainer that fitted it, with all of that run's data."""
    return copy.deepcopy(model, {id(trainer): None for trainer in [vars(model).get("_trainer")] if trainer})


def _is_in(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    return all(name in now and holds(read(now[name][0]), before) for name, (before, _) in earlier.items())


def _check_weights(state: RunState, model: nn.Module) -> None:
    expected = state.get("fingerprint")
    if expected is not None and not Shards(model) and not are_same(expected, fingerprint(model), rtol=1e-4):
        raise RuntimeError(
            "The model's weights are not those that this callback's correction was fitted to. If you loaded a"
            ' checkpoint, load its state too: `adapt.load_state_dict(checkpoint["callbacks"]["DomainAdaptation"])`.'
        )
