"""Real processes, over gloo on 127.0.0.1, against one process."""

import os
from pathlib import Path

import pytest
import torch
from torch.distributed.launcher import LaunchConfig, elastic_launch

from lightning_ctc import CDAN, CTC, DomainAdaptation
from tests import ranks, uneven_ranks
from tests.helpers import LOSSES, ROOT, SIZES, Model, assert_same_weights, fit, sgd, source_loader, target_loader
from tests.processes import CONTEXT, apart, free_port, script


def on_ranks(scenario, count):
    apart(script, ranks.__file__, scenario, ranks=count)
    return [torch.load(f"rank_{rank}.pt") for rank in range(count)]


def assert_equal_to_one_process(results, reference):
    torch.testing.assert_close(results[0], reference, atol=1e-5, rtol=1e-5)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], atol=1e-7, rtol=0)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("ranks"))
        return ranks.every_loss(), on_ranks("every_loss", 2)


@pytest.mark.parametrize(
    "case",
    [
        "callback",
        "alone",
        "uneven alone",
        "corrected",
        "sharpened",
        "outvoted",
        "reweighted",
        "manual",
        "accumulated",
        "uneven callback",
        "several targets",
        "resumed",
        "averaged",
        "estimators",
        "composed",
        "pixels",
        "tokens",
        "labels",
        "few and unknown",
        "trained",
    ],
)
def test_two_ranks_equal_one_process(two_ranks, case):
    reference, results = two_ranks
    cases = [result[case] for result in (reference, *results)]
    if "model" in cases[0]:
        assert (cases[0]["model"]["backbone.0.weight"] - Model().backbone[0].weight).abs().max() > 1e-4
        cases = [{key: value for key, value in result.items() if value is not None} for result in cases]
    assert_equal_to_one_process(cases[1:], cases[0])


def test_a_default_step_makes_two_collectives(two_ranks):
    assert two_ranks[0]["collectives"] == 0
    assert [result["collectives"] for result in two_ranks[1]] == [2, 2]


def test_both_ranks_make_the_same_collective_calls_whatever_differs_between_them(two_ranks):
    first, second = (result["uneven ranks"] for result in two_ranks[1])
    assert first == second and all(len(calls) > 50 for _, _, calls in first.values())
    assert {kind for kinds, _, _ in first.values() for kind in kinds} == set(uneven_ranks.DIFFERENCES)
    assert {action for (recipe, _), (_, action, _) in first.items() if recipe == "default"} >= {"sharpen"}


def test_the_side_group_takes_the_strategys_timeout(two_ranks):
    assert [result["timeout"] for result in two_ranks[1]] == [61, 61]


def test_three_ranks_equal_one_process():
    assert_equal_to_one_process(on_ranks("all_at_once", 3), ranks.all_at_once())


def one_node(port):
    """torchrun's own agent. It forks its rank, which saves an interpreter."""
    address = {"rdzv_endpoint": f"127.0.0.1:{port}", "local_addr": "127.0.0.1", "rdzv_backend": "static"}
    node = {"rdzv_configs": {"rank": int(os.environ["RANK"])}, "start_method": CONTEXT.get_start_method()}
    elastic_launch(LaunchConfig(2, 2, 1, run_id="test", max_restarts=0, **address, **node), script)(
        ranks.__file__, "two_nodes"
    )


def test_two_nodes_under_torchrun_equal_one_process():
    apart(one_node, free_port(), ranks=2)
    assert_equal_to_one_process([torch.load(f"rank_{rank}.pt") for rank in (0, 1)], ranks.two_nodes())


class Both(Model):
    """Holds a loss of its own, so that one launch shows what the parent gets back from each."""

    def __init__(self):
        super().__init__()
        self.align = LOSSES["cic"]()

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + 0 * self.align(*[ranks.Domain(batch[0], None, batch[1])] * 2)


def test_after_ddp_spawn_the_parent_has_the_weights_and_the_priors(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    runs = []
    for count, options in ((1, {}), (2, {"strategy": "ddp_spawn", "devices": 2})):
        model, adapt = (
            Both(),
            DomainAdaptation(target_loader(12, 12 // count), losses=[CTC(**SIZES), CDAN()], optimizer=sgd),
        )
        fit(model, adapt, source=source_loader(48 // count), **options)
        runs.append((model, adapt.target_prior, model.align.target_prior))
    assert_same_weights(runs[0][0].backbone, runs[1][0].backbone)
    torch.testing.assert_close(runs[0][1:], runs[1][1:], atol=1e-4, rtol=0)


def test_the_users_own_check_passes_under_lightnings_ddp_launcher():
    printed = apart(script, ROOT / "recipes/check_devices.py", "--devices=2", "--accelerator=cpu")
    assert printed.count("2 devices equal one") == 2


@pytest.mark.usefixtures("quick_digits")
def test_the_recipe_runs_on_two_ranks_with_wandb_and_saves_an_adapted_checkpoint():
    flags = ["--config", ROOT / "recipes/finetune.yaml", "--data.size=16", "--data.batch_size=128"]
    flags += ["--model.backbone=test_resnet", "--model.pretrained=false", "--trainer.max_steps=2"]
    flags += ["--trainer.val_check_interval=2", "--trainer.limit_val_batches=1"]
    printed = apart(script, ROOT / "recipes/finetune.py", *flags, ranks=2)
    best = torch.load(printed.rpartition("ship is in ")[2].splitlines()[0], weights_only=True)
    state = best["callbacks"]["DomainAdaptation"]
    assert [loss["name"] for loss in state["recipe"]["losses"]] == ["CTC", "CDAN"] and state["correction"]
    assert any(Path("wandb").glob("offline-run-*"))
