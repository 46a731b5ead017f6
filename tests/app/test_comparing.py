import csv
import re
import shutil
from pathlib import Path

import pytest

from lightning_ctc.app.cli import main
from tests.app.support import COLORS, contents, edit_run, predicted, read_csv

COMPARE = ["compare", "run", "other", "target"]


@pytest.fixture(autouse=True)
def runs(run):
    """``run`` calls every picture red, and ``other`` green. The target has 8 green pictures and 4 blue."""
    shutil.copytree("run", "other")
    for name, favourite in (("run", "=red"), ("other", "grün")):
        edit_run(name, lambda own, weights, x=favourite: weights["head.bias"][own["classes"].index(x)].add_(50))


def fill(sheet, **dialect):
    rows = [[row["path"], Path(row["path"]).parent.name.capitalize(), "checked"] for row in read_csv(sheet)]
    with open(sheet, "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, **dialect).writerows([["Path", "Label", "Notes"], *rows[::-1], ["", "", ""]])


def test_two_rounds_of_labels_end_at_the_true_gain(capsys):
    main([*COMPARE, "--rows=5"])
    assert [row["label"] for row in read_csv("to_label.csv")] == [""] * 5
    fill("to_label.csv", delimiter=";")
    main([*COMPARE, "--labels=to_label.csv", "--output=more/second.csv"])
    assert [bool(row["label"]) for row in read_csv("more/second.csv")] == [True] * 5 + [False] * 7
    main([*COMPARE, "--labels=more/second.csv"])
    assert capsys.readouterr().out.count("Labels are known for 5 ") == 2
    fill("more/second.csv")
    main([*COMPARE, "--labels=more/second.csv"])
    assert re.search(r"Verdict: better.*exactly \+66.7 points", capsys.readouterr().out, re.S)


def test_classes_are_matched_by_name(capsys):
    def reverse(own, weights):
        own["classes"].reverse()
        weights.update({key: weights[key].flip(0) for key in ("head.weight", "head.bias")})

    shutil.copytree("run", "other", dirs_exist_ok=True)
    edit_run("other", reverse)
    assert predicted("other", "target")[1].argmax(1).tolist() == [2] * 12
    main(COMPARE)
    assert "equally accurate" in capsys.readouterr().out and not Path("to_label.csv").exists()
    edit_run("other", lambda own, _: own.update(classes=[*list(COLORS)[:2], "pink"]))
    with pytest.raises(SystemExit, match=r"different classes.*pink"):
        main(COMPARE)


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ("target/grün/image 0.png,grün", [], "may hold labels"),
        ("target/grün/image 0.png,", ["--labels=to_label.csv"], "no label yet"),
        ("target/grün/image 0.png,green", ["--labels=to_label.csv"], "source lacks.*green"),
        ("source/grün/image 0.png,grün", ["--labels=to_label.csv"], "not in target"),
    ],
)
def test_a_sheet_that_cannot_be_used_is_kept(row, flags, message):
    Path("to_label.csv").write_text(f"path,label\n{row}\n", encoding="utf-8")
    before = contents(".")
    with pytest.raises(SystemExit, match=message):
        main([*COMPARE, *flags])
    assert contents(".") == before
