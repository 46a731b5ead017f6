"""Running code without changing the user's random numbers or train/eval mode."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn


def derive_seed(*parts: int) -> int:
    """A 32-bit seed that depends on every part."""
    return int(np.random.SeedSequence([part % 2**64 for part in parts]).generate_state(1)[0])


def _restore_numpy(state: Any) -> None:
    key = state["state"].get("key") if state["bit_generator"] == "MT19937" else None
    if isinstance(key, np.ndarray):
        # numpy reads the key one number at a time, which is ten times as fast from a list.
        state["state"]["key"] = key.tolist()
    np.random.set_state(state)


class RandomState:
    """The global generators of Python, numpy, torch and one accelerator, as they are now."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
        self._device = device if device is not None and device.type != "cpu" else None
        if self._device is not None:
            self._on_device = torch.get_device_module(self._device).get_rng_state(self._device)

    def restore(self) -> None:
        random.setstate(self._states[0])
        _restore_numpy(self._states[1])
        torch.set_rng_state(self._states[2])
        if self._device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)


def reseed(seed: int, *, torch_only: bool = False, device: torch.device | None = None) -> None:
    """The host's global generators, and that device's."""
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        module = torch.get_device_module(device)
        # It seeds the current device, which need not be this one.
        with module.device(device) if hasattr(module, "device") else nullcontext():
            module.manual_seed(seed)
    if not torch_only:
        random.seed(seed)
        np.random.seed(seed)


@contextmanager
def seeded(seed: int, *, torch_only: bool = False) -> Iterator[None]:
    """Seed the host's global generators, and afterwards put them back as they were."""
    state = torch.get_rng_state() if torch_only else RandomState()
    reseed(seed, torch_only=torch_only)
    try:
        yield
    finally:
        if isinstance(state, RandomState):
            state.restore()
        else:
            torch.set_rng_state(state)


@contextmanager
def in_eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Only these modules, not their children; afterwards each has the mode that it had."""
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    with in_eval_mode(model.modules()), torch.no_grad():
        yield
