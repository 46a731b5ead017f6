import pytest
import yaml

from lightning_ctc.app.cli import main
from tests.app.support import SMALL, checkpoint
from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("folders", "quick_report")


@pytest.mark.parametrize("recipe", ["office_caltech", "office31", "office_home", "visda2017", "multi_gpu"])
def test_each_image_recipe_runs_and_resumes(recipe):
    cpu = ["--trainer.strategy=auto", "--trainer.sync_batchnorm=false", "--trainer.precision=32", "--num_workers=0"]
    fit_flags = ["fit", f"--config={ROOT}/recipes/{recipe}.yaml", "--source=source", "--target=target", "--output=run"]
    for steps in (1, 2):
        main([*fit_flags, *SMALL, *cpu, "--resume", f"--trainer.max_steps={steps}"])
        assert checkpoint()["global_step"] == steps


def test_the_sweeps_command_runs_with_each_distribution():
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
        (loss,) = checkpoint(value)["callbacks"]["DomainAdaptation"]["recipe"]["losses"]
        assert (loss["options"]["mapping"], loss["options"]["distribution"]) == ("random", value)
