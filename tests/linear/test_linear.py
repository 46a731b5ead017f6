import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from lightning_ctc.linear import CTCClassifier, CTCRegressor
from lightning_ctc.linear._descent import descend_on_stiefel
from tests.helpers import blobs, loop_mmd, median_sigma


def sample(counts, **options):
    return [part.numpy() for part in blobs(counts, **options)]


@parametrize_with_checks([CTCClassifier(), CTCRegressor()])
@pytest.mark.filterwarnings("ignore:`fit` got no `X_target`")
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_conjugate_gradient_finds_the_top_eigenspace():
    matrix = torch.randn(8, 8, dtype=torch.float64)
    matrix = matrix @ matrix.T
    start = torch.linalg.qr(torch.randn(8, 2, dtype=torch.float64)).Q
    basis = descend_on_stiefel(lambda w: -(w.T @ matrix @ w).trace(), start, 60)
    torch.testing.assert_close(basis.T @ basis, torch.eye(2).double())
    assert (basis.T @ matrix @ basis).trace().item() == pytest.approx(torch.linalg.eigvalsh(matrix)[-2:].sum().item())


def test_cic_keeps_the_invariant_feature_of_figure_2_and_dip_does_not():
    rng, y, truth = np.random.default_rng(0), np.arange(500) % 2, (np.arange(500) >= 400).astype(int)
    x = np.array([[1, 3], [4, 6]])[y] + 0.75 * rng.normal(size=(500, 2))
    target = np.array([[1, 4], [4, 6]])[truth] + 0.75 * rng.normal(size=(500, 2))
    cic, dip = (
        CTCClassifier(method=name, components=1, max_iter=30, tol=0).fit(x, y, target) for name in ("cic", "dip")
    )
    assert abs(cic.projection_[0, 0]) > 0.97 > 0.5 > abs(dip.projection_[0, 0])
    assert cic.target_prior_[0] == pytest.approx(0.8, abs=0.04)
    np.testing.assert_allclose(dip.target_prior_, 0.5)


@pytest.mark.parametrize("preserve", [0.0, 1e-3])
@pytest.mark.parametrize("method", ["dip", "cic", "ctc", "getars"])
def test_the_objective_starts_at_the_mmd_and_never_rises(method, preserve, capsys):
    (x, y), target = sample([15] * 3), sample([25, 10, 5], shift=0.5, seed=1)[0]
    model = CTCClassifier(method=method, preserve=preserve, components=3, max_iter=60, verbose=True).fit(x, y, target)
    assert (np.diff(model.history_) <= 1e-6).all() and model.history_[-1] < model.history_[0] / 2
    assert model.converged_ and len(model.history_) == model.n_iter_ + 1
    assert capsys.readouterr().err.endswith("converged\n")
    if method != "getars":
        np.testing.assert_allclose(model.projection_.T @ model.projection_, np.eye(3), atol=1e-5)
    elif not preserve:
        assert model.history_[0] == pytest.approx(loop_mmd(x, target, [median_sigma(torch.tensor(x))]), abs=1e-5)


def test_ctc_follows_a_per_class_shift_that_defeats_an_svm_and_cic():
    rng, y = np.random.default_rng(0), np.arange(400) % 2
    x = np.array([[-1.0, 0], [1, 0]])[y] + 0.4 * rng.normal(size=(400, 2))
    target = np.array([[0.0, 0.4], [2.2, -0.4]])[y] + 0.4 * rng.normal(size=(400, 2))
    ctc, cic = (CTCClassifier(method=name, components=None, warmup=2).fit(x, y, target) for name in ("ctc", "cic"))
    assert ctc.score(target, y) > 0.97 > 0.85 > max(cic.score(target, y), SVC().fit(x, y).score(target, y))


def test_the_prior_weights_the_classifier():
    (x, y), (target, truth) = sample([300, 300], spread=2.5), sample([540, 60], seed=1, spread=2.5)
    model = CTCClassifier(method="cic", components=None, estimator=LogisticRegression()).fit(x, y, target)
    assert model.score(target, truth) > LogisticRegression().fit(x, y).score(target, truth) + 0.07
    assert model.predict_proba(target).mean(0)[0] == pytest.approx(0.9, abs=0.06)


def test_self_training_moves_the_boundary_into_the_gap():
    (x, y), (target, truth) = sample([40] * 3, spread=0.5), sample([60] * 3, shift=1.5, seed=1, spread=0.5)
    scores = [
        CTCClassifier(max_iter=0, self_training=rounds).fit(x, y, target).score(target, truth) for rounds in (0, 5)
    ]
    assert scores[1] > 0.95 and scores[1] > scores[0] + 0.1


def test_subspace_disagreement_stops_where_the_domains_part():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 6)) * [20, 12, 5, 0.1, 0.1, 0.1]
    target = rng.normal(size=(900, 6)) * [20, 12, 0.1, 5, 0.1, 0.1]
    # The third joint axis, here the mean's shift, is shared with neither domain.
    model = CTCClassifier(components="disagreement", max_iter=0).fit(x, x[:, 0] > 0, target + np.eye(6)[5] * 14)
    assert model.transform(target).shape[1] == 2


@pytest.mark.parametrize("discrete", [False, True])
def test_regression_survives_a_sensors_offset_and_gain(discrete):
    rng = np.random.default_rng(0)

    def readings():
        y = rng.uniform(0, 9, 300).round(0 if discrete else 9)
        return np.exp(-((y[:, None] - np.arange(0, 10, 1.5)) ** 2) / 8) + 0.03 * rng.normal(size=(300, 7)), y

    (x, y), (target, truth) = readings(), readings()
    with sklearn.config_context(enable_metadata_routing=True):
        model = CTCRegressor().fit(x, y, 0.4 * target + 0.3)
    assert model.score(0.4 * target + 0.3, truth) > 0.95 > 0.8 > Ridge().fit(x, y).score(0.4 * target + 0.3, truth)
    assert len(model.levels_) == len(model.target_prior_) == 10


def test_pipelines_data_frames_string_labels_constant_columns_and_pickling():
    (x, y), (target, truth) = sample([30] * 3), sample([40, 15, 5], seed=1)
    x, target = (pd.DataFrame(rows, columns=list("abcdef")).assign(constant=1.0) for rows in (x, target))
    names = np.array(["cat", "dog", "émeu"])
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = Pipeline([("scale", StandardScaler()), ("ctc", CTCClassifier())], transform_input=["X_target"])
        pipeline.set_output(transform="pandas").fit(x, names[y], X_target=target)
    restored = pickle.loads(pickle.dumps(pipeline))
    assert (restored.predict(target) == names[truth]).mean() > 0.9
    assert restored[-1].target_prior_[0] > 0.5
    assert list(restored.transform(target).columns) == [f"ctcclassifier{i}" for i in range(7)]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x, y: (x, y, x * np.nan), {}, "X_target contains NaN"),
        (lambda x, y: (x * np.nan, y, x), {}, "X contains NaN"),
        (lambda x, y: (x, y, x[:, :4]), {}, "same columns"),
        (
            lambda x, y: (pd.DataFrame(x, columns=list("abcdef")), y, pd.DataFrame(x, columns=list("bacdef"))),
            {},
            "same order",
        ),
        (lambda x, y: (x, 0 * y, x), {}, "at least two"),
        (lambda x, y: (x, y, x), {"components": 7}, "at most 6"),
        (lambda x, y: (x, y, x), {"method": "tca"}, "'dip', 'cic', 'ctc', 'getars'"),
        (lambda x, y: (x, y, x), {"estimator": KNeighborsClassifier()}, "sample_weight"),
    ],
)
@pytest.mark.parametrize("kind", [CTCClassifier, CTCRegressor])
def test_bad_input_names_the_cause(kind, change, options, message):
    with pytest.raises(ValueError, match=message):
        kind(**options).fit(*change(*sample([9] * 3)))


def test_a_missing_target_is_said():
    with pytest.warns(UserWarning, match="nothing is adapted"):
        CTCClassifier().fit(*sample([9] * 3))
