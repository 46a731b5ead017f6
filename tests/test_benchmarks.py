"""Each benchmark runs for a few steps, on data made here."""

import importlib
import json
import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch

from tests.helpers import ROOT, blobs, without_verdicts


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "recipes/benchmarks")
    return importlib.import_module


@pytest.fixture
def run(module, monkeypatch, capsys):
    """Gives the table as {method: {column: text}}."""

    def table(command):
        monkeypatch.setattr("sys.argv", ["run.py", *command.split(), "--data=."])
        monkeypatch.setattr("logging.disable", lambda level: None)
        with without_verdicts():
            module("run").main()
        lines = [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
        return {line[0]: dict(zip(lines[0], line, strict=True)) for line in lines[2:]}

    return table


@pytest.fixture
def family(module, monkeypatch):
    """Writes four domains of blobs, with the names of the hospitals, and shortens their training."""

    def write(classes=2, spread=2.0, shift=0.0):
        families = module("families").FAMILIES
        monkeypatch.setitem(families, "heart", families["heart"]._replace(steps=40))
        module("families").read.cache_clear()
        Path("heart").mkdir()
        for seed, name in enumerate(("cleveland", "hungarian", "switzerland", "va")):
            x, y = blobs([400] * classes, spread=spread, shift=shift * bool(seed), seed=seed)
            np.savez(f"heart/{name}", x=x.numpy(), y=y.numpy())

    return write


SKEWED = "--only cleveland>va skewed"


def test_the_wide_benchmark_scores_a_gain_and_resumes(run, family, module, monkeypatch):
    family()
    table = run(f"wide defaults no_mcc {SKEWED}")
    found = table["defaults"]
    assert float(found["gain"]) > 3 and float(found["gain, 20 labels"]) > 3 and found["harmed cells"] == "0 of 1"
    assert float(found["prior L1"]) < 0.15 and float(found["compare: wrong"]) == 0
    assert table["no_mcc"] | {"method": "defaults"} == found
    monkeypatch.setattr(module("wide"), "Network", None)
    assert run(f"wide defaults no_mcc {SKEWED}") == table
    assert run("wide defaults --kept --seeds 0 1")["defaults"] == found


def test_seeds_cells_and_families_each_count_alike(run, module):
    suite, kept = module("run").SUITES["wide"], {"heart": [[-12.0, 2.0], [1.0, 1.0]], "gas": [[10.0, 10.0]]}
    for name, cells in kept.items():
        for cell, gains in zip([cell for cell in suite.cells if cell.family == name], cells, strict=False):
            for seed, gain in enumerate(gains):
                file = module("suite").Trial(suite, "cic", cell, seed, Path(), Path("runs/benchmarks")).file
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(json.dumps({"gain": gain}))
    found = run("wide cic --kept --seeds 0 1")["cic"]
    assert list(found.values()) == ["cic", "6", "+4.0", "1 of 3", "1", "-12.0"]


@pytest.mark.parametrize(
    ("command", "message"), [("wide --only hart", "has no 'hart'"), ("wide --only heart", "build_data.py")]
)
def test_a_mistake_names_its_mend(run, module, command, message):
    module("families").read.cache_clear()
    with pytest.raises(SystemExit, match=message):
        run(command)


@pytest.mark.parametrize("command", [f"trained {SKEWED}", f"tables {SKEWED.replace('va', 'hungarian')}"])
def test_a_trained_model_gains(run, family, command):
    family()
    assert float(next(iter(run(command).values()))["gain"]) > 3


def test_several_domains_gain(run, family):
    family()
    for command in ("sources defaults", "targets one_fit three_fits"):
        assert min(float(row["gain"]) for row in run(f"{command} --only heart").values()) > 3


def test_labels_and_unknown_classes(run, family):
    family(classes=4, spread=0.5, shift=1.0)
    assert float(run(f"labelled {SKEWED}")["labelled_target"]["accuracy"]) > 90
    assert float(run(f"unknown {SKEWED}")["unknown_classes"]["AUROC"]) > 0.7


def test_the_finetuning_benchmark_scores_the_best_checkpoint(run, module, monkeypatch):
    """A picture's grey tells its class only roughly, so the target's balance matters."""

    class Backbone(torch.nn.Sequential):
        pretrained_cfg, head_hidden_size = {"mean": [0.5] * 3, "std": [0.02] * 3}, 12

    def backbone(*_, **__):
        return Backbone(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(12, 12))

    monkeypatch.setattr("timm.create_model", backbone)
    monkeypatch.setattr(module("finetuning"), "PIXELS", 4)
    monkeypatch.setattr(module("finetuning"), "STEPS", 40)
    cell = module("suite").Cell("mobilenet", "grey one>", "balance only")
    monkeypatch.setattr(module("run"), "chosen_cells", lambda *_: [cell])
    Path("grey").mkdir()
    x, y = blobs([400] * 2, spread=3)
    np.savez("grey/one", x=(128 + 4 * x[:, :1, None, None]).expand(-1, 1, 4, 4).byte().numpy(), y=y.numpy())
    assert float(run("finetune")["defaults"]["gain"]) > 8


def test_the_papers_tables_and_the_regression(run, module, monkeypatch):
    monkeypatch.setattr(module("regression"), "STEPS", 80)
    Path("office_caltech_surf").mkdir(), Path("wifi").mkdir()
    labels = np.arange(150) % 3
    rows = 4 * np.eye(24)[labels] + np.random.default_rng(0).uniform(size=(150, 24))
    for name in ("webcam", "dslr"):
        scipy.io.savemat(f"office_caltech_surf/{name}_SURF_L10.mat", {"fts": rows, "labels": labels + 1})
    metres = 10 * labels + rows[:, -1]
    scipy.io.savemat("wifi/hallway1.mat", {"X1": rows, "Y1": metres, "X2": rows / 4, "Y2": metres})
    assert float(run("surf --only W>D")["ours"]["accuracy"]) > 90
    assert float(run("wifi --only hallway1")["ours"]["gain"]) > 20
    assert float(run("regression --only hallway1 --seeds 1")["defaults"]["gain"]) > 20


def test_the_speed_benchmarks(run, module, monkeypatch):
    # A fork server would import torch again.
    forking = multiprocessing.get_context("fork")
    monkeypatch.setattr(forking, "set_forkserver_preload", lambda names: None)
    monkeypatch.setattr("multiprocessing.get_context", lambda method=None: forking)
    monkeypatch.setattr(module("mmd_race"), "SECONDS", 0)
    monkeypatch.setattr(module("speed"), "CORRECTED_STEPS", 3)
    monkeypatch.setitem(module("speed").MODELS, "mlp", ((512,), 64, 4))
    monkeypatch.setattr(module("run"), "chosen_cells", lambda suite, _: suite.cells[:1])
    assert float(run("mmd")["all"]["ours, ms"]) > 0
    assert float(run("step")["32-true"]["ratio"]) > 0 and float(run("correcting")["defaults"]["ratio"]) > 0
    assert 0.1 < float(run("loss")["cic"]["MB"]) < 5
