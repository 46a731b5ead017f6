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
from lightning_ctc.losses.sharpening import Sharpening
from tests.helpers import domains


def sharpening(**options):
    usual = {"confusion_delay": 0.0, "neighbor_delay": 0.25, "balance": 0.25, "searched": 512, "view_width": 0}
    return Sharpening(**usual | options)


def test_it_is_mcc_and_both_agreements():
    joined, parts = sharpening(), [MCC(temperature=2.3, memory=0.9), NeighborAgreement(balance=0.25)]
    first, second = domains(m=40, grad=True), domains(m=40, grad=True)
    for batches in (first, second):
        value, expected = joined(*batches, progress=0.5), sum(part(*batches, progress=0.5) for part in parts)
    weight, bias = cluster_head(first[1].features.detach(), first[1].logits.detach().softmax(1))
    taught = (second[1].features.detach() @ weight + bias).softmax(1)
    expected = expected + 0.3 * math.tanh(5 / 6) * torch.nn.functional.cross_entropy(second[1].logits, taught)
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, second[1].logits)[0] for x in (value, expected)))


def test_agreements_on_a_quarter_of_the_steps_pull_four_times_as_hard_and_stay_in_the_log():
    sparse, always, confusion = sharpening(agreeing_share=0.25), sharpening(), MCC(temperature=2.3, memory=0.9)
    for step in range(14):
        batches, earlier = domains(m=40, grad=True), sparse.terms
        value, expected = sparse(*batches, progress=0.5), confusion(*batches, progress=0.5)
        if step % 4 == 0:
            # It is given only these batches, so it remembers the same rows.
            expected = expected + 4 * (always(*batches, progress=0.5) - always.terms["mcc"])
        torch.testing.assert_close(value, expected)
        assert step < 5 or (sparse.terms["neighbors"] == earlier["neighbors"]) == (step % 4 > 0)


@pytest.mark.parametrize("batches", [2, 3, 4, 5, 8])
def test_each_batch_of_a_target_that_repeats_in_order_gets_its_turn(batches):
    (loss,), batch, turns = losses_for("sharpen", 512), domains(m=8), torch.zeros(batches)
    for step in range(100 * batches):
        turns[step % batches] += loss.agrees_next
        loss(*batch, progress=0.0)
    assert ((turns / 100 - loss.agreeing_share).abs() < 0.05).all()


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
