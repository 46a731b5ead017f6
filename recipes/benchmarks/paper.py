"""The linear estimators on Tables 2 and 3 of Gong et al. 2016, beside skada's adapters. Target labels chose "ours"."""

from typing import Any

import numpy as np
import scipy.io
import scipy.stats
from scipy.spatial.distance import pdist
from sklearn.kernel_ridge import KernelRidge
from sklearn.svm import SVC
from suite import Cell, Scores, Suite, Trial

from lightning_ctc.linear import CTCClassifier, CTCRegressor

SURF_FILES = {"A": "amazon", "C": "Caltech10", "D": "dslr", "W": "webcam"}
SURF: dict[str, dict[str, Any]] = {
    "ours": {"unit_rows": True, "self_training": 5, "warmup": 1, "max_iter": 0, "scale_penalty": 0.1},
    "published": {},
    "published_tip": {"preserve": 1e-3},
}
WIFI: dict[str, dict[str, Any]] = {
    "ours": {},
    "published": {"components": 20, "learn_projection": True, "standardize": False, "warmup": 0, "max_iter": 5}
    | {"scale_penalty": 1e-3, "location_penalty": 1e-4},
}
BASELINES = ("none", "skada_location_scale", "skada_reweight", "skada_coral", "skada_subspace")


def predictor(rows: np.ndarray, is_regression: bool) -> Any:
    """The kernel machines that our estimators end with."""
    gamma = 0.5 / np.median(pdist(rows[:: 1 + len(rows) // 500])) ** 2
    return KernelRidge(alpha=0.1, kernel="rbf", gamma=gamma) if is_regression else SVC(C=3, gamma=gamma)


def baseline(method: str, x: np.ndarray, y: np.ndarray, rows: np.ndarray, *, is_regression: bool) -> np.ndarray:
    weights = None
    if method != "none":
        import skada

        gamma = predictor(x, is_regression).gamma
        adapter = {
            "skada_location_scale": skada.MMDLSConSMappingAdapter(gamma=gamma, max_iter=20),
            "skada_reweight": skada.MMDTarSReweightAdapter(gamma=gamma),
            "skada_coral": skada.CORALAdapter(),
            "skada_subspace": skada.SubspaceAlignmentAdapter(n_components=10 if is_regression else 50),
        }[method]
        # Its label-aware adapters get WiFi's locations as classes, as ours do.
        classes = np.append(np.unique(y, return_inverse=True)[1], [-1] * len(rows))
        domain = np.repeat([1, -2], [len(x), len(rows)])
        result = adapter.fit_transform(np.concatenate([x, rows]), classes, sample_domain=domain)
        moved, extra = result if isinstance(result, tuple) else (result, {})
        weights = extra["sample_weight"][: len(x)].clip(0) if "sample_weight" in extra else None
        x, rows = np.split(moved, [len(x)])
    return predictor(x, is_regression).fit(x, y, sample_weight=weights).predict(rows)


def surf(trial: Trial) -> Scores:
    """Rows are divided by their sums, and z-scored for each domain. "ours" takes square roots in between."""

    def read(letter: str) -> tuple[np.ndarray, np.ndarray]:
        stored = scipy.io.loadmat(str(trial.data / f"office_caltech_surf/{SURF_FILES[letter]}_SURF_L10.mat"))
        shares = (stored["fts"] / stored["fts"].sum(1, keepdims=True)) ** (0.5 if trial.method == "ours" else 1)
        return np.nan_to_num(scipy.stats.zscore(shares)), stored["labels"].ravel().astype(int)

    (x, y), (rows, truth) = map(read, trial.cell.pair.split(">"))
    if trial.method in SURF:
        predicted = CTCClassifier(**SURF[trial.method]).fit(x, y, X_target=rows).predict(rows)
    else:
        predicted = baseline(trial.method, x, y, rows, is_regression=False)
    return trial.with_gain({"accuracy": 100 * float(np.mean(predicted == truth))})


def wifi(trial: Trial) -> Scores:
    """A seed draws 60% of each domain. A prediction is right when it is within 3 m."""
    stored = scipy.io.loadmat(str(trial.data / f"wifi/{trial.cell.pair}.mat"))
    random, parts = np.random.default_rng(trial.seed), []
    for domain in "12":
        x, y = stored[f"X{domain}"].astype(float), stored[f"Y{domain}"].ravel().astype(float)
        kept = random.permutation(len(y))[: int(0.6 * len(y))]
        parts += [x[kept], y[kept]]
    x, y, rows, truth = parts
    if trial.method in WIFI:
        predicted = CTCRegressor(**WIFI[trial.method]).fit(x, y, X_target=rows).predict(rows)
    else:
        predicted = baseline(trial.method, x, y, rows, is_regression=True)
    return trial.with_gain({"accuracy": 100 * float(np.mean(abs(predicted - truth) <= 3))})


SURF_CELLS = [Cell("surf", f"{source}>{target}") for source in "ACW" for target in "ACDW" if source != target]
WIFI_CELLS = [Cell("wifi", pair) for pair in ("t1t2", "t1t3", "t2t3", "hallway1", "hallway2", "hallway3")]
SUITES = [
    Suite("surf", "the CTC paper's Table 2; the peers need `pip install skada`", SURF_CELLS, (*SURF, *BASELINES), surf),
    Suite("wifi", "its Table 3", WIFI_CELLS, (*WIFI, *BASELINES), wifi),
]
