"""`mmd2` against the peers and the floor: forward and backward, with five bandwidths."""

import contextlib
import functools
import importlib.util
import itertools
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from suite import Scores, Trial
from torch import Tensor

from lightning_ctc.functional import mmd2

Loss = Callable[[Tensor, Tensor], Tensor]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 256
#: Each contender is timed for this many seconds, in this many turns.
SECONDS, TURNS = 2.0, 5
#: On the data's scale: narrower kernels would slow the peers with denormals.
SIGMAS = [(2 * WIDTH) ** 0.5 * 2 ** (step / 2) for step in range(-2, 3)]
GAMMAS = [0.5 / sigma**2 for sigma in SIGMAS]


def ours() -> Loss:
    return functools.partial(mmd2, bandwidth=SIGMAS)


def skada() -> Loss:
    from skada.deep.losses import dan_loss

    # Its kernel is exp(-distance / sigma).
    return functools.partial(dan_loss, sigmas=SIGMAS)


def pytorch_adapt() -> Loss:
    from pytorch_adapt.layers import MMDLoss

    return MMDLoss(kernel_scales=torch.tensor(GAMMAS), mmd_type="quadratic", bandwidth=1)


def geomloss() -> Loss:
    from geomloss import SamplesLoss

    singles = [SamplesLoss("gaussian", blur=sigma, backend="tensorized") for sigma in SIGMAS]
    return lambda source, target: sum(single(source, target) for single in singles)


def geomloss_with_one_kernel() -> Loss:
    """geomloss ships no kernel with several bandwidths, but it accepts one."""
    from geomloss import SamplesLoss

    def mixture(x: Tensor, y: Tensor, **_: Any) -> Tensor:
        squares = x.square().sum(-1)[..., None] + y.square().sum(-1)[..., None, :] - 2 * x @ y.mT
        return sum(torch.exp(-gamma * squares) for gamma in GAMMAS)

    return SamplesLoss("gaussian", kernel=mixture, backend="tensorized")


#: Each contender, and the packages that it needs.
CONTENDERS: dict[str, tuple[Callable[[], Loss] | None, list[str]]] = {
    "ours": (ours, []),
    "skada": (skada, ["skada", "skorch"]),
    "pytorch-adapt": (pytorch_adapt, ["pytorch_adapt"]),
    "geomloss": (geomloss, ["geomloss"]),
    "geomloss with one kernel": (geomloss_with_one_kernel, ["geomloss"]),
    "floor": (None, []),
}


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


@functools.lru_cache(maxsize=1)
def warmed_up(name: str, rows: int) -> Callable[[], Any]:
    """A forward and backward pass; for the floor, two matrix products."""
    torch.manual_seed(0)
    source, target = (torch.randn(rows, WIDTH, device=DEVICE).add_(shift).requires_grad_() for shift in (0, 0.1))
    make, both = CONTENDERS[name][0], torch.cat([source, target]).detach()
    loss = None if make is None else make()

    def work() -> Any:
        return (both @ both.T) @ both if loss is None else torch.autograd.grad(loss(source, target), (source, target))

    work()
    return work


def take_turn(name: str, rows: int) -> list[float]:
    """The milliseconds of each call."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    work = warmed_up(name, rows)
    marks = [now()]
    while len(marks) < 2 or marks[-1] - marks[0] < SECONDS / TURNS:
        work()
        marks.append(now())
    return [1000 * (after - before) for before, after in itertools.pairwise(marks)]


def run(trial: Trial) -> Scores:
    """The contenders take turns, so that a busy moment slows them all.

    Each has a process to itself. In a shared one, the memory that one frees spares the next its page faults, by chance.
    """
    names = [name for name, (_, packages) in CONTENDERS.items() if all(map(importlib.util.find_spec, packages))]
    fresh = multiprocessing.get_context("forkserver")
    fresh.set_forkserver_preload(["__main__"])
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, fresh)) for name in names}
        rows, times = int(trial.cell.family.split()[0]), {name: list[float]() for name in names}
        for _, name in itertools.product(range(TURNS), names):
            times[name] += workers[name].submit(take_turn, name, rows).result()
    return {f"{name}, ms": statistics.median(values) for name, values in times.items()}
