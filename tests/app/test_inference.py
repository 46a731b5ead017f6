import io
import re
import sys
from pathlib import Path

import pytest

from lightning_ctc.app.cli import main
from tests.app.support import (
    COLORS,
    contents,
    fit,
    read_csv,
)

pytestmark = pytest.mark.usefixtures("folders", "quick_report")


def test_every_classs_probability(run):
    main(["predict", "run", "target", "--output=out.csv", "--probabilities"])
    for row in read_csv("out.csv"):
        shares = {name: float(row[f"p({name})"]) for name in COLORS}
        assert sum(shares.values()) == pytest.approx(1, abs=1e-5) and len(row) == 6
        assert (
            shares[row["label"].lstrip("'")]
            == max(shares.values())
            == pytest.approx(float(row["confidence"]), abs=6e-5)
        )
    main(["evaluate", "run", "out.csv"])


def test_a_run_that_cannot_score_unknown_classes(run):
    with pytest.raises(SystemExit, match="unknown_classes true"):
        main(["predict", "run", "target", "--output=out.csv", "--unknown_score"])


def test_predict_without_a_run():
    with pytest.raises(SystemExit, match="has no checkpoints"):
        main(["predict", "source", "target", "--output", "out.csv"])


@pytest.mark.parametrize("output", ["out.csv", "results/out.tsv"])
def test_our_predictions_are_a_list(run, capsys, output):
    main(["predict", "run", "source", "--output", output])
    main(["evaluate", "run", output])
    assert "Accuracy           100.00%" in capsys.readouterr().out


@pytest.mark.parametrize(
    "output",
    ["run/config.yaml", "run/checkpoints/last.ckpt", "target/grün/image 0.png", "target", "run/config.yaml/out.csv"],
)
def test_predict_overwrites_nothing_that_it_reads(run, output):
    before = contents(".")
    with pytest.raises(SystemExit, match="--output"):
        main(["predict", "run", "target", "--output", output])
    assert contents(".") == before


def test_predictions_that_fail_to_be_written_leave_the_older_file(run, monkeypatch):
    def fail(value):
        raise OSError(28, "No space left on device")

    Path("out.csv").write_text("older")
    before = contents(".")
    monkeypatch.setattr("lightning_ctc.app.spreadsheet._cell", fail)
    with pytest.raises(SystemExit, match="No space"):
        main(["predict", "run", "target", "--output=out.csv"])
    assert contents(".") == before


def test_named_columns_reach_every_command(capsys):
    files = sorted(Path("source").glob("*/image [01].png"))
    rows = "".join(f'"{path}"\t"{files[0]}"\t{index // 2 * 5}\tx\n' for index, path in enumerate(files))
    Path("list.tsv").write_text("left\tright\tgrade\tsite\n" + rows, encoding="utf-8")
    Path("target.csv").write_text(f"file\n{files[0]}\n{files[1]}\n")
    columns = ["--path_column=left", "--label_column=grade"]
    fit("--source=list.tsv", "--target=target.csv", *columns)
    assert [row["label"] for row in read_csv("run/prior.csv")] == ["0", "5", "10"]
    main(["predict", "run", "list.tsv", "--output=out.csv", columns[0]])
    assert [Path(row["path"]) for row in read_csv("out.csv")] == files
    main(["evaluate", "run", "list.tsv", *columns])
    assert re.findall(r"% +2  (\d+)", capsys.readouterr().out) == ["0", "5", "10"]


def test_any_class_name_is_printed_under_an_ascii_locale(run, monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    main(["evaluate", "run", "target"])
    assert b"8  gr\\xfcn" in sys.stdout.buffer.getvalue()
