"""Days of unusual sales: closures, stock-outs, the time before a launch, and bulk orders."""

import numpy as np
import pytest

from daskelm import ELMRegressor
from tests.forecasts.test_models import fitted, panel

N_DAYS, HORIZON = 314, 14
LAST_DAY = N_DAYS - HORIZON - 1


def shops(n_series):
    """Return a table, its series and days, and the usual sales, which are higher at weekends."""
    X, series, days = panel(n_series, N_DAYS)
    return X, series, days, np.geomspace(40, 200, n_series)[series] * (1 + 0.3 * (days % 7 > 4))


def forecast(X, days, means, **options):
    """Return the forecast of the last days from Poisson sales, with its ``mean`` and ``actual``."""
    y, is_past = np.random.default_rng(1).poisson(means), days <= LAST_DAY
    model = fitted(X[is_past], y[is_past], series="id", horizon=HORIZON, **options)
    result = model.forecast(future=X[~is_past], interval=0.9)
    return result.assign(mean=means[~is_past], actual=y[~is_past])


def assert_intervals_suit_poisson_noise(result):
    assert result.actual.between(result.lower, result.upper).mean() > 0.8
    assert np.mean((result.upper - result.lower) / np.sqrt(result["mean"])) < 5  # 3.3 is ideal.


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
@pytest.mark.parametrize("n_series, n_closed", [(1, 1), (20, 6), (20, 20)])
def test_a_closure_that_an_input_explains_leaves_the_level(loss, n_series, n_closed):
    X, series, days, means = shops(n_series)
    is_closed_day = np.random.default_rng(0).random(N_DAYS) < 0.05
    is_closed = is_closed_day[days] | ((series < n_closed) & (days > LAST_DAY - 7))
    X["open"] = ~is_closed | (days > LAST_DAY)
    result = forecast(X, days, means * X["open"].to_numpy(), loss=loss)
    assert np.abs(result.prediction / result["mean"] - 1).mean() < 0.1
    if n_series > 1:
        assert_intervals_suit_poisson_noise(result)


def test_a_closure_that_fills_an_update_leaves_the_level():
    X, _, days, means = shops(20)
    X["open"] = (np.random.default_rng(0).random(len(X)) > 0.05) & (days <= LAST_DAY)
    y, is_past = np.random.default_rng(1).poisson(means * X["open"]), days <= LAST_DAY
    model = fitted(X[is_past], y[is_past], series="id", horizon=7, loss="poisson")
    is_closed_week, is_next_week = ~is_past & (days <= LAST_DAY + 7), days > LAST_DAY + 7
    model.partial_fit(X[is_closed_week], y[is_closed_week])
    predictions = model.predict(X[is_next_week].assign(open=True))
    assert np.abs(predictions / means[is_next_week] - 1).mean() < 0.1


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_a_launch_does_not_widen_the_intervals_of_other_series(loss):
    X, series, days, means = shops(40)
    launches = np.r_[np.zeros(37), LAST_DAY - np.array([20, 35, 50])]
    result = forecast(X, days, means * (days >= launches[series]), loss=loss)
    assert_intervals_suit_poisson_noise(result[: 37 * HORIZON])


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_a_planned_launch_is_forecast_like_an_average_series(loss):
    X, series, days, means = shops(30)
    launches = np.zeros(30)
    launches[::3], launches[15] = np.linspace(50, 250, 10), LAST_DAY + 5
    X["listed"] = days >= launches[series]
    result = forecast(X, days, means * X["listed"].to_numpy(), loss=loss)
    before, after = np.split(result.prediction[result.id == "s15"].to_numpy(), [4])
    assert before.max() < 15
    assert 0.6 < after.mean() / means.mean() < 1.3


def test_a_backtest_needs_the_weights_that_hide_a_stock_out():
    X, _, days, means = shops(5)
    in_stock = (days <= LAST_DAY - 7) | (days > LAST_DAY)
    y, weights = np.random.default_rng(0).poisson(means * in_stock), in_stock.astype(float)
    model = ELMRegressor(20, tilings=8, series="id", horizon=HORIZON, random_state=0)
    model.fit(X, y, weights, time="when")
    result = model.backtest(X, y, origins=1, sample_weight=weights)
    assert result.prediction.sum() == pytest.approx(result.target.sum(), rel=0.05)
    with pytest.raises(ValueError, match="a backtest needs them too"):
        model.backtest(X, y, origins=1)


def test_spikes_that_recur_stay_in_the_quantiles():
    X, _, days, means = shops(30)
    rng = np.random.default_rng(0)
    y, is_past = rng.poisson(means * np.where(rng.random(len(X)) < 0.04, 15, 1)), days <= LAST_DAY
    model = fitted(X[is_past], y[is_past], series="id", horizon=HORIZON, loss="poisson")
    highs = model.forecast(quantiles=[0.99])["q0.99"]
    assert np.median(highs.to_numpy() / means[~is_past]) > 8


def test_each_target_of_a_planned_launch_gets_its_own_average():
    X, series, days, means = shops(30)
    launches = np.zeros(30)
    launches[::3], launches[15] = np.linspace(50, 250, 10), LAST_DAY + 1
    X["listed"] = days >= launches[series]
    y = np.random.default_rng(0).poisson(means * X["listed"])[:, None] * [1, 1000]
    model = fitted(X[days <= LAST_DAY], y[days <= LAST_DAY], series="id", horizon=HORIZON)
    predictions = model.predict(X[(series == 15) & (days > LAST_DAY)]).mean(axis=0)
    np.testing.assert_allclose(predictions, means.mean() * np.array([1, 1000]), rtol=0.4)


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_a_bulk_order_on_the_last_day_is_no_new_level(loss):
    X, series, days, means = shops(20)
    result = forecast(X, days, means * np.where((series < 5) & (days == LAST_DAY), 5, 1), loss=loss)
    ordered = result[: 5 * HORIZON]
    assert ordered.prediction.sum() < 1.35 * ordered["mean"].sum()


def test_bulk_orders_that_recur_count_towards_the_mean():
    X, _, days, means = shops(40)
    orders = np.where(np.random.default_rng(0).random(len(X)) < 0.03, 25, 1)
    result = forecast(X, days, means * orders)
    expected = (1 + 0.03 * 24) * means[days > LAST_DAY]
    assert 0.78 < np.median(result.prediction / expected) < 1.2
