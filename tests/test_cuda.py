import copy
import subprocess
import sys

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision

from lightning_ctc import DomainAdaptation
from lightning_ctc.functional import mmd2
from tests.callbacks import test_workflow as workflow
from tests.helpers import (
    LOSSES,
    ROOT,
    SIZES,
    Model,
    accuracy,
    assert_same_weights,
    domains,
    fit,
    loader,
    sgd,
    target_loader,
)
from tests.test_simulated_device import SCENARIOS, train

pytestmark = pytest.mark.cuda


def everything():
    return DomainAdaptation(target_loader(), losses=[make() for make in LOSSES.values()], optimizer=sgd, seed=0)


def test_tiles_on_a_gpu_equal_the_cpus():
    source, target = torch.randn(3000, 16), torch.randn(6000, 16) + 0.2
    torch.testing.assert_close(mmd2(source.cuda(), target.cuda()).cpu(), mmd2(source, target), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_on_a_gpu_equals_the_cpus(name):
    loss, batches = LOSSES[name](**SIZES).double(), domains()
    loss(*domains())
    moved = [type(domain)(*(x if x is None else x.cuda() for x in domain)) for domain in batches]
    torch.testing.assert_close(copy.deepcopy(loss).cuda()(*moved).cpu(), loss(*batches))


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("32-true", 1e-3), ("bf16-mixed", 0.1), ("16-mixed", 0.1), ("bf16-true", 0.1)]
)
def test_training_on_a_gpu_equals_the_cpus(precision, tolerance):
    model, reference = Model(norm=True), Model(norm=True)
    # The usual scaler starts so high that it skips its first steps, which the reference takes.
    scaling = (
        {"plugins": [MixedPrecision(precision, "cuda", torch.amp.GradScaler("cuda", 128.0))]}
        if precision == "16-mixed"
        else {}
    )
    fit(model, everything(), accelerator="cuda", devices=1, **scaling or {"precision": precision})
    fit(reference, everything())
    assert_same_weights(model.float(), reference, atol=tolerance)


# A GPU draws other random numbers.
@pytest.mark.parametrize("name", [name for name in SCENARIOS if name != "dropout"])
def test_each_scenario_of_the_simulated_device_equals_the_cpus(name):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = train(SCENARIOS[name], {"accelerator": "cuda", "devices": 1})[0]
    torch.testing.assert_close(found, train(SCENARIOS[name], {})[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("action", ["sharpen", "correct"])
def test_the_default_step_does_not_synchronise(action):
    class Strict(Model):
        def training_step(self, batch, batch_idx):
            # Neither step traces or checks for faults. At the second, a run that sharpens solves for its prior.
            torch.cuda.set_sync_debug_mode("error" if self.global_step in (23, 24) else "default")
            return super().training_step(batch, batch_idx)

    class Lenient(L.Callback):
        def on_before_backward(self, *args):
            torch.cuda.set_sync_debug_mode("default")

    adapt = workflow.adapting(workflow.MOVED if action == "sharpen" else workflow.APART_HELD_OUT)
    source = loader(*workflow.APART, batch_size=60)
    try:
        fit(Strict(norm=True), adapt, Lenient(), source=source, max_steps=26, accelerator="cuda", devices=1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert adapt.diagnosis.action == action and adapt.target_prior.device.type == "cpu"


@workflow.needs_averaging
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_an_average_is_saved_corrected_and_resumes_exactly(precision):
    models = [workflow.Net(positions=True) for _ in range(2)]
    for model, ckpt_path in zip(models, (None, "step=20.ckpt"), strict=True):
        hooks = (
            workflow.ema(),
            workflow.adapting(workflow.MOVED, prior=[1 / 3] * 3),
            ModelCheckpoint(".", "{step}", save_top_k=-1),
        )
        options = {"accelerator": "cuda", "devices": 1, "precision": precision, "ckpt_path": ckpt_path}
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            workflow.train(model, *hooks, source=workflow.APART, **options)
    assert accuracy(workflow.loaded("step=20.ckpt", positions=True), *workflow.MOVED) > 0.95
    assert_same_weights(*models, atol=0)
    assert_same_weights(workflow.loaded("step=40.ckpt", positions=True), models[0], atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_with_sync_batch_norm_equal_one():
    command = [sys.executable, ROOT / "recipes/check_devices.py", "--devices", "2", "--accelerator", "cuda"]
    command += ["--only", "ddp", "fsdp2"]
    assert "with SyncBatchNorm" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
