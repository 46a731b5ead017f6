"""Any scikit-learn classifier, corrected for the target's class balance."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.model_selection import StratifiedKFold, check_cv
from sklearn.utils import _safe_indexing, get_tags, indexable
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d
from torch import Tensor

from lightning_ctc.capture.outputs import Outputs
from lightning_ctc.correction.prior import LEAST_PROBABILITY, PriorCorrection, fit_prior_correction
from lightning_ctc.functional._label_shift import fit_calibration
from lightning_ctc.functional._tensors import every_nth

#: The diagnosis reads at most this many of a table's columns.
MOST_COLUMNS = 256


class PriorCorrectedClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """Fits a classifier, calibrates it on rows that it has not seen, and moves it to the target's class balance.

    Where the inputs differ as well, the correction changes the class of at most 3% of the target's rows, until
    :meth:`add_labels` settles it. The rows go to the classifier as they are, so it decides which kinds are allowed.

    Args:
        estimator: Any classifier with ``predict_proba``, or a Pipeline that ends in one.
        cv: The number of stratified folds that give the unseen rows, or a splitter.

    Attributes:
        estimator_: The classifier, fitted to all of the source.
        target_prior_: The target's class shares, in the order of ``classes_``; ``source_prior_`` the source's.
        target_prior_interval_: ``(classes, 2)``.
        diagnosis_: The kind of shift that was found, and what was done.
        correction_: The :class:`PriorCorrection` of the calibrated probabilities.

    Example:
        >>> from sklearn.linear_model import LogisticRegression
        >>> y = np.arange(1000) % 2
        >>> X = np.random.default_rng(0).normal(4 * y, 1)[:, None]
        >>> skewed = np.concatenate([X[y == 0], X[y == 1][:125]])
        >>> PriorCorrectedClassifier(LogisticRegression()).fit(X, y, X_target=skewed).target_prior_.round(1)
        array([0.8, 0.2])
    """

    __metadata_request__fit: ClassVar[dict[str, bool]] = {"X_target": True}

    def __init__(self, estimator: Any, *, cv: Any = 5) -> None:
        self.estimator = estimator
        self.cv = cv

    def fit(self, X: Any, y: Any, X_target: Any = None) -> "PriorCorrectedClassifier":
        """Fit on labelled source rows and unlabelled target rows, which have the same columns."""
        if not hasattr(self.estimator, "predict_proba"):
            raise TypeError(
                f"{type(self.estimator).__name__} has no `predict_proba`. Wrap it in `CalibratedClassifierCV`."
            )
        if y is None:
            raise ValueError("PriorCorrectedClassifier requires y to be passed, but the target y is None.")
        y = column_or_1d(y, warn=True)
        self.estimator_ = clone(self.estimator).fit(X, y)
        check_classification_targets(y)
        self.classes_ = self.estimator_.classes_
        for name in ("n_features_in_", "feature_names_in_"):
            if hasattr(self.estimator_, name):
                setattr(self, name, getattr(self.estimator_, name))
        labels = torch.tensor([self._indices()[label] for label in y.tolist()])
        self._factor, prior = 1.0, labels.bincount(minlength=len(self.classes_)) / len(labels)
        if X_target is None:
            warnings.warn(
                "`fit` got no `X_target`, so nothing is corrected. Pass the unlabelled target rows.", stacklevel=2
            )
            return self._take(PriorCorrection(prior, prior))
        if len(prior) < 2 or labels.bincount().min() < 2:
            raise ValueError(
                "The source needs two classes or more, each with two rows or more. Add rows, or drop a class."
            )

        shipped, (X, X_target) = self._logits(self.estimator_, X_target), (indexable(x)[0] for x in (X, X_target))
        folds = (
            StratifiedKFold(min(self.cv, int(labels.bincount().max())), shuffle=True, random_state=0)
            if isinstance(self.cv, int)
            else check_cv(self.cv, y, classifier=True)
        )
        splits, tested, held_out = list(folds.split(X, y)), [], []
        mean, by_one_fold = torch.zeros_like(shipped), torch.zeros_like(shipped)
        for index, (train, test) in enumerate(splits):
            model = clone(self.estimator).fit(_safe_indexing(X, train), y[train])
            tested.append(torch.tensor(test))
            held_out.append(self._logits(model, _safe_indexing(X, test)))
            reading, rows = self._logits(model, X_target), slice(index, None, len(splits))
            mean, by_one_fold[rows] = mean + reading / len(splits), reading[rows]
        order, logits = torch.cat(tested), torch.cat(held_out)
        self._factor = float(fit_calibration(logits, torch.eye(len(prior))[labels[order]])[0])
        source = Outputs.from_logits(self._factor * logits, labels[order])
        # The folds' mean gives the steadier estimate. The diagnosis reads each row by one fold, as it does the
        # source's, or the difference between the models would look like a shift.
        target = Outputs.from_logits(self._factor * mean)._replace(features=(self._factor * by_one_fold).float())
        if columns := _columns(X, X_target):
            spread = source.logits.var(0).sum().sqrt().clamp_min(1e-6)
            source = source._replace(features=torch.cat([source.features / spread, columns[0][order]], 1))
            target = target._replace(features=torch.cat([target.features / spread, columns[1]], 1))
        return self._take(fit_prior_correction(source, target, None, shipped=(self._factor * shipped).float()))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Class probabilities for target rows, in the order of ``classes_``."""
        check_is_fitted(self)
        logits = self._factor * self._logits(self.estimator_, X)
        return (self.correction_.adjust_logits(logits) if logits.shape[1] > 1 else logits).softmax(1).numpy()

    def predict(self, X: Any) -> np.ndarray:
        """Predictions for target rows."""
        columns = self.predict_proba(X).argmax(1)
        return self.classes_[columns]

    def rows_to_label(self, n: int = 20) -> list[int]:
        """Up to ``n`` positions in ``X_target``, as for ``iloc``, of rows that have no label yet."""
        check_is_fitted(self)
        return self.correction_.rows_to_label(n)

    def add_labels(self, labels: Mapping[Any, Any]) -> "PriorCorrectedClassifier":
        """Settle the correction by ``{position: class}``, with classes as in ``y``. Earlier labels still count."""
        check_is_fitted(self)
        indices = self._indices()
        if unknown := [label for _, label in labels.items() if label not in indices]:
            raise ValueError(
                f"The label {unknown[0]!r} is out of range: the classes are {self.classes_[:50].tolist()}."
            )
        return self._take(self.correction_.with_labels({row: indices[label] for row, label in labels.items()}))

    def __sklearn_tags__(self) -> Any:
        tags, own = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.input_tags = own.input_tags
        return tags

    def _indices(self) -> dict[Any, int]:
        return {label: index for index, label in enumerate(self.classes_.tolist())}

    def _logits(self, model: Any, X: Any) -> Tensor:
        """A fold may lack a class."""
        found = np.asarray(model.predict_proba(X), dtype=float)
        probabilities = np.zeros((len(found), len(self.classes_)))
        probabilities[:, [self._indices()[label] for label in model.classes_.tolist()]] = found
        logs = torch.tensor(probabilities).clamp_min(LEAST_PROBABILITY).log()
        return logs - logs.mean(1, keepdim=True)

    def _take(self, correction: PriorCorrection) -> "PriorCorrectedClassifier":
        self.correction_, self.diagnosis_ = correction, correction.diagnosis
        self.source_prior_, self.target_prior_ = (
            x.double().numpy() for x in (correction.source_prior, correction.target_prior)
        )
        self.target_prior_interval_ = None if correction.interval is None else correction.interval.double().numpy()
        return self


def _columns(source: Any, target: Any) -> tuple[Tensor, Tensor] | None:
    """The numeric columns, standardised over both domains, with gaps at the mean. They show shifts that logits hide."""
    if hasattr(source, "select_dtypes") and hasattr(target, "columns"):
        names = source.select_dtypes(["number", "bool"]).columns
        source, target = (frame[names].to_numpy(float, na_value=np.nan) for frame in (source, target))
    parts = [np.asarray(x) for x in (source, target)]
    if any(x.ndim != 2 or x.dtype.kind not in "biuf" or not x.shape[1] for x in parts):
        return None
    rows = torch.cat([every_nth(torch.tensor(x.astype(float)).T, MOST_COLUMNS).T for x in parts])
    rows = (rows - rows.nanmean(0)).nan_to_num(0, 0, 0)
    rows = (rows / rows.std(0).clamp_min(1e-12)).clamp(-4, 4).float() / rows.shape[1] ** 0.5
    return rows[: len(parts[0])], rows[len(parts[0]) :]
