"""A run's model, loaded and applied to files."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

from lightning_ctc.app.classifier import ImageClassifier, transform_for
from lightning_ctc.app.contrast import set_range
from lightning_ctc.app.images import Images
from lightning_ctc.app.run_folder import read_checkpoint
from lightning_ctc.app.scale import as_pixel_range
from lightning_ctc.callbacks.adaptation import DomainAdaptation
from lightning_ctc.correction.value import Correction, tensors_of
from lightning_ctc.engine.checkpoint import correction_in
from lightning_ctc.engine.migrations import opened


def load_model(
    run: Path, device: str | torch.device | None = None, *, target: str | None = None, is_optional: bool = False
) -> ImageClassifier:
    """``target`` names one of several. If it ``is_optional``, a run with a single target ignores it."""
    checkpoint = read_checkpoint(run)
    stored = checkpoint.get("callbacks", {}).get("DomainAdaptation")
    if stored and not opened(stored, "DomainAdaptation")["is_finished"]:
        warnings.warn(
            f"{run} did not finish, so this is the model of step {checkpoint['global_step']:,}. Run `fit` with --resume"
            " to train the rest.",
            stacklevel=2,
        )
    with torch.random.fork_rng(devices=[]):
        model = ImageClassifier(**checkpoint["hyper_parameters"])
    model.load_state_dict(checkpoint["state_dict"])
    if (own := _target_state(run, stored, target, is_optional)) is not None:
        (correction_in(own) or Correction()).put_into(tensors_of(model))
    return model.to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval().requires_grad_(False)


def _target_state(run: Path, stored: Any, target: str | None, is_optional: bool = False) -> Any:
    """``None`` for a run with one target, whose weights hold its correction."""
    targets = (stored or {}).get("targets") or {}
    if not targets and (target is None or is_optional):
        return None
    if target not in targets:
        mend = f"Name one of {list(targets)} with --target." if targets else "Leave --target out."
        raise ValueError(f"{run} has {len(targets) or 'one'} target(s), each with a model of its own. {mend}")
    return targets[target]


def load_unknown_score(run: Path, target: str | None) -> Callable[[Tensor], Tensor]:
    adaptation = DomainAdaptation()
    stored = read_checkpoint(run)["callbacks"].get(adaptation.state_key, {})
    adaptation.load_state_dict(stored | (_target_state(run, stored, target) or {}))
    if adaptation.unknown_share is None:
        raise ValueError(
            f"{run} has no score for unknown classes. That needs a `fit` with --adaptation.unknown_classes true."
        )
    return adaptation.unknown_score


def logits_by_batch(
    model: ImageClassifier,
    paths: Sequence[Path],
    location: Path,
    *,
    pixel_range: list[float] | None,
    batch_size: int,
    num_workers: int,
) -> Iterator[Tensor]:
    images = Images(paths, transform_for(model.hparams["preprocessing"], training=False))
    set_range(images, as_pixel_range(pixel_range) or model.hparams["pixel_range"], location)
    batches = tqdm(DataLoader(images, batch_size, num_workers=num_workers), unit="batch", disable=None, leave=False)
    return (model(batch.to(model.device)).cpu() for (batch,) in batches)
