from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from lightning_ctc.app.images import Images, read_image
from tests.app.support import PICTURE


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PICTURE)).save(path, "JPEG", exif=exif, quality=100)


def transparent(path):
    pixels = np.dstack([PICTURE * (PICTURE < 255)] * 3 + [255 * (PICTURE < 255)]).astype(np.uint8)
    Image.fromarray(pixels).save(path, "PNG")


@pytest.mark.parametrize(
    "write",
    [
        lambda path: Image.fromarray(PICTURE).save(path, "PNG"),
        lambda path: Image.fromarray(PICTURE).convert("LA").save(path, "PNG"),
        lambda path: Image.fromarray(PICTURE).convert("RGB").quantize().save(path, "GIF"),
        lambda path: Image.fromarray(PICTURE).convert("CMYK").save(path, "JPEG", quality=100),
        lambda path: Image.fromarray(PICTURE.astype(np.uint16) * 257).save(path, "PNG"),
        lambda path: Image.fromarray((PICTURE.astype(np.uint16) * 257).astype(">u2")).save(path, "TIFF"),
        rotated,
        transparent,
        lambda path: Image.fromarray(PICTURE).save(path, "PNG", icc_profile=bytes(3_000_000)),
        lambda path: Image.fromarray(PICTURE).save(path, "PNG", exif=b"not EXIF at all"),
        lambda path: Image.fromarray(PICTURE).save(path, "PNG", exif=b"II*\0\x08\0\0\0\xff\xffcut"),
        lambda path: Image.fromarray(PICTURE).save(path, "PNG", exif=b"II*\0"),
    ],
)
def test_every_way_of_storing_a_picture_reads_alike(write):
    write("picture")
    np.testing.assert_allclose(np.asarray(read_image(Path("picture")), float), np.dstack([PICTURE] * 3), atol=2)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text("<html>"), "cannot be read"),
        (lambda path: Image.new("1", (9000, 8000)).save(path), "more than 64,000,000 pixels"),
        (lambda path: Image.new("1", (20000, 10000)).save(path), "more than 64,000,000 pixels"),
        (lambda path: Image.new("L", (9000, 2)).save(path), "as long as wide"),
    ],
)
def test_bad_images_are_named_before_any_is_decoded(write, message):
    write(Path("bad.png"))
    with pytest.raises(ValueError, match=f"bad.png.*{message}"):
        Images([Path("bad.png")], np.asarray)


@pytest.mark.parametrize("name", ["cut.jpg", "cut.png"])
def test_a_truncated_image_is_named_at_once(name):
    Image.effect_noise((200, 200), 50).save(name)
    whole = Path(name).read_bytes()
    Path(name).write_bytes(whole + b"a phone's trailer")
    assert Images([Path(name)], np.asarray)[0][0].shape == (200, 200, 3)
    Path(name).write_bytes(whole[:2000])
    with pytest.raises(ValueError, match=f"{name} cannot be read"):
        Images([Path(name)], np.asarray)


def test_a_colour_profile_beyond_the_limit_is_named(monkeypatch):
    monkeypatch.setattr("PIL.PngImagePlugin.MAX_TEXT_CHUNK", 100)
    Image.fromarray(PICTURE).save("large.png", icc_profile=bytes(1000))
    with pytest.raises(ValueError, match=r"large.png cannot be read"):
        read_image(Path("large.png"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_deep_pictures_are_turned_as_pillow_turns_shallow_ones(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PICTURE).save("shallow", "PNG", exif=exif)
    Image.fromarray(PICTURE.astype(np.uint16)).save("deep", kind, exif=exif)
    with Image.open("shallow") as shallow:
        expected = ImageOps.exif_transpose(shallow).convert("RGB")
    np.testing.assert_array_equal(read_image(Path("deep"), (0, 255)), expected)
