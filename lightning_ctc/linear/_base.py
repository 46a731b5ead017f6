"""What the classifier and the regressor share: checks, preparation, the rounds of the solver, and ``transform``."""

import sys
import warnings
from typing import Any, ClassVar

import numpy as np
import torch
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone, is_regressor
from sklearn.utils.validation import check_array, check_is_fitted, has_fit_parameter, validate_data
from torch import Tensor

from lightning_ctc._checks import check_choice, check_count, check_non_negative
from lightning_ctc.functional._kernel import median_distance
from lightning_ctc.functional._labels import class_weights, memberships
from lightning_ctc.functional._tensors import normalize
from lightning_ctc.linear._solver import Alignment
from lightning_ctc.linear._subspace import disagreement_dimension, principal_axes

#: Whether each method learns W, alpha, and G with H.
METHODS = {
    "dip": (True, False, False),
    "cic": (True, True, False),
    "ctc": (True, True, True),
    "getars": (False, True, True),
}
MOST_DISAGREEMENT_COMPONENTS = 128


class LinearAdapter(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    #: The width that ``components="auto"`` means, where there are that many features.
    _usual_components: ClassVar[int]

    method: str
    components: int | str | None
    preserve: float
    scale_penalty: float
    location_penalty: float
    learn_projection: bool
    standardize: bool
    warmup: int
    max_iter: int
    tol: float
    estimator: Any
    verbose: bool

    def transform(self, X: Any) -> np.ndarray:
        """Target rows in the aligned space, ``(rows, components)``."""
        return self._project(X)

    def predict(self, X: Any) -> np.ndarray:
        """Predictions for target rows."""
        rows = self._project(X)
        return self.estimator_.predict(rows)

    def _project(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        rows = self._prepare_rows(validate_data(self, X, reset=False, dtype=np.float64))
        rows = (rows - self._target_centre) / self._target_spread
        return self._prepare_rows(rows if self.projection_ is None else rows @ self.projection_)

    def _project_source(self, X: np.ndarray) -> np.ndarray:
        """Without G and H."""
        centre, spread = _centre_and_spread(rows := self._prepare_rows(X))
        rows = (rows - centre) / spread
        return self._prepare_rows(rows if self.projection_ is None else rows @ self.projection_)

    def _prepare_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def _check_data(self, X: Any, y: Any, X_target: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        check_choice("method", self.method, METHODS)
        check_non_negative(
            **{
                name: getattr(self, name)
                for name in ("preserve", "scale_penalty", "location_penalty", "warmup", "max_iter", "tol")
            }
        )
        if self.estimator is not None and not has_fit_parameter(self.estimator, "sample_weight"):
            raise ValueError(
                f"`estimator` must take `sample_weight` in `fit`, and {type(self.estimator).__name__} does not."
            )
        X, y = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2, y_numeric=is_regressor(self))
        if X_target is None:
            warnings.warn(
                "`fit` got no `X_target`, so nothing is adapted. Pass the unlabelled target rows.", stacklevel=3
            )
            return X, y, X
        target = check_array(X_target, dtype=np.float64, ensure_min_samples=2, input_name="X_target")
        try:
            validate_data(self, X_target, reset=False, skip_check_array=True)
        except ValueError as error:
            raise ValueError(f"`X_target` must have the same columns as `X`, in the same order. {error}") from error
        return X, y, target

    def _align(
        self, X: np.ndarray, labels: np.ndarray, X_target: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Solve; return the transformed source rows, their weights, and the projected target rows."""
        X, X_target = self._prepare_rows(X), self._prepare_rows(X_target)
        centre, spread = _centre_and_spread(X)
        self._target_centre, self._target_spread = (
            _centre_and_spread(X_target) if self.standardize else (centre, spread)
        )
        source = torch.tensor((X - centre) / spread, dtype=torch.float32)
        target = torch.tensor((X_target - self._target_centre) / self._target_spread, dtype=torch.float32)
        classes = memberships(torch.tensor(labels), int(labels.max()) + 1)
        with torch.inference_mode(False), torch.enable_grad():
            basis = self._first_basis(source, target)
            alignment = Alignment(
                source, classes, target, basis, (self.scale_penalty, self.location_penalty), self.preserve
            )
            self._run_rounds(alignment)

        self.projection_ = None if alignment.basis is None else alignment.basis.double().numpy()
        self.scale_, self.location_ = alignment.scale.double().numpy(), alignment.location.double().numpy()
        source_prior, target_prior = normalize(classes.double().sum(0)), normalize(alignment.prior.double())
        self.source_prior_, self.target_prior_ = source_prior.numpy(), target_prior.numpy()
        self._n_features_out = self.scale_.shape[1]
        rows, target_rows = (self._prepare_rows(part.double().numpy()) for part in alignment.aligned())
        # A class that the estimate leaves empty keeps a trace of weight, as many estimators need every class.
        return rows, class_weights(target_prior, source_prior).clamp_min(1e-3).numpy()[labels], target_rows

    def _first_basis(self, source: Tensor, target: Tensor) -> Tensor | None:
        size = self.components
        if isinstance(size, str):
            check_choice("components", size, ("auto", "disagreement"))
        else:
            check_count(components=size)
        if size is None or not METHODS[self.method][0]:
            return None
        axes = principal_axes(torch.cat([source, target]))
        if size == "auto":
            size = min(self._usual_components, axes.shape[1])
        elif size == "disagreement":
            size = disagreement_dimension(source, target, axes, MOST_DISAGREEMENT_COMPONENTS)
        if int(size) > axes.shape[1]:
            raise ValueError(
                f"`components` is {size}, but {len(source) + len(target)} rows of {source.shape[1]} features allow at"
                f" most {axes.shape[1]}. Lower it."
            )
        return axes[:, : int(size)].float().contiguous()

    def _run_rounds(self, alignment: Alignment) -> None:
        _, learns_prior, learns_shift = METHODS[self.method]
        warmup = self.warmup if learns_shift else 0
        self.history_, self.converged_, self.n_iter_ = [alignment.objective()], False, 0
        while self.n_iter_ < warmup + self.max_iter and not self.converged_:
            self.n_iter_ += 1
            warming = self.n_iter_ <= warmup
            if learns_prior and not warming:
                alignment.update_prior()
            if alignment.basis is not None and self.learn_projection and not warming:
                alignment.update_projection()
            if learns_shift:
                alignment.update_shift()
            self.history_.append(alignment.objective())
            self.converged_ = not warming and self.history_[-2] - self.history_[-1] <= self.tol * self.history_[0]
            if self.verbose:
                note = ", converged" if self.converged_ else ""
                print(
                    f"Round {self.n_iter_}/{warmup + self.max_iter}: objective {self.history_[-1]:.3e}{note}",
                    file=sys.stderr,
                )

    def _fit_estimator(self, default: Any, rows: np.ndarray, y: np.ndarray, weights: np.ndarray) -> None:
        estimator = default if self.estimator is None else clone(self.estimator)
        # These weights are ours, so the estimator need not have requested them.
        with config_context(enable_metadata_routing=False):
            self.estimator_ = estimator.fit(rows, y, sample_weight=weights)


def kernel_gamma(rows: np.ndarray) -> float:
    """scikit-learn's gamma for sigma equal to the median distance."""
    return 0.5 / float(median_distance(torch.tensor(rows))) ** 2


def _centre_and_spread(rows: np.ndarray) -> tuple[np.ndarray, float]:
    """One spread for all columns, which keeps the geometry and lets constant columns through."""
    centre = rows.mean(0)
    return centre, float((rows - centre).std()) or 1.0
