import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from tests.app.support import (
    ACT,
    checkpoint,
    contents,
    exit_code,
    fit,
    start_fit,
)
from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("folders", "quick_report")


def test_a_kill_in_the_middle_of_a_save_keeps_the_older_checkpoint(monkeypatch):
    def die_while_saving(state, file):
        file.write(b"half")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    fit()
    with monkeypatch.context() as patch:
        patch.setattr("torch.save", die_while_saving)
        assert exit_code(start_fit("--resume", "--trainer.max_steps=3")) == -signal.SIGKILL
    assert checkpoint()["global_step"] == 2 and len(os.listdir("run/checkpoints")) == 2
    fit("--resume", "--trainer.max_steps=3")
    assert checkpoint()["global_step"] == 3 and os.listdir("run/checkpoints") == ["last.ckpt"]


def test_a_run_that_is_killed_at_random_resumes():
    flags, steps = ["--resume", "--checkpoint_every=1", "--trainer.max_steps=10000"], [0]
    for _ in range(3):
        job = start_fit(*flags)
        while job.is_alive() and not (
            Path("run/checkpoints/last.ckpt").exists() and checkpoint()["global_step"] > steps[-1]
        ):
            time.sleep(0.05)
        time.sleep(random.uniform(0, 0.2))
        job.kill()
        assert exit_code(job) == -signal.SIGKILL
        steps.append(checkpoint()["global_step"])
    fit(*flags, f"--trainer.max_steps={steps[-1] + 1}")
    assert checkpoint()["callbacks"]["DomainAdaptation"]["history"]["batches"] == steps[-1] + 1


@pytest.mark.parametrize("error", [PermissionError(13, "Permission denied"), OSError(28, "No space left on device")])
def test_a_failed_save_is_an_error_and_keeps_the_older_checkpoint(monkeypatch, error):
    def fail(*_):
        raise error

    fit()
    before = contents("run/checkpoints")
    monkeypatch.setattr("torch.save", fail)
    with pytest.raises(SystemExit, match=f"last.ckpt could not be written.*{error.strerror}"):
        fit("--resume", "--trainer.max_steps=3")
    assert contents("run/checkpoints") == before


@pytest.mark.parametrize(
    "block",
    [Path.touch, lambda path: path.symlink_to("unmounted"), lambda path: (path / "last.ckpt").mkdir(parents=True)],
)
def test_a_checkpoint_that_cannot_be_written_stops_the_run_before_training(block, act):
    Path("run").mkdir()
    shutil.copy(ROOT / "tests/fixtures/run_format_1/config.yaml", "run")
    block(Path("run/checkpoints"))
    act("start", lambda *_: pytest.fail("Training began."))
    with pytest.raises(SystemExit, match=r"last.ckpt cannot be written"):
        fit("--resume", ACT)


def test_weights_that_are_not_finite_never_replace_a_checkpoint(act):
    def spoil(trainer, model):
        if trainer.global_step == 1:
            model.head.bias.grad.fill_(torch.nan)

    act("step", spoil)
    with pytest.raises(SystemExit, match="finite"):
        fit(ACT, "--checkpoint_every=1")
    assert checkpoint()["global_step"] == 1 and checkpoint()["state_dict"]["head.bias"].isfinite().all()
