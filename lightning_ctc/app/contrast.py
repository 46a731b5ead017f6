"""Sets the scale of a run's pictures, and says when it does not suit them."""

import math
import warnings
from collections.abc import Iterable
from pathlib import Path

from lightning_ctc.app.images import Images, read_values
from lightning_ctc.app.scale import PixelRange, loses_contrast, measure

MEASURED_PICTURES, CHECKED_PICTURES = 500, 20


def measure_range(domains: Iterable[Images]) -> PixelRange | None:
    """``None`` if every picture has 8 bits."""
    paths = [path for images in domains for path in _spread(images.deep, MEASURED_PICTURES)]
    return measure(map(read_values, paths)) if paths else None


def set_range(images: Images, pixel_range: PixelRange | None, location: Path) -> None:
    mend = "Give --pixel_range the values of black and white: to this command, to `Predictor`, or to a new run's `fit`."
    if pixel_range is None and images.floating:
        raise ValueError(f"{images.floating[0]} has floating-point pixels, for which this run has no scale. {mend}")
    images.pixel_range = pixel_range
    checked = _spread(images.deep, CHECKED_PICTURES)
    flat = [path for path in checked if loses_contrast(read_values(path), pixel_range)]
    if 2 * len(flat) > len(checked):
        low, high = pixel_range or (0, 65535)
        warnings.warn(
            f"Most pictures in {location}, such as {flat[0]}, lose their contrast on this run's scale, from {low:g} to"
            f" {high:g}. {mend}",
            stacklevel=2,
        )


def _spread(paths: list[Path], most: int) -> list[Path]:
    return paths[:: max(1, math.ceil(len(paths) / most))]
