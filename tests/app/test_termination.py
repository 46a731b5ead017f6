import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.app.support import ACT, FIT, checkpoint, exit_code, read_csv, start_fit
from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("folders", "quick_report")


def terminate_this_job():
    """As a scheduler does: from outside, and to the whole group that ``start_fit`` made."""
    assert os.getpgid(0) == os.getpid()
    subprocess.run(["sh", "-c", f"kill -TERM -{os.getpid()}"], start_new_session=True, check=True)


@pytest.mark.parametrize(
    ("hook", "flags", "step"),
    [
        ("backward", [], 3),
        ("backward", ["--num_workers=1"], 3),
        ("backward", ["--batch_size=4", "--trainer.accumulate_grad_batches=2"], 3),
        ("validation", ["--validation=source"], 2),
    ],
)
def test_sigterm_to_every_process_saves_and_fails(act, hook, flags, step):
    act(hook, lambda trainer, _: trainer.global_step == 2 and terminate_this_job())
    flags = [*flags, ACT, "--resume", "--trainer.max_steps=6", "--trainer.log_every_n_steps=1"]
    assert exit_code(start_fit(*flags)) == 143
    assert checkpoint()["global_step"] == step
    log = Path("job.log").read_text(encoding="utf-8")
    assert f"saved step {step}" in log and "Done" not in log
    assert sum(bool(row["train/loss"]) for row in read_csv("run/logs/version_0/metrics.csv")) == step
    act(None, None)
    assert exit_code(start_fit(*flags)) == 0
    assert checkpoint()["global_step"] == 6


def test_sigterm_to_one_rank_stops_them_all_at_one_step(monkeypatch):
    Path("stop.py").write_text("""
import os, signal, lightning
class Stop(lightning.Callback):
    def on_before_backward(self, trainer, *_):
        if (trainer.global_rank, trainer.global_step) == (1, 2):
            os.kill(os.getpid(), signal.SIGTERM)
""")
    flags = ["--trainer.devices=2", "--trainer.max_steps=9", "--batch_size=4", "--trainer.callbacks+=stop.Stop"]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), "."]))
    monkeypatch.syspath_prepend(".")
    # The first rank is a fork that passes for `python -m lightning_ctc`, as which Lightning starts the second.
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", importlib.util.find_spec("lightning_ctc.__main__"))
    monkeypatch.setattr("sys.argv", ["lightning_ctc", *FIT, *flags])
    assert exit_code(start_fit(*flags)) == 143, Path("job.log").read_text(encoding="utf-8")
    assert checkpoint()["global_step"] == 3
