"""Work that needs a process of its own. A new interpreter takes longer to import Lightning than most tests run."""

import multiprocessing
import os
import runpy
import socket
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from tests.helpers import ROOT

# Autograd's threads for a GPU do not survive a fork.
CONTEXT = multiprocessing.get_context("fork" if sys.platform == "linux" and not torch.cuda.is_available() else "spawn")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def apart(work, *arguments, ranks=None):
    """Calls `work` in another process, or in each of `ranks` as a launcher would. Returns what they printed."""
    settings = [{}]
    if ranks:
        shared = {"MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        settings = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
    log = Path("printed.log")
    log.write_text("")
    processes = [CONTEXT.Process(target=_enter, args=(own, log, work, arguments)) for own in settings]
    for process in processes:
        process.start()
    for process in processes:
        process.join(400)
        process.kill()
    printed = log.read_text(encoding="utf-8")
    assert [process.exitcode for process in processes] == [0] * len(processes), printed
    return printed


def script(path, *arguments):
    """As `python PATH ...`, so that Lightning's launcher can start the other ranks from it."""
    sys.argv = [str(part) for part in (path, *arguments)]
    runpy.run_path(str(path), run_name="__main__")


def _enter(settings, log, work, arguments):
    os.environ |= settings | {"PYTHONPATH": str(ROOT)}
    # Or gloo's thread interrupts the one that holds its lock, and spins on that. Not every system has this policy.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    warnings.simplefilter("ignore")
    sys.stdout = sys.stderr = log.open("a", encoding="utf-8", buffering=1)
    work(*arguments)
