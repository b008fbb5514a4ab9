"""Predictions stay sensible outside a model's support, the region of its training rows.

A *hole* is a wide interval inside a column's range that held no training rows.
"""

import numpy as np
import pandas as pd
import pytest

from daskelm import ELMRegressor, HiddenLayer


def weather(n_days, trend=0.0):
    """Return rows whose mean target changes by chance from day to day, their targets and days."""
    rng = np.random.default_rng(0)
    hours = rng.uniform(0, 24 * n_days, 150 * n_days)
    frame = pd.DataFrame({"when": pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h")})
    frame["x"] = rng.normal(size=len(hours))
    days = (hours // 24).astype(int)
    y = frame["x"] + rng.normal(size=n_days)[days] + trend * days + 0.3 * rng.normal(size=len(days))
    return frame, y, days


@pytest.mark.parametrize(
    "model",
    [
        ELMRegressor(300),
        ELMRegressor(HiddenLayer(60, weights="adaptive")),
        ELMRegressor(20, tilings=32),
    ],
    ids=["default", "adaptive", "tiles"],
)
def test_a_forecast_does_not_follow_the_last_days_weather(model):
    X, y, days = weather(60)
    model.set_params(random_state=0).fit(X[days < 30], y[days < 30])
    later = days >= 30
    errors = model.predict(X[later]) - y[later]
    assert np.sqrt(np.mean(errors**2)) < 1.4 * (y - X["x"])[later].std()


def test_a_near_forecast_keeps_the_recent_level():
    X, y, days = weather(103, trend=0.5)
    model = ELMRegressor(100, random_state=0).fit(X[days < 100], y[days < 100])
    assert model.predict(X[days >= 100]).mean() > 42  # The trend ends at 50, and averages 25.


def test_predictions_stay_near_the_targets_range_unless_the_settings_are_explicit():
    X = np.random.default_rng(0).uniform(size=(500, 1)) + np.zeros(2)
    X[:, 1] += np.random.default_rng(1).uniform(0, 0.01, 500)
    y = 100 * (X[:, 1] - X[:, 0])
    far = np.array([[0.0, 1.0], [1.0, 0.0]])  # Each value is within its column's range.
    default = ELMRegressor(5, random_state=0).fit(X, y)
    np.testing.assert_allclose(default.predict(far), [1.25, 0], atol=0.02)
    explicit = ELMRegressor(HiddenLayer(5, weights="ternary"), random_state=0).fit(X, y)
    assert explicit.predict(far)[0] > 50


@pytest.mark.filterwarnings("ignore:An update keeps")
def test_an_update_widens_the_support():
    X, y, days = weather(40)
    model = ELMRegressor(100, random_state=0).fit(X[days < 30], y[days < 30])
    model.partial_fit(X[days >= 30], y[days >= 30] + 10)
    expected = model.hidden_.transform(X) @ model.coef_ + model.intercept_
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-6)


def test_a_hole_in_time_is_not_filled_with_wild_values():
    X, y, days = weather(60)
    hole = (days >= 20) & (days < 40)
    model = ELMRegressor(500, random_state=0).fit(X[~hole], y[~hole])
    errors = model.predict(X[hole]) - y[hole]
    assert np.sqrt(np.mean(errors**2)) < 1.3 * (y - X["x"])[hole].std()


def test_a_hole_is_bridged_by_a_straight_line_until_an_update_fills_it():
    X = np.random.default_rng(0).uniform(-3, 3, (3000, 1))
    y = np.sin(3 * X[:, 0])
    outside = np.abs(X[:, 0]) > 1
    model = ELMRegressor(100, random_state=0).fit(X[outside], y[outside])
    np.testing.assert_allclose(model.predict(X[~outside]), np.sin(3) * X[~outside, 0], atol=0.03)
    model.partial_fit(X[~outside], y[~outside])
    assert model.score(X, y) > 0.95


def test_the_tail_of_a_cluster_is_no_hole():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 1)) + 100 * (np.arange(2000) % 2)[:, None]
    ((_, low, high),) = ELMRegressor(random_state=0).fit(x, np.sin(x[:, 0]))._model.support.holes
    assert x[::2].max() + 0.5 < low < 10 and 90 < high < x[1::2].min() - 0.5
