"""Build the folder that the benchmarks read, from the public originals.

    python recipes/benchmarks/build_data.py DOWNLOADS DATA
    python recipes/benchmarks/build_data.py DOWNLOADS DATA --only heart bikes

Each folder of DATA is built if its files are in DOWNLOADS, still packed. For the others it lists what to download,
whom to credit and what the licence allows. Folders that are already built are left as they are.
"""

import argparse
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from originals.catalogue import FOLDERS, Folder
from originals.files import BadDownloadError


def steps_left(folder: Folder, downloads: Path) -> list[str]:
    """The commands that would fetch whatever the folder still lacks."""
    steps = [f"pip install {name}" for name in folder.packages if find_spec(name.replace("-", "_")) is None]
    return steps + [
        f'curl -fL --create-dirs -o "{downloads / name}" "{address}"'
        for name, address in folder.source.files.items()
        if not (downloads / name).is_file()
    ]


def build(folder: Folder, downloads: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    # The folder gets its name only once it is whole, so that a later run can trust any that it finds.
    with tempfile.TemporaryDirectory(prefix=".building-", dir=destination.parent) as scratch:
        out = Path(scratch) / destination.name
        out.mkdir()
        folder.build(out, *(downloads / name for name in folder.source.files))
        out.replace(destination)


def failure(folder: Folder, downloads: Path, error: Exception) -> str:
    names = [error.path.name] if isinstance(error, BadDownloadError) else list(folder.source.files)
    origin = ", ".join([str(downloads / name) for name in names] or folder.packages)
    advice = [f"  If {name} is wrong or damaged, download it again: {folder.source.files[name]}" for name in names]
    return "\n".join([f"could not be built from {origin} ({type(error).__name__}: {error})", *advice])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("downloads", type=Path, help="where the downloaded files are")
    parser.add_argument("data", type=Path, help="where the folders go")
    parser.add_argument("--only", nargs="+", choices=FOLDERS, metavar="FOLDER", help=f"any of: {', '.join(FOLDERS)}")
    args = parser.parse_args(argv)

    waiting, failed = {}, False
    for name in args.only or FOLDERS:
        folder, destination = FOLDERS[name], args.data / name
        if any(destination.glob("*")):
            print(f"{name}: already built")
        elif steps := steps_left(folder, args.downloads):
            waiting[name] = steps
        else:
            try:
                build(folder, args.downloads, destination)
            except Exception as error:  # Each format's reader has errors of its own for a damaged file.
                print(f"{name}: {failure(folder, args.downloads, error)}", file=sys.stderr)
                failed = True
            else:
                print(f"{name}: built. Credit: {folder.source.credit}. Licence: {folder.source.licence}.", flush=True)

    for name, steps in waiting.items():
        source = FOLDERS[name].source
        print(f"\n{name}: not built yet. Credit: {source.credit}. Licence: {source.licence}.", *steps, sep="\n  ")
    # Few people want every folder, so a missing download is an error only for one that was asked for by name.
    return int(failed or bool(args.only and waiting))


if __name__ == "__main__":
    sys.exit(main())
