"""Any timm backbone with a new head."""

import math
from collections.abc import Callable
from typing import Any

import lightning
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_ctc.app.run_folder import RUN_FORMAT
from lightning_ctc.app.scale import PixelRange

SMALLEST_IMAGE, LARGEST_IMAGE = 16, 2048


class ImageClassifier(lightning.LightningModule):
    """Its saved hyperparameters are all that ``predict`` needs: nothing is downloaded again."""

    def __init__(
        self,
        *,
        backbone: str,
        classes: list[str],
        preprocessing: dict[str, Any],
        bottleneck: int,
        optimizer: str,
        lr: float,
        backbone_lr_factor: float,
        weight_decay: float,
        pixel_range: PixelRange | None = None,
        run_format: int = RUN_FORMAT,
        pretrained: bool = False,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore=["pretrained"], logger=False)
        self.backbone = create_backbone(backbone, preprocessing["input_size"][-1], pretrained)
        width = _feature_width(self.backbone, backbone, preprocessing["input_size"])
        layers = [nn.Linear(width, bottleneck), nn.BatchNorm1d(bottleneck), nn.ReLU()] if bottleneck else []
        self.bottleneck = nn.Sequential(*layers)
        self.head = nn.Linear(bottleneck or width, len(classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.bottleneck(self.backbone(images)))

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self.log("val/accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> Any:
        options = self.hparams
        groups = [
            {"params": self.backbone.parameters(), "lr": options["lr"] * options["backbone_lr_factor"]},
            {"params": [*self.bottleneck.parameters(), *self.head.parameters()], "lr": options["lr"]},
        ]
        steps = self.trainer.estimated_stepping_batches
        optimizer: torch.optim.Optimizer
        if options["optimizer"] == "sgd":
            optimizer = torch.optim.SGD(groups, momentum=0.9, nesterov=True, weight_decay=options["weight_decay"])
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + 0.001 * step) ** -0.75)
        else:
            optimizer = torch.optim.AdamW(groups, weight_decay=options["weight_decay"])
            schedule = torch.optim.lr_scheduler.LambdaLR(
                optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2
            )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def preprocessing_for(backbone: str, image_size: int | None) -> dict[str, Any]:
    """The backbone's own normalisation, interpolation and crop, at its own size unless another is given."""
    if image_size is not None and not SMALLEST_IMAGE <= image_size <= LARGEST_IMAGE:
        raise ValueError(f"--image_size must be from {SMALLEST_IMAGE} to {LARGEST_IMAGE}, but got {image_size}.")
    config = timm.data.resolve_data_config(pretrained_cfg=_published_config(backbone))
    size = image_size or config["input_size"][-1]
    return config | {"input_size": (3, size, size)}


def transform_for(preprocessing: dict[str, Any], training: bool, flip: bool = False) -> Callable[[Any], Tensor]:
    return timm.data.create_transform(
        **preprocessing, is_training=training, scale=(0.6, 1.0), hflip=0.5 if flip else 0.0, color_jitter=0.0
    )


def create_backbone(name: str, size: int, pretrained: bool, weights: dict[str, Any] | None = None) -> nn.Module:
    """``weights`` tells timm where to find them, in place of the published ones."""
    options: dict[str, Any] = {"img_size": size} if _published_config(name).get("fixed_input_size") else {}
    try:
        return timm.create_model(name, pretrained, pretrained_cfg_overlay=weights, num_classes=0, **options)
    except Exception as error:
        start = weights["file"] if weights else "its published weights" if pretrained else "random weights"
        raise ValueError(
            f"{name} could not be built with {start} at {size} px: {str(error)[:400]}"
            " Pass --weights a file of this backbone's weights, --pretrained false, or another --image_size."
        ) from error


def _published_config(backbone: str) -> dict[str, Any]:
    mend = "`timm.list_models(pretrained=True)` lists the names."
    if not timm.is_model(backbone):
        raise ValueError(f"--backbone {backbone!r} is not a timm model. {mend}")
    try:
        config = timm.get_pretrained_cfg(backbone)
    except RuntimeError as error:
        raise ValueError(f"--backbone {backbone!r}: {error} {mend}") from error
    return {"input_size": (3, 224, 224)} if config is None else config.to_dict()


def _feature_width(backbone: nn.Module, name: str, input_size: tuple[int, ...]) -> int:
    try:
        with torch.no_grad():
            return backbone.eval()(torch.zeros(1, *input_size)).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"{name} cannot take images of {input_size[-1]} px ({error}). Change --image_size.") from error
    finally:
        backbone.train()
