import pytest
import torch

from lightning_ctc.callbacks.support import check_cuda_graphs
from tests.helpers import Model


@pytest.mark.parametrize("in_place", [False, True])
def test_a_frozen_module_under_cuda_graphs_is_refused_by_name(in_place):
    def compiled(mode, trains):
        model = Model()
        model.backbone.requires_grad_(trains)
        if in_place:
            model.backbone.compile(mode=mode)
        else:
            model.backbone = torch.compile(model.backbone, mode=mode)
        return model

    gpu = torch.device("cuda")
    check_cuda_graphs(compiled("reduce-overhead", True), gpu)
    check_cuda_graphs(compiled("default", False), gpu)
    with pytest.raises(RuntimeError, match=r"'backbone' is compiled with CUDA graphs"):
        check_cuda_graphs(compiled("reduce-overhead", False), gpu)
