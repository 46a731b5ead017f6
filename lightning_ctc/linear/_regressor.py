"""The regressor."""

from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.compose import TransformedTargetRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import StandardScaler

from lightning_ctc._checks import check_count
from lightning_ctc.functional._labels import quantile_edges
from lightning_ctc.linear._base import LinearAdapter, kernel_gamma

RIDGE = 0.1
#: Values count as discrete when there are at most this many, each with this many rows on average.
MOST_DISCRETE_VALUES, ROWS_PER_VALUE = 128, 5


class CTCRegressor(RegressorMixin, LinearAdapter):
    """:class:`CTCClassifier` for a number: its values, or bins of them, are the classes that are matched.

    The defaults suit sensors whose offset and gain drift: each domain is standardised, W stays at the first ten
    principal axes, and G and H are fitted before alpha. If the distribution of ``y`` changes, pass
    ``standardize=False, warmup=0``. The other arguments and the attributes are the classifier's.

    Args:
        bins: The most equally full bins for a continuous ``y``.
        estimator: Any regressor whose ``fit`` takes ``sample_weight``; by default Gaussian kernel ridge.

    Attributes:
        levels_: The mean of ``y`` in each class, in the order of ``target_prior_``.
    """

    _usual_components = 10
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"X_target": True}

    def __init__(
        self,
        *,
        method: str = "ctc",
        components: int | str | None = "auto",
        preserve: float = 0.0,
        scale_penalty: float = 1e-2,
        location_penalty: float = 1e-5,
        learn_projection: bool = False,
        standardize: bool = True,
        warmup: int = 2,
        max_iter: int = 1,
        tol: float = 1e-3,
        bins: int = 10,
        estimator: Any = None,
        verbose: bool = False,
    ) -> None:
        self.method = method
        self.components = components
        self.preserve = preserve
        self.scale_penalty = scale_penalty
        self.location_penalty = location_penalty
        self.learn_projection = learn_projection
        self.standardize = standardize
        self.warmup = warmup
        self.max_iter = max_iter
        self.tol = tol
        self.bins = bins
        self.estimator = estimator
        self.verbose = verbose

    def fit(self, X: Any, y: Any, X_target: Any = None) -> "CTCRegressor":
        """Fit on labelled source rows and unlabelled target rows, which have the same columns."""
        check_count(bins=self.bins)
        X, y, X_target = self._check_data(X, y, X_target)
        y = y.astype(np.float64)
        values, labels = np.unique(y, return_inverse=True)
        if len(values) < 2:
            raise ValueError(f"`y` has a single value, {values[0]:g}. The source needs at least two.")
        if len(values) > max(2, min(MOST_DISCRETE_VALUES, len(y) // ROWS_PER_VALUE)):
            edges = quantile_edges(torch.tensor(y), min(self.bins, max(2, len(y) // ROWS_PER_VALUE))).numpy()
            labels = np.unique(edges.searchsorted(y), return_inverse=True)[1]
        self.levels_ = np.bincount(labels, y) / np.bincount(labels)
        rows, weights, _ = self._align(X, labels, X_target)
        # Kernel ridge has no intercept, so y is centred for it.
        ridge = KernelRidge(alpha=RIDGE, kernel="rbf", gamma=kernel_gamma(rows))
        self._fit_estimator(TransformedTargetRegressor(ridge, transformer=StandardScaler()), rows, y, weights)
        return self
