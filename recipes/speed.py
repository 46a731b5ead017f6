"""What adaptation costs, beside the peers and the floor, in one run.

    pip install skada skorch pytorch-adapt geomloss   # a missing peer is left out
    python recipes/speed.py mmd step operators correcting unet scaling joint memory

On a GPU: python recipes/speed.py mmd step --device cuda --backbone resnet50 --precision bf16-mixed
"""

import argparse
import itertools
import logging
import resource
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning as L
import timm
import torch
import torch.nn.functional as F
from mmd_race import mmd, now
from shift_benchmark import Network
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset
from wide_benchmark import FamilyNetwork
from wide_data import FAMILIES

from lightning_ctc import CDAN, CIC, CTC, MCC, ClusterAgreement, Domain, DomainAdaptation, NeighborAgreement
from lightning_ctc.functional import mmd2

Work = Callable[[], Any]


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
            self.times.append(now(self.device.type))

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


def step_times(
    net: nn.Module, shape: tuple[int, ...], batch: int, steps: int, options: argparse.Namespace
) -> tuple[Tensor, Tensor]:
    """The milliseconds of each hand-written step, and of the callback's step after it."""
    # On the device already, so that no step waits for the host to collate and copy its rows.
    rows, labels = torch.randn(4 * batch, *shape).to(options.device), (torch.arange(4 * batch) % 10).to(options.device)
    source, target = (
        DataLoader(data, batch, sampler=torch.randint(len(rows), (2 * steps * batch,)).tolist())
        for data in (TensorDataset(rows, labels), TensorDataset(rows + 1))
    )
    # Ten classes and a plain shift: the default recipe sharpens, which is its most costly.
    model, adapt = Timed(net, target), EveryOtherStep(target)
    settings = {"accelerator": options.device, "devices": 1, "precision": options.precision, "barebones": True}
    L.Trainer(max_epochs=1, callbacks=adapt, **settings).fit(model, source)
    now(options.device)
    times = [model.times[0].elapsed_time(x) / 1000 for x in model.times] if options.device == "cuda" else model.times
    durations = 1000 * torch.tensor(times, dtype=torch.float64).diff()[2:]
    return durations[:-1:2], durations[1::2]


def mlp(options: argparse.Namespace) -> tuple[nn.Module, tuple[int, ...], int, int]:
    return Network(torch.empty(1, 512), 10).layers, (512,), 64, 10 * options.steps


def step(options: argparse.Namespace) -> None:
    size = options.image_size
    sized = {"img_size": size} if "vit" in options.backbone else {}
    backbone = None if options.backbone == "none" else timm.create_model(options.backbone, num_classes=10, **sized)
    for name, net, shape, batch, steps in (
        (options.backbone, backbone, (3, size, size), 32, options.steps),
        ("the benchmark's CNN", Network(torch.empty(1, 1, 16, 16), 10).layers, (1, 16, 16), 64, 10 * options.steps),
        ("the benchmark's MLP", *mlp(options)),
    ):
        if net is None:
            continue
        plain, adapted = step_times(net, shape, batch, steps, options)
        ratio, added = (adapted / plain).median(), (adapted - plain).median()
        print(
            f"{name}: hand-written {plain.median():.2f} ms, defaults {adapted.median():.2f} ms, ratio {ratio:.3f},"
            f" added {added:.2f} ms",
            flush=True,
        )


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return operator(*args, **kwargs or {})


def added_operators() -> float:
    """Views, and the backward pass, count too. The steps are from the second half of a run, when every loss is on."""
    rows, labels, counting, counts = torch.randn(256, 512), torch.arange(256) % 10, Counting(), []
    source, target = (
        DataLoader(data, 64, sampler=torch.randint(256, (64 * 200,)).tolist())
        for data in (TensorDataset(rows, labels), TensorDataset(rows + 1))
    )

    class Counted(Timed):
        def on_train_batch_end(self, *_: Any) -> None:
            counts.append(counting.count)

    with counting:
        model = Counted(Network(rows, 10).layers, target)
        L.Trainer(max_epochs=1, callbacks=EveryOtherStep(target), accelerator="cpu", barebones=True).fit(model, source)
    steps = torch.tensor(counts).diff()[110:190]
    # Of the hand-written step's, 64 + 1 only fetch the target's rows one by one.
    return float((steps[1::2] - steps[::2]).float().mean()) + 65


def operators(options: argparse.Namespace) -> None:
    print(f"Operators that the defaults add to the MLP's step: {added_operators():.0f}")


def correcting(options: argparse.Namespace) -> None:
    """Whole fits of the wide benchmark's MLP, in turns, where only the class balance differs."""
    labels, steps = torch.arange(1000) % 2, 100 * options.steps
    rows, target = (torch.randn(len(y), 128) + 0.2 * y[:, None] for y in (labels, torch.arange(600) % 10 == 0))

    def seconds(adapt: DomainAdaptation | None) -> float:
        torch.manual_seed(0)
        model = FamilyNetwork(FAMILIES["reviews"].layers(rows[0]), 2, steps)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer, start = L.Trainer(max_steps=steps, accelerator="cpu", callbacks=adapt, **quiet), now("cpu")
        trainer.fit(model, DataLoader(TensorDataset(rows, labels), 64, shuffle=True, drop_last=True))
        assert adapt is None or adapt.diagnosis.action == "correct", adapt.diagnosis
        return now("cpu") - start

    turns = [
        (seconds(None), seconds(DomainAdaptation(TensorDataset(target), batch_size=64))) for _ in range(options.turns)
    ]
    ratios = sorted(ours / plain for plain, ours in turns)
    plain, ours = map(statistics.median, zip(*turns, strict=True))
    print(
        f"{steps:,} steps that only correct: plain {plain:.2f} s, defaults {ours:.2f} s,"
        f" ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )


class Segmenting(L.LightningModule):
    """With a `target` it is hand-written, and passes that batch forward and backward too."""

    def __init__(self, net: nn.Module, target: Tensor | None) -> None:
        super().__init__()
        self.net, self.target, self.times = net, target, []

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        return loss if self.target is None else loss + self.net(self.target.to(self.device)).mean()

    def on_train_batch_end(self, *_: Any) -> None:
        if self.device.type == "cuda":
            self.times.append(torch.cuda.Event(enable_timing=True))
            self.times[-1].record()
        else:
            self.times.append(now(self.device.type))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-4)


def unet(options: argparse.Namespace) -> None:
    """The peak is over a whole short fit, so it includes the first step and the final estimate."""
    from monai.networks.nets import BasicUNet

    x, y = torch.randn(2, 3, 512, 512), torch.randint(4, (2, 32, 32)).repeat_interleave(16, 1).repeat_interleave(16, 2)
    settings = {"accelerator": options.device, "devices": 1, "precision": options.precision, "barebones": True}

    def fit(make: Callable[[], Any] | None, steps: int) -> list[float]:
        net = BasicUNet(2, 3, 4, (16, 16, 32, 64, 128, 16), norm="batch")
        model = Segmenting(net, x + 1 if make is None else None)
        adapt = None if make is None else DomainAdaptation(TensorDataset(x + 1), batch_size=2, losses=make())
        L.Trainer(max_steps=steps, callbacks=adapt, **settings).fit(model, DataLoader(TensorDataset(x, y), 2))
        return model.times

    recipes = {"hand-written": None, "defaults": lambda: None, "CTC and CDAN": lambda: [CTC(), CDAN()]}
    for name, make in recipes.items():
        peak, seconds = (
            peak_bytes(partial(fit, make, 2), options.device),
            torch.tensor(fit(make, 6), dtype=torch.float64).diff().median(),
        )
        print(f"U-Net at 512 px, {name}: {1000 * seconds:.0f} ms a step, {peak / 1e6:.0f} MB", flush=True)


def loss_call(make: Callable[..., nn.Module], rows: int, width: int, classes: int, device: str) -> Work:
    loss = make(num_features=width, num_classes=classes).to(device)
    source, target = (torch.randn(rows, width, device=device, requires_grad=True) for _ in range(2))
    logits, labels = torch.randn(rows, classes, device=device), torch.randint(classes, (rows,), device=device)
    # Enough calls to include one refresh of the running prior.
    calls = max(10, classes // 4) if rows <= 64 else 1

    def work() -> int:
        for _ in range(calls):
            loss(Domain(source, logits, labels), Domain(target, logits)).backward()
        return calls

    return work


def default_loss_call(rows: int, width: int, classes: int, device: str) -> Work:
    """The three losses that sharpen, with their memories full: 26 calls, of which one refits the clusters."""
    parts = nn.ModuleList([MCC(memory=0.9), NeighborAgreement(), ClusterAgreement()]).to(device)

    def loss(source: Domain, target: Domain, progress: float) -> Tensor:
        return sum(part(source, target, progress=progress) for part in parts)

    labels = torch.randint(classes, (rows,), device=device)

    def batch(rows: int) -> Domain:
        features = torch.randn(rows, width, device=device)
        return Domain(features, torch.randn(rows, classes, device=device, requires_grad=True))

    source, targets = batch(rows)._replace(labels=labels), [batch(rows) for _ in range(13)]
    loss(source, batch(512), progress=0.0)

    def work() -> int:
        for target in 2 * targets:
            torch.autograd.grad(loss(source, target, progress=0.9), target.logits)
        return 2 * len(targets)

    return work


def peak_bytes(work: Work, device: str) -> int:
    """The most tensor memory that the work holds at once."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max())


def scaling(options: argparse.Namespace) -> None:
    rows = options.rows[0]
    shapes = [(rows, 256, 10), (10 * rows, 256, 10), (100 * rows, 256, 10), (rows, 2560, 10), (rows, 256, 100)]
    shapes += [(rows, 2048, classes) for classes in options.classes]
    shapes += [(32 * rows, 2048, classes) for classes in options.classes[-1:]]
    calls_of = {
        "MCC and both agreements": default_loss_call,
        "CIC": partial(loss_call, partial(CIC, joint=False)),
        "CDAN with BBSE": partial(loss_call, partial(CDAN, estimator="bbse")),
    }
    for name, call_of in calls_of.items():
        for shape in shapes:
            work = call_of(*shape, options.device)
            megabytes, start = peak_bytes(work, options.device) / 1e6, now(options.device)
            calls = work()
            milliseconds = 1000 * (now(options.device) - start) / calls
            print(f"{name}, (rows, features, classes) = {shape}: {milliseconds:.1f} ms, {megabytes:.1f} MB", flush=True)


def joint(options: argparse.Namespace) -> None:
    for rows, classes in itertools.product(options.rows, (10, *options.classes[-1:])):
        works = {x: loss_call(partial(CIC, joint=x), rows, 256, classes, options.device) for x in (True, False)}
        megabytes = {form: peak_bytes(work, options.device) / 1e6 for form, work in works.items()}
        least = dict.fromkeys(works, float("inf"))
        for form in [*works] * options.turns:
            start = now(options.device)
            calls = works[form]()
            least[form] = min(least[form], 1000 * (now(options.device) - start) / calls)
        found = (f"joint={form}: {least[form]:.1f} ms, {megabytes[form]:.1f} MB" for form in works)
        print(f"{rows} rows, {classes} classes", *found, sep="; ", flush=True)


def memory(options: argparse.Namespace) -> None:
    source, target = (torch.randn(rows, 256, device=options.device, requires_grad=True) for rows in (7000, 93000))
    start = now(options.device)
    mmd2(source, target).backward()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"7,000 x 93,000 rows, 256 features: {now(options.device) - start:.0f} s, {peak:.2f} GB at the process's peak"
    )


def prepare(options: argparse.Namespace) -> None:
    torch.set_num_threads(options.threads)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")


def main() -> None:
    parts = {part.__name__: part for part in (mmd, step, operators, correcting, unet, scaling, joint, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rows", type=int, nargs="+", default=[64, 256, 2048])
    parser.add_argument("--classes", type=int, nargs="*", default=[345, 1000])
    parser.add_argument("--seconds", type=float, default=2, help="for each contender")
    parser.add_argument(
        "--turns", type=int, default=5, help="into which those seconds are split; in `correcting`, fits"
    )
    parser.add_argument("--backbone", default="resnet18", help="a timm model, or none")
    parser.add_argument("--image_size", type=int, default=128)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    prepare(options)
    # A process's peak memory never falls, so it is read before another part raises it.
    for name in sorted(options.parts, key=lambda name: name != "memory"):
        parts[name](options)


if __name__ == "__main__":
    main()
