"""What adaptation costs, on a GPU if there is one. Each seed is one more repeat."""

import gc
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import lightning as L
import mmd_race
import timm
import torch
import torch.nn.functional as F
from mmd_race import DEVICE, now
from suite import Cell, Scores, Suite, Trial
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from wide import Network

from lightning_ctc import CDAN, CIC, CTC, Domain, DomainAdaptation

#: Each model's input, batch size and timed steps.
MODELS = {"mlp": ((512,), 64, 200), "cnn": ((1, 16, 16), 64, 200)}
MODELS |= {"resnet18": ((3, 128, 128), 32, 12), "resnet50": ((3, 224, 224), 32, 50)}
CORRECTED_STEPS = 2000
LOSSES = {"cic": CIC, "cic_paper": partial(CIC, joint=False), "ctc": CTC, "cdan": CDAN}


class Timed(L.LightningModule):
    """Even steps are the callback's. Odd steps are hand-written, and only pass both batches forward and backward."""

    def __init__(self, net: nn.Module, target: DataLoader) -> None:
        super().__init__()
        self.net, self.target = net, target
        #: A GPU stamps its own queue, so that timing a step does not wait for it.
        self.times: list[Any] = []

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        if batch_idx % 2:
            x = torch.cat([x, next(self.batches)[0].to(self.device)])
        return F.cross_entropy(self.net(x)[: len(y)], y)

    def on_train_start(self) -> None:
        self.batches = iter(self.target)

    def on_train_batch_end(self, *_: Any) -> None:
        if self.device.type == "cuda":
            self.times.append(torch.cuda.Event(enable_timing=True))
            self.times[-1].record()
        else:
            self.times.append(now())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-4)


class EveryOtherStep(DomainAdaptation):
    def on_train_start(self, trainer: L.Trainer, pl_module: Timed) -> None:
        # The callback fetches the target's batch inside this method, which the hand-written steps must not pay for.
        plugin, plain = trainer.precision_plugin, trainer.precision_plugin.convert_input
        super().on_train_start(trainer, pl_module)
        ours = plugin.convert_input
        plugin.convert_input = lambda batch: (plain if trainer.global_step % 2 else ours)(batch)

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: Timed, batch: Any, batch_idx: int) -> None:
        if batch_idx % 2 == 0:
            super().on_train_batch_start(trainer, pl_module, batch, batch_idx)


def step(trial: Trial) -> Scores:
    """Ten classes and a plain shift, so the defaults sharpen, which is their most costly. The two steps alternate."""
    name, (shape, batch, steps) = trial.cell.family, MODELS[trial.cell.family]
    # On the device already, so that no step waits for the host to collate and copy its rows.
    rows, labels = torch.randn(4 * batch, *shape, device=DEVICE), torch.arange(4 * batch, device=DEVICE) % 10
    source, target = (
        DataLoader(data, batch, sampler=torch.randint(len(rows), (2 * steps * batch,)).tolist())
        for data in (TensorDataset(rows, labels), TensorDataset(rows + 1))
    )
    family = {"cnn": "digits", "mlp": "photos"}.get(name)
    model = Timed(Network(family, rows[0], 10, 0).layers if family else timm.create_model(name, num_classes=10), target)
    settings = {"accelerator": DEVICE, "devices": 1, "precision": trial.method, "barebones": True}
    L.Trainer(max_epochs=1, callbacks=EveryOtherStep(target), **settings).fit(model, source)
    now()
    times = [model.times[0].elapsed_time(x) / 1000 for x in model.times] if DEVICE == "cuda" else model.times
    durations = 1000 * torch.tensor(times, dtype=torch.float64).diff()[2:]
    plain, adapted = durations[:-1:2], durations[1::2]
    scores = {"hand-written, ms": plain, "added, ms": adapted - plain, "ratio": adapted / plain}
    return {key: float(values.median()) for key, values in scores.items()}


def correcting(trial: Trial) -> Scores:
    """Whole fits of the wide benchmark's MLP, where only the class balance differs.

    The two fits take turns, an epoch each, as a shared machine's speed drifts by more than they differ.
    """
    labels = torch.arange(1000) % 2
    rows, target = (torch.randn(len(y), 128) + 0.2 * y[:, None] for y in (labels, torch.arange(600) % 10 == 0))
    turn = threading.Barrier(2, timeout=120)

    class TakingTurns(Network):
        def on_train_epoch_end(self) -> None:
            turn.wait()
            turn.wait()

    def seconds(adapt: DomainAdaptation | None, steps: int) -> float:
        if adapt is not None:
            turn.wait()
        model = TakingTurns("reviews", rows[0], 2, trial.seed)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer, start = L.Trainer(max_steps=steps, accelerator="cpu", callbacks=adapt, **quiet), time.thread_time()
        trainer.fit(model, DataLoader(TensorDataset(rows, labels), 64, shuffle=True, drop_last=True))
        spent = time.thread_time() - start
        if adapt is None:
            turn.wait()
        assert adapt is None or adapt.diagnosis.action == "correct", adapt.diagnosis
        return spent

    # The first two fits pay for a process's imports.
    for steps in (2, CORRECTED_STEPS):
        # A full collection takes a tenth of a fit, and would fall on either.
        gc.collect()
        with ThreadPoolExecutor(2) as threads:
            both = None, DomainAdaptation(TensorDataset(target), batch_size=64)
            plain, ours = threads.map(seconds, both, (steps, steps))
    return {"plain, s": plain, "defaults, s": ours, "ratio": ours / plain}


def loss(trial: Trial) -> Scores:
    """A loss alone, forward and backward, on 256 features."""
    rows, classes = (int(size.split()[0]) for size in trial.cell[:2])
    module = LOSSES[trial.method](num_features=256, num_classes=classes).to(DEVICE)
    source, target = (torch.randn(rows, 256, device=DEVICE, requires_grad=True) for _ in range(2))
    logits, labels = torch.randn(rows, classes, device=DEVICE), torch.randint(classes, (rows,), device=DEVICE)
    # Enough calls to include one refresh of the running prior.
    calls = max(10, classes // 4) if rows <= 64 else 1

    def work() -> None:
        for _ in range(calls):
            module(Domain(source, logits, labels), Domain(target, logits)).backward()

    megabytes, start = peak_bytes(work) / 1e6, now()
    work()
    return {"ms": 1000 * (now() - start) / calls, "MB": megabytes}


def peak_bytes(work: Callable[[], Any]) -> int:
    """The most tensor memory that the work holds at once."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max())


ROWS = [Cell(f"{rows} rows") for rows in (64, 256, 2048)]
SHAPES = [Cell(f"{rows} rows", f"{classes} classes") for rows in (64, 2048) for classes in (10, 1000)]
SUITES = [
    Suite("step", "a step beside a hand-written one", [*map(Cell, MODELS)], ("32-true", "bf16-mixed"), step),
    Suite("correcting", "a fit that only corrects, beside a plain one", [Cell("mlp")], ("defaults",), correcting),
    Suite("loss", "a loss's time and memory", SHAPES, LOSSES, loss),
    Suite(
        "mmd",
        "`mmd2` beside skada, pytorch-adapt and geomloss, if installed",
        ROWS,
        ("all",),
        mmd_race.run,
    ),
]
