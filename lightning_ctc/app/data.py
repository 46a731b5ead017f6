"""The loaders of ``lightning-ctc fit``."""

from pathlib import Path
from typing import Any

import lightning
from torch.utils.data import DataLoader

from lightning_ctc.app.classifier import transform_for
from lightning_ctc.app.images import Images
from lightning_ctc.app.listing import class_indices, class_names, list_images


class ImageDomains(lightning.LightningDataModule):
    def __init__(
        self,
        source: Path,
        target: Path,
        validation: Path | None,
        root: Path | None,
        preprocessing: dict[str, Any],
        *,
        batch_size: int,
        num_workers: int,
        flip: bool,
    ) -> None:
        super().__init__()
        if batch_size < 2:
            raise ValueError(f"--batch_size must be at least 2, but got {batch_size}.")
        self.batch_size, self.num_workers = batch_size, num_workers
        augment = transform_for(preprocessing, training=True, flip=flip)
        samples, target_samples = list_images(source, root, labelled=True), list_images(target, root, labelled=False)
        self.classes = class_names(samples, source)
        self.source = Images([sample.path for sample in samples], augment, class_indices(samples, self.classes, source))
        self.source.classes = self.classes
        self.target = Images([sample.path for sample in target_samples], augment)
        self.validation = None
        if validation is not None:
            samples = list_images(validation, root, labelled=True)
            labels = class_indices(samples, self.classes, validation)
            self.validation = Images(
                [sample.path for sample in samples], transform_for(preprocessing, training=False), labels
            )

    def train_dataloader(self) -> DataLoader[Any]:
        ranks = self.trainer.world_size if self.trainer else 1
        return self._loader(self.source, shuffle=True, drop_last=len(self.source) >= self.batch_size * ranks)

    def target_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.target, shuffle=True)

    def val_dataloader(self) -> Any:
        return [] if self.validation is None else self._loader(self.validation)

    def _loader(self, images: Images, **options: Any) -> DataLoader[Any]:
        workers = self.num_workers
        return DataLoader(images, self.batch_size, num_workers=workers, persistent_workers=workers > 0, **options)
