"""Carries a callback's state from a spawned rank back to the process that called ``fit``."""

import os
import shutil
import tempfile
import uuid
import weakref
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import torch


class SpawnedState:
    """A private folder, named before the ranks start. Lightning itself returns only the model's weights."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.gettempdir(), f"lightning-ctc-{uuid.uuid4().hex}")
        self._owner = os.getpid()
        weakref.finalize(self, _remove, self._folder, self._owner)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Only the copy that travels to a spawned rank shares this folder."""
        return (SpawnedState, ()) if get_spawning_popen() is None else super().__reduce_ex__(protocol)

    def send(self, trainer: Any, state: dict[str, Any]) -> None:
        is_spawned = type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher"
        if state and is_spawned and trainer.local_rank == 0 and os.getpid() != self._owner:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            torch.save(state, self._folder / "state.pt")

    def receive(self) -> dict[str, Any] | None:
        if os.getpid() != self._owner or not (self._folder / "state.pt").exists():
            return None
        state = torch.load(self._folder / "state.pt", weights_only=True)
        shutil.rmtree(self._folder)
        return state


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
