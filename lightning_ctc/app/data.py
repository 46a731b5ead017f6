"""The loaders of ``lightning-ctc fit``."""

from pathlib import Path
from typing import Any

import lightning
from lightning.fabric.utilities.seed import pl_worker_init_function
from torch.utils.data import DataLoader

from lightning_ctc.app.classes import class_indices, class_names
from lightning_ctc.app.classifier import transform_for
from lightning_ctc.app.contrast import measure_range, set_range
from lightning_ctc.app.images import Images
from lightning_ctc.app.listing import list_images
from lightning_ctc.app.scale import PixelRange
from lightning_ctc.app.table import Columns
from lightning_ctc.app.termination import outlive_sigterm


class ImageDomains(lightning.LightningDataModule):
    """Call ``number_classes`` and ``scale_pixels`` before training: a stored run brings its own."""

    def __init__(
        self,
        source: Path,
        target: Path,
        labelled_target: Path | None,
        validation: Path | None,
        root: Path | None,
        preprocessing: dict[str, Any],
        *,
        columns: Columns,
        batch_size: int,
        num_workers: int,
        flip: bool,
    ) -> None:
        super().__init__()
        if batch_size < 2:
            raise ValueError(f"--batch_size must be at least 2, but got {batch_size}.")
        self.batch_size, self.num_workers = batch_size, num_workers
        self._labels: dict[Images, list[str]] = {}
        self._locations: dict[Images, Path] = {}

        def read(location: Path, columns: Columns, *, labelled: bool, training: bool) -> Images:
            samples = list_images(location, root, labelled=labelled, columns=columns)
            images = Images([sample.path for sample in samples], transform_for(preprocessing, training, flip))
            self._locations[images] = location
            if labelled:
                self._labels[images] = [str(sample.label) for sample in samples]
            return images

        self.source = read(source, columns, labelled=True, training=True)
        # The columns that were named for the source's table need not be in the others.
        columns = columns._replace(required=source.is_dir())
        self.target = read(target, columns, labelled=False, training=True)
        self.labelled_target = None
        if labelled_target is not None:
            self.labelled_target = read(labelled_target, columns._replace(is_sheet=True), labelled=True, training=True)
        self.validation = None if validation is None else read(validation, columns, labelled=True, training=False)
        self.classes = class_names(self._labels[self.source], source)

    def number_classes(self, classes: list[str]) -> None:
        self.classes = self.source.classes = classes
        for images, labels in self._labels.items():
            images.labels = class_indices(labels, classes, self._locations[images])

    def measure_pixel_range(self) -> PixelRange | None:
        return measure_range([self.source, self.target]) or measure_range(self._locations)

    def scale_pixels(self, pixel_range: PixelRange | None) -> None:
        for images, location in self._locations.items():
            set_range(images, pixel_range, location)

    def train_dataloader(self) -> DataLoader[Any]:
        ranks = self.trainer.world_size if self.trainer else 1
        is_large = len(self.source) >= self.batch_size * ranks
        return self._loader(self.source, shuffle=True, drop_last=is_large, worker_init_fn=_start_source_worker)

    def target_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.target, shuffle=True, worker_init_fn=outlive_sigterm)

    def labelled_target_dataloader(self) -> DataLoader[Any] | None:
        """BatchNorm cannot train on one picture, so no batch is a remainder, and a lone picture is taken twice."""
        if (images := self.labelled_target) is None:
            return None
        rows = images + images if len(images) == 1 else images
        return DataLoader(rows, min(self.batch_size, len(rows)), shuffle=True, drop_last=True)

    def val_dataloader(self) -> Any:
        return [] if self.validation is None else self._loader(self.validation, worker_init_fn=outlive_sigterm)

    def _loader(self, images: Images, **options: Any) -> DataLoader[Any]:
        workers = self.num_workers
        return DataLoader(images, self.batch_size, num_workers=workers, persistent_workers=workers > 0, **options)


def _start_source_worker(worker_id: int) -> None:
    """Lightning seeds only the workers of a loader that has no such function."""
    pl_worker_init_function(worker_id)
    outlive_sigterm(worker_id)
