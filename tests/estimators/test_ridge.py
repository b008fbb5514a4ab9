"""Each shortcut against its slow definition, or against scikit-learn."""

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from sklearn.linear_model import LinearRegression, Ridge, RidgeClassifierCV, RidgeCV
from sklearn.metrics import r2_score

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer
from daskelm._math.arrays import dense
from tests.helpers import classification, frozen, regression, weights

pytestmark = pytest.mark.usefixtures("small_blocks")
ALPHAS = np.logspace(-6, 1, 8)


def refitted(H, y, w, penalty):
    """Leave-one-out predictions by brute force."""
    others = ~np.eye(len(y), dtype=bool)
    model = Ridge(penalty, solver="svd") if penalty else LinearRegression()
    model.tol = 1e-12  # which is no argument of LinearRegression before scikit-learn 1.7
    return np.array([model.fit(H[o], y[o], w[o]).predict(H[~o])[0] for o in others])


@pytest.mark.parametrize("outputs", [None, 1, 3])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("solver", "n"), [("gram", 1000), ("qr", 300), ("auto", 30), ("qr", 30)])
def test_matches_ridge_cv(solver, n, weighted, outputs):
    X, y = regression(n, outputs=outputs)
    w = weights(n) if weighted else np.ones(n)
    model = ELMRegressor(40, alpha=ALPHAS, solver=solver, random_state=0)
    H = model.fit(X, y, w if weighted else None).hidden_.transform(X)
    expected = RidgeCV(ALPHAS * w.sum(), store_cv_results=True).fit(H, y, w)
    losses = expected.cv_results_.reshape(n, -1, len(ALPHAS)).mean(axis=1).sum(axis=0) / w.sum()
    assert model.solver_ == solver.replace("auto", "rows")
    np.testing.assert_allclose(model.loss_path_, losses, rtol=1e-6)
    np.testing.assert_allclose(model.predict(X), expected.predict(H).reshape(y.shape), atol=1e-6)
    np.testing.assert_allclose(model.predict(X), H @ model.coef_.T + model.intercept_, atol=1e-10)


@pytest.mark.parametrize(("solver", "n_neurons"), [("gram", 10), ("qr", 10), ("auto", 60)])
def test_matches_refitting(solver, n_neurons):
    (X, y), w = regression(40, outputs=2), weights(40)
    model = ELMRegressor(n_neurons, alpha=[0.01], solver=solver, random_state=0).fit(X, y, w)
    H = model.hidden_.transform(X)
    expected = refitted(H, y, w, 0.01 * w.sum())
    np.testing.assert_allclose(model.loo_predict(X, y, w), expected, atol=1e-8)
    assert model.loss_path_[0] == pytest.approx(np.average((expected - y) ** 2, 0, w).mean())

    A, new = np.column_stack([np.ones(40), H]), X[:5] + 1
    inverse = np.linalg.inv(
        A.T @ (w[:, None] * A) + 0.01 * w.sum() * np.diag([0] + [1] * H.shape[1])
    )
    np.testing.assert_allclose(model.leverage(X, w), w * np.diag(A @ inverse @ A.T), atol=1e-9)
    A = np.column_stack([np.ones(5), model.hidden_.transform(new)])
    np.testing.assert_allclose(model.leverage(new), np.diag(A @ inverse @ A.T), atol=1e-9)


def test_single_precision_leverage_survives_outliers():
    X, y = regression(3000)
    X[:3] *= 300
    layer = HiddenLayer(40, weights="ternary")
    model = ELMRegressor(layer, alpha=ALPHAS, random_state=0).fit(X, y)
    expected = RidgeCV(ALPHAS * 3000, store_cv_results=True, gcv_mode="svd")
    expected.fit(model.hidden_.transform(X), y)
    np.testing.assert_allclose(model.loss_path_, expected.cv_results_.mean(axis=0), rtol=1e-6)


def test_qr_is_accurate_at_a_condition_number_of_1e10():
    X, y = regression(500)
    noise = np.random.default_rng(1).normal(size=500)
    X, y = np.column_stack([X, X[:, 0] + 2e-10 * noise]), y + noise
    layer = frozen(X, 8, weights="gaussian")
    H = layer.transform(X)
    assert 1e10 < np.linalg.cond(H) < 1e11
    Q = np.linalg.qr(np.column_stack([np.ones(500), H]))[0]

    def error(**options):
        model = ELMRegressor(layer, **options).fit(X, y)
        return model.solver_, np.abs(model.predict(X) - Q @ (Q.T @ y)).max()

    assert error(alpha=0, solver="qr")[1] < 1e-4 < 1 < error(alpha=0, solver="gram")[1]
    for alpha in (0, 1e-30, [1e-30, 1]):
        assert error(alpha=alpha) == ("qr", pytest.approx(0, abs=1e-4))


@pytest.mark.parametrize("solver", ["auto", "gram", "qr"])
def test_no_penalty_is_the_minimum_norm_solution(solver):
    X, y = regression(20)
    model = ELMRegressor(60, alpha=0, solver=solver, random_state=0).fit(X, y)
    H = model.hidden_.transform(X)
    expected = np.linalg.pinv(H - H.mean(axis=0), rcond=1e-12) @ (y - y.mean())
    np.testing.assert_allclose(model.coef_, expected, atol=1e-7)


@pytest.mark.parametrize("solver", ["auto", "gram", "qr"])
@pytest.mark.parametrize("criterion", ["loo", "gcv"])
def test_an_interpolating_candidate_cannot_win(solver, criterion):
    X, _ = regression(30)
    y = np.random.default_rng(5).normal(size=30)
    model = ELMRegressor(40, alpha=[0, 1e-30, 10], solver=solver, criterion=criterion).fit(X, y)
    assert model.alpha_ == 10
    assert not np.isnan(model.loss_path_).any()


def test_gcv_is_its_formula():
    X, y = regression(100)
    model = ELMRegressor(20, alpha=ALPHAS, criterion="gcv", random_state=0).fit(X, y)
    H = model.hidden_.transform(X)
    H -= H.mean(axis=0)
    for alpha, loss in zip(ALPHAS, model.loss_path_, strict=True):
        hat = H @ np.linalg.solve(H.T @ H + 100 * alpha * np.eye(25), H.T) + 1 / 100
        assert loss == pytest.approx(np.mean((y - hat @ y) ** 2) / (1 - np.trace(hat) / 100) ** 2)
    assert model.n_passes_ == 2


@pytest.mark.parametrize(("n", "n_neurons", "seed"), [(60, 100, 0), (150, 100, 1), (800, 60, 2)])
def test_the_grid_loses_under_a_thousandth(n, n_neurons, seed):
    X, y = regression(n, 3, seed=seed)
    model = ELMRegressor(n_neurons, random_state=seed).fit(X, y)
    H, centre = model.hidden_.transform(X), np.log(model.alpha_)

    def press(log_alpha):
        return -RidgeCV([n * np.exp(log_alpha)]).fit(H, y).best_score_

    assert model.alphas_.min() < model.alpha_ < model.alphas_.max()
    assert (
        model.loss_path_.min() < 1.001 * minimize_scalar(press, bounds=(centre - 3, centre + 3)).fun
    )


@pytest.mark.parametrize("alpha", [0, 1e-3])
def test_neuron_step_matches_refitting_each_prefix(alpha):
    X, y = regression(60)
    X = np.column_stack([X, X[:, 0], np.ones(60)])  # dependent columns must do no harm
    model = ELMRegressor(
        HiddenLayer(35, weights="gaussian"), alpha=alpha, neuron_step=10, random_state=0
    )
    H, sizes = model.fit(X, y).hidden_.transform(X), [10, 20, 30, 35]
    predictions = [refitted(H[:, : 7 + m], y, np.ones(60), 60 * alpha) for m in sizes]
    np.testing.assert_allclose(model.loss_path_, np.mean((predictions - y) ** 2, axis=1), rtol=1e-6)
    best = model.loss_path_.argmin()
    assert model.n_neurons_ == sizes[best]
    assert not model.coef_[7 + model.n_neurons_ :].any()
    np.testing.assert_allclose(model.loo_predict(X, y), predictions[best], atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"solver": "qr"}, {"l1_ratio": 0.5}, {"loss": "log_loss"}])
def test_weights_equal_repeated_rows(options):
    X, y = classification(200)
    counts = np.random.default_rng(0).integers(0, 4, 200)
    model = ELMClassifier(frozen(X), alpha=0.01, tol=1e-10, **options)
    expected = model.fit(X.repeat(counts, axis=0), y.repeat(counts)).decision_function(X)
    np.testing.assert_allclose(model.fit(X, y, counts).decision_function(X), expected, atol=1e-7)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 5}])
def test_classifier_matches_ridge_classifier(classes, class_weight):
    X, y = classification(300, classes=classes + 1)
    y = y.clip(1) - 1
    model = ELMClassifier(30, alpha=[0.01], class_weight=class_weight, random_state=0).fit(X, y)
    total = len(y) + 4 * np.sum(y == 0) * isinstance(class_weight, dict)
    H = model.hidden_.transform(X)
    expected = RidgeClassifierCV([0.01 * total], class_weight=class_weight).fit(H, y)
    np.testing.assert_allclose(model.decision_function(X), expected.decision_function(H), atol=1e-8)
    assert model.score(X, y) == pytest.approx(expected.score(H, y))


def test_score_is_r2():
    (X, y), w = regression(outputs=3), weights(400)
    model = ELMRegressor(20).fit(X, y)
    assert model.score(X, y, w) == pytest.approx(r2_score(y, model.predict(X), sample_weight=w))


def test_importances_are_the_papers_relevance():
    X, y = regression(1000, 8)
    model = ELMRegressor(120, random_state=0).fit(X, y)
    all_weights = np.vstack([np.eye(8), dense(model.hidden_._features.layer.neurons[0].weights)])
    relevance = np.abs(model.coef_[:, None] * all_weights).sum(axis=0)
    np.testing.assert_allclose(model.relevance_, relevance / relevance.sum())
    assert {1, 2} == set(np.argsort(-relevance)[:2])


@pytest.mark.parametrize(("n", "n_neurons"), [(400, 10), (400, 200), (30, 40)])
def test_many_outputs_match_ridge_cv(n, n_neurons):
    X, y = regression(n)
    Y = np.sin(y[:, None] + np.arange(150)) + np.random.default_rng(0).normal(size=(n, 150))
    Y /= Y.std(axis=0)  # targets of unlike sizes would count by their own variances
    model = ELMRegressor(n_neurons, alpha=ALPHAS, random_state=0).fit(X, Y)
    expected = RidgeCV(ALPHAS * n, store_cv_results=True).fit(model.hidden_.transform(X), Y)
    np.testing.assert_allclose(model.loss_path_, expected.cv_results_.mean(axis=(0, 1)), rtol=1e-6)


@pytest.mark.parametrize("alpha", [1e-7, 1e-3])
def test_a_wide_layers_validation_is_its_leave_one_out_error(alpha):
    """Most of its leverages come from float32, in several runs of rows."""
    X, y = regression(1100, 8)
    X[:3] *= 8  # for leverages near one
    model = ELMRegressor(500, alpha=alpha, random_state=0).fit(X, y, w := weights(1100))
    errors = (y - model._model.predictor.clipped(model.loo_predict(X, y, w)[:, None])[:, 0]) ** 2
    assert model.validation_["rmse"] == pytest.approx(np.average(errors, weights=w) ** 0.5, 1e-5)


@pytest.mark.parametrize("unit", [1, 1e-30])
def test_a_wide_layer_is_validated_by_its_exact_leave_one_out_errors(unit):
    """Its leverages are found in float32, but for those of heavy rows, which are near 1."""
    X, y = regression(1200, 12)
    w = unit * np.where(np.arange(1200) < 5, 1e4, 1)
    model = ELMRegressor(500, alpha=1e-3, random_state=0).fit(X, y, w)
    errors = model.loo_predict(X, y, w) - y
    assert model.validation_["rmse"] == pytest.approx(np.average(errors**2, weights=w) ** 0.5, 1e-6)
