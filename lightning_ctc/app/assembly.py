"""The data and the model that the options describe, held to what a resumed run was trained with."""

from pathlib import Path
from typing import Any

import lightning

from lightning_ctc.app.classifier import ImageClassifier, preprocessing_for
from lightning_ctc.app.data import ImageDomains
from lightning_ctc.app.options import as_list, read_config
from lightning_ctc.app.run_folder import CHECKPOINT, read_checkpoint
from lightning_ctc.app.scale import as_pixel_range
from lightning_ctc.app.table import Columns
from lightning_ctc.app.weights import load_weights
from lightning_ctc.priors.running import MOST_CLASSES

_SEED_STRIDE = 1_000_003


def assemble(config: Any, stored: Any) -> tuple[ImageDomains, ImageClassifier]:
    run = Path(config.output)
    checkpoint = read_checkpoint(run) if stored is not None and (run / CHECKPOINT).exists() else {}
    saved = checkpoint.get("hyper_parameters")
    # Lightning shuffles a resumed epoch anew. With one seed, every requeued job would replay the same batches.
    seed = config.seed if saved is None else (config.seed + _SEED_STRIDE * checkpoint["global_step"]) % 2**32
    lightning.seed_everything(seed, workers=True, verbose=False)
    pixel_range = as_pixel_range(config.pixel_range)
    preprocessing = preprocessing_for(config.backbone, config.image_size)
    data = _read_data(config, preprocessing)
    settings = {"backbone": config.backbone, "preprocessing": preprocessing, "optimizer": config.optimizer}
    settings |= {"bottleneck": int(config.bottleneck)}
    settings |= {key: float(config[key]) for key in ("lr", "backbone_lr_factor", "weight_decay")}
    if saved is None:
        # A known prior in a config of format 1 is in that format's order.
        settings["classes"] = sorted(data.classes) if stored is not None and _has_format_1(run) else data.classes
        settings["pixel_range"] = pixel_range or data.measure_pixel_range()
    else:
        settings["classes"] = saved["classes"] if set(saved["classes"]) == set(data.classes) else data.classes
        settings["pixel_range"] = pixel_range or saved["pixel_range"]
        changed = [key for key, value in settings.items() if saved[key] != value]
        if changed := changed + (["losses"] if _has_other_losses(config, stored) else []):
            raise ValueError(
                f"A resumed run cannot change its {' or '.join(changed)}. Undo that, or start another --output, with"
                f" --weights {run / CHECKPOINT} to keep what was learnt."
            )
    data.number_classes(settings["classes"])
    data.scale_pixels(settings["pixel_range"])
    model = ImageClassifier(**settings, pretrained=saved is None and config.pretrained and not config.weights)
    if saved is None and config.weights:
        load_weights(model, Path(config.weights))
    return data, model


def _read_data(config: Any, preprocessing: dict[str, Any]) -> ImageDomains:
    paths: dict[str, Any] = {
        key: config[key] and Path(config[key]) for key in ("labelled_target", "validation", "root")
    }
    paths |= {f"{key}s": [Path(path) for path in as_list(config[key])] for key in ("source", "target")}
    data = ImageDomains(
        **paths,
        preprocessing=preprocessing,
        columns=Columns(config.path_column, config.label_column),
        rows={key: config[f"{key}_rows"] for key in ("source", "target", "validation")},
        batch_size=config.batch_size,
        num_workers=int(config.num_workers),
        flip=config.flip,
    )
    prior, count = config.adaptation.prior, len(data.classes)
    if isinstance(prior, list | tuple) and len(prior) != count:
        raise ValueError(f"--adaptation.prior has {len(prior)} shares for {count} classes: {data.classes[:50]}.")
    if count > MOST_CLASSES and not (prior is None or isinstance(prior, list | tuple)):
        raise ValueError(
            f"{config.source} has {count:,} classes, and the limit is {MOST_CLASSES:,} for estimating their balance."
            " Pass --adaptation.prior null to train without it, or give the known shares there as a list."
        )
    return data


def _has_other_losses(config: Any, stored: Any) -> bool:
    now, before = (
        losses and [loss.class_path.rpartition(".")[2] for loss in losses]
        for losses in (config.adaptation.losses, stored.adaptation.losses)
    )
    return now != before


def _has_format_1(run: Path) -> bool:
    keys = read_config(run)
    return "checkpoint_every" in keys and "pixel_range" not in keys
