"""Reads any common image as RGB."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

MOST_PIXELS = 64_000_000
MOST_ASPECT_RATIO = 100


class Images(Dataset[tuple[Tensor] | tuple[Tensor, int]]):
    """Yields ``(image, label)``, or ``(image,)`` without labels. Every file's header is checked at once."""

    def __init__(
        self, paths: Sequence[Path], transform: Callable[[Image.Image], Tensor], labels: Sequence[int] | None = None
    ) -> None:
        for path in paths:
            with _opened(path):
                pass
        self.paths, self.transform, self.labels = paths, transform, labels
        self.classes: list[str] = []

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor] | tuple[Tensor, int]:
        image = self.transform(read_image(self.paths[index]))
        return (image,) if self.labels is None else (image, self.labels[index])


def read_image(path: Path) -> Image.Image:
    """Upright, with 8 bits a channel, and with any transparency laid over white."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):
            # Pillow's own conversion clips 16-bit values at 255, which would leave a white picture.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = f"{path} has more than {MOST_PIXELS:,} pixels, which is the limit. Scale it down."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(path)
        with image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(too_large)
            if max(image.size) > MOST_ASPECT_RATIO * min(image.size):
                raise ValueError(
                    f"{path} is over {MOST_ASPECT_RATIO} times as long as wide, which is the limit. Crop it."
                )
            if image.mode == "F":
                raise ValueError(
                    f"{path} has floating-point pixels, whose range is unknown. Save it with 8 or 16 bits."
                )
            yield image
    except Image.DecompressionBombError as error:
        raise ValueError(too_large) from error
    except (OSError, SyntaxError) as error:
        raise ValueError(f"{path} cannot be read as an image ({error}). Replace or remove it.") from error
