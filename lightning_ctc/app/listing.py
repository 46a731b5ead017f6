"""Which images a folder or a list file holds, and their class names."""

import os
import unicodedata
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from lightning_ctc.priors.running import MOST_CLASSES

EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir")


class Sample(NamedTuple):
    path: Path
    label: str | None


def list_images(location: Path, root: Path | None, *, labelled: bool) -> list[Sample]:
    """From a folder, whose subfolders are the classes if ``labelled``, or from a file of ``path label`` lines."""
    if location.is_dir():
        samples = _from_folder(location, labelled)
    elif not location.exists():
        raise ValueError(f"{location} does not exist. Give a folder of images, or a list file.")
    elif location.suffix.lower() in EXTENSIONS and not labelled:
        samples = [Sample(location, None)]
    else:
        samples = _from_list(location, root or location.parent, labelled)
    if not samples:
        raise ValueError(f"{location} holds no images. These kinds are read: {' '.join(EXTENSIONS)}")
    return samples


def class_names(samples: list[Sample], location: Path) -> list[str]:
    names = sorted({str(sample.label) for sample in samples})
    if len(names) < 2:
        raise ValueError(
            f"{location} has one class, {names[0]!r}, and at least two are needed. Give the folder whose"
            " subfolders are the classes."
        )
    if len(names) > MOST_CLASSES:
        raise ValueError(
            f"{location} has {len(names):,} classes, and the limit is {MOST_CLASSES:,}. Merge or drop some."
        )
    return names


def class_indices(samples: list[Sample], classes: list[str], location: Path) -> list[int]:
    """Match by name: the same class may stand at another position in another folder."""
    indices = {name: index for index, name in enumerate(classes)}
    if unknown := sorted({str(sample.label) for sample in samples} - indices.keys()):
        raise ValueError(
            f"{location} has classes that the source lacks: {unknown[:10]}. Classes are matched by name, so rename or"
            f" remove them. The source's are {classes[:50]}."
        )
    return [indices[str(sample.label)] for sample in samples]


def _from_folder(folder: Path, labelled: bool) -> list[Sample]:
    samples, skipped = [], Counter[str]()
    for parent, folders, files in os.walk(folder, followlinks=True, onerror=_raise):
        here = Path(parent)
        # A link back to a folder that is being walked would never end.
        above = {path.resolve() for path in (here, *here.parents)}
        folders[:] = sorted(name for name in folders if _is_content(name) and (here / name).resolve() not in above)
        for path in (here / name for name in sorted(files) if _is_content(name)):
            if path.suffix.lower() not in EXTENSIONS:
                skipped[path.suffix.lower() or "no extension"] += 1
            elif labelled and here == folder:
                raise ValueError(f"{path} is in no class folder. Lay labelled images out as {folder}/CLASS/IMAGE.")
            else:
                samples.append(Sample(path, _folder_class(path.relative_to(folder)) if labelled else None))
    if skipped:
        kinds = ", ".join(f"{count} ({kind})" for kind, count in skipped.most_common(5))
        warnings.warn(
            f"Files in {folder} were skipped, as they are no kind of image that is read: {kinds}.", stacklevel=2
        )
    return samples


def _from_list(file: Path, root: Path, labelled: bool) -> list[Sample]:
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text. Save the list file as UTF-8.") from error
    samples = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line:
            continue
        path, label = _find(root, line), None
        if path is None and len(parts := line.rsplit("\t" if "\t" in line else None, 1)) == 2:
            path, label = _find(root, parts[0].strip()), _class_name(parts[1].strip())
        if path is None:
            raise ValueError(
                f"{file}, line {number}: {line[:200]!r} names no file in {root}. A line is `path label`, and --root"
                " says what the paths are relative to."
            )
        if labelled and label is None:
            raise ValueError(f"{file}, line {number}: {line!r} has no label. A line is `path label`.")
        samples.append(Sample(path, label if labelled else None))
    return samples


def _find(root: Path, text: str) -> Path | None:
    """Windows quotes a copied path, and writes it with backslashes."""
    spellings = (text, text.strip('"').replace("\\", "/"))
    return next((root / spelling for spelling in spellings if os.path.isfile(root / spelling)), None)


def _class_name(text: str) -> str:
    """macOS stores an accented letter as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", text)


def _folder_class(path: Path) -> str:
    """A folder's name is bytes, which are read as UTF-8 whatever the locale."""
    return _class_name(os.fsencode(path.parts[0]).decode(errors="backslashreplace"))


def _is_content(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def _raise(error: OSError) -> None:
    raise error
