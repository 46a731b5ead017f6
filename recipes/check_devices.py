"""Check and time adaptation on this machine's GPUs, with every loss at once and by default, and print a table.

    python recipes/check_devices.py --devices 8

Without a GPU only `ddp` and `ddp-default` run, unless --only names others.
"""

import argparse
import importlib.util
import logging
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ctc import CDAN, CIC, CTC, DANN, MCC, MMD, DomainAdaptation, NeighborAgreement

ROOT = Path(__file__).resolve().parent.parent
ROWS_PER_DEVICE = 8
#: The checks of several devices, and how far each may be from one device.
OF_SEVERAL = {"ddp": 1e-5, "ddp-default": 1e-3, "ddp-bf16": 0.03, "fsdp2": 1e-5}
#: The step should cost at most this many hand-written ones.
COST_AIM = 1.03
# Lightning starts the other ranks by running this file again. They only take part in the checks of several devices.
IS_FIRST = "LOCAL_RANK" not in os.environ

#: "ok", "slow", "FAILED" or "not run", and what was found.
Result = tuple[str, str]


class Classifier(L.LightningModule):
    def __init__(self, batch_norm: bool) -> None:
        super().__init__()
        norm = nn.BatchNorm1d(16) if batch_norm else nn.Identity()
        self.net = nn.Sequential(nn.Linear(6, 16), norm, nn.Tanh(), nn.Linear(16, 3))

    def configure_model(self) -> None:
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            from torch.distributed.fsdp import fully_shard

            for part in (self.net[0], self.net[-1], self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.05)


def train(
    options: argparse.Namespace,
    *,
    devices: int = 1,
    batch_norm: bool = True,
    dtype: torch.dtype = torch.float32,
    compiled: bool = False,
    recipe: str = "every loss",
    **settings: Any,
) -> Tensor:
    """Every step's global batch is the whole source and the whole target. Returns the weights and the prior."""
    torch.manual_seed(0)
    # The default recipe needs enough rows to find a shift, or it would add no loss.
    rows = ROWS_PER_DEVICE * options.devices * (8 if recipe == "default" else 1)
    labels = torch.arange(rows) % 3
    source = TensorDataset((torch.randn(rows, 6) + 4 * F.one_hot(labels, 6)).to(dtype), labels)
    target = TensorDataset((torch.randn(rows, 6) + 4 * F.one_hot(labels // 2, 6) + 1.5).to(dtype))
    losses = [MMD(), CIC(), CTC(components=8), DANN(), CDAN(mapping="random"), MCC(memory=0.9)]
    # Which rows are remembered, once there are more than fit, depends on their order.
    losses.append(NeighborAgreement(memory=rows))
    chosen = {"every loss": losses, "default": None, "no loss": []}[recipe]
    adapt = DomainAdaptation(
        target, batch_size=rows // devices, losses=chosen, optimizer=lambda ours: torch.optim.SGD(ours, 0.05), seed=0
    )
    model = Classifier(batch_norm).to(dtype)
    if compiled:
        model.net = torch.compile(model.net)
    trainer = L.Trainer(
        accelerator=options.accelerator,
        devices=devices,
        max_steps=10,
        callbacks=[adapt],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    )
    trainer.fit(model, DataLoader(source, rows // devices))
    if recipe == "default" and adapt.diagnosis.action not in ("sharpen", "refine"):
        raise RuntimeError(f"The default recipe added no loss, so it was not checked: {adapt.diagnosis.reason}")
    # Sharded weights must be gathered on the device, and Lightning has moved them off it.
    weights = [x.detach() for x in model.to(trainer.strategy.root_device).parameters()]
    weights = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in weights]
    return torch.cat([x.cpu().double().flatten() for x in (*weights, adapt.target_prior)])


def gap_between(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().max())


def like_float32(options: argparse.Namespace, tolerance: float, *, tf32: bool = False, **settings: Any) -> Result:
    if options.accelerator != "cuda" and (tf32 or settings.get("precision") == "16-mixed"):
        return "not run", "needs a GPU"
    reference = train(options)
    # A run that lost its losses must not pass.
    tolerance = min(tolerance, gap_between(train(options, recipe="no loss"), reference) / 3)
    if settings.get("precision") == "16-mixed":
        # The usual scaler starts so high that it skips its first steps, which the reference takes.
        settings = {"plugins": [MixedPrecision("16-mixed", "cuda", torch.amp.GradScaler("cuda", 128.0))]}
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    try:
        gap = gap_between(train(options, **settings), reference)
    finally:
        torch.set_float32_matmul_precision("highest")
    return "ok" if gap <= tolerance else "FAILED", f"{gap:.1e} from eager float32, of {tolerance:.1e} allowed"


def on_devices(options: argparse.Namespace, name: str, devices: int) -> Tensor:
    # SyncBatchNorm needs GPUs, and ModelParallelStrategy does not apply it.
    syncs = options.accelerator == "cuda" and name != "fsdp2"
    settings: dict[str, Any] = {"precision": "bf16-mixed"} if name == "ddp-bf16" else {"dtype": torch.float64}
    if devices > 1:
        sharding = partial(ModelParallelStrategy, data_parallel_size=devices, tensor_parallel_size=1)
        settings |= {"strategy": sharding() if name == "fsdp2" else "ddp", "sync_batchnorm": syncs}
    return train(
        options,
        devices=devices,
        batch_norm=syncs,
        recipe="default" if name == "ddp-default" else "every loss",
        **settings,
    )


def like_one_device(options: argparse.Namespace, name: str) -> Result:
    if options.devices < 2:
        return "not run", "needs two devices"
    weights = on_devices(options, name, options.devices)
    if not IS_FIRST:
        return "ok", ""
    gap, syncs = gap_between(weights, options.references[name]), options.accelerator == "cuda" and name != "fsdp2"
    if gap <= OF_SEVERAL[name]:
        return "ok", f"{options.devices} devices equal one{' with SyncBatchNorm' * syncs}, to {gap:.1e}"
    return "FAILED", f"{options.devices} devices DIFFER from one: weights or priors are up to {gap:.1e} apart"


def python(*arguments: str) -> tuple[bool, list[str]]:
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        print(done.stdout, done.stderr, file=sys.stderr)
    return done.returncode == 0, done.stdout.strip().splitlines() or ["see the error above"]


def cuda_tests(options: argparse.Namespace) -> Result:
    if options.accelerator != "cuda":
        return "not run", "needs a GPU"
    if not (ROOT / "tests").is_dir() or importlib.util.find_spec("pytest") is None:
        return "not run", "needs a clone of the repository, and `pip install -e '.[test]'`"
    # The test of two GPUs runs this file.
    passed, lines = python("-m", "pytest", "-q", "tests/test_cuda.py", "-k", "not two_gpus")
    return "ok" if passed else "FAILED", lines[-1]


def step_cost(options: argparse.Namespace, precision: str) -> Result:
    if importlib.util.find_spec("timm") is None:
        return "not run", "needs `pip install timm`"
    with tempfile.TemporaryDirectory() as runs:
        chosen = "--only", "resnet50", "--columns", "ratio", "--output", runs
        passed, lines = python("recipes/benchmarks/run.py", "step", precision, *chosen)
    if not passed:
        return "FAILED", lines[-1]
    ratio = float(lines[-1].split("|")[-2])
    found = f"{ratio} times a hand-written step, for a ResNet-50 on 32 + 32 pictures of 224 pixels"
    return "ok" if ratio <= COST_AIM else "slow", found


#: Those of several devices come last, because their processes then stay.
CHECKS: dict[str, Callable[[argparse.Namespace], Result]] = {
    "tests": cuda_tests,
    "bf16": partial(like_float32, tolerance=0.1, precision="bf16-mixed"),
    "fp16": partial(like_float32, tolerance=0.1, precision="16-mixed"),
    "tf32": partial(like_float32, tolerance=0.02, tf32=True),
    "compile": partial(like_float32, tolerance=1e-3, compiled=True),
    "cost": partial(step_cost, precision="32-true"),
    "cost-bf16": partial(step_cost, precision="bf16-mixed"),
    **{name: partial(like_one_device, name=name) for name in OF_SEVERAL},
}


def attempt(name: str, options: argparse.Namespace) -> Result:
    try:
        return CHECKS[name](options)
    except Exception as error:
        traceback.print_exc()
        return "FAILED", f"{type(error).__name__}: see above"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--devices", type=int, help="by default every GPU, or two processes")
    parser.add_argument(
        "--accelerator", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--only", nargs="+", choices=CHECKS)
    options = parser.parse_args()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        parser.error(
            "Run it with python, not torchrun: it starts its own ranks, after a run on one device to compare with."
        )
    gpus = torch.cuda.device_count()
    options.devices = options.devices or (gpus if options.accelerator == "cuda" else 2)
    if options.accelerator == "cuda" and not 0 < options.devices <= gpus:
        parser.error(f"torch sees {gpus} GPUs. Lower --devices, or pass --accelerator cpu.")
    options.only = options.only or (list(CHECKS) if options.accelerator == "cuda" else ["ddp", "ddp-default"])
    return options


def main() -> None:
    options = parse()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    if not IS_FIRST:
        for name in OF_SEVERAL:
            if name in options.only:
                CHECKS[name](options)
        return
    on_gpu = options.accelerator == "cuda"
    # Now, as the callback would wait for the other ranks once they exist.
    options.references = {name: on_devices(options, name, 1) for name in OF_SEVERAL if name in options.only}
    hardware = f"{options.devices} x {torch.cuda.get_device_name()}" if on_gpu else "the CPU: no GPU was tried"
    print(f"torch {torch.__version__}, Lightning {L.__version__}, on {hardware}.\n")
    print(f"| {'Check':9} | {'Result':7} | Found\n|{'-' * 11}|{'-' * 9}|{'-' * 7}", flush=True)
    verdicts = []
    for name in CHECKS:
        verdict, found = attempt(name, options) if name in options.only else ("not run", f"pass --only {name}")
        verdicts.append(verdict)
        print(f"| {name:9} | {verdict:7} | {found}", flush=True)
    sys.exit("FAILED" in verdicts)


if __name__ == "__main__":
    main()
