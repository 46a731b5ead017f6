"""Reads any common image as RGB."""

import os
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, PngImagePlugin
from torch import Tensor
from torch.utils.data import Dataset

from lightning_ctc.app.depth import deep_values, is_deep
from lightning_ctc.app.scale import PixelRange, to_eight_bits

MOST_PIXELS = 64_000_000
MOST_ASPECT_RATIO = 100
# Pillow refuses a PNG whose colour profile or metadata is over 1 MB, which printers' and editors' are.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

_TOO_LARGE = f"has more than {MOST_PIXELS:,} pixels, which is the limit. Scale it down."
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Images(Dataset[tuple[Tensor] | tuple[Tensor, int]]):
    """Yields ``(image, label)``, or ``(image,)`` without labels. Every file's header is checked at once.

    ``deep`` are the files with more than 8 bits a channel, which are read on the scale of ``pixel_range``.
    """

    def __init__(
        self, paths: Sequence[Path], transform: Callable[[Image.Image], Tensor], labels: Sequence[int] | None = None
    ) -> None:
        self.paths, self.transform, self.labels = paths, transform, labels
        self.classes: list[str] = []
        self.pixel_range: PixelRange | None = None
        self.deep: list[Path] = []
        self.floating: list[Path] = []
        for path in paths:
            with _opened(path) as image:
                if is_deep(image, path):
                    self.deep.append(path)
                if image.mode == "F":
                    self.floating.append(path)
                if _may_be_cut_short(path, image):
                    image.load()

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor] | tuple[Tensor, int]:
        image = self.transform(read_image(self.paths[index], self.pixel_range))
        return (image,) if self.labels is None else (image, self.labels[index])


def read_image(path: Path, pixel_range: PixelRange | None = None) -> Image.Image:
    """Upright, with 8 bits a channel, and with any transparency laid over white."""
    with _opened(path) as stored:
        return _as_rgb(stored, path, pixel_range)


def from_memory(image: Any, pixel_range: PixelRange | None) -> Image.Image:
    """``read_image`` for a picture that the caller opened or made."""
    name = Path(getattr(image, "filename", "") or "A PIL image")
    if problem := _beyond_limits(image):
        raise ValueError(f"{name} {problem}")
    if is_deep(image, name) and not image.mode.startswith(("I", "F")):
        raise ValueError(f"{name} has 16-bit colour, of which Pillow keeps 8 bits. Pass its path instead.")
    if image.mode == "F" and pixel_range is None:
        raise ValueError(f"{name} has floating-point pixels, for which this run has no scale. Pass `pixel_range`.")
    return _as_rgb(image, name, pixel_range)


def _as_rgb(stored: ImageFile.ImageFile, path: Path, pixel_range: PixelRange | None) -> Image.Image:
    image: Image.Image = stored
    if is_deep(stored, path):
        values, opacity = deep_values(stored, path)
        image = Image.fromarray(to_eight_bits(values, pixel_range))
        if opacity is not None:
            image.putalpha(opacity)
    stored.load()
    if (turn := _turn(stored)) is not None:
        image = image.transpose(turn)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_values(path: Path) -> np.ndarray:
    """A deep picture's own numbers."""
    with _opened(path) as image:
        return deep_values(image, path)[0]


def _turn(image: Image.Image) -> Image.Transpose | None:
    """As in a viewer, EXIF that cannot be read leaves the picture as it is stored."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return None


def _may_be_cut_short(path: Path, image: Image.Image) -> bool:
    """Decoding every file first would take too long, but a broken download shows in its last bytes."""
    if (ending := _ENDINGS.get(str(image.format))) is None:
        return False
    with path.open("rb") as file:
        file.seek(-len(ending), os.SEEK_END)
        return file.read() != ending


def _beyond_limits(image: Image.Image) -> str | None:
    if max(image.size) > MOST_ASPECT_RATIO * min(image.size):
        return f"is over {MOST_ASPECT_RATIO} times as long as wide, which is the limit. Crop it."
    return _TOO_LARGE if image.width * image.height > MOST_PIXELS else None


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Whatever goes wrong in the block is told with the file's name."""
    problem: str | None = _TOO_LARGE
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # About EXIF, with no file's name.
            # Given a path, Pillow maps a raw TIFF into memory, and scrambles one that is stored on its side.
            with path.open("rb") as file, Image.open(file) as image:
                if (problem := _beyond_limits(image)) is None:
                    yield image
                    return
    except Image.DecompressionBombError:
        pass
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise ValueError(f"{path} cannot be read as an image ({error}). Replace or remove it.") from error
    raise ValueError(f"{path} {problem}")
