import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

from lightning_ctc.app.cli import main
from lightning_ctc.app.contrast import measure_range, set_range
from lightning_ctc.app.images import Images, read_image
from lightning_ctc.app.scale import measure
from tests.app.support import checkpoint, fit, read_csv, save
from tests.helpers import ROOT

RAMP = np.arange(32 * 32).reshape(32, 32) // 4


def write_png(path, pixels):
    """Pillow writes no 16-bit colour."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, {2: 4, 3: 2, 4: 6}[pixels.shape[2]], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def write_tiff(path, pixels, dtype, compress=False):
    order, channels, data = dtype[0], np.atleast_3d(pixels).shape[2], pixels.astype(dtype).tobytes()
    data = zlib.compress(data) if compress else data
    tags = {256: pixels.shape[1], 257: len(pixels), 258: 8 * int(dtype[2]), 259: 8 if compress else 1}
    tags |= {262: 2 if channels == 3 else 1, 273: 8 + 2 + 12 * 8 + 4, 277: channels, 279: len(data)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    path.write_bytes(
        (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, 8) + entries + bytes(4) + data
    )


def colour(*more):
    return np.dstack([RAMP * 15] * 3 + [np.full_like(RAMP, value) for value in more])


@pytest.mark.parametrize(
    "write",
    [
        lambda path: save(path, pixels=(RAMP * 16).astype(np.uint16)),
        lambda path: save(path, pixels=(RAMP + 30000).astype(">u2"), kind="TIFF"),
        lambda path: save(path, pixels=(RAMP * 12 - 1024).astype(np.int32), kind="TIFF"),
        lambda path: save(path, pixels=(RAMP * 1e-9).astype(np.float32), kind="TIFF"),
        lambda path: save(path, pixels=np.where(RAMP == 0, np.nan, RAMP * 1e3).astype(np.float32), kind="TIFF"),
        lambda path: write_tiff(path, RAMP * 2**24, "<u4"),
        lambda path: write_tiff(path, colour(), "<u2"),
        lambda path: write_tiff(path, colour(), ">u2"),
        lambda path: write_tiff(path, colour(), ">u2", compress=True),
        lambda path: write_png(path, colour()),
        lambda path: write_png(path, colour(65535)),
        lambda path: write_png(path, colour(65535)[..., 2:]),
    ],
)
def test_deep_pictures_keep_their_contrast(write):
    write(Path("picture"))
    images = Images([Path("picture")], np.asarray)
    set_range(images, measure_range([images]), Path())
    np.testing.assert_allclose(images[0][0], np.dstack([RAMP] * 3), atol=1)


def test_without_a_range_deep_colour_is_its_high_byte():
    write_png(Path("picture"), colour())
    np.testing.assert_array_equal(read_image(Path("picture")), colour() >> 8)


def test_hot_pixels_and_a_burnt_picture_do_not_set_the_scale():
    hot = np.tile(RAMP, (2, 2))
    hot[0, :2] = 65535
    assert measure([hot] * 99 + [np.full((9, 9), 65535)]) == (0, 255)


def test_a_few_spots_on_a_flat_ground_set_it():
    spots = np.zeros((100, 100))
    spots[0, 0] = 900
    assert measure([spots]) == (0, 900)


@pytest.mark.usefixtures("folders", "quick_report")
def test_a_run_has_one_scale_and_keeps_it():
    for index in range(12):
        save(f"scans/dim/{index}.png", pixels=(100 + RAMP).astype(np.uint16))
        save(f"scans/bright/{index}.png", pixels=(400 + RAMP).astype(np.uint16))
    scans = ["--source=scans", "--target=scans", "--resume"]
    fit(*scans)
    assert checkpoint()["hyper_parameters"]["pixel_range"] == (100, 655)

    save("same/deep.png", pixels=np.full((32, 32), 211, np.uint16))
    save("same/shallow.png", pixels=np.full((32, 32), 51, np.uint8))
    main(["predict", "run", "same", "--output=out.csv"])
    assert len({row["confidence"] for row in read_csv("out.csv")}) == 1

    save("scans/bright/new.png", pixels=(RAMP * 99).astype(np.uint16))
    fit(*scans, "--trainer.max_steps=3")
    assert checkpoint()["hyper_parameters"]["pixel_range"] == (100, 655)
    fit(*scans, "--output=given", "--pixel_range", "-10", "1e3")
    main(["fit", "--output=given", "--resume", "--trainer.max_steps=3"])
    assert checkpoint("given")["hyper_parameters"]["pixel_range"] == (-10, 1000)


def test_a_scale_that_does_not_suit_the_pictures_is_named():
    shutil.copytree(ROOT / "tests/fixtures/run_format_1", "run")
    save("dark.png", pixels=(RAMP * 16).astype(np.uint16))
    save("float.tif", pixels=RAMP.astype(np.float32), kind="TIFF")
    with pytest.warns(UserWarning, match=r"dark.png, lose their contrast.*0 to 65535.*--pixel_range"):
        main(["predict", "run", "dark.png", "--output=out.csv"])
    with pytest.raises(SystemExit, match=r"float.tif has floating-point.*--pixel_range"):
        main(["predict", "run", "float.tif", "--output=out.csv"])
    main(["predict", "run", "float.tif", "--output=out.csv", "--pixel_range", "0", "255"])
    assert read_csv("out.csv")[0]["path"] == "float.tif"
