import pytest
import torch
from torch import nn

from lightning_ctc.correction.statistics import target_statistics


@pytest.mark.parametrize("batch_size", [1, 16])
def test_they_are_those_of_all_rows_even_from_sorted_batches_with_a_bad_row(batch_size):
    layer, rows = nn.BatchNorm1d(4).eval(), torch.randn(50, 4, 3) + torch.arange(50.0)[:, None, None]
    batches = torch.cat([rows, torch.full((1, 4, 3), torch.nan)]).split(batch_size)
    found = target_statistics({"norm": layer}, lambda: [layer(batch) for batch in batches])
    torch.testing.assert_close(found, {"norm.running_mean": rows.mean((0, 2)), "norm.running_var": rows.var((0, 2))})
    assert not layer.running_mean.any() and not layer._forward_pre_hooks


def test_a_later_layer_sees_what_the_earlier_one_will_give():
    net, rows = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(), nn.BatchNorm1d(4)).eval(), 5 + 3 * torch.randn(2000, 4)
    found = target_statistics({"0": net[0], "2": net[2]}, lambda: [net(batch) for batch in rows.split(50)])
    net.load_state_dict(found, strict=False)
    torch.testing.assert_close(torch.std_mean(net(rows), 0), (torch.ones(4), torch.zeros(4)), atol=0.05, rtol=0)
