"""The one scale on which a run reads pictures of more than 8 bits."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

#: The values that become black and white.
PixelRange = tuple[float, float]

#: The share of a picture's pixels, at each end, that may be dead or hot.
OUTLYING_PIXELS = 0.001
#: The share of the pictures, at each end, that may be blank or burnt out.
OUTLYING_PICTURES = 0.01
FEW_LEVELS = 16
#: Floats beyond this stand for "no data".
_LARGEST_VALUE = 1e30
_MOST_MEASURED_PIXELS = 250_000


def as_pixel_range(given: Sequence[float] | None) -> PixelRange | None:
    if given is None:
        return None
    if len(given) != 2 or not -math.inf < given[0] < given[1] < math.inf:
        raise ValueError(f"--pixel_range is the value of black and a higher one for white, but got {list(given)}.")
    return float(given[0]), float(given[1])


def measure(pictures: Iterable[np.ndarray]) -> PixelRange:
    """The range that holds nearly all the pixels of nearly all the pictures."""
    shares = [0, OUTLYING_PIXELS, 1 - OUTLYING_PIXELS, 1]
    samples = (sample for sample in map(_sample, pictures) if sample.size)
    least, lows, highs, most = np.array([np.quantile(x, shares, method="nearest") for x in samples] or [np.zeros(4)]).T
    low = np.quantile(lows, OUTLYING_PICTURES, method="nearest")
    high = np.quantile(highs, 1 - OUTLYING_PICTURES, method="nearest")
    if low >= high:  # A few spots on a flat ground are the picture.
        low, high = least.min(), most.max()
    return float(low), float(high if high > low else low + max(1, abs(low)))


def to_eight_bits(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    """Without a range, the high byte of 16 bits: what runs of format 1 were trained on."""
    if pixel_range is None:
        # Those runs read an unsigned 32-bit value as signed.
        return (values.astype(np.int32).clip(0, 65535) >> 8).astype(np.uint8)
    low, high = pixel_range
    shares = (np.nan_to_num(values.astype(np.float64), nan=low).clip(low, high) - low) / (high - low)
    return (255 * shares).round().astype(np.uint8)


def loses_contrast(values: np.ndarray, pixel_range: PixelRange | None) -> bool:
    distinct = np.unique(_sample(values))
    levels = len(np.unique(to_eight_bits(distinct, pixel_range)))
    return levels <= FEW_LEVELS + 1 and len(distinct) > 4 * levels


def _sample(values: np.ndarray) -> np.ndarray:
    step = math.ceil(math.sqrt(values.size / _MOST_MEASURED_PIXELS))
    sample = values[::step, ::step].astype(np.float64)
    return sample[np.abs(sample) < _LARGEST_VALUE]
