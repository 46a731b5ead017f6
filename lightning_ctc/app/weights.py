"""``--weights``: a file of a backbone's weights, or the checkpoint of another run."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ctc.app.classifier import ImageClassifier, create_backbone
from lightning_ctc.app.run_folder import CHECKPOINT


def load_weights(model: ImageClassifier, file: Path) -> None:
    if not file.is_file():
        raise ValueError(f"--weights {file} is not a file. Another run's weights are in its {CHECKPOINT}.")
    checkpoint = _our_checkpoint(file)
    if checkpoint is None:
        _load_with_timm(model, {"file": str(file), "custom_load": file.suffix == ".npz"})
        return
    theirs, state = checkpoint["hyper_parameters"], checkpoint["state_dict"]
    if theirs["backbone"].partition(".")[0] != model.hparams["backbone"].partition(".")[0]:
        raise ValueError(
            f"--weights {file} is from a run with another backbone. Add --backbone {theirs['backbone']}, or drop it."
        )
    backbone, classes = _part(state, "backbone."), model.hparams["classes"]
    if not _load_if_it_fits(model.backbone, backbone):
        # timm resizes what depends on the image's size.
        _load_with_timm(model, {"file": str(file), "state_dict": backbone, "custom_load": False})
    if _load_if_it_fits(model.bottleneck, _part(state, "bottleneck.")) and set(classes) == set(theirs["classes"]):
        rows = [theirs["classes"].index(name) for name in classes]
        _load_if_it_fits(model.head, {name: value[rows] for name, value in _part(state, "head.").items()})


def _our_checkpoint(file: Path) -> dict[str, Any] | None:
    if file.suffix in (".npz", ".safetensors"):
        return None
    try:
        loaded = torch.load(file, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, KeyError, IndexError, pickle.UnpicklingError):
        return None  # timm reads more kinds of file, and says what is wrong with the rest.
    return loaded if isinstance(loaded, dict) and "run_format" in loaded.get("hyper_parameters", {}) else None


def _load_with_timm(model: ImageClassifier, source: dict[str, Any]) -> None:
    """timm renames what it can, and passes over the rest; a layer that equals its twin's was not loaded."""
    name, size = model.hparams["backbone"], model.hparams["preprocessing"]["input_size"][-1]
    with torch.random.fork_rng(devices=[]):
        twin = dict(create_backbone(name, size, pretrained=False).named_parameters())
    with torch.random.fork_rng(devices=[]):
        model.backbone = create_backbone(name, size, pretrained=True, weights=source)
    drawn = {key: value for key, value in twin.items() if value.min() != value.max()}
    missing = [key for key, value in drawn.items() if torch.equal(value, model.backbone.get_parameter(key))]
    problem = (
        f"--weights {source['file']} has nothing for {len(missing)} of the {len(drawn)} tensors that {name} starts at"
        f" random, such as {', '.join(missing[:3])}."
    )
    if 2 * len(missing) > len(drawn):
        raise ValueError(f"{problem} Give the --backbone that it is for, with no prefix on its layers' names.")
    if missing:
        warnings.warn(f"{problem} They stay random; check --backbone.", stacklevel=2)


def _part(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _load_if_it_fits(module: nn.Module, state: dict[str, Tensor]) -> bool:
    fits = {key: x.shape for key, x in module.state_dict().items()} == {key: x.shape for key, x in state.items()}
    if fits:
        module.load_state_dict(state)
    return fits
