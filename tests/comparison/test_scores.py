"""Scores other than accuracy, against scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression

from lightning_ctc import compare


def problem(metric, classes, rows=300):
    generator = torch.Generator().manual_seed(classes)
    if metric == "error":
        y = torch.randn(rows, generator=generator).double()
        return y + torch.randn(rows, generator=generator), y + 0.3 * torch.randn(rows, generator=generator), y
    y = (torch.rand(rows, generator=generator).square() * classes).long()
    noise = torch.randn(2, rows, classes, generator=generator)
    return 0.3 * torch.eye(classes)[y] + noise[0], 3 * torch.eye(classes)[y] + noise[1], y


def score(metric, outputs, y):
    if metric == "error":
        return -metrics.mean_absolute_error(y, outputs)
    p = outputs.double().softmax(1).numpy()
    return {
        "recall": lambda: metrics.balanced_accuracy_score(y, p.argmax(1)),
        "auroc": lambda: metrics.roc_auc_score(y, p[:, 1] if p.shape[1] == 2 else p, multi_class="ovr"),
        "brier": lambda: -np.square(p - np.eye(p.shape[1])[y]).sum(1).mean(),
    }[metric]()


@pytest.mark.parametrize(
    ("metric", "classes"), [("error", 1), *((m, k) for m in ("recall", "auroc", "brier") for k in (2, 4))]
)
def test_it_is_exact_with_every_label_decides_with_many_and_covers_with_few(metric, classes):
    before, after, y = problem(metric, classes)
    truth, found = score(metric, after, y) - score(metric, before, y), compare(before, after, metric=metric)
    assert found.verdict == "unsure" and found.gain is None
    exact = found.with_labels(dict(enumerate(y)))
    assert exact.gain == pytest.approx(truth) and exact.gain_interval == pytest.approx((truth, truth))
    assert found.with_labels({row: y[row] for row in found.rows_to_label(100)}).verdict == "better"
    covered = 0
    for seed in range(40):
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
        found = compare(before[order], after[order], metric=metric)
        lower, upper = found.with_labels({row: y[order[row]] for row in found.rows_to_label(8)}).gain_interval
        covered += lower <= truth <= upper
    assert covered >= 37


def test_scikit_learn_models():
    x = np.random.default_rng(0).normal(size=(200, 2))
    y = x[:, 0] > 0
    for kind, metric, labels in ((LogisticRegression, "accuracy", y), (LinearRegression, "error", x[:, 0])):
        found = compare(kind().fit(x * [0, 1], labels), kind().fit(x, labels), x, metric=metric)
        assert found.with_labels({row: labels[row] for row in found.rows_to_label(20)}).verdict == "better"
    with pytest.raises(ValueError, match="must be 1 finite number"):
        found.with_labels({0: float("nan")})
