"""Monotone constraints hold for every row, and leave the model free in everything else."""

from dataclasses import replace

import dask
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import isotonic_regression, nnls
from sklearn.frozen import FrozenEstimator

from daskelm import ELMClassifier, ELMRegressor, load
from daskelm._math.kernels.active_set import pool_adjacent_violators
from daskelm._math.optimise.first_order import PointEvaluation, projected_gradients
from daskelm._terms.tiles import budget
from tests.helpers import contrary, limit_memory, regression, worst_move

pytestmark = pytest.mark.filterwarnings("ignore::daskelm.DriftWarning")
BOTH = {"up": 1, "down": -1}


def regressor(**options):
    return ELMRegressor(
        20, **{"tilings": 12, "max_iter": 10, "random_state": 0, "monotonic_cst": BOTH} | options
    )


@pytest.mark.parametrize("direction", [1, -1])
def test_pooling_is_isotonic_regression(direction):
    rng = np.random.default_rng(0)
    values, weights = rng.normal(size=(2, 8, 3)), rng.uniform(0.1, 5, (2, 8, 3))
    pooled = values.copy()
    pool_adjacent_violators(
        pooled.ravel(), weights.ravel(), np.array([[0, 48, 3, 8, 7, direction]])
    )
    for i, j in np.ndindex(2, 3):
        own = isotonic_regression(
            values[i, :7, j], weights=weights[i, :7, j], increasing=direction > 0
        )
        np.testing.assert_allclose(pooled[i, :, j], [*own.x, values[i, 7, j]])


@pytest.mark.parametrize("bound", [6, 0.1])
def test_projected_steps_solve_nonnegative_least_squares(bound):
    """Also where the metric understates the curvature."""
    rng = np.random.default_rng(0)
    A, b, x = rng.normal(size=(30, 6)), rng.normal(size=30), np.zeros(6)

    def objective(x, _):
        return PointEvaluation(0.0, A.T @ (A @ x - b), bound * (A**2).sum(axis=0))

    projected_gradients(objective, lambda x, _: x.clip(0, out=x), x, 500, 1e-9)
    np.testing.assert_allclose(x, nnls(A, b)[0], atol=1e-6)


def test_the_table_tempts_a_free_model():
    X, y = contrary()
    assert worst_move(regressor(monotonic_cst=None).fit(X, y).predict, X, "up", 1) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "how"),
    [
        ({}, {}),
        ({"loss": "poisson"}, {"sample_weight": np.linspace(0, 2, 800)}),
        ({"loss": "gamma"}, {"groups": "kind"}),
        ({"loss": "huber"}, {"time": "when"}),
    ],
)
def test_no_row_moves_the_wrong_way(options, how, tmp_path):
    X, y = contrary()
    regressor(**options).fit(X, np.exp(y / 3), **how).save(tmp_path / "model.elm")
    model = load(tmp_path / "model.elm")
    assert model.monotonic_cst == BOTH
    for name, direction in BOTH.items():
        assert worst_move(model.predict, X, name, direction) < 1e-9
        assert worst_move(model.predict, X, name, -direction) > 0.01


@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
def test_probabilities(loss):
    X, y = contrary()
    model = ELMClassifier(
        20, loss=loss, tilings=12, max_iter=10, monotonic_cst=BOTH, random_state=0
    )
    model.fit(X, y > np.quantile(y, 0.8))

    def chance(rows):
        return model.predict_proba(rows)[:, 1]

    assert worst_move(chance, X, "up", 1) < 1e-9 < 0.01 < worst_move(chance, X, "up", -1)


def test_a_constrained_column_interacts():
    X = np.random.default_rng(0).uniform(size=(1500, 3))
    y = X[:, 0] * (X[:, 1] > 0.5) * 2 + X[:, 0] * X[:, 2]
    model = regressor(tilings=64, monotonic_cst=[1, 0, 1]).fit(X[:1200], y[:1200])
    assert model.score(X[1200:], y[1200:]) > 0.93  # a sum of functions of one column has 0.83


def test_it_needs_no_other_option():
    X, y = contrary(60)
    model = ELMRegressor(10, monotonic_cst=[1], max_iter=10, random_state=0).fit(
        X[["up"]], X["up"] + y / 10
    )
    assert worst_move(model.predict, X[["up"]], "up", 1) < 1e-9
    assert model.score(X[["up"]], X["up"]) > 0.5


def test_passes_on_a_cluster(client, monkeypatch):
    limit_memory(monkeypatch, 200)
    monkeypatch.setattr(budget, "FIRST_PASSES", 1)
    monkeypatch.setattr(budget, "WARM_PASSES", 2)
    X, y = contrary(400)
    local = regressor().fit(X, y)
    with dask.config.set({"scheduler": client, "daskelm.block-bytes": 8000}):
        remote = regressor().fit(X, y)
    assert remote.solver_ == "chebyshev" and remote.n_passes_ == local.n_passes_
    np.testing.assert_allclose(remote.predict(X), local.predict(X), atol=1e-3)


@pytest.mark.parametrize("place", [1, 2], ids=["curves", "tiles"])
def test_a_file_that_breaks_the_order_is_refused(tmp_path, place):
    model = regressor().fit(*contrary())
    terms = list(model._fitted.terms)
    terms[place] = replace(terms[place], weights=-terms[place].weights - 1)
    model._fitted = replace(model._fitted, terms=tuple(terms))
    model.save(tmp_path / "model.elm")
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path / "model.elm")


@pytest.mark.parametrize(
    ("options", "how", "message"),
    [
        ({"monotonic_cst": {"upp": 1}}, {}, "no column 'upp'"),
        ({"monotonic_cst": {"kind": 1}}, {}, "'kind' is a category"),
        ({"monotonic_cst": {"when": 1}}, {}, "'when' is a timestamp"),
        ({"monotonic_cst": {"up": 2}}, {}, "-1, 0 or 1"),
        ({"monotonic_cst": "up"}, {}, "-1, 0 or 1"),
        ({"monotonic_cst": [1, 0]}, {}, "2 entries"),
        ({"l1_ratio": 0.5, "tilings": 0}, {}, "l1_ratio does not work with monotonic_cst"),
        ({"series": "up"}, {"time": "when"}, "'up' is the time or names a series"),
    ],
)
def test_refusals(options, how, message):
    with pytest.raises(ValueError, match=message):
        regressor(**options).fit(*contrary(300), **how)


def test_refusals_of_outputs_layers_and_updates():
    X, y = contrary(300)
    with pytest.raises(ValueError, match="one target, or two classes"):
        ELMClassifier(10, monotonic_cst=BOTH).fit(X, pd.qcut(y, 3, labels=False))
    layer = FrozenEstimator(ELMRegressor(10).fit(X, y).hidden_)
    with pytest.raises(ValueError, match="frozen layer"):
        ELMRegressor(layer, monotonic_cst=BOTH).fit(X, y)
    with pytest.raises(ValueError, match="monotone constraints cannot merge"):
        (model := regressor(tilings=2).fit(X, y)).merge(model)


@pytest.mark.slow
def test_the_layer_does_not_rebuild_a_constrained_column_from_its_proxy():
    rng = np.random.default_rng(0)
    size = rng.uniform(size=1500)
    X = np.c_[size, size + rng.normal(0, 0.05, 1500)]
    model = regressor(tilings="auto", monotonic_cst=[1, 0]).fit(
        X, 10 * size + rng.normal(0, 0.1, 1500)
    )
    np.testing.assert_allclose(model.predict([[0.2, 0.8], [0.8, 0.2]]), [2, 8], atol=1.5)


@pytest.mark.parametrize("direction", [1, -1])
def test_a_true_constraint_costs_little_on_a_small_table(direction):
    X, noise = regression(1240, 4)
    mean = 3 * direction * X[:, 3]
    errors = [
        np.std(
            ELMRegressor(monotonic_cst=constraint, random_state=0)
            .fit(X[:240], (mean + noise / 5)[:240])
            .predict(X[240:])
            - mean[240:]
        )
        for constraint in ({3: direction}, None)
    ]
    assert errors[0] < 1.5 * errors[1]
