"""Huber's loss finds its threshold, its optimum, and the signal among wild targets."""

import dask
import numpy as np
import pytest
from scipy.special import huber

from daskelm import ELMRegressor, load
from tests.helpers import frozen, regression, weights


def corrupted(y):
    return np.where(np.random.default_rng(1).random(len(y)) < 0.02, y + 100, y)


@pytest.mark.parametrize("solver", ["newton", "apg"])
def test_no_direction_lowers_the_objective(solver):
    (X, y), w = regression(), weights(400)
    model = ELMRegressor(frozen(X, 10), loss="huber", alpha=0.01, solver=solver, tol=1e-8)
    model.fit(X, y := corrupted(y), w)
    H, threshold = model.hidden_.transform(X), model._fitted.loss.threshold

    def objective(b):
        return w @ huber(threshold, H @ b[1:] + b[0] - y) / w.sum() + 0.005 * b[1:] @ b[1:]

    b = np.r_[model.intercept_, model.coef_]
    slopes = [(objective(b + step) - objective(b - step)) / 2e-5 for step in 1e-5 * np.eye(len(b))]
    np.testing.assert_allclose(slopes, 0, atol=1e-5)


@pytest.mark.parametrize(("noise", "level"), [(1e-3, 0), (1e3, 1e7)])
def test_the_threshold_follows_the_residuals(noise, level, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 2))
    y = level + noise * corrupted(20 * X[:, 0] + rng.normal(size=1000))
    ELMRegressor(10, loss="huber", random_state=0).fit(X, y).save(tmp_path / "model.elm")
    model = load(tmp_path / "model.elm")
    assert 1.6 < model._fitted.loss.threshold / noise < 3.2
    assert np.abs((model.predict(X) - level) / noise - 20 * X[:, 0]).mean() < 0.5


@pytest.mark.parametrize("tilings", [0, 16])
def test_wild_targets_cost_little(tilings):
    X, y = regression(3500, 3)

    def error(loss, targets):
        model = ELMRegressor(
            50, loss=loss, tilings=tilings, alpha=1e-4, max_iter=20, random_state=0
        )
        return np.std(model.fit(X[:2000], targets[:2000]).predict(X[2000:]) - y[2000:])

    clean = error("squared_error", y)
    assert error("huber", corrupted(y)) < 1.2 * clean < error("squared_error", corrupted(y)) / 2


def test_tiles_keep_a_signal_that_dwarfs_the_threshold():
    X, y = regression(600)
    model = ELMRegressor(10, loss="huber", tilings=8, random_state=0)
    assert model.fit(X, 1e4 * X[:, 0] + y).score(X, 1e4 * X[:, 0]) > 0.99999


def test_on_a_cluster(client):
    X, y = regression()
    model = ELMRegressor(10, loss="huber", alpha=0.01, random_state=0)
    local = model.fit(X, corrupted(y)).predict(X)
    with dask.config.set({"scheduler": client, "daskelm.block-bytes": 10_000}):
        np.testing.assert_allclose(model.fit(X, corrupted(y)).predict(X), local, atol=1e-4)


def test_a_constant_target_and_several():
    X, y = regression(50)
    np.testing.assert_allclose(ELMRegressor(5, loss="huber").fit(X, 0 * y + 7).predict(X), 7)
    with pytest.raises(ValueError, match="needs one target"):
        ELMRegressor(5, loss="huber").fit(X, np.c_[y, y])


def test_tiles_find_a_weak_pattern_beside_a_strong_signal():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12_000, 4))
    truth = 100 * X[:, 0] + np.sign(np.sin(4 * X[:, 1]) * X[:, 2])
    y = truth + 0.3 * rng.normal(size=12_000)
    model = ELMRegressor(loss="huber", random_state=0).fit(X[:9000], y[:9000])
    errors = np.abs(model.predict(X[9000:]) - truth[9000:])
    assert np.median(errors) < 0.5  # The pattern's size is 1.


@pytest.mark.parametrize("kind", ["skewed", "rare"])
def test_a_large_effect_in_few_rows_is_not_taken_for_outliers(kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 4))
    X[:, 0] = np.exp(1.5 * X[:, 0]) if kind == "skewed" else 30 * (rng.random(6000) < 0.01)
    means = 3 * X[:, 0] + np.sin(X[:, 1])
    model = ELMRegressor(loss="huber", random_state=0).fit(X, rng.normal(means, 0.3))
    assert np.sqrt(np.mean((model.predict(X) - means) ** 2)) < 0.15
