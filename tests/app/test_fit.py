import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from sklearn.metrics import roc_auc_score

from lightning_ctc.app.cli import main
from lightning_ctc.policy.config import Config
from tests.app.support import (
    ACT,
    fit,
    paint,
    read_csv,
    save,
)

pytestmark = pytest.mark.usefixtures("folders")


def test_fit_predict_and_evaluate(capsys, monkeypatch):
    paint(Path("target"), [0, 8, 4], 10)
    fit(
        "--trainer.max_steps=80",
        "--backbone_lr_factor=1",
        "--validation=source",
        "--trainer.check_val_every_n_epoch=20",
    )
    assert {"config.yaml", "checkpoints", "prior.csv", "report.html", "logs"} == {
        path.name for path in Path("run").iterdir()
    }
    prior = {row["label"]: float(row["target"]) for row in read_csv("run/prior.csv")}
    assert prior == pytest.approx({"'=red": 0, "grün": 2 / 3, "blue, <b>": 1 / 3}, abs=0.2)

    capsys.readouterr()
    main(["evaluate", "run", "target"])
    assert re.search(
        r"Accuracy +100.00%\nBalanced accuracy +100.00%.*- +0  =red.*8  grün", capsys.readouterr().out, re.S
    )

    assert "blue, &lt;b&gt;" in Path("run/report.html").read_text(encoding="utf-8")
    assert [row["step"] for row in read_csv("run/logs/version_0/metrics.csv") if row["train/loss"]][-1] == "79"

    monkeypatch.chdir("source")
    main(["predict", "../run", ".", "--output", "../out/predictions.csv"])
    rows = read_csv("../out/predictions.csv")
    assert list(rows[0]) == ["path", "label", "confidence"] and len(rows) == 24
    assert all(Path(row["path"]).exists() and 1 / 3 < float(row["confidence"]) <= 1 for row in rows)
    assert all(Path(row["path"]).parent.name == row["label"].lstrip("'") for row in rows)
    assert not any(cell.startswith("=") for row in rows for cell in row.values())


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--source=nowhere", "nowhere does not exist"),
        ("--backbone=resnet19", "not a timm model"),
        ("--backbone=resnet18.mine", "Invalid pretrained tag"),
        ("--weights=missing.pth", "not a file"),
        ("--image_size=9999", "from 16 to 2048"),
        ("--target=broken", r"broken.png cannot be read"),
        ("--pixel_range 9 1", "a higher one for white"),
        ("--adaptation.prior=em", "must be one of"),
        ("--adaptation.prior=[0.5,0.5]", "2 shares for 3 classes"),
        ("--adaptation.features=nowhere", "nowhere"),
        ("--trainer.max_steps=0", "no step to train"),
        ("--trainer.gradient_clip_algorithm=other", "gradient_clip_algorithm"),
    ],
)
def test_bad_input_is_one_line_and_leaves_no_run(flag, message):
    Path("broken").mkdir()
    Path("broken/broken.png").touch()
    with pytest.raises(SystemExit, match=message):
        fit(*flag.split())
    assert not Path("run").exists()


def test_progress_in_a_file_is_plain_lines(capsys):
    fit("--trainer.max_steps=3", "--trainer.log_every_n_steps=2", "--validation=source")
    output = capsys.readouterr().out
    assert re.findall(r"^step (\d)/3  loss \d\.\d+  ", output, re.M) == ["2", "3"]
    assert re.search(r"^step 2  validation accuracy [\d.]+%$", output, re.M)
    assert "\r" not in output and "\x1b" not in output


@pytest.mark.usefixtures("quick_report")
def test_labelled_target_pictures_teach_what_the_source_cannot():
    save(*(f"target/lime/{index}.png" for index in range(8)), pixels=np.full((32, 32, 3), (120, 220, 40), np.uint8))
    sheet = 'path,label\ntarget/lime/0.png,"blue, <b>"\ntarget/lime/1.png,\n'
    Path("sheet.csv").write_text(sheet)
    fit("--labelled_target=sheet.csv", "--backbone_lr_factor=1", "--lr=0.003", "--trainer.max_steps=2")
    sheet += "target/grün/image 0.png,grün\nsource/=red/image 0.png,'=red\n"
    Path("sheet.csv").write_text(sheet, encoding="utf-8")
    main(["fit", "--output=run", "--resume", "--trainer.max_steps=30"])
    main(["predict", "run", "target/lime", "--output=out.csv"])
    assert {row["label"] for row in read_csv("out.csv")} == {"blue, <b>"}


@pytest.mark.usefixtures("quick_report")
def test_unknown_classes_are_counted_and_scored(capsys):
    paint(Path("target"), [8, 8, 8], 1)
    save(*(f"target/grey/{index}.png" for index in range(8)))
    fit("--adaptation.unknown_classes=true", "--backbone_lr_factor=1", "--trainer.max_steps=30")
    assert re.search(r"About \d+% of the target fits no class", capsys.readouterr().out)
    main(["predict", "run", "target", "--output=out.csv", "--unknown_score"])
    rows = read_csv("out.csv")
    assert roc_auc_score(["grey" in row["path"] for row in rows], [float(row["unknown_score"]) for row in rows]) > 0.9


@pytest.mark.usefixtures("quick_report")
def test_the_advice_for_more_than_5000_classes_works(monkeypatch):
    # The diagnosis is cubic in the classes that it reads.
    monkeypatch.setattr("lightning_ctc.DomainAdaptation.config", Config(most_diagnosed_rows=24, most_source_rows=24))
    Path("list.txt").write_text("".join(f"source/=red/image 0.png {label}\n" for label in range(5001)))
    with pytest.raises(SystemExit, match=r"limit is 5,000 .*--adaptation.prior null .*known shares"):
        fit("--source=list.txt")
    fit("--source=list.txt", "--adaptation.prior=null", "--trainer.max_steps=1")
    assert [row["label"] for row in read_csv("run/prior.csv")] == [str(label) for label in range(5001)]


@pytest.mark.usefixtures("quick_report")
def test_a_known_prior_lifts_the_limit_on_classes(monkeypatch):
    monkeypatch.setattr("lightning_ctc.app.assembly.MOST_CLASSES", 2)
    fit("--adaptation.prior=[0.2,0.3,0.5]")
    assert [float(row["target"]) for row in read_csv("run/prior.csv")] == [0.2, 0.3, 0.5]


@pytest.mark.usefixtures("quick_report")
def test_sync_batchnorm_keeps_timms_activations(act):
    seen = []
    act("start", lambda trainer, model: seen.append(trainer._accelerator_connector._layer_sync))
    fit("--trainer.sync_batchnorm=true", ACT, "--trainer.max_steps=1")
    network, images = timm.create_model("test_efficientnet").eval(), torch.randn(2, 3, 32, 32)
    expected = network(images)
    for convert in (seen[0].apply, seen[0].revert):
        network = convert(network)
        assert any(isinstance(module, torch.nn.SyncBatchNorm) for module in network.modules())
        torch.testing.assert_close(network(images), expected, atol=0, rtol=1e-5)
