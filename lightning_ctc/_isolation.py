"""Running code without a trace in the user's random numbers or train/eval mode."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn


def derive_seed(*parts: int) -> int:
    """A 32-bit seed that depends on every part."""
    return int(np.random.SeedSequence([part % 2**64 for part in parts]).generate_state(1)[0])


@contextmanager
def seeded(seed: int, *, torch_only: bool = False) -> Iterator[None]:
    """Seed the host's global generators, and afterwards put them back as they were."""
    state = torch.get_rng_state()
    others = None if torch_only else (random.getstate(), np.random.get_state())
    torch.default_generator.manual_seed(seed)
    if others is not None:
        random.seed(seed)
        np.random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(state)
        if others is not None:
            random.setstate(others[0])
            np.random.set_state(others[1])


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients; afterwards each submodule has the mode that it had."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
