"""Data sets as they are shipped, several domains, and `label`."""

import shutil
from pathlib import Path

import pytest
import torch

from lightning_ctc.app import Predictor
from lightning_ctc.app.cli import main
from lightning_ctc.app.listing import list_images
from lightning_ctc.app.spreadsheet import write_csv
from tests.app.support import COLORS, checkpoint, fit, paint, read_csv, save

pytestmark = pytest.mark.usefixtures("folders", "quick_report")


def fill_in(sheet, label_of=lambda path: Path(path).parent.name):
    write_csv(Path(sheet), ["path", "label"], [(row["path"], label_of(row["path"])) for row in read_csv(sheet)])


def test_a_wrapper_folder_is_no_class_and_neither_is_a_split():
    shutil.copytree("source", "shop/images")
    assert {sample.label for sample in list_images(Path("shop"), None, labelled=True)} == set(COLORS)
    save("splits/train/cat/a.png", "splits/test/cat/b.png")
    with pytest.raises(ValueError, match="holds the splits"):
        list_images(Path("splits"), None, labelled=True)


def test_one_table_for_every_split():
    rows = [(path, path.parent.name, "train") for path in Path("source").glob("*/*")]
    write_csv(
        Path("all.csv"), ["file", "label", "split"], rows + [(x, None, "test") for x in Path("target").glob("*/*")]
    )
    both = "--source=all.csv", "--target=all.csv"
    with pytest.raises(SystemExit, match=r"several splits.*--source_rows split=VALUE"):
        fit(*both)
    with pytest.raises(SystemExit, match="no row has"):
        fit(*both, "--source_rows=split=training")
    fit(*both, "--source_rows=split=train", "--target_rows=split=test")
    assert [float(row["source"]) for row in read_csv("run/prior.csv")] == pytest.approx([1 / 3] * 3, abs=1e-3)


def test_labels_correct_the_stored_model_and_the_run_still_resumes(capsys):
    fit()
    shutil.copytree("run", "unlabelled")
    main(["label", "run", "target", "--rows=10"])
    assert checkpoint()["state_dict"]["head.bias"].equal(checkpoint("unlabelled")["state_dict"]["head.bias"])
    pictures, scores = sorted(Path("target").glob("*/*")), []
    for name in ("=red", "grün"):
        fill_in("to_label.csv", lambda _, name=name: name)
        main(["label", "run", "target", "--labels=to_label.csv"])
        predictor = Predictor.from_run("run", device="cpu")
        scores.append(predictor(pictures)[:, predictor.classes.index(name)].mean())
        assert max(read_csv("run/prior.csv"), key=lambda row: float(row["target"]))["label"].endswith(name)
    assert min(scores) > Predictor.from_run("unlabelled", device="cpu")(pictures).mean(0).min() + 0.1
    for run in ("run", "unlabelled"):
        main(["fit", f"--output={run}", "--resume", "--trainer.max_steps=3"])
    torch.testing.assert_close(checkpoint()["state_dict"], checkpoint("unlabelled")["state_dict"], atol=0, rtol=0)


def test_several_sources_and_targets():
    paint(Path("more"), [4, 4, 16], 10)
    paint(Path("other/target"), [8, 4, 0], 20)
    fit("--source", "source", "more", "--target=target", "--target=other/target", "--trainer.max_steps=4")
    counts = checkpoint()["callbacks"]["DomainAdaptation"]["source_counts"]
    assert {name: sorted(x.tolist()) for name, x in counts.items()} == {"source": [8, 8, 8], "more": [4, 4, 16]}
    rows = read_csv("run/prior.csv")
    assert len({row["domain"] for row in rows}) == 2 and max(float(row["source"]) for row in rows) == 0.5
    with pytest.raises(SystemExit, match=r"Name one of .*other/target"):
        main(["predict", "run", "target", "--output=out.csv"])
    main(["label", "run", "other/target", "--target=other/target"])
    fill_in("to_label.csv")
    main(["label", "run", "other/target", "--target=other/target", "--labels=to_label.csv"])
    main(["predict", "run", "other/target", "--target=other/target", "--output=out.csv"])
    changed = {now["domain"] for now, before in zip(read_csv("run/prior.csv"), rows, strict=True) if now != before}
    assert changed == {"other/target"} and len(read_csv("out.csv")) == 12


def test_a_source_that_shares_no_class_is_refused():
    save("pets/cat/a.png", "pets/dog/b.png")
    with pytest.raises(SystemExit, match="shares no class"):
        fit("--source", "source", "pets")
