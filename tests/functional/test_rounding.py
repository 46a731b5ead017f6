"""TF32 keeps ten bits of each factor of a matrix product, so wide features with large means must be centred first."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_ctc import Domain
from tests.helpers import LOSSES

aten = torch.ops.aten


class TF32(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (aten.mm, aten.addmm, aten.addmm_) and args[-1].dtype == torch.float32:
            args = (*args[:-2], *((x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32) for x in args[-2:]))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["mmd", "cic", "cic_paper", "ctc", "neighbors", "clusters"])
def test_a_losss_value_survives_it(name):
    labels = torch.arange(96) % 3
    centres, values = 0.3 * torch.randn(3, 256), []
    source, target = (50 + centres[labels] + shift + torch.randn(96, 256) for shift in (0, 0.5))
    logits = 2 * torch.eye(3)[labels] + torch.randn(96, 3)
    for mode in (torch.no_grad(), TF32()):
        loss = LOSSES[name](num_features=256, num_classes=3)
        with mode:
            values.append([loss(Domain(source, logits, labels), Domain(target, logits)).item() for _ in range(2)][1])
    assert values[1] == pytest.approx(values[0], rel=0.02)
