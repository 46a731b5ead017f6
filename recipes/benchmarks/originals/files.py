"""Reading downloads, and writing domains."""

import io
import re
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike


class BadDownloadError(Exception):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(reason)
        self.path = path


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Say which file is at fault, in a folder that is built from several."""
    try:
        yield
    except Exception as error:
        raise BadDownloadError(path, error) from error


def in_zip(file: Path | IO[bytes], wanted: re.Pattern[str]) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if wanted.search(name):
                yield name, archive.read(name)
            # UCI wraps some of its archives in a second one.
            elif name.endswith(".zip") and not name.startswith("__MACOSX") and isinstance(file, Path):
                yield from in_zip(io.BytesIO(archive.read(name)), wanted)


def members(path: Path, pattern: str) -> dict[str, IO[bytes]]:
    """An archive's files whose paths end in the pattern, in order of path. They are read into memory, not unpacked."""
    wanted = re.compile(rf"(^|/){pattern}\Z", re.IGNORECASE)
    if zipfile.is_zipfile(path):
        found = list(in_zip(path, wanted))
    elif tarfile.is_tarfile(path):
        with tarfile.open(path) as tar:
            found = [(one.name, tar.extractfile(one).read()) for one in tar if one.isfile() and wanted.search(one.name)]
    else:
        raise BadDownloadError(path, "it is not a whole zip or tar archive")
    if not found:
        raise BadDownloadError(path, f"it holds no file that matches {pattern}")
    return {name: io.BytesIO(content) for name, content in sorted(found)}


def member(path: Path, name: str) -> IO[bytes]:
    return next(iter(members(path, re.escape(name)).values()))


def shuffled(count: int, seed: int, most: int | None = None) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)[:most]


def save(path: Path, x: np.ndarray, y: ArrayLike, seed: int | None = None, most: int | None = None) -> None:
    """Write one domain. With a seed, shuffle it, as the benchmarks split by position, and keep `most` rows."""
    y = np.asarray(y)
    if len(x) != len(y) or len(x) == 0:
        raise ValueError(f"{path.name} would have {len(x)} rows and {len(y)} labels")
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise ValueError(f"{path.name} would have missing or infinite values")
    rows = slice(None) if seed is None else shuffled(len(y), seed, most)
    np.savez_compressed(path, x=x[rows], y=y[rows].astype(np.float32 if y.dtype.kind == "f" else np.int64))
