"""Folders, list files and images, as people have them."""

import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lightning_ctc.app.images import Images, read_image
from lightning_ctc.app.listing import Sample, class_indices, class_names, list_images

PICTURE = np.repeat(np.repeat(np.array([[0, 80, 160], [240, 255, 40]], np.uint8), 16, 0), 16, 1)


def save(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PICTURE).save(name, "PNG")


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
        (lambda path: Image.new("F", (9, 9)).save(path, "TIFF"), "floating-point"),
    ],
)
def test_bad_images_are_named_before_any_is_decoded(write, message):
    write(Path("bad.png"))
    with pytest.raises(ValueError, match=f"bad.png.*{message}"):
        Images([Path("bad.png")], np.asarray)


def test_a_truncated_image_is_named():
    Image.effect_noise((200, 200), 50).save("cut.jpg")
    Path("cut.jpg").write_bytes(Path("cut.jpg").read_bytes()[:2000])
    with pytest.raises(ValueError, match=r"cut.jpg cannot be read"):
        read_image(Path("cut.jpg"))


def test_clutter_is_skipped_and_names_are_normalised():
    accented = unicodedata.normalize("NFD", "café")
    save(f"d/{accented}/A.JPG", "d/dog/deep/b.png", "d/.ipynb_checkpoints/c.png", "d/dog/._b.png", "d/__MACOSX/x.png")
    save("d/.DS_Store", "d/dog/Thumbs.db", "d/dog/photo.heic")
    Path("d/dog/loop").symlink_to("..")
    with pytest.warns(UserWarning, match=r"skipped.*1 \(\.heic\)\.$"):
        samples = list_images(Path("d"), None, labelled=True)
    assert samples == [(Path(f"d/{accented}/A.JPG"), "café"), (Path("d/dog/deep/b.png"), "dog")]


@pytest.mark.parametrize(
    "text",
    [
        "my photos/a 1.png 0\nmy photos/é.png 1\n",
        "\ufeffmy photos/a 1.png 0\r\n\r\nmy photos/é.png 1",
        "my photos/a 1.png\t0  \r  my photos/é.png   1\r\r",
        '"my photos\\a 1.png" 0\nmy photos\\é.png 1\n',
    ],
)
def test_list_files(text):
    paths = [Path("d/my photos/a 1.png"), Path("d/my photos/é.png")]
    save(*paths)
    Path("d/list.txt").write_bytes(text.encode())
    assert list_images(Path("d/list.txt"), None, labelled=True) == list(zip(paths, "01", strict=True))
    assert list_images(Path("d/list.txt").rename("list.txt"), Path("d"), labelled=False) == [
        (path, None) for path in paths
    ]


def test_a_listed_class_name_does_not_depend_on_the_locale(monkeypatch):
    save("a.png")
    Path("list.txt").write_text(unicodedata.normalize("NFD", "a.png café"), encoding="utf-8")
    monkeypatch.setattr("os.fsencode", lambda text: text.encode("ascii", "surrogateescape"))
    assert list_images(Path("list.txt"), None, labelled=True) == [(Path("a.png"), "café")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.png 0\n\nb.png 1", "line 3.*names no file.*--root"),
        (b"a.png", "line 1.*has no label"),
        ("a.png 0".encode("utf-16"), "not UTF-8"),
        (b"\n", "holds no images"),
    ],
)
def test_bad_list_files_name_the_line(content, message):
    save("a.png")
    Path("list.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        list_images(Path("list.txt"), None, labelled=True)


def test_classes_are_matched_by_name_and_limited():
    def samples(*labels):
        return [Sample(Path(), str(label)) for label in labels]

    assert class_indices(samples("c", "b"), ["a", "b", "c"], Path()) == [2, 1]
    with pytest.raises(ValueError, match=r"source lacks: \['B'\]"):
        class_indices(samples("B"), ["a", "b"], Path())
    with pytest.raises(ValueError, match="one class, 'images'"):
        class_names(samples("images"), Path())
    with pytest.raises(ValueError, match="limit is 5,000"):
        class_names(samples(*range(5001)), Path())
    save("d/loose.png")
    with pytest.raises(ValueError, match="in no class folder"):
        list_images(Path("d"), None, labelled=True)
