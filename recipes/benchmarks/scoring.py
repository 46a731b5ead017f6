"""Scores a trained classifier on the target: as it is, after twenty labels, and as `compare` judges it."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from suite import Scores, Trial
from torch import Tensor

from lightning_ctc import DomainAdaptation, compare

LABELS, COMPARED_LABELS = 20, 50


def score(trial: Trial, predict: Callable[[], Tensor], truth: Tensor, adapt: DomainAdaptation | None) -> Scores:
    """``predict`` gives the target's logits. The labels change the model, which is then scored on its other rows."""
    logits = predict()
    scores = trial.with_gain(_scores(logits, truth, adapt))
    if adapt is None:
        return scores | {"predicted": logits.argmax(1).tolist()}
    before, found = torch.tensor(trial.scores_of("none")["predicted"]), adapt.diagnosis
    if adapt.target_prior is not None:
        asked = adapt.rows_to_label(LABELS)
        adapt.add_labels({row: truth[row] for row in asked})
        others = sorted(set(range(len(truth))) - set(asked))
        after = _scores(predict(), truth, adapt, others)
        after = {"gain": after["accuracy"] - accuracy(before[others], truth[others])} | after
        scores |= {f"{name}, {LABELS} labels": value for name, value in after.items()}
    action = found and (found.shift if found.shift == "balance" else found.action)
    return scores | _verdict(before, logits, truth) | {"action": action}


def accuracy(predicted: Tensor, truth: Tensor) -> float:
    return 100 * int((predicted == truth).sum()) / len(truth)


def _scores(logits: Tensor, truth: Tensor, adapt: DomainAdaptation | None, rows: Sequence[int] = ()) -> Scores:
    classes = logits.shape[1]
    shares = truth.bincount(minlength=classes) / len(truth)
    logits, truth = (logits[rows], truth[rows]) if rows else (logits, truth)
    predicted = logits.argmax(1)
    recalls = [accuracy(predicted[truth == label], truth[truth == label]) for label in truth.unique()]
    scores = {
        "accuracy": accuracy(predicted, truth),
        "recall": sum(recalls) / len(recalls),
        "Brier": (logits.softmax(1) - F.one_hot(truth, classes)).square().sum(1).mean(),
    }
    if adapt is not None and adapt.target_prior is not None:
        lower, upper = adapt.target_prior_interval.T
        scores["prior L1"] = (adapt.target_prior - shares).abs().sum()
        scores |= {"covered": ((lower <= shares) & (shares <= upper)).float().mean(), "width": (upper - lower).mean()}
    return {name: float(value) for name, value in scores.items()}


def _verdict(before: Tensor, logits: Tensor, truth: Tensor) -> Scores:
    """A verdict is wrong when accuracy moved the other way by more than a point."""
    gain = (int((logits.argmax(1) == truth).sum()) - int((before == truth).sum())) / len(truth)
    found = compare(F.one_hot(before, logits.shape[1]).float(), logits)
    found = found.with_labels({row: truth[row] for row in found.rows_to_label(COMPARED_LABELS)})
    sign, (lower, upper) = {"better": 1, "worse": -1, "unsure": 0}[found.verdict], found.gain_interval
    scores = {"speaks": sign != 0, "wrong": sign * gain < -0.01, "covered": lower <= gain <= upper}
    return {f"compare: {name}": float(value) for name, value in (scores | {"width": upper - lower}).items()}
