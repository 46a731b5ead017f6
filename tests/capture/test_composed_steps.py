"""Steps that are put together at random, against the same function applied by hand."""

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.capture.steps import XT, Stepping, X, Y, assert_close, seen

PREPROCESSING = [
    lambda x: x / 255,
    lambda x: x.mul_(0.5),
    lambda x: (x - x.mean(0)) / x.std(0),
    lambda x: x.double().clamp(-1, 1).float(),
    lambda x: x.view(-1, 2, 3).transpose(1, 2).flatten(1),
    lambda x: torch.tensor(x.tolist()).flip(1),
]
COMBINING = [
    lambda a, b: a,
    lambda a, b: b - 2 * a,
    lambda a, b: torch.cat([b[:, :2], a[:, 2:]], 1),
    lambda a, b: a * (b > 0),
]
ORDERS = [
    lambda x: torch.arange(len(x)),
    lambda x: x[:, 0].argsort(stable=True),
    lambda x: torch.arange(len(x)).flip(0),
]
LAYERS = [
    lambda m, h: m.layer(h),
    lambda m, h: m.block(h) + h,
    lambda m, h: F.gelu(h),
    lambda m, h: F.linear(h, m.layer.weight.T),
    lambda m, h: F.layer_norm(h, (6,)),
    lambda m, h: m.layer(h).detach() + h,
]
HEADS = [
    lambda m, h: m.head(h),
    lambda m, h: m.head.forward(h) / 0.1,
    lambda m, h: F.linear(F.normalize(h), m.head.weight),
    lambda m, h: m.head(h) + m.head(h.flip(1)),
]


@given(
    preprocessing=st.lists(st.sampled_from(PREPROCESSING), max_size=3),
    combine=st.sampled_from(COMBINING),
    order_of=st.sampled_from(ORDERS),
    layers=st.lists(st.sampled_from(LAYERS), max_size=4),
    head=st.sampled_from(HEADS),
    names=st.permutations(["a", "b", "site", "label"]),
    is_dict=st.booleans(),
    policy=st.sampled_from(["source", "target"]),
)
def test_the_targets_logits_equal_the_same_function_by_hand(
    preprocessing, combine, order_of, layers, head, names, is_dict, policy
):
    def logits_and_order(m, a, b):
        for change in preprocessing:
            a = change(a)
        rows = combine(a, b)
        order = order_of(rows)
        rows = rows[order]
        for layer in layers:
            rows = layer(m, rows)
        return head(m, rows), order

    def step(m, batch):
        named = batch if is_dict else dict(zip(names, batch, strict=True))
        logits, order = logits_and_order(m, named["a"], named["b"])
        return F.cross_entropy(logits, named["label"][order])

    def laid_out(values):
        return {name: values[name] for name in names if name in values} if is_dict else [values[name] for name in names]

    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.ReLU())
    model = Stepping(step, layer=nn.Linear(6, 6), block=block, head=nn.Linear(6, 3))
    source = {"a": X, "b": X.cos(), "site": torch.arange(12) % 2, "label": Y}
    target = {"a": XT, "b": XT.sin()} | ({} if is_dict else dict.fromkeys(("site", "label"), torch.full((10,), -1)))
    for own, other in seen(model, laid_out(source), laid_out(target), steps=2, batch_norm=policy):
        assert_close(other.logits, logits_and_order(model, XT.clone(), XT.sin())[0])
        assert torch.equal(own.labels, Y[logits_and_order(model, X.clone(), X.cos())[1]])
