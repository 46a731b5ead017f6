"""Twenty labels settle a correction that is a gamble without them."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from scipy.optimize import minimize
from scipy.special import log_softmax
from torch.utils.data import DataLoader, TensorDataset

from lightning_ctc import DomainAdaptation, PriorCorrection, adapt_model
from lightning_ctc.functional._few_labels import likeliest_move
from tests.helpers import Adam, accuracy, assert_same_weights, blobs, fit, loader, without_verdicts

SOURCE = blobs([300, 300], spread=1.2)
X, Y = blobs([400, 200], spread=1.2, shift=-1.4, seed=1)
PRIOR = torch.tensor([2 / 3, 1 / 3])


def train(*hooks, target=None, steps=60, **options):
    model, adapt = Adam(outputs=2), DomainAdaptation(target or loader(X, batch_size=50, shuffle=True))
    trainer = fit(model, adapt, *hooks, source=loader(*SOURCE, batch_size=60), max_epochs=-(-steps // 10), **options)
    return model, adapt, trainer


@pytest.fixture(scope="module")
def fitted():
    model, adapt, _ = train()
    return model.state_dict(), adapt.state_dict()


@pytest.fixture
def run(fitted):
    model, adapt = Adam(outputs=2), DomainAdaptation()
    model.load_state_dict(fitted[0])
    adapt.load_state_dict(copy.deepcopy(fitted[1]))
    return model, adapt


def answers(asker, count=20):
    return {row: Y[row] for row in asker.rows_to_label(count)}


def test_they_improve_the_model_its_calibration_and_the_interval():
    model, adapt, _ = train()
    before, loss, width = accuracy(model, X, Y), F.cross_entropy(model(X), Y), adapt.target_prior_interval.diff().mean()
    assert "20 rows would settle" in adapt.diagnosis.done
    adapt.add_labels(answers(adapt))
    assert before < 0.75 and accuracy(model, X, Y) > 0.87 and F.cross_entropy(model(X), Y) < loss / 2
    lower, upper = adapt.target_prior_interval.T
    assert (lower < PRIOR).all() and (upper > PRIOR).all() and (upper - lower).mean() < min(0.4, width / 2)
    assert "by 20 labelled rows" in adapt.diagnosis.done and "would settle" not in adapt.diagnosis.done
    assert adapt.adjust_logits(torch.zeros(1, 2)).abs().max() == 0


def test_they_overrule_a_change_of_balance_whose_estimate_was_uncertain():
    """The model tells only the last class from the others. Its few target rows happen to lean toward the second."""

    def logits(labels, lean):
        noise = 0.3 * torch.randn(len(labels), 3) + torch.tensor([0, lean, 0])
        return noise + F.one_hot(labels, 3) * torch.tensor([0.1, 0.1, 12]) - torch.tensor([0, 0, 6])

    source, truth = torch.arange(600) % 3, torch.tensor([0] * 40 + [1] * 5 + [2] * 15)
    rows = logits(truth, 0.25)
    with pytest.warns(UserWarning, match="unreliable"):
        unsure = PriorCorrection.from_logits(logits(source, 0), source, rows)
    settled = unsure.with_labels({row: truth[row] for row in unsure.rows_to_label(20)})
    before, after = ((own.adjust_logits(rows).argmax(1) == truth).float().mean() for own in (unsure, settled))
    assert before < 0.45 and after > 0.75


def test_the_move_is_scipys_mode():
    logits, labels, direction = torch.randn(15, 4), torch.randint(4, (15,)), torch.randn(4)

    def parts(values):
        return np.exp(values[0]), 0.7 * values[2:] + values[1] * direction.numpy()

    def objective(values):
        factor, offsets = parts(values)
        return values @ values / 2 - log_softmax(factor * (logits.numpy() + offsets), 1)[range(15), labels].sum()

    factor, offsets = likeliest_move(logits, labels, 0.7, direction)
    expected = parts(minimize(objective, np.zeros(6)).x)
    assert factor == pytest.approx(expected[0], abs=1e-3) and offsets.numpy() == pytest.approx(expected[1], abs=1e-3)


def test_labels_in_two_calls_equal_one_and_no_row_is_asked_for_twice(run):
    (model, adapt), (other, again) = run, copy.deepcopy(run)
    first = answers(adapt, 8)
    adapt.add_labels(first, model=model)
    second = answers(adapt, 12)
    adapt.add_labels(second, model=model)
    again.add_labels(second | first, model=other)
    assert len(first | second) == 20
    assert_same_weights(model, other)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({5: 0, 600: 0}, "Row 600 is out of range"),
        ({5: 0, -1: 0}, "Row -1 is out of range"),
        ({5: 0, 6: 2}, "label 2 is out of range"),
        ({5: 0, 6: "cat"}, "label 'cat' is out of range"),
        ({5: 0, 0: 1}, "Row 0 is labelled both 0 and 1"),
        ({5: 0, torch.tensor(5): 1}, "Row 5 is labelled both"),
    ],
)
def test_bad_labels_are_named_and_change_nothing(run, labels, message):
    model, adapt = run
    adapt.add_labels({0: 0}, model=model)
    earlier, rows = copy.deepcopy(model), adapt.rows_to_label()
    with pytest.raises(ValueError, match=message):
        adapt.add_labels(labels, model=model)
    assert_same_weights(model, earlier, atol=0)
    assert adapt.rows_to_label() == rows


def test_a_checkpoint_saved_afterwards_holds_them_and_still_resumes_exactly():
    model, adapt, trainer = train(steps=30)
    adapt.add_labels(answers(adapt))
    trainer.save_checkpoint("labelled.ckpt")
    torch.testing.assert_close(torch.load("labelled.ckpt", weights_only=True)["state_dict"], model.state_dict())
    assert_same_weights(train(ckpt_path="labelled.ckpt")[0], train()[0], atol=0)
    assert pickle.loads(pickle.dumps(adapt)).rows_to_label() == adapt.rows_to_label()


def test_an_earlier_checkpoints_weights_need_that_checkpoints_state():
    model, adapt, _ = train(ModelCheckpoint(".", "{step}", save_top_k=-1), enable_checkpointing=True)
    checkpoint = torch.load("step=20.ckpt", weights_only=True)
    model.load_state_dict(checkpoint["state_dict"])
    with pytest.raises(RuntimeError, match="not those that this callback's correction was fitted to"):
        adapt.add_labels(answers(adapt))
    adapt.load_state_dict(checkpoint["callbacks"]["DomainAdaptation"])
    adapt.add_labels(answers(adapt))
    assert accuracy(model, X, Y) > 0.85


def test_rows_that_a_collate_function_reorders_are_not_offered():
    def by_size(rows):
        return torch.utils.data.default_collate(sorted(rows, key=lambda row: row[0].sum()))

    adapt = train(target=DataLoader(TensorDataset(X), 50, collate_fn=by_size), steps=3)[1]
    with pytest.raises(RuntimeError, match="keep their order"):
        adapt.rows_to_label()


def test_a_trained_model_and_a_prior_correction_take_them_too():
    plain, source, target = Adam(outputs=2), loader(*SOURCE, batch_size=60), loader(X, batch_size=50, shuffle=True)
    fit(plain, source=source, max_steps=60)
    with without_verdicts():
        result = adapt_model(plain, target, source=source, progress_bar=False)
        unsure = PriorCorrection.from_model(plain, source, target)
    result.add_labels(answers(result))
    settled, folded = unsure.with_labels(answers(unsure)), copy.deepcopy(plain)
    settled.fold_into(folded.head)
    torch.testing.assert_close(folded(X), settled.adjust_logits(plain(X)))
    assert (unsure.adjust_logits(plain(X)).argmax(1) != plain(X).argmax(1)).float().mean() <= 0.03
    assert min(accuracy(result.model, X, Y), accuracy(folded, X, Y)) > accuracy(plain, X, Y) + 0.15
    assert (result.target_prior - PRIOR).abs().max() < 0.15
