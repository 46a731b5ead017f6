"""Finds the file that a list names, though the list was written on another machine."""

import os
import re
import sys
import unicodedata
from pathlib import Path

EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
LOCALE_ADVICE = "Run with PYTHONUTF8=1, or under a UTF-8 locale such as LC_ALL=C.UTF-8."
_ABSOLUTE = re.compile(r"/|[A-Za-z][A-Za-z0-9]*:/")


class Finder:
    """``folder`` is what the list's relative paths start from."""

    def __init__(self, file: Path, root: Path | None) -> None:
        self.folder, self.has_root = root or file.parent, root is not None
        # One for the whole list: a missing file must not be replaced by a namesake in a folder further up.
        self._old_root: str | None = None
        self._stems: dict[Path, dict[str, list[str]]] = {}

    def find(self, text: str) -> Path | None:
        # Windows quotes a copied path, and writes it with backslashes.
        portable = text.strip('"').replace("\\", "/")
        found = self._existing(text) or self._existing(portable)
        if found is None and self.has_root and _ABSOLUTE.match(portable):
            return self._moved(portable)
        return found

    def find_id(self, text: str) -> Path | None:
        """Competitions list a file by its name without the extension."""
        if not text:
            return None
        stem = self.folder / text.replace("\\", "/")
        if stem.parent not in self._stems:
            by_stem = self._stems[stem.parent] = {}
            for name in sorted(os.listdir(stem.parent)) if os.path.isdir(stem.parent) else []:
                if has_image_extension(name):
                    by_stem.setdefault(unicodedata.normalize("NFC", name.rpartition(".")[0]), []).append(name)
        by_stem, wanted = self._stems[stem.parent], unicodedata.normalize("NFC", stem.name)
        # pandas saves the id 7 as 7.0.
        names = by_stem.get(wanted) or by_stem.get(re.sub(r"^(\d+)\.0$", r"\1", wanted), [])
        if len(names) > 1:
            raise ValueError(f"{text!r} could be {' or '.join(names)} in {stem.parent}. List it with its extension.")
        return stem.parent / names[0] if names else None

    def explain(self, text: str, shown: str | None = None) -> str:
        """Why ``text`` was not found, and what to do."""
        quoted = repr((shown or text)[:200])
        try:
            os.fsencode(text)
        except UnicodeEncodeError:
            return (
                f"{quoted} cannot be spelled in this locale's encoding, {sys.getfilesystemencoding()}. {LOCALE_ADVICE}"
            )
        missing = f"{quoted} names no file in {self.folder}."
        if _ABSOLUTE.match(text.strip('"').replace("\\", "/")):
            if self._old_root is not None:
                return f"{missing} Earlier paths were found with --root in place of {self._old_root!r}."
            return f"{missing} If the list is from another machine, give as --root the folder where its files are now."
        for folder in sorted(path for path in self.folder.glob("*") if os.access(path, os.R_OK) and path.is_dir()):
            below = Finder(folder, folder)
            if below.find(text) or below.find_id(text):
                return f"{missing} There is one in {folder}; if that is meant, give that folder as --root."
        return f"{missing} Use --root to say what the paths are relative to."

    def _existing(self, text: str) -> Path | None:
        spellings = dict.fromkeys([text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)])
        return next((self.folder / name for name in spellings if os.path.isfile(self.folder / name)), None)

    def _moved(self, text: str) -> Path | None:
        """The longest end of the path that is a file under the root."""
        starts = [match.end() for match in re.finditer("/+", text)]
        for start in (start for start in starts if self._old_root in (None, text[:start])):
            if (found := self._existing(text[start:])) is not None:
                self._old_root = text[:start]
                return found
        return None


def has_image_extension(text: str) -> bool:
    return text.lower().endswith(EXTENSIONS)
