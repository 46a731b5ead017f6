"""The default recipe's loss, against the separate losses that it joins."""

import math

import pytest
import torch

from lightning_ctc import MCC, NeighborAgreement
from lightning_ctc.engine.rules import losses_for
from lightning_ctc.engine.view import View, raw_rows
from lightning_ctc.functional._clusters import cluster_head
from lightning_ctc.functional._predictions import class_confusion, class_masses, nearest_votes
from lightning_ctc.functional._sharpening import agreement_term, confusion_term, cross_entropy_term, weighted_sum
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


@pytest.mark.parametrize("masked", [False, True])
def test_the_written_gradients_are_autograds(masked):
    logits = 3 * torch.randn(20, 4, dtype=torch.float64)
    if masked:
        logits[:, 0] = logits[:5, 1] = -math.inf
    votes, taught = torch.randn(2, 20, 4, dtype=torch.float64).softmax(2)
    earlier = class_masses(logits.flip(0)[:10] / 2, 2.3)
    shares, (confusion, masses) = logits.softmax(1), confusion_term(logits, 2.3, earlier, 0.9)
    terms = [confusion, agreement_term(shares, votes), cross_entropy_term(shares, logits.log_softmax(1), taught)]

    batch = class_masses(logits.requires_grad_(), 2.3)
    expected = [
        class_confusion(batch + 0.9 * (earlier - batch.detach())),
        1 - (logits.softmax(1) * votes).sum(1).mean(),
        -(taught * logits.log_softmax(1).clamp_min(-1e4)).sum(1).mean(),
    ]
    torch.testing.assert_close(masses, 0.1 * batch + 0.9 * earlier)
    torch.testing.assert_close([term.value for term in terms], expected)
    weights = 0.5, 2.0, 0.3
    totals = weighted_sum(logits, list(zip(weights, terms, strict=True))), sum(map(torch.mul, expected, weights))
    torch.testing.assert_close(*((total, torch.autograd.grad(7 * total, logits)) for total in totals))


def test_the_nearest_keys_vote():
    queries, keys, votes = torch.randn(9, 4), torch.randn(30, 4), torch.rand(30, 3)
    expected = votes[(queries @ keys.T).argsort(1)[:, -5:]].mean(1)
    torch.testing.assert_close(nearest_votes(queries, keys, votes, 5), expected)


def test_the_view_is_a_half_whitened_pca():
    rows = torch.randn(100, 5) * torch.tensor([5.0, 3, 2, 1, 0.5])
    centred = rows - rows.mean(0)
    _, spreads, axes = torch.linalg.svd(torch.nn.functional.normalize(centred), full_matrices=False)
    expected, found = torch.nn.functional.normalize(centred @ axes.T / spreads.sqrt()), View.of(rows)(rows)
    torch.testing.assert_close(found @ found.T, expected @ expected.T, atol=1e-4, rtol=0)


def test_pictures_are_averaged_down_and_token_ids_have_no_view():
    assert raw_rows(torch.ones(2, 3, 224, 224, dtype=torch.uint8)).shape == (2, 3 * 36 * 36)
    assert raw_rows(torch.ones(2, 90_000)).shape == (2, 4096) and raw_rows(torch.ones(2, 9, dtype=torch.long)) is None
