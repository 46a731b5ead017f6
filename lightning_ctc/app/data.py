"""The loaders of ``lightning-ctc fit``."""

from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.fabric.utilities.seed import pl_worker_init_function
from torch.utils.data import DataLoader

from lightning_ctc.app.classes import class_indices, class_names
from lightning_ctc.app.classifier import transform_for
from lightning_ctc.app.contrast import measure_range, set_range
from lightning_ctc.app.images import Images
from lightning_ctc.app.listing import list_images
from lightning_ctc.app.randomness import ResumingSampler, seed_for
from lightning_ctc.app.scale import PixelRange
from lightning_ctc.app.table import Columns
from lightning_ctc.app.termination import outlive_sigterm


class ImageDomains(lightning.LightningDataModule):
    """Call ``number_classes`` and ``scale_pixels`` before training: a stored run brings its own."""

    def __init__(
        self,
        source: Path,
        target: Path,
        validation: Path | None,
        root: Path | None,
        preprocessing: dict[str, Any],
        *,
        columns: Columns,
        batch_size: int,
        num_workers: int,
        flip: bool,
        seed: int,
        first_step: int,
    ) -> None:
        super().__init__()
        if batch_size < 2:
            raise ValueError(f"--batch_size must be at least 2, but got {batch_size}.")
        self.batch_size, self.num_workers, self.seed, self.first_step = batch_size, num_workers, seed, first_step
        self._labels: dict[Images, tuple[Path, list[str]]] = {}
        self._locations: dict[Images, Path] = {}

        def read(location: Path, columns: Columns, *, labelled: bool, training: bool) -> Images:
            samples = list_images(location, root, labelled=labelled, columns=columns)
            images = Images([sample.path for sample in samples], transform_for(preprocessing, training, flip))
            self._locations[images] = location
            if labelled:
                self._labels[images] = location, [str(sample.label) for sample in samples]
            return images

        self.source = read(source, columns, labelled=True, training=True)
        # The columns that were named for the source's table need not be in the others.
        columns = columns._replace(required=source.is_dir())
        self.target = read(target, columns, labelled=False, training=True)
        self.validation = None if validation is None else read(validation, columns, labelled=True, training=False)
        self.classes = class_names(self._labels[self.source][1], source)

    def number_classes(self, classes: list[str]) -> None:
        self.classes = self.source.classes = classes
        for images, (location, labels) in self._labels.items():
            images.labels = class_indices(labels, classes, location)

    def measure_pixel_range(self) -> PixelRange | None:
        return measure_range([self.source, self.target]) or measure_range(self._locations)

    def scale_pixels(self, pixel_range: PixelRange | None) -> None:
        for images, location in self._locations.items():
            set_range(images, pixel_range, location)

    def train_dataloader(self) -> DataLoader[Any]:
        assert self.trainer is not None
        sampler = ResumingSampler(self.source, self.trainer, self.batch_size, self.seed, self.first_step)
        return self._loader(self.source, sampler=sampler)

    def target_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.target, shuffle=True)

    def val_dataloader(self) -> Any:
        return [] if self.validation is None else self._loader(self.validation)

    def _loader(self, images: Images, **options: Any) -> DataLoader[Any]:
        return DataLoader(
            images,
            self.batch_size,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
            worker_init_fn=_start_worker,
            generator=torch.Generator().manual_seed(seed_for(self.seed, self.first_step)),
            **options,
        )


def _start_worker(worker_id: int) -> None:
    pl_worker_init_function(worker_id)
    outlive_sigterm()
