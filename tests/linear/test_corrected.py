import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.utils.estimator_checks import check_estimator

from lightning_ctc import PriorCorrection, PriorMonitor
from lightning_ctc.linear import CTCClassifier, PriorCorrectedClassifier
from tests.helpers import blobs, without_verdicts

NAMES = np.array(["ash", "beech", "cedar"])


def table(counts, **options):
    x, y = blobs(counts, **{"spread": 2.0} | options)
    frame = pd.DataFrame(x.masked_fill(torch.rand_like(x) < 0.03, torch.nan).numpy(), columns=list("abcdef"))
    frame["f"] = pd.Categorical(np.where(frame["f"] > 0, "wet", "dry"))
    return frame.set_axis(frame.index[::-1] + 7), NAMES[y]


def test_a_boosted_model_on_a_frame_with_gaps_categories_and_named_classes():
    source, (x, y) = table([300] * 3), table([700, 200, 100], seed=1)
    boosted = HistGradientBoostingClassifier(max_iter=20, max_depth=3)
    model = PriorCorrectedClassifier(boosted, cv=3).fit(*source, X_target=x)
    assert model.diagnosis_.shift == "balance" and model.target_prior_ == pytest.approx([0.7, 0.2, 0.1], abs=0.08)
    assert model.score(x, y) > boosted.fit(*source).score(x, y) + 0.05
    monitored = PriorMonitor(boosted, table([300] * 3, seed=2)).check(x)
    assert monitored.target_prior.tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.08)


def test_under_a_shift_it_follows_the_bound_until_it_has_labels():
    (source, labels), (x, y) = blobs([300, 300], spread=1.2), blobs([400, 200], spread=1.2, shift=-1.4, seed=1)
    source, labels, x, y = source.numpy(), NAMES[labels], x.numpy(), NAMES[y]
    plain = LogisticRegression().fit(source, labels)
    with without_verdicts():
        model = PriorCorrectedClassifier(plain).fit(source, labels, X_target=x)
    assert model.diagnosis_.shift == "inputs" and (model.predict(x) != plain.predict(x)).mean() <= 0.03
    with pytest.raises(ValueError, match="'oak' is out of range"):
        model.add_labels({0: "oak"})
    assert model.add_labels({row: y[row] for row in model.rows_to_label()}).score(x, y) > plain.score(x, y) + 0.15


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks():
    check_estimator(PriorCorrectedClassifier(LogisticRegression()))


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor, lambda p: np.asarray(p[:, 1])])
def test_a_correction_from_probabilities_is_bayes_rule(convert):
    (held_out, labels), (x, _) = blobs([2000, 2000], spread=2.0), blobs([3200, 800], spread=2.0, seed=1)
    source, target = (convert((0.75 * rows[:, :2]).softmax(1)) for rows in (held_out, x))
    found = PriorCorrection.from_probabilities(source, labels.numpy(), target).adjust_probabilities(target)
    expected = convert((0.75 * x[:, :2] + torch.tensor([0.8, 0.2]).log()).softmax(1))
    assert type(found) is type(target) and found.shape == target.shape and abs(found - expected).mean() < 0.02
    with pytest.raises(ValueError, match="must be probabilities"):
        PriorCorrection.from_probabilities(held_out[:, :2], labels, target)


def test_the_linear_classifier_does_not_end_in_one_class_and_gives_probabilities():
    (source, labels), (x, y) = blobs([150, 150], spread=2.5), blobs([150, 150], spread=2.5, shift=1.2, seed=1)
    model = CTCClassifier().fit(source.numpy(), labels.numpy(), X_target=x.numpy())
    probabilities = model.predict_proba(x.numpy())
    assert not model.is_aligned_ and 0.15 < model.predict(x.numpy()).mean() < 0.85
    assert (probabilities.argmax(1) == model.predict(x.numpy())).all() and probabilities[range(300), y].mean() > 0.6
