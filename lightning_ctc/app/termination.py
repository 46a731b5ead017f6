"""SIGTERM: finish the step, save, and exit with the status that a shell gives a terminated process."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import lightning
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.multiprocessing import ProcessExitedException

from lightning_ctc.distributed import any_rank

TERMINATED = 128 + signal.SIGTERM


class SaveOnSigterm(lightning.Callback):
    """Takes the signal from Lightning, whose handler saves nothing, and runs a collective in the middle of a step."""

    def __init__(self, save: Callable[[lightning.Trainer], None]) -> None:
        self._save = save
        self._is_asked = self._has_saved = False
        self._step = 0

    def on_sanity_check_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        _handle_sigterm(self._note)

    def on_train_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        _handle_sigterm(self._note)
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        # A checkpoint holds no accumulated gradients, so it waits for the optimizer's step.
        if trainer.global_step != self._step:
            self._step = trainer.global_step
            self._save_if_asked(trainer)

    def on_train_batch_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        """By now the loggers have the last step too."""
        self._exit_if_saved(trainer)

    def on_validation_batch_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        if not trainer.sanity_checking:
            self._save_if_asked(trainer)
            self._exit_if_saved(trainer)

    def _note(self, *_: Any) -> None:
        self._is_asked = True

    def _save_if_asked(self, trainer: lightning.Trainer) -> None:
        # The ranks get the signal at different times, or only one gets it.
        if not self._has_saved and any_rank(self._is_asked):
            self._save(trainer)
            self._has_saved = True

    def _exit_if_saved(self, trainer: lightning.Trainer) -> None:
        if self._has_saved:
            if trainer.is_global_zero:
                print(f"Stopped by SIGTERM, and saved step {trainer.global_step}. Continue with --resume.", flush=True)
            sys.exit(TERMINATED)


@contextmanager
def failing_on_sigterm(trainer: lightning.Trainer) -> Iterator[None]:
    """For the moments outside the training loop, and for the process that waits while spawned ranks train."""

    def stop(*_: Any) -> None:
        launcher: Any = trainer.strategy.launcher
        if launcher is not None:
            launcher.kill(signal.SIGTERM)
        if not any(hasattr(process, "is_alive") for process in getattr(launcher, "procs", [])):
            sys.exit(TERMINATED)

    previous = signal.getsignal(signal.SIGTERM)
    _handle_sigterm(stop)
    try:
        yield
    except SIGTERMException:
        sys.exit(TERMINATED)
    except ProcessExitedException as error:
        if error.exit_code not in (TERMINATED, -signal.SIGTERM):
            raise
        sys.exit(TERMINATED)
    finally:
        _handle_sigterm(previous or signal.SIG_DFL)


def outlive_sigterm(worker_id: int) -> None:
    """In a loader's worker. A scheduler signals every process of a job, and a dead worker would end the step."""
    if sys.platform != "linux":
        return

    def obey_the_parent_only(parent: int) -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    if (parent := multiprocessing.parent_process()) is not None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=obey_the_parent_only, args=(parent.pid,), daemon=True).start()


def _handle_sigterm(handler: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
