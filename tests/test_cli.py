import csv
import re
import shutil
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import timm
import torch
from PIL import Image

from lightning_ctc.app.cli import main
from tests.helpers import ROOT

COLORS = {"=red": (200, 40, 40), "grün": (40, 200, 40), "blue, <b>": (40, 40, 200)}
SMALL = ["--backbone=test_resnet", "--pretrained=false", "--image_size=32", "--batch_size=12"]
SMALL += ["--trainer.accelerator=cpu", "--trainer.devices=1"]


def paint(folder, counts, brightness):
    rng = np.random.default_rng(brightness)
    for (name, color), count in zip(COLORS.items(), counts, strict=True):
        for index in range(count):
            (folder / name).mkdir(parents=True, exist_ok=True)
            pixels = (np.array(color) + brightness + rng.normal(0, 25, (40, 48, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"image {index}.png")


def fit(*flags):
    main(["fit", "--source=source", "--target=target", "--output=run", *SMALL, *flags])


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def weights(run="run"):
    return torch.load(f"{run}/checkpoints/last.ckpt", weights_only=True)


@pytest.fixture(autouse=True)
def folders(isolated):
    paint(Path("source"), [8, 8, 8], 0)
    paint(Path("target"), [0, 8, 4], 40)
    with pytest.MonkeyPatch.context() as patch:
        # `seed_everything` leaves these behind, and later Trainers would read them.
        patch.setenv("PL_GLOBAL_SEED", "0"), patch.setenv("PL_SEED_WORKERS", "0")
        yield


def test_fit_predict_and_evaluate(capsys, monkeypatch):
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

    monkeypatch.chdir("source")
    main(["predict", "../run", ".", "--output", "../out/predictions.csv"])
    rows = read_csv("../out/predictions.csv")
    assert list(rows[0]) == ["path", "label", "confidence"] and len(rows) == 24
    assert all(Path(row["path"]).exists() and 1 / 3 < float(row["confidence"]) <= 1 for row in rows)
    assert all(Path(row["path"]).parent.name == row["label"].lstrip("'") for row in rows)
    assert not any(cell.startswith("=") for row in rows for cell in row.values())


class Interrupt(L.Callback):
    armed = True

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 5 and Interrupt.armed:
            raise KeyboardInterrupt


def test_an_interrupted_run_resumes_and_is_never_overwritten(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    Path("losses.yaml").write_text(
        "\ufeffadaptation:\r\n  losses:\r\n    - class_path: CDAN\r\n      init_args: {mapping: random}\r\n",
        encoding="utf-8",
    )
    flags = ["--config=losses.yaml", "--adaptation.losses.distribution=gaussian", "--checkpoint_every=2"]
    with pytest.raises(SystemExit):
        fit(*flags, "--trainer.max_steps=9", "--trainer.callbacks+=tests.test_cli.Interrupt")
    assert weights()["global_step"] == 4
    with pytest.raises(SystemExit, match=r"already exists.*--resume"):
        fit()
    with pytest.raises(SystemExit, match="cannot change its bottleneck"):
        fit("--resume", "--bottleneck=8")
    monkeypatch.setattr(Interrupt, "armed", False)
    for _ in range(2):
        main(["fit", "--output=run", "--resume"])
        state = weights()["callbacks"]["DomainAdaptation"]
        assert weights()["global_step"] == state["history"]["batches"] == 9
    assert state["recipe"]["losses"][0]["options"]["distribution"] == "gaussian"
    assert Path("run/report.html").exists()


def test_a_vit_from_a_weights_file_at_another_size_with_a_slower_backbone():
    published = timm.create_model("test_vit")
    torch.save(published.state_dict(), "vit.pth")
    fit("--backbone=test_vit", "--weights=vit.pth", "--trainer.max_steps=1", "--backbone_lr_factor=0.001")
    saved = weights()
    torch.testing.assert_close(
        saved["state_dict"]["backbone.blocks.0.attn.qkv.weight"], published.blocks[0].attn.qkv.weight, atol=2e-6, rtol=0
    )
    assert saved["hyper_parameters"]["preprocessing"]["mean"] == published.pretrained_cfg["mean"]
    Path("vit.pth").unlink()
    main(["predict", "run", "target", "--output", "out.csv"])
    assert len(read_csv("out.csv")) == 12


def test_a_run_folder_of_format_1_predicts_and_resumes():
    """The fixture is `fit` on this file's images, with test_convnext and 2 steps. It is never written again."""
    shutil.copytree(ROOT / "tests/fixtures/run_format_1", "run")
    main(["predict", "run", "target", "--output", "out.csv"])
    expected = [float(row["confidence"]) for row in read_csv("run/expected.csv")]
    assert [float(row["confidence"]) for row in read_csv("out.csv")] == pytest.approx(expected, abs=2e-3)
    main(["fit", "--output=run", "--resume", "--trainer.max_steps=3"])
    assert weights()["callbacks"]["DomainAdaptation"]["history"]["batches"] == 3


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--source=nowhere", "nowhere does not exist"),
        ("--backbone=resnet19", "not a timm model"),
        ("--backbone=resnet18.mine", "Invalid pretrained tag"),
        ("--weights=missing.pth", "not a file"),
        ("--image_size=9999", "from 16 to 2048"),
        ("--target=broken", r"broken.png cannot be read"),
        ("--adaptation.prior=em", "must be one of"),
        ("--resume", "no run to resume"),
    ],
)
def test_bad_input_is_one_line_and_leaves_no_run(flag, message):
    Path("broken").mkdir()
    Path("broken/broken.png").touch()
    with pytest.raises(SystemExit, match=message):
        fit(flag)
    assert not Path("run").exists()


def test_predict_without_a_run():
    with pytest.raises(SystemExit, match="has no checkpoints"):
        main(["predict", "source", "target", "--output", "out.csv"])


@pytest.mark.parametrize("recipe", ["office_caltech", "office31", "office_home", "visda2017", "multi_gpu"])
def test_each_image_recipe_runs(recipe):
    cpu = ["--trainer.strategy=auto", "--trainer.sync_batchnorm=false", "--trainer.precision=32", "--num_workers=0"]
    fit_flags = ["fit", f"--config={ROOT}/recipes/{recipe}.yaml", "--source=source", "--target=target", "--output=run"]
    main([*fit_flags, *SMALL, *cpu, "--trainer.max_steps=2"])
    assert weights()["callbacks"]["DomainAdaptation"]["history"]["batches"] == 2


def test_the_sweeps_command_runs_with_each_distribution():
    import yaml

    sweep = yaml.safe_load((ROOT / "recipes/sweep.yaml").read_text())
    ((name, choices),) = sweep["parameters"].items()
    fixed = [part.replace("recipes/", f"{ROOT}/recipes/") for part in sweep["command"][2].split()[1:-1]]
    for value in choices["values"]:
        folders = [
            "--source=source",
            "--target=target",
            f"--output={value}",
            "--trainer.logger=false",
            "--num_workers=0",
        ]
        main([*fixed, f"--{name}={value}", *SMALL, *folders, "--trainer.max_steps=1"])
        (loss,) = weights(value)["callbacks"]["DomainAdaptation"]["recipe"]["losses"]
        assert (loss["options"]["mapping"], loss["options"]["distribution"]) == ("random", value)


def test_the_demo_learns_and_plots(capsys):
    main(["demo", "--seeds", "1", "--steps", "150"])
    scores = dict(re.findall(r"\n(\S.*?) +([\d.]+)%", capsys.readouterr().out))
    assert list(scores) == ["No adaptation", "Plain MMD", "lightning-ctc defaults"]
    assert float(scores["lightning-ctc defaults"]) > 40
    assert Image.open("priors.png").width > 500
