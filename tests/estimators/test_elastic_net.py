"""The elastic net's solvers reach scikit-learn's optimum, and cross-validate correctly."""

from functools import cache

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import ElasticNet, LogisticRegression
from sklearn.metrics import log_loss

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer
from daskelm._data.rows.hashing import draw_seed
from daskelm._data.rows.progress import observed_by
from tests.helpers import assign_folds, classification, frozen, objective, regression, weights

SOLVERS = "daskelm._terms.dense.readout.newton_apg"


def forbid_exact_hessian(monkeypatch):
    """Have even a small problem of several classes solved as if its Hessian were too large."""
    monkeypatch.setattr("daskelm._terms.dense.readout.newton_apg._MAX_HESSIAN_COEFFICIENTS", 0)


def logistic(H, y, alpha, ratio, w=None):
    """Return scikit-learn's fit of the same objective."""
    C = 1 / (alpha * (len(y) if w is None else w.sum()))
    model = LogisticRegression(
        C=C,
        l1_ratio=ratio,
        solver="saga" if ratio else "lbfgs",
        tol=1e-9,
        max_iter=10**6,
        random_state=0,
    )
    if ratio and model.get_params().get("penalty") == "l2":  # before scikit-learn 1.8
        model.set_params(penalty="elasticnet")
    return model.fit(H, y, w)


@cache
def solved_elsewhere(n, ratio, classes=None):
    """A weighted problem, its layer, and scikit-learn's fit of it, which several solvers share."""
    X, y = classification(n, classes=classes) if classes else regression(n, outputs=2)
    layer, w = frozen(X, 30 if classes else 50), weights(n)
    H, net = layer.transform(X), ElasticNet(0.005, l1_ratio=ratio, tol=1e-13, max_iter=10**6)
    return X, y, w, layer, logistic(H, y, 0.005, ratio, w) if classes else net.fit(H, y, w)


@pytest.mark.parametrize("ratio", [0.5, 1])
@pytest.mark.parametrize("n", [30, 400])
@pytest.mark.parametrize("solver", ["auto", "gram", "qr", "apg", "newton"])
def test_squared_loss_matches_elastic_net(solver, n, ratio, small_blocks):
    X, y, w, layer, expected = solved_elsewhere(n, ratio)
    model = ELMRegressor(layer, alpha=0.005, l1_ratio=ratio, solver=solver).fit(X, y, w)
    H = model.hidden_.transform(X)
    problem = H, y, 0.005, ratio, w
    assert objective(model, *problem) <= objective(expected, *problem) * (1 + 1e-8)
    np.testing.assert_array_equal(model.coef_ == 0, expected.coef_ == 0)
    assert (model.coef_ == 0).any()
    np.testing.assert_allclose(model.predict(X), expected.predict(H), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("ratio", [0, 0.5, 1])
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("form", ["full", "too large", "rows", "sketch"])
def test_log_loss_matches_logistic_regression(form, classes, ratio, monkeypatch):
    X, y, w, layer, expected = solved_elsewhere(30 if form == "rows" else 200, ratio, classes)
    if form == "too large":
        forbid_exact_hessian(monkeypatch)
    options = {"loss": "log_loss", "solver": "apg" if form == "sketch" else "auto"}
    model = ELMClassifier(layer, alpha=0.005, l1_ratio=ratio, **options).fit(X, y, w)
    H = model.hidden_.transform(X)
    problem = H, y, 0.005, ratio, w
    assert objective(model, *problem) <= objective(expected, *problem) * (1 + 1e-7)
    np.testing.assert_array_equal(model.coef_ == 0, expected.coef_ == 0)
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(H), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("ratio", "passes"), [(0, 20), (0.5, 110), (1, 110)])
def test_rarely_lit_pixels_do_not_stall_log_loss(ratio, passes, monkeypatch):
    X, y = load_digits(return_X_y=True)
    options = {"loss": "log_loss", "alpha": 1e-6, "l1_ratio": ratio, "random_state": 0}
    exact = ELMClassifier(20, **options).fit(X, y)
    forbid_exact_hessian(monkeypatch)
    model = ELMClassifier(20, **options).fit(X, y)
    problem = model.hidden_.transform(X), y, 1e-6, ratio, None
    assert objective(model, *problem) == pytest.approx(objective(exact, *problem), rel=1e-3)
    assert model.n_passes_ < passes


@pytest.mark.parametrize(("room", "alpha"), [(2**26, [1e-3, 1e-4]), (2**26, 1e-4), (0, 1e-4)])
def test_working_sets_lead_to_the_exact_hessians_optimum(room, alpha, monkeypatch, small_blocks):
    """Without room, only some of the coefficients would fit, and blocks must do."""
    (X, y), w = classification(150, classes=4), weights(150)
    options = {"loss": "log_loss", "alpha": alpha, "l1_ratio": 0.5, "random_state": 0}
    exact = ELMClassifier(15, tol=1e-9, **options).fit(X, y, w)
    forbid_exact_hessian(monkeypatch)
    monkeypatch.setattr(f"{SOLVERS}._WORKING_SET_BYTES", room)
    labels = []
    with observed_by(lambda label, *_: labels.append(label) or (lambda _: None)):
        model = ELMClassifier(15, tol=1e-9, **options).fit(X, y, w)
    np.testing.assert_allclose(model.predict_proba(X), exact.predict_proba(X), atol=1e-6)
    assert (labels[-1] == "hessian") == bool(room)


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_sample_of_the_rows_leads_to_the_optimum_of_all(on_cluster, client, monkeypatch):
    (X, y), w = classification(6000, classes=5), weights(6000)
    options = {"hidden": frozen(X, 40), "loss": "log_loss", "alpha": 1e-4, "tol": 1e-9}
    exact = ELMClassifier(**options).fit(X, y, w)
    forbid_exact_hessian(monkeypatch)
    monkeypatch.setattr(f"{SOLVERS}.sample_size", lambda _: 1500)
    settings = {"scheduler": client if on_cluster else "threads", "daskelm.block-bytes": 50_000}
    with dask.config.set(settings):
        model = ELMClassifier(**options).fit(X, y, w)
    np.testing.assert_allclose(model.predict_proba(X), exact.predict_proba(X), atol=1e-5)
    assert model.n_passes_ < 60


def test_a_sample_chooses_the_exact_hessians_alpha(monkeypatch):
    X, y = classification(600, classes=4)
    options = {"loss": "log_loss", "alpha": [1e-6, 1e-3, 1.0], "random_state": 0}
    exact = ELMClassifier(30, **options).fit(X, y)
    forbid_exact_hessian(monkeypatch)
    model = ELMClassifier(30, **options).fit(X, y)
    assert model.alpha_ == exact.alpha_
    np.testing.assert_allclose(model.loss_path_, exact.loss_path_, rtol=0.02)


def test_apg_on_a_layer_wider_than_its_sketch():
    X, y = regression(600, 20)
    options = {"hidden": frozen(X, 400), "alpha": 1e-3, "l1_ratio": 0.5}
    model, expected = (ELMRegressor(**options, solver=s).fit(X, y) for s in ("apg", "gram"))
    np.testing.assert_allclose(model.predict(X), expected.predict(X), atol=1e-3)
    assert model.n_passes_ < 110


@pytest.fixture
def by_position(monkeypatch):
    """Make folds follow the rows' positions, so that `assign_folds` can repeat them."""
    monkeypatch.setattr("daskelm._data.split.duplicates.FoldKeys.of", lambda *_: None)


@pytest.mark.parametrize(("solver", "n"), [("gram", 200), ("qr", 200), ("auto", 25), ("apg", 200)])
def test_cross_validation_matches_refitting_each_fold(solver, n, small_blocks, by_position):
    (X, y), w = regression(n), weights(n)
    alphas, ratios = [0.003, 0.3, 0.03], [0.3, 1]
    model = ELMRegressor(30, alpha=alphas, l1_ratio=ratios, solver=solver, random_state=0)
    H, folds = model.fit(X, y, w).hidden_.transform(X), assign_folds(0, n, draw_seed(0))

    def loss(alpha, ratio):
        errors = np.empty(n)
        reference = ElasticNet(alpha, l1_ratio=ratio, tol=1e-12, max_iter=10**6)
        for held in (folds == fold for fold in range(5)):
            errors[held] = reference.fit(H[~held], y[~held], w[~held]).predict(H[held]) - y[held]
        return np.average(errors**2, weights=w)

    expected = np.array([[loss(alpha, ratio) for alpha in alphas] for ratio in ratios])
    np.testing.assert_allclose(model.loss_path_, expected, rtol=1e-3)
    row, column = np.unravel_index(expected.argmin(), expected.shape)
    assert (model.l1_ratio_, model.alpha_, model.criterion_) == (
        ratios[row],
        alphas[column],
        "kfold",
    )


def test_log_loss_cross_validation_matches_refitting(by_position):
    X, y = classification(200, classes=2)
    model = ELMClassifier(20, alpha=[0.1, 0.001], loss="log_loss", random_state=0).fit(X, y)
    H, folds = model.hidden_.transform(X), assign_folds(0, 200, draw_seed(0))
    for alpha, loss in zip(model.alphas_, model.loss_path_, strict=True):
        fits = [(logistic(H[folds != f], y[folds != f], alpha, 0), folds == f) for f in range(5)]
        expected = np.mean([log_loss(y[held], fit.predict_proba(H[held])) for fit, held in fits])
        assert loss == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e5])
def test_the_automatic_path_suits_any_target_unit(scale):
    X, y = regression(1500, 4)
    model = ELMRegressor(100, l1_ratio=0.5, random_state=0).fit(X[:1000], scale * y[:1000])
    assert model.score(X[1000:], scale * y[1000:]) > 0.88


def test_log_loss_path_outlasts_a_target_with_no_linear_part():
    X, _ = regression(6000, 3)
    y = X[:, 0] * X[:, 1] > 0
    model = ELMClassifier(60, loss="log_loss", random_state=0).fit(X[:5000], y[:5000])
    assert model.score(X[5000:], y[5000:]) > 0.95
    assert model.criterion_ == "holdout"
    assert model.n_passes_ < 125


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"loss": "log_loss"}, {"loss": "log_loss", "solver": "apg"}, {}]
)
@pytest.mark.parametrize("ratio", [0, 1])
def test_awkward_problems_give_sensible_models(options, ratio):
    X, _ = regression(60, 3)
    X[:, 0] += 3 * np.sign(X[:, 0])
    X, y = np.column_stack([X, X[:, 0]]), np.where(X[:, 0] > 0, "yes", "no")  # separable, repeated
    y[0] = "odd"  # missing from a fold
    model = ELMClassifier(15, l1_ratio=ratio, random_state=0, **options).fit(X, y)
    assert np.isfinite(model.predict_proba(X)).all()
    assert model.score(X[1:], y[1:]) == 1


@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
def test_a_huge_alpha_leaves_the_intercept(loss):
    X, y = classification(300, classes=4)
    model = ELMClassifier(20, alpha=100, l1_ratio=1, loss=loss).fit(X, y > 0)
    assert not model.coef_.any()
    assert not model._model.predictor.terms[0].scorer.layer.n_neurons
    np.testing.assert_allclose(model.predict_proba(X)[:, 1], 0.75, atol=0.01)


def test_predict_skips_unused_neurons():
    X, y = regression()
    model = ELMRegressor(100, alpha=0.01, l1_ratio=1, random_state=0).fit(X, y)
    assert (
        model._model.predictor.terms[0].scorer.layer.n_neurons
        == np.count_nonzero(model.coef_[5:])
        < 50
    )
    np.testing.assert_allclose(
        model.predict(X), model.hidden_.transform(X) @ model.coef_ + model.intercept_
    )


@pytest.mark.parametrize(
    "options", [{"loss": "log_loss"}, {"loss": "log_loss", "solver": "apg"}, {}]
)
def test_running_out_of_iterations_warns_in_the_unit_of_tol(options):
    X, y = classification()
    model = ELMClassifier(60, alpha=1e-5, l1_ratio=0.9, max_iter=1, random_state=0, **options)
    with pytest.warns(ConvergenceWarning, match=r"violation of \S+, above tol=1e-06"):
        model.fit(X, y)


@pytest.mark.parametrize(
    "options", [{}, {"l1_ratio": 0.5}, {"alpha": 1e-3, "solver": "apg"}, {"dtype": 32}]
)
@pytest.mark.parametrize(("n", "classes"), [(150, 2), (600, 3)])
def test_squared_loss_probabilities_are_calibrated(n, classes, options):
    X, y = classification(n + 3000, classes=classes)
    layer = HiddenLayer(120, dtype=f"float{options.get('dtype', 64)}")
    options = {name: value for name, value in options.items() if name != "dtype"}
    model = ELMClassifier(layer, random_state=0, **options).fit(X[:n], y[:n])
    chances, predicted = model.predict_proba(X[n:]), model.predict(X[n:])
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    np.testing.assert_array_equal(chances.argmax(axis=1), predicted)
    assert chances.max(axis=1).mean() == pytest.approx(np.mean(predicted == y[n:]), abs=0.08)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"l1_ratio": 0.5}, {"loss": "log_loss"}, {"solver": "apg"}]
)
def test_wide_sparse_rows_are_never_made_dense(options, monkeypatch):
    import tracemalloc

    monkeypatch.setattr(f"{SOLVERS}._MAX_CURVATURE_BYTES", 2**23)  # A sketch would take it all.
    X = sp.random_array(
        (400, 80_000), density=2.5e-3, format="csr", random_state=np.random.default_rng(0)
    )
    y = np.arange(400) % 2
    tracemalloc.start()
    model = ELMClassifier(50, alpha=0.02, tol=1e-3, random_state=0, **options).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.score(X, y) > 0.95
    assert peak < 0.25 * 8 * np.prod(X.shape)


def test_single_precision_log_loss_converges():
    X, y = classification(1000)
    single, double = (
        ELMClassifier(
            HiddenLayer(50, dtype=dtype), loss="log_loss", alpha=1e-4, random_state=0
        ).fit(X, y)
        for dtype in ("float32", "float64")
    )
    np.testing.assert_allclose(single.predict_proba(X), double.predict_proba(X), atol=5e-3)
