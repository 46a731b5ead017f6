"""The default recipe's loss, against the separate losses that it joins."""

import math

import torch

from lightning_ctc import MCC, NeighborAgreement
from lightning_ctc.engine.rules import losses_for
from lightning_ctc.engine.view import View, raw_rows
from lightning_ctc.functional._clusters import cluster_head
from tests.helpers import domains


def test_it_is_mcc_and_both_agreements():
    (joined,), parts = losses_for("sharpen", 512), [MCC(temperature=2.3, memory=0.9), NeighborAgreement(balance=0.25)]
    first, second = domains(m=40, grad=True), domains(m=40, grad=True)
    for batches in (first, second):
        value, expected = joined(*batches, progress=0.5), sum(part(*batches, progress=0.5) for part in parts)
    weight, bias = cluster_head(first[1].features.detach(), first[1].logits.detach().softmax(1))
    taught = (second[1].features.detach() @ weight + bias).softmax(1)
    expected = expected + 0.3 * math.tanh(5 / 6) * torch.nn.functional.cross_entropy(second[1].logits, taught)
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, second[1].logits)[0] for x in (value, expected)))


def test_the_view_is_a_half_whitened_pca():
    rows = torch.randn(100, 5) * torch.tensor([5.0, 3, 2, 1, 0.5])
    centred = rows - rows.mean(0)
    _, spreads, axes = torch.linalg.svd(torch.nn.functional.normalize(centred), full_matrices=False)
    expected, found = torch.nn.functional.normalize(centred @ axes.T / spreads.sqrt()), View.of(rows)(rows)
    torch.testing.assert_close(found @ found.T, expected @ expected.T, atol=1e-4, rtol=0)


def test_pictures_are_averaged_down_and_token_ids_have_no_view():
    assert raw_rows(torch.ones(2, 3, 224, 224, dtype=torch.uint8)).shape == (2, 3 * 36 * 36)
    assert raw_rows(torch.ones(2, 90_000)).shape == (2, 4096) and raw_rows(torch.ones(2, 9, dtype=torch.long)) is None
