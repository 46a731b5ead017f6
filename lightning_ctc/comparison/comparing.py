"""``compare``: from two models, or their logits, to a ``Comparison``."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_ctc._checks import check_choice
from lightning_ctc.comparison.reading import read_logits
from lightning_ctc.comparison.result import Comparison, Disagreement
from lightning_ctc.comparison.scores import NAMES, Scores
from lightning_ctc.functional._labels import as_class_logits

#: Not 0, with which the user may have shuffled the same rows.
_ORDER_SEED = 0x5EED_C7C


def compare(
    before: Any,
    after: Any,
    target: Any = None,
    *,
    forward: Callable[[nn.Module, Any], Any] | None = None,
    metric: str = "accuracy",
) -> Comparison:
    """Whether ``after`` is better than ``before`` on the target, and which rows to label to find out.

    Args:
        before: A classifier with one class a row, or its logits: ``(rows, classes)``, or one a row for two classes.
            A scikit-learn model will do too, and then ``target`` is its rows, and a label its place in ``classes_``.
        after: The same for the other model, which has the same classes in the same order.
        target: For models, a DataLoader or a dataset. It is read once, in the dataset's order, and its labels are not
            used. Only a ``SubsetRandomSampler``, or a list as the sampler, narrows it. The models run in eval mode,
            each on its own device, and are left as they were.
        forward: ``forward(model, batch)`` gives logits. By default the model is called on a tuple's first entry, or
            on a dict's tensors other than the labels.
        metric: ``"accuracy"``, ``"recall"`` (the mean over the classes), ``"auroc"``, ``"brier"``, or ``"error"`` for a
            regression's mean absolute error. It decides which rows are proposed.

    Example:
        >>> before, after = torch.tensor([1.0, -1.0, -1.0, -1.0]), torch.tensor([1.0, 1.0, 1.0, -1.0])
        >>> found = compare(before, after)
        >>> found.verdict, sorted(found.rows_to_label(50))
        ('unsure', [1, 2])
        >>> checked = found.with_labels({1: 1, 2: 1})
        >>> checked.verdict, checked.gain
        ('better', 0.5)
    """
    check_choice("metric", metric, ("accuracy", *NAMES))
    given: list[Any] = [before, after]
    rows = None
    if isinstance(before, nn.Module) and isinstance(after, nn.Module):
        _check_class_names(before, after)
        given, rows = read_logits([before, after], target, forward)
    elif all(hasattr(one, "predict") and not isinstance(one, nn.Module) for one in given):
        given = _estimator_outputs(before, after, target, metric)
    elif not all(isinstance(one, Tensor | np.ndarray) for one in given):
        raise TypeError(
            f"`before` and `after` must be two `nn.Module`s, two scikit-learn models or two tensors of logits, but"
            f" got {type(before).__name__} and {type(after).__name__}."
        )
    elif target is not None or forward is not None:
        raise ValueError("`target` and `forward` are for two models. With two tensors of logits, leave them out.")
    first, second = _as_logits(given[0], "before", metric), _as_logits(given[1], "after", metric)
    if first.shape[1] != second.shape[1]:
        raise ValueError(
            f"`before` has {first.shape[1]} classes and `after` has {second.shape[1]}. Compare two models that have the"
            " same classes in the same order."
        )
    if len(first) != len(second):
        raise ValueError(
            f"`before` has {len(first)} rows and `after` has {len(second)}. Pass logits of the same rows, in one order."
        )
    rows = rows or range(len(first))
    if metric != "accuracy":
        return _by_score(metric, first.double(), second.double(), rows)
    # All rows are shuffled, so a row that rounding tips over on another device leaves the others' order as it is.
    order = torch.from_numpy(np.random.default_rng(_ORDER_SEED).permutation(len(first)))
    choices = torch.stack([first.argmax(1), second.argmax(1)], 1)
    differing = order[(choices[:, 0] != choices[:, 1])[order]]
    disputed = {rows[at]: (a, b) for at, (a, b) in zip(differing.tolist(), choices[differing].tolist(), strict=True)}
    return Comparison(Disagreement(rows, first.shape[1], disputed, len(disputed) / len(rows)))


def _by_score(metric: str, first: Tensor, second: Tensor, rows: Sequence[int]) -> Comparison:
    is_error = metric == "error"
    scores = Scores(metric, *((x if is_error else x.softmax(1)).numpy() for x in (first, second)))
    stakes = scores.stakes()
    # Sorting by these keys draws rows in proportion to their stakes.
    keys = np.random.default_rng(_ORDER_SEED).exponential(size=len(stakes)) / stakes.clip(1e-300)
    proposed = {rows[at]: (at, at) for at in keys.argsort().tolist() if stakes[at] > 0}
    differs = (first != second).any(1) if is_error else first.argmax(1) != second.argmax(1)
    return Comparison(Disagreement(rows, first.shape[1], proposed, float(differs.double().mean()), scores))


def _estimator_outputs(before: Any, after: Any, target: Any, metric: str) -> list[np.ndarray]:
    if target is None:
        raise ValueError("Two scikit-learn models need the target's rows, as `target`.")
    if metric == "error":
        return [np.asarray(model.predict(target), dtype=float) for model in (before, after)]
    if not all(hasattr(model, "predict_proba") for model in (before, after)):
        raise TypeError('Both classifiers need `predict_proba`. For two regressors, pass metric="error".')
    if list(before.classes_) != list(after.classes_):
        raise ValueError(
            f"`before` has the classes {before.classes_} and `after` has {after.classes_}. They must be the same."
        )
    return [np.asarray(model.predict_proba(target), dtype=float) for model in (before, after)]


def _check_class_names(*models: nn.Module) -> None:
    """Hugging Face models name their classes, by default as LABEL_0 and so on."""
    first, second = (getattr(getattr(model, "config", None), "id2label", None) for model in models)
    if first and second and first != second and "LABEL_0" not in (first.get(0), second.get(0)):
        raise ValueError(
            f"`before` has the classes {first} and `after` has {second}. Compare two models that have the same classes"
            " in the same order."
        )


def _as_logits(given: Tensor | np.ndarray, name: str, metric: str) -> Tensor:
    values = torch.tensor(given.copy()) if isinstance(given, np.ndarray) else given.detach().cpu()
    if not values.is_floating_point():
        raise ValueError(f"`{name}` must give logits, but gave {values.dtype}. Pass the values before the argmax.")
    if values.ndim not in (1, 2) or not values.numel():
        raise ValueError(
            f"`{name}` must give logits of shape (rows, classes), with a row or more, but gave {tuple(values.shape)}."
            " Per-token and per-pixel logits are not compared, as one sample's positions are not independent rows."
        )
    logits = values if values.dtype == torch.float64 else values.float()
    logits = logits.reshape(len(logits), -1) if metric == "error" else as_class_logits(logits)
    if not (is_finite := logits.isfinite().all(1)).all():
        raise ValueError(
            f"`{name}` gave logits that are not finite in {int((~is_finite).sum())} of {len(logits)} rows, first at"
            f" position {int(is_finite.int().argmin())}. Look for NaN in those inputs and in the model's weights."
        )
    if metric != "error" and logits.min() >= 0 and logits.max() <= 1:
        if values[0].numel() == 1:
            warnings.warn(
                f"`{name}` gave one number a row, all between 0 and 1. As logits, they never choose class 0. If they"
                " are probabilities, pass the values before the sigmoid.",
                stacklevel=3,
            )
        elif (logits.sum(1) - 1).abs().max() < 0.01:
            return logits.clamp_min(1e-30).log()  # The model ends in a softmax.
    return logits
