"""Which images a folder or a list file holds, and their labels."""

import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lightning_ctc.app.finder import EXTENSIONS, Finder, has_image_extension
from lightning_ctc.app.table import Columns, is_split, is_table, read_table

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir")


class Sample(NamedTuple):
    path: Path
    label: str | None


def list_images(location: Path, root: Path | None, *, labelled: bool, columns: Columns | None = None) -> list[Sample]:
    """From a folder, whose subfolders are the classes if ``labelled``, from a table, or from ``path label`` lines."""
    if columns is not None and columns.rows is not None and location.is_dir():
        raise ValueError(f"{columns.rows_option} chooses rows of a table, but {location} is a folder. Drop it.")
    if location.is_dir():
        samples = _from_folder(_inside_wrappers(location) if labelled else location, labelled)
    elif not location.exists():
        raise ValueError(f"{location} does not exist. Give a folder of images, or a list file.")
    elif location.suffix.lower() in EXTENSIONS and not labelled:
        samples = [Sample(location, None)]
    else:
        samples = _from_list(location, root, labelled, columns or Columns())
    if not samples:
        raise ValueError(f"{location} holds no images. These kinds are read: {' '.join(EXTENSIONS)}")
    return samples


def _inside_wrappers(folder: Path) -> Path:
    """``DOMAIN/images/CLASS/PICTURE``: a lone subfolder that holds only folders of pictures is no class."""
    inner = [
        path
        for path in folder.iterdir()
        if _is_content(path.name) and (path.is_dir() or has_image_extension(path.name))
    ]
    if (
        len(inner) == 1
        and inner[0].is_dir()
        and inner[0].resolve() not in (folder.resolve(), *folder.resolve().parents)
    ):
        held = [path for path in inner[0].iterdir() if _is_content(path.name)]
        if any(path.is_dir() for path in held) and not any(has_image_extension(path.name) for path in held):
            return _inside_wrappers(inner[0])
    if len(splits := [path.name for path in inner if path.is_dir() and is_split(path.name)]) == len(inner) > 1:
        raise ValueError(f"{folder} holds the splits {sorted(splits)}, not classes. Give the subfolder that you mean.")
    return folder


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


def _from_list(file: Path, root: Path | None, labelled: bool, columns: Columns) -> list[Sample]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text. Save the list as UTF-8; in Excel, as `CSV UTF-8`.") from error
    if not text.strip():
        raise ValueError(f"{file} is empty, so it holds no images. Export the list again.")
    finder, first_line = Finder(file, root), text.strip().partition("\n")[0].strip()
    if is_table(file, first_line) and _split_line(first_line, finder)[0] is None:
        rows = read_table(file, text, finder, columns, labelled)
    elif columns.rows is not None:
        raise ValueError(f"{columns.rows_option} chooses rows of a table, but {file} has no header. Drop it.")
    else:
        rows = list(_read_lines(file, text, finder, labelled))
    return [Sample(path, _class_name(label) if labelled and label else None) for path, label in rows]


def _read_lines(file: Path, text: str, finder: Finder, labelled: bool) -> Iterator[tuple[Path, str | None]]:
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line:
            continue
        path, label = _split_line(line, finder)
        if path is None:
            advice = finder.explain(_path_and_label(line)[0], shown=line)
            raise ValueError(
                f"{file}, line {number}: {advice} A line is `path label`; a CSV file starts with a header."
            )
        if labelled and label is None:
            raise ValueError(f"{file}, line {number}: {line!r} has no label. A line is `path label`.")
        yield path, label


def _split_line(line: str, finder: Finder) -> tuple[Path | None, str | None]:
    """A path may hold spaces, so the whole line is tried first."""
    if (path := finder.find(line)) is not None:
        return path, None
    name, label = _path_and_label(line)
    return finder.find(name), label


def _path_and_label(line: str) -> tuple[str, str | None]:
    name, *label = line.rsplit("\t" if "\t" in line else None, 1)
    return name.strip(), label[0].strip() if label else None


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
