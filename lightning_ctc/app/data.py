"""The loaders of ``lightning-ctc fit``."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning
from lightning.fabric.utilities.seed import pl_worker_init_function
from torch.utils.data import ConcatDataset, DataLoader, Dataset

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
        sources: list[Path],
        targets: list[Path],
        labelled_target: Path | None,
        validation: Path | None,
        root: Path | None,
        preprocessing: dict[str, Any],
        *,
        columns: Columns,
        rows: Mapping[str, str | None],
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

        def chosen(domain: str) -> Columns:
            return columns._replace(rows=rows[domain], rows_option=f"--{domain}_rows")

        self.sources = [read(path, chosen("source"), labelled=True, training=True) for path in sources]
        self.source_names = list(_by_name(sources, "--source"))
        # The columns that were named for the source's table need not be in the others.
        columns = columns._replace(required=all(path.is_dir() for path in sources))
        self.targets = {
            name: read(path, chosen("target"), labelled=False, training=True)
            for name, path in _by_name(targets, "--target").items()
        }
        self.labelled_target = None
        if labelled_target is not None:
            self.labelled_target = read(labelled_target, columns._replace(is_sheet=True), labelled=True, training=True)
        self.validation = (
            None if validation is None else read(validation, chosen("validation"), labelled=True, training=False)
        )
        self.classes = class_names([label for images in self.sources for label in self._labels[images]], sources[0])
        for images, path in zip(self.sources, sources, strict=True):
            if len(sources) > 1 and not any(
                set(self._labels[images]) & set(self._labels[x]) for x in self.sources if x is not images
            ):
                raise ValueError(
                    f"{path} shares no class with the other sources. Classes are matched by name, so rename them."
                )

    def number_classes(self, classes: list[str]) -> None:
        self.classes = classes
        for images, labels in self._labels.items():
            images.labels = class_indices(labels, classes, self._locations[images])

    def measure_pixel_range(self) -> PixelRange | None:
        return measure_range([*self.sources, *self.targets.values()]) or measure_range(self._locations)

    def scale_pixels(self, pixel_range: PixelRange | None) -> None:
        for images, location in self._locations.items():
            set_range(images, pixel_range, location)

    def train_dataloader(self) -> DataLoader[Any]:
        ranks = self.trainer.world_size if self.trainer else 1
        named = [_Named(images, name) for images, name in zip(self.sources, self.source_names, strict=True)]
        pooled: Any = ConcatDataset(named if len(named) > 1 else self.sources)
        pooled.classes, is_large = self.classes, len(pooled) >= self.batch_size * ranks
        return self._loader(pooled, shuffle=True, drop_last=is_large, worker_init_fn=_start_source_worker)

    def target_dataloader(self) -> Any:
        each = {name: self._loader(x, shuffle=True, worker_init_fn=outlive_sigterm) for name, x in self.targets.items()}
        return each if len(each) > 1 else each.popitem()[1]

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
        options |= {"pin_memory": self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"}
        return DataLoader(images, self.batch_size, num_workers=workers, persistent_workers=workers > 0, **options)


class _Named(Dataset[tuple[Any, ...]]):
    """Each item ends in its source's name."""

    def __init__(self, images: Images, name: str) -> None:
        self._images, self._name = images, name

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return *self._images[index], self._name


def _by_name(paths: list[Path], option: str) -> dict[str, Path]:
    """Each is named by the shortest end of its path that tells them all apart."""
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        named = {"/".join(path.parts[-depth:]): path for path in paths}
        if len(named) == len(paths):
            return named
    raise ValueError(f"A {option} is given twice. Give each once.")


def _start_source_worker(worker_id: int) -> None:
    """Lightning seeds only the workers of a loader that has no such function."""
    pl_worker_init_function(worker_id)
    outlive_sigterm(worker_id)
