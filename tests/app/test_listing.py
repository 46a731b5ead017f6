import unicodedata
from pathlib import Path

import pytest

from lightning_ctc.app.listing import list_images
from tests.app.support import (
    save,
)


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


def test_loose_images_need_a_class_folder():
    save("d/loose.png")
    with pytest.raises(ValueError, match="in no class folder"):
        list_images(Path("d"), None, labelled=True)


@pytest.mark.parametrize(
    ("name", "text", "label"),
    [("list.tsv", "a,1.png\tsea lion", "sea lion"), ("list.csv", "a,1.png cat", "cat"), ("list.csv", "a,1.png", None)],
)
def test_plain_lines_are_read_whatever_the_extension(name, text, label):
    save("a,1.png")
    Path(name).write_text(text)
    assert list_images(Path(name), None, labelled=label is not None) == [(Path("a,1.png"), label)]


@pytest.mark.parametrize("old", ["/mnt/old/data/", "D:\\My data\\", "\\\\nas\\share\\", "s3://bucket/v1/"])
@pytest.mark.parametrize(
    "layout", ["{0}cat/1.png cat\n{0}dog/1.png dog", "file,label\n{0}cat/1.png,cat\n{0}dog/1.png,dog"]
)
def test_paths_from_another_machine_are_found_under_the_root(old, layout):
    save("new/cat/1.png", "new/dog/1.png", "new/1.png")
    Path("list").write_text(layout.format(old))
    found = list_images(Path("list"), Path("new"), labelled=True)
    assert found == [(Path("new/cat/1.png"), "cat"), (Path("new/dog/1.png"), "dog")]
    with pytest.raises(ValueError, match="another machine, give as --root"):
        list_images(Path("list"), None, labelled=True)
    Path("new/dog/1.png").unlink()
    with pytest.raises(ValueError, match=r"dog/1.png.*names no file.*in place of"):
        list_images(Path("list"), Path("new"), labelled=True)


def test_an_accent_is_found_however_it_is_composed():
    save("é.png")
    Path("list.txt").write_text(unicodedata.normalize("NFD", "é.png a"), encoding="utf-8")
    assert list_images(Path("list.txt"), None, labelled=True)[0].path.samefile("é.png")
