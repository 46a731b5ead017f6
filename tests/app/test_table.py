from pathlib import Path

import pytest

from lightning_ctc.app.listing import list_images
from lightning_ctc.app.spreadsheet import write_csv
from lightning_ctc.app.table import PREDICTIONS, Columns
from tests.app.support import read_csv, save

EXPECTED = [(Path("a 1.png"), "cat"), (Path("2.png"), "dog")]


def read(text, labelled=True, root=None, **columns):
    save("a 1.png", "2.png", "mask.png")
    Path("list.csv").write_bytes(text.encode())
    return list_images(Path("list.csv"), root, labelled=labelled, columns=Columns(**columns))


@pytest.mark.parametrize(
    "text",
    [
        "image_id,label,fold\na 1.png,cat,0\n2.png,dog,1\n",
        '\ufeff"Label ";"File Name";\r\n"cat";"a 1.png";\r\n\r\n dog ;2.png;\r\n;;\r\n',
        "path\tclass\ra 1.png\tcat\r  \r2.png\tdog",
        'image, label\n"a 1.png", "cat"\n2.png, dog',
        "sep=;\nBild;Tierart\na 1.png;cat\n2.png;dog",
        "id,source,label\na 1,elsewhere/x.png,cat\n2.0,elsewhere/y.png,dog",
        "id,breed\na 1,cat\n2,dog",
        ",0,1\n0,a 1.png,cat\n1,2.png,dog",
        "annotation_id,annotator,choice,id,image\n2,1,cat,2,a 1.png\n3,1,dog,3,2.png",
        "mask,image,label\nmask.png,a 1.png,cat\nmask.png,2.png,dog",
        "filename, cat, dog\na 1.png, 1, 0\n2.png, 0.0, 1.0",
        "a 1.png,cat\n2.png,dog",
    ],
)
def test_tables_as_they_are_exported(text):
    assert read(text) == EXPECTED
    assert read(text, labelled=False) == [(path, None) for path, _ in EXPECTED]


def test_a_target_needs_no_labels():
    for text in ("id\na 1\n2", "id,label\na 1,\n2"):
        assert read(text, labelled=False) == [(path, None) for path, _ in EXPECTED]


def test_options_name_the_columns_that_the_header_leaves_open():
    text = "left,right,label,Class Name\nmask.png,a 1.png,0,cat\nmask.png,2.png,1,dog"
    with pytest.raises(ValueError, match=r"'left' or 'right'.*--path_column"):
        read(text)
    with pytest.raises(ValueError, match=r"'label' or 'Class Name'.*--label_column"):
        read(text, path="right")
    with pytest.raises(ValueError, match="no columns named 'kind'"):
        read(text, path="right", label="kind")
    assert read(text, path="right", label="class_name") == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n", "no rows"),
        ("path,fold\n2.png,0", "no column is known to hold the labels"),
        ("path,label\n\n2.png,a\n3.png,b", "line 4, column 'path'.*names no file"),
        ("path,label\n2.png,", "line 2 has no label"),
        ("path,label\n2.png,#N/A", "line 2 has no label"),
        ("path,label\n2.png,1\na 1.png,NaN", "line 3 has no label"),
        ("path,label\n2.png,1\na 1.png,1.0", "line 3.*one number"),
        ("path,label\n2.png,cat\n2.png,dog", "lines 2 and 3"),
        ("path,label\n2.png,cat, big", "line 2 has 3 cells"),
        ('path,label\n2.png,"cat\na 1.png,dog', "line 2.*close the quote"),
        ("path,cat,dog\n2.png,1,1", "line 2 marks 2 classes"),
        ("My export,,\npath,label,fold\n2.png,cat,0", "must be the header"),
        ("My export\npath,label\n2.png,cat", "lines above the header"),
        ("path,label\n2.png,cat\nTotal,1", "line 3.*units or a total"),
        ("2.png,cat,0", "no header"),
    ],
)
def test_an_unclear_table_is_refused_with_its_cause(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(("labels", "slip"), [(["cat", "dog", "Cat"], "only in case"), (["1", "2", "2?"], "no number")])
def test_a_likely_slip_is_kept_with_a_warning(labels, slip):
    with pytest.warns(UserWarning, match=f"line 4.*{slip}"):
        samples = read("path,label\n2.png,{}\na 1.png,{}\nmask.png,{}".format(*labels))
    assert [sample.label for sample in samples] == labels


def test_a_no_break_space_makes_no_second_class():
    assert {sample.label for sample in read("path,label\n2.png,sea lion\na 1.png,sea\xa0lion")} == {"sea lion"}


def test_ids_in_a_folder_below_are_pointed_to():
    save("train_images/x7.JPG")
    with pytest.raises(ValueError, match=r"There is one in train_images.*--root"):
        read("id,label\nx7,cat")
    assert read("id,label\nx7,cat", root=Path("train_images")) == [(Path("train_images/x7.JPG"), "cat")]
    save("train_images/x7.png")
    with pytest.raises(ValueError, match=r"x7.JPG or x7.png"):
        read("id,label\nx7,cat", root=Path("train_images"))


def test_names_come_back_from_our_own_files_as_they_went_in():
    labels = ["=1+1", "'=1+1", "-1", "'quoted", '@a, "b"', "007", "NA"]
    rows = [(Path(f"-{index}.png"), label) for index, label in enumerate(labels)]
    save(*(path for path, _ in rows))
    write_csv(Path("out.csv"), PREDICTIONS, [(*row, 0.5) for row in rows])
    assert not any(cell.startswith(("=", "@")) for row in read_csv("out.csv") for cell in row.values())
    assert list_images(Path("out.csv"), None, labelled=True) == rows


def test_predictions_whose_paths_fit_two_folders_are_refused():
    save("a.png", "other/a.png")
    write_csv(Path("other/out.csv"), PREDICTIONS, [(Path("a.png"), "cat", 0.5)])
    with pytest.raises(ValueError, match=r"could be .* --root"):
        list_images(Path("other/out.csv"), None, labelled=True)
