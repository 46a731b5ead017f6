"""Writing a file so that a kill, a full disk or an error never leaves half of it."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

UNFINISHED = ".unfinished-"
"""How a temporary file's name begins. Only a killed process leaves one behind."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of ``path`` if the block ends without an error.

    The temporary file lies beside its destination, because a rename is atomic only within one file system. It has
    the same suffix, from which some writers take the format.
    """
    if path.exists() and not path.is_file():
        yield path  # A pipe or /dev/stdout has nothing to lose, and must not be replaced.
        return
    destination = path.resolve()  # A link stays a link.
    temporary = destination.with_name(f"{UNFINISHED}{secrets.token_hex(6)}{path.suffix}")
    try:
        try:
            temporary.touch(exist_ok=False)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        if destination.exists():
            temporary.chmod(destination.stat().st_mode)
        temporary.replace(destination)
    finally:
        temporary.unlink(missing_ok=True)
