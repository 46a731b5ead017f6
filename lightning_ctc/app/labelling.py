"""``lightning-ctc label``: a few labels settle a finished run's correction."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from lightning_ctc.app.checkpoints import WholeCheckpoints
from lightning_ctc.app.results import write_results
from lightning_ctc.app.run_folder import CHECKPOINT, FILES, check_writable, read_checkpoint
from lightning_ctc.app.sheets import distinct_pictures, read_sheet, sheet_to_write, write_sheet
from lightning_ctc.app.trained import load_model, logits_by_batch
from lightning_ctc.callbacks.adaptation import DomainAdaptation
from lightning_ctc.capture.outputs import Outputs
from lightning_ctc.correction.labels import pool_of, rows_to_label, thinned, with_labels
from lightning_ctc.correction.value import Carrier, Correction, Estimate, tensors_of, uncorrected, write
from lightning_ctc.engine.checkpoint import correction_in, stored_correction
from lightning_ctc.engine.finished import labelled
from lightning_ctc.engine.migrations import opened
from lightning_ctc.policy.config import Config

KEY = "DomainAdaptation"


def label(
    run: Path,
    images: Path,
    *,
    labels: Path | None,
    output: Path | None,
    rows: int,
    target: str | None,
    root: Path | None,
    path_column: str | None,
    label_column: str | None,
    **reading: Any,
) -> None:
    output, paths = sheet_to_write(output, labels), distinct_pictures(images, root, path_column)
    model, checkpoint = load_model(run, target=target), read_checkpoint(run)
    classes, whole = model.hparams["classes"], opened(checkpoint["callbacks"][KEY], KEY)
    known = {} if labels is None else read_sheet(labels, root, label_column, paths, classes, images)
    for name in FILES if known else ():
        check_writable(run / name)
    own: Any = whole if target is None else whole["targets"][target]
    earlier = correction_in(own) or Correction()

    # Training saw the pictures augmented, and perhaps others, so they are read anew, without the head's correction.
    model.load_state_dict(checkpoint["state_dict"])
    write(tensors := tensors_of(model), uncorrected(tensors, whole["replaced"]))
    replaced = [Correction(statistics=earlier.statistics).put_into(tensors)]
    logits = torch.cat(list(logits_by_batch(model, paths, images, **reading)))
    start = _without_labels(earlier, Outputs.from_logits(logits), own)

    if known:
        state: Any = {**whole, **own, "correction": stored_correction(start), "replaced": replaced, "fingerprint": None}
        state = labelled(state, model, known, Config())
        state["correction"]["pool"] = thinned(state["correction"]["pool"])
        if target is None:
            checkpoint["state_dict"] = {name: x.cpu() for name, x in model.state_dict().items()}
        else:
            state = {**whole, "targets": whole["targets"] | {target: {key: state[key] for key in own}}}
        checkpoint["callbacks"][KEY] = state
        WholeCheckpoints().save_checkpoint(checkpoint, run / CHECKPOINT)
        adaptation = DomainAdaptation()
        adaptation.load_state_dict(state)
        print(f"The run's model is now corrected by {len(known):,} labels. Export it again, if you had.")
        write_results(run, adaptation, classes)
    if output is not None and (proposed := rows_to_label(with_labels(start, known, Config()), rows)):
        write_sheet(output, paths, known, proposed, classes)


def _without_labels(earlier: Correction, target: Outputs, state: Any) -> Correction:
    """The sheet holds all the labels, so those of an earlier one no longer count."""
    pool, classes = earlier.pool, target.logits.shape[1]
    estimate = earlier.estimate if pool is None else Estimate(None, pool["interval"], pool["offsets"])
    if pool is None and estimate.interval is None:
        estimate = estimate._replace(interval=torch.tensor([[0.0, 1.0]] * classes))
    fresh = pool_of(
        target,
        len(target.logits),
        estimate,
        state["priors"]["source"].clamp_min(1e-6),
        is_sure=bool(pool and pool["is_sure"]),
    )
    # An earlier release's run stores no carrier.
    carrier = Carrier("head.bias", (classes,), torch.arange(classes), weight=("head.weight", 2))
    return dataclasses.replace(earlier, pool=fresh, carrier=carrier)
