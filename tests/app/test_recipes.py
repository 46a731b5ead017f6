import math
import subprocess
from pathlib import Path

import pytest
import yaml

from lightning_ctc.app.cli import main
from tests.app.support import SMALL, checkpoint, exit_code, start
from tests.helpers import ROOT, wandb_records

pytestmark = pytest.mark.usefixtures("folders", "quick_report")


@pytest.mark.parametrize("recipe", ["office_caltech", "office31", "office_home", "visda2017", "multi_gpu"])
def test_each_image_recipe_runs_and_resumes(recipe):
    cpu = ["--trainer.strategy=auto", "--trainer.sync_batchnorm=false", "--trainer.precision=32", "--num_workers=0"]
    fit_flags = ["fit", f"--config={ROOT}/recipes/{recipe}.yaml", "--source=source", "--target=target", "--output=run"]
    for steps in (1, 2):
        main([*fit_flags, *SMALL, *cpu, "--resume", f"--trainer.max_steps={steps}"])
        assert checkpoint()["global_step"] == steps


def test_each_point_of_the_sweep_logs_its_metric_to_wandb(monkeypatch):
    sweep = yaml.safe_load((ROOT / "recipes/sweep.yaml").read_text())
    ((name, choices),) = sweep["parameters"].items()
    for key in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{key}_DIR", str(Path.cwd()))
    monkeypatch.setattr("lightning_ctc.reporting.reporter.log_figures", lambda *_: None)
    Path("recipes").symlink_to(ROOT / "recipes")
    # The shell expands the command as it would under `wandb agent`.
    shell = [part.replace("lightning-ctc", "echo") for part in sweep["command"][:-1]]
    for value in choices["values"]:
        monkeypatch.setenv("WANDB_RUN_ID", value)
        arguments = subprocess.check_output([*shell, f"--{name}={value}"], text=True).split()
        arguments = [argument for argument in arguments if not argument.startswith(("--source", "--target"))]
        small = ["--source=source", "--target=target", *SMALL, "--num_workers=0", "--trainer.max_steps=2"]
        assert exit_code(start(*arguments, *small)) == 0, Path("job.log").read_text(encoding="utf-8")
        (loss,) = checkpoint(f"runs/{value}")["callbacks"]["DomainAdaptation"]["recipe"]["losses"]
        assert (loss["options"]["mapping"], loss["options"]["distribution"]) == ("random", value)
        (folder,) = Path("wandb").glob(f"offline-run-*-{value}")
        items = [item for record in wandb_records(folder) for item in record.history.item]
        logged = [item.value_json for item in items if sweep["metric"]["name"] in (item.key, *item.nested_key)]
        assert logged and math.isfinite(float(logged[-1]))
