import json
import os
import signal
from pathlib import Path

import pytest
import yaml

from tests.app.support import ACT, exit_code, start_fit
from tests.helpers import wandb_records

pytestmark = pytest.mark.usefixtures("folders", "quick_report")


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_wandb_holds_the_options_and_the_curves_under_one_id_across_a_resume(monkeypatch, act):
    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path.cwd()))
    flags = ["--trainer.logger=WandbLogger", "--trainer.logger.offline=true", "--trainer.log_every_n_steps=1"]
    flags += ["--resume", "--trainer.max_steps=4", "--lr=0.002", "--adaptation.seed=7", ACT]
    act("backward", lambda trainer, _: trainer.global_step == 1 and os.kill(os.getpid(), signal.SIGTERM))
    assert [exit_code(start_fit(*flags)) for _ in range(2)] == [143, 0]

    jobs = [wandb_records(folder) for folder in sorted(Path("wandb").glob("offline-run-*"))]
    assert [record.exit.exit_code for job in jobs for record in job if record.HasField("exit")] == [143, 0]
    ids = {record.run.run_id for job in jobs for record in job if record.HasField("run")}
    assert ids == {Path("run/wandb_id.txt").read_text().strip()}
    assert ids.pop() not in Path("run/config.yaml").read_text()
    saved = yaml.safe_load(Path("run/config.yaml").read_text())
    for job in jobs:
        config = as_dict(item for record in job for item in record.config.update)
        assert config["lr"] == 0.002 and config["adaptation_options"] == saved["adaptation"]
        assert all(config[key] == value for key, value in saved.items() if key not in ("trainer", "adaptation"))
        assert saved["trainer"].items() <= config["trainer"].items() and "precision" in config["trainer"]
        assert config["classes"] == ["=red", "blue, <b>", "grün"]
    rows = [as_dict(record.history.item) for job in jobs for record in job if record.HasField("history")]
    for curve in ("train/loss", "adapt/prior/0"):
        assert [row["trainer/global_step"] for row in rows if curve in row] == [0, 1, 2, 3]
