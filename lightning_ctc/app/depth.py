"""Gets all the bits out of a picture that has more than 8 a channel."""

import sys
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, SAMPLEFORMAT

_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_GREY_WITH_ALPHA = "LA;16B"


def is_deep(image: ImageFile.ImageFile, path: Path) -> bool:
    """Ask before the image is loaded."""
    tags = getattr(image, "tag_v2", {})
    if tags.get(PLANAR_CONFIGURATION) == 2 and image.mode.startswith("RGB") and 16 in tags.get(BITSPERSAMPLE, ()):
        warnings.warn(
            f"{path} stores 16-bit colour plane by plane, which is not read in full. Save it interleaved.",
            stacklevel=2,
        )
        return False
    return image.mode.startswith(("I", "F")) or _layout(image).startswith(("RGB;16", "RGBA;16", "RGBX;16", "LA;16"))


def deep_values(image: ImageFile.ImageFile, path: Path) -> tuple[np.ndarray, Image.Image | None]:
    """The grey or RGB values, and any alpha channel."""
    if image.mode.startswith(("I", "F")):
        # Pillow holds every 32-bit integer as signed.
        is_unsigned = image.format == "TIFF" and image.mode == "I" and image.tag_v2.get(SAMPLEFORMAT, (1,))[0] == 1  # type: ignore[attr-defined]
        return np.asarray(image).view(np.uint32) if is_unsigned else np.asarray(image), None
    # Pillow keeps the high byte of a colour, so a second pass in the other byte order gives the low one.
    layout = _layout(image)
    with Image.open(path) as again:
        swapped = "RGBA" if layout == _GREY_WITH_ALPHA else layout[:-1] + _OTHER_BYTE_ORDER[layout[-1]]
        again.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
            for tile in again.tile
        ]
        low = np.asarray(again)[..., slice(1, 2) if layout == _GREY_WITH_ALPHA else slice(3)]
    values = np.asarray(image)[..., :3].astype(np.uint16) << 8 | low
    return values, image.getchannel("A") if image.mode == "RGBA" else None


def _layout(image: ImageFile.ImageFile) -> str:
    """Pillow's name for the way in which the file holds a pixel, such as ``RGB;16B``."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return ""
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)
