"""The classifier."""

from typing import Any, ClassVar

import numpy as np
import torch
from sklearn import config_context
from sklearn.base import ClassifierMixin, clone
from sklearn.preprocessing import normalize
from sklearn.svm import SVC
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from lightning_ctc._checks import check_non_negative
from lightning_ctc.functional._diagnosis import neighbor_disagreement, residual_shift
from lightning_ctc.functional._label_shift import fit_calibration
from lightning_ctc.functional._labels import as_class_logits, memberships
from lightning_ctc.linear._base import LinearAdapter, kernel_gamma
from lightning_ctc.linear._self_training import pseudo_labels
from lightning_ctc.policy.config import Config

SVM_PENALTY = 3.0


class CTCClassifier(ClassifierMixin, LinearAdapter):
    """Aligns labelled source rows with unlabelled target rows, then fits a classifier weighted by the target's prior.

    W starts at both domains' principal axes. A round solves the QP for alpha, takes conjugate-gradient steps on W, and
    L-BFGS steps on G and H; Gong et al. 2016 give no start, order or stopping rule. ``predict`` takes target rows.

    Where the classes overlap and the inputs differ, a shift cannot be told from another balance, and alpha often ends
    at one class. The classifier is then fitted to the source as it is, without G, H or weights.

    Args:
        method: ``"dip"`` learns W; ``"cic"`` W and alpha; ``"ctc"`` W, alpha, G and H; ``"getars"`` all but W.
        components: W's width; ``"auto"`` is at most 50; ``"disagreement"`` chooses by subspace disagreement;
            ``None`` is no projection.
        preserve: The weight of the target-information term; 1e-3 gives the paper's TIP forms.
        scale_penalty: The weight of the mean of ``|G[y] - 1|^2``.
        location_penalty: The weight of the mean of ``|H[y]|^2``.
        learn_projection: If false, W stays at the principal axes of both domains.
        standardize: Centre and scale each domain by itself. This removes a sensor's offset and gain, but also part
            of a change in class balance.
        unit_rows: Scale every row to length 1, before and after the projection. It suits histograms and embeddings.
        warmup: Rounds before the first that update only G and H.
        max_iter: The most rounds after those; with 0, W and alpha stay as they start. More can lower the objective
            and the accuracy together.
        tol: Stop when a round lowers the objective by less than this share of its first value.
        self_training: Rounds of pseudo-labelling, which is not in the paper, and assumes the estimated balance. The
            classifier is then fitted on the target's rows too.
        estimator: Any classifier whose ``fit`` takes ``sample_weight``; by default an SVM with a Gaussian kernel.
        verbose: Print each round's objective.

    Attributes:
        target_prior_: Alpha, in the order of ``classes_``.
        projection_: W, ``(features, components)``, or ``None``.
        scale_: G, ``(classes, components)``.
        location_: H, in units of the source's overall standard deviation.
        is_aligned_: False where the classifier was fitted to the source as it is.
        history_: The objective at the start and after each round.
        converged_: Whether ``tol``, rather than ``max_iter``, ended the rounds.

    Example:
        >>> X, y = np.array([[0.0], [0.1], [9.0], [9.1]]), ["low", "low", "high", "high"]
        >>> model = CTCClassifier(method="cic").fit(X, y, X_target=X[[0, 1, 0, 1, 0, 1, 2, 3]])
        >>> model.classes_.tolist(), model.target_prior_.round(2).tolist()
        (['high', 'low'], [0.25, 0.75])
    """

    _usual_components = 50
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"X_target": True}

    def __init__(
        self,
        *,
        method: str = "ctc",
        components: int | str | None = "auto",
        preserve: float = 0.0,
        scale_penalty: float = 1e-3,
        location_penalty: float = 1e-4,
        learn_projection: bool = True,
        standardize: bool = False,
        unit_rows: bool = False,
        warmup: int = 0,
        max_iter: int = 1,
        tol: float = 1e-3,
        self_training: int = 0,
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
        self.unit_rows = unit_rows
        self.warmup = warmup
        self.max_iter = max_iter
        self.tol = tol
        self.self_training = self_training
        self.estimator = estimator
        self.verbose = verbose

    def fit(self, X: Any, y: Any, X_target: Any = None) -> "CTCClassifier":
        """Fit on labelled source rows and unlabelled target rows, which have the same columns."""
        check_non_negative(self_training=self.self_training)
        X, y, X_target = self._check_data(X, y, X_target)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"`y` has only one class, {self.classes_[0]}. The source needs at least two.")
        rows, weights, target = self._align(X, labels, X_target)
        self.is_aligned_ = not _is_a_gamble(self._prepare_rows(X), labels, self._prepare_rows(X_target))
        if not self.is_aligned_:
            rows, weights = self._project_source(X), np.ones(len(X))
        if self.self_training and self.is_aligned_:
            source_rows, target_rows, prior = (
                torch.tensor(part).float() for part in (rows, target, self.target_prior_)
            )
            guessed = pseudo_labels(source_rows, torch.tensor(labels), target_rows, prior, self.self_training).numpy()
            rows, labels = np.concatenate([rows, target]), np.concatenate([labels, guessed])
            weights = np.concatenate([weights, np.ones(len(target))])
        default = SVC(C=SVM_PENALTY, gamma=kernel_gamma(rows), break_ties=True)
        self._fit_estimator(default, rows, self.classes_[labels], weights)
        self._factor = _score_factor(clone(default), rows, labels, weights) if self.estimator is None else None
        return self

    @available_if(lambda self: self.estimator is None or hasattr(self.estimator, "decision_function"))
    def decision_function(self, X: Any) -> np.ndarray:
        """The final classifier's scores for target rows."""
        rows = self._project(X)
        return self.estimator_.decision_function(rows)

    @available_if(lambda self: self.estimator is None or hasattr(self.estimator, "predict_proba"))
    def predict_proba(self, X: Any) -> np.ndarray:
        """Class probabilities for target rows, if ``estimator`` gives them. The SVM's are its calibrated scores."""
        rows = self._project(X)
        if self._factor is None:
            return self.estimator_.predict_proba(rows)
        return (
            (self._factor * as_class_logits(torch.tensor(self.estimator_.decision_function(rows)))).softmax(1).numpy()
        )

    def _prepare_rows(self, rows: np.ndarray) -> np.ndarray:
        return normalize(rows) if self.unit_rows else rows


def _is_a_gamble(source: np.ndarray, labels: np.ndarray, target: np.ndarray) -> bool:
    config, generator, classes = Config(), np.random.default_rng(0), int(labels.max()) + 1
    own, other = (generator.permutation(len(x))[: config.diagnosed_rows(classes)] for x in (source, target))
    rows, known = torch.tensor(source[own]), torch.tensor(labels[own])
    overlaps = neighbor_disagreement(rows, known) / classes > config.most_overlap
    return (
        overlaps
        and residual_shift(rows, memberships(known, classes), torch.tensor(target[other]))[0] > config.most_residual
    )


def _score_factor(model: SVC, rows: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """What makes the scores logits, from a model that has not seen every third row of each class."""
    is_held_out = np.zeros(len(labels), dtype=bool)
    for label in np.unique(labels):
        is_held_out[np.flatnonzero(labels == label)[2::3]] = True
    if not is_held_out.any():
        return 1.0
    with config_context(enable_metadata_routing=False):
        model.fit(rows[~is_held_out], labels[~is_held_out], sample_weight=weights[~is_held_out])
    scores = as_class_logits(torch.tensor(model.decision_function(rows[is_held_out])))
    return float(fit_calibration(scores, memberships(torch.tensor(labels[is_held_out]), scores.shape[1]))[0])
