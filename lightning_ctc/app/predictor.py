"""A finished run, called from Python."""

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from lightning_ctc._checks import check_count
from lightning_ctc.app.classifier import ImageClassifier, transform_for
from lightning_ctc.app.contrast import set_range
from lightning_ctc.app.images import Images, from_memory, read_image
from lightning_ctc.app.scale import PixelRange, as_pixel_range
from lightning_ctc.app.trained import load_model

Picture = str | os.PathLike[str] | Image.Image


class Predictor:
    """Gives the probabilities that ``lightning-ctc predict`` gives. Make one with ``from_run``.

    Attributes:
        classes: The names of the columns.
    """

    def __init__(self, model: ImageClassifier, pixel_range: PixelRange | None, batch_size: int) -> None:
        self._model, self._pixel_range, self._batch_size = model, pixel_range, batch_size
        self._transform = transform_for(model.hparams["preprocessing"], training=False)
        self.classes: list[str] = list(model.hparams["classes"])

    @classmethod
    def from_run(
        cls,
        folder: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        pixel_range: Sequence[float] | None = None,
        batch_size: int = 64,
        target: str | None = None,
    ) -> "Predictor":
        """Load the ``--output`` folder of ``lightning-ctc fit``. Nothing is downloaded.

        Args:
            device: By default a GPU, if there is one.
            pixel_range: The values of black and white in pictures of over 8 bits; by default the run's own.
            batch_size: How many pictures are held in memory at once.
            target: Of a run with several targets, the one whose model to load.
        """
        check_count(batch_size=batch_size)
        model = load_model(Path(folder).expanduser(), device, target=target)
        return cls(model, as_pixel_range(pixel_range) or model.hparams["pixel_range"], batch_size)

    def __call__(self, pictures: Picture | Iterable[Picture]) -> Tensor:
        """``(pictures, classes)`` probabilities on the CPU, for paths or PIL images. One picture gives one row."""
        remaining = iter([pictures] if isinstance(pictures, str | os.PathLike | Image.Image) else pictures)
        parts = [torch.empty(0, len(self.classes))]
        while batch := list(itertools.islice(remaining, self._batch_size)):
            parts.append(self._model(self._prepare(batch).to(self._model.device)).softmax(1).cpu())
        return torch.cat(parts)

    def _prepare(self, batch: list[Picture]) -> Tensor:
        paths = [_as_file(picture) for picture in batch if not isinstance(picture, Image.Image)]
        if paths:  # The checks and warnings of `predict`.
            set_range(Images(paths, self._transform), self._pixel_range, paths[0].parent)
        scale = self._pixel_range
        images = (from_memory(x, scale) if isinstance(x, Image.Image) else read_image(Path(x), scale) for x in batch)
        return torch.stack([self._transform(image) for image in images])


def _as_file(picture: object) -> Path:
    if not isinstance(picture, str | os.PathLike):
        raise TypeError(
            f"A picture must be a path or a PIL image, but got {type(picture).__name__}. For an array, pass"
            " `PIL.Image.fromarray(array)`."
        )
    if not os.path.isfile(picture):
        raise FileNotFoundError(f"{picture} is not a file. Pass each picture's own path.")
    return Path(picture)
