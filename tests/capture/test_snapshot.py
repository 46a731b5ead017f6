"""A snapshot that is kept from step to step undoes what a new one would."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from lightning_ctc.capture.snapshot import MOST_SEARCHED, Snapshot


def model():
    net = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    net.long, net.numbers, net.seen = [[] for _ in range(MOST_SEARCHED + 1)], np.random.default_rng(0), set()
    net.table, net.meter = {"a": torch.zeros(1)}, SimpleNamespace(total=0, owner=object())
    net.first, net.second = [torch.zeros(1)], []
    return net


def test_it_catches_up_with_long_lists_sets_and_generators():
    net = model()
    snapshot = Snapshot(net)
    net.long.append(1), net.seen.add(1), net.numbers.random()
    assert snapshot.catch_up()
    draw = net.numbers.random()
    net.long.append(2), net.seen.add(2)
    snapshot.restore()
    assert net.long[-1] == 1 and net.seen == {1} and net.numbers.random() == draw


@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(net[1], "cache", []),
        lambda net: net[1].register_buffer("centre", torch.zeros(1)),
        lambda net: net.append(nn.Tanh()),
        lambda net: net.eval(),
        lambda net: net.long.pop(),
        lambda net: net.table.update(b=net.table.pop("a")),
        lambda net: net.second.append(net.first.pop()),
        lambda net: net.table["a"].add_(net[0].bias[0]),
        lambda net: setattr(net.meter, "owner", None),
    ],
)
def test_it_does_not_where_a_new_search_could_find_other_things(change):
    net = model()
    snapshot = Snapshot(net)
    change(net)
    assert not snapshot.catch_up()


def test_one_that_holds_an_activation_is_not_kept():
    net = model()
    assert Snapshot(net).can_be_kept
    net.last = net(torch.ones(1, 2))
    assert not Snapshot(net).can_be_kept
