"""Each of the recipe's checks fails when what it checks is broken."""

import argparse
import importlib.util
import sys

import pytest
import torch

from lightning_ctc.losses.base import AdaptationLoss
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")
OPTIONS = {"devices": 2, "accelerator": "cpu"}


@pytest.fixture(scope="module")
def recipe():
    spec = importlib.util.spec_from_file_location("check_devices", ROOT / "recipes/check_devices.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("name", ["bf16", "fp16", "tf32", "compile", "ddp", "ddp-default", "ddp-bf16", "fsdp2"])
def test_a_run_whose_losses_give_no_gradient_fails(recipe, name, monkeypatch):
    """Every run is one process on the CPU here, and the fault is in the one that the check is about."""
    train, evaluate = recipe.train, AdaptationLoss._evaluate

    def on_the_cpu(options, *, devices=1, dtype=torch.float32, recipe="every loss", batch_norm=True, **settings):
        is_checked = devices > 1 or torch.get_float32_matmul_precision() == "high" or (settings and name not in several)
        with monkeypatch.context() as patch:
            if is_checked:
                patch.setattr(
                    AdaptationLoss, "_evaluate", lambda *args: ((found := evaluate(*args))[0].detach(), found[1])
                )
            return train(argparse.Namespace(**OPTIONS), dtype=dtype, recipe=recipe, batch_norm=batch_norm)

    options, several = argparse.Namespace(**OPTIONS | {"accelerator": "cuda"}), recipe.OF_SEVERAL
    monkeypatch.setattr(recipe, "train", on_the_cpu)
    monkeypatch.setattr(recipe, "ModelParallelStrategy", dict)
    options.references = {name: recipe.on_devices(options, name, 1)} if name in several else {}
    assert recipe.CHECKS[name](options)[0] == "FAILED"


@pytest.mark.parametrize(
    ("name", "answer", "verdict"),
    [
        ("tests", (False, ["1 failed"]), "FAILED"),
        ("cost", (True, ["| 32-true | 1.20 |"]), "slow"),
        ("cost-bf16", (False, ["see the error above"]), "FAILED"),
    ],
)
def test_what_another_process_found_is_passed_on(recipe, name, answer, verdict, monkeypatch):
    monkeypatch.setattr(recipe, "python", lambda *_: answer)
    assert recipe.CHECKS[name](argparse.Namespace(**OPTIONS | {"accelerator": "cuda"}))[0] == verdict


def test_torchrun_is_refused(recipe, monkeypatch, capsys):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setattr(sys, "argv", ["check_devices.py"])
    with pytest.raises(SystemExit, match="2"):
        recipe.main()
    assert "not torchrun" in capsys.readouterr().err
