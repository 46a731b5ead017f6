import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from lightning_ctc.app.cli import main
from tests.app.support import checkpoint, contents, fit, predicted
from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("folders", "quick_report")

WITHOUT_US = """
import runpy, sys
sys.modules.update(dict.fromkeys(["lightning_ctc", "lightning", "timm", "torchvision"]))
script, *paths = sys.argv[1:]
for model in ("model.onnx", "model.pt2"):
    sys.argv[1:] = [model, *paths]
    runpy.run_path(script, run_name="__main__")
"""


def test_both_exports_agree_with_predict_on_photos_without_this_package():
    fit("--trainer.max_steps=6", "--lr=0.01")
    shutil.rmtree("target"), Path("target").mkdir()
    for index, photo in enumerate(load_sample_images().images):
        Image.fromarray(photo).save(f"target/{index}.jpg")
        Image.fromarray(photo[:, :301]).save(f"target/{index} tall.png")
    paths, expected = predicted("run", "target")
    assert expected.std(0).max() > 1e-3
    for suffix in ("pt2", "onnx"):
        main(["export", "run", f"--output=model.{suffix}"])
    output = subprocess.check_output([sys.executable, "-I", "-c", WITHOUT_US, ROOT / "recipes/use_export.py", *paths])
    rows = [json.loads(line)["probabilities"] for line in output.splitlines()]
    np.testing.assert_allclose([list(row.values()) for row in rows], np.tile(expected, (2, 1)), atol=1e-5)
    assert list(rows[0]) == checkpoint()["hyper_parameters"]["classes"]
    assert sorted(path.name for path in Path().glob("*model*")) == ["model.json", "model.onnx", "model.pt2"]


@pytest.mark.parametrize(
    ("output", "message"),
    [("model.pt", "must end in .pt2"), ("notes.onnx", "notes.json would be replaced"), ("model.pt2", "faithfully")],
)
def test_a_refused_export_writes_nothing(run, monkeypatch, output, message):
    monkeypatch.setattr("lightning_ctc.app.export._save_pt2", lambda *_: lambda images: torch.zeros(len(images), 3))
    Path("notes.json").write_text("{}")
    before = contents(".")
    with pytest.raises(SystemExit, match=message):
        main(["export", "run", "--output", output])
    assert contents(".") == before
