"""The series' histories and smoothers, against their slow definitions."""

import dask
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from daskelm._data.rows.block import Block
from daskelm._estimators.conversion import rows_of
from daskelm._fit.forecast.errors import _error_shares
from daskelm._fit.forecast.normalise import _regression, windows_at
from daskelm._terms.series.history import CellGrid, naive_errors, seasonal_naive
from daskelm._terms.series.index import SeriesIndex
from daskelm._terms.series.mixture import TARGETS, Coupling
from daskelm._terms.series.seasons import find_periods
from daskelm._terms.series.smoothers import LEVEL_RATES, TREND_RATES, Bank
from daskelm._terms.series.time_axis import TimeAxis

BANK = Bank(periods=(7,), slow_half_lives=np.array([9.0]))


def advanced(values):
    states = BANK.new_states(len(values))
    BANK.advance(states, values, 0)
    return states


def test_levels_without_a_trend_or_a_season_are_exponential_means():
    values = np.random.default_rng(0).normal(50, 5, (1, 80))
    states, series = advanced(values), pd.Series(values[0])
    expected = [series.ewm(alpha=rate, adjust=False).mean().iloc[-1] for rate in LEVEL_RATES]
    np.testing.assert_allclose(states.smoothers[0, 0, 0, :: len(TREND_RATES)], expected)
    assert states.slow[0, 0, 0] == pytest.approx(series.ewm(halflife=9).mean().iloc[-1])


@pytest.mark.parametrize("seed", range(5))
def test_running_on_in_parts_and_repeating_old_steps_changes_nothing(seed):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((4, 60)) < 0.2, np.nan, rng.gamma(3, 5, (4, 60)))
    cut = rng.integers(5, 55)
    states = advanced(values[:, :cut])
    BANK.advance(states, values[:, cut - 3 :], cut - 3)
    for name, expected in vars(advanced(values)).items():
        np.testing.assert_array_equal(getattr(states, name), expected)


def test_one_wild_value_is_skipped_but_two_are_a_step():
    calm = np.random.default_rng(0).normal(50, 1, 60)
    states = advanced(np.array([np.r_[calm, 50, 5000], np.r_[calm, 5000, 5000]]))
    once, twice = BANK.forecasts(states, np.arange(2), np.full(2, 62)).average
    assert abs(once - 50) < 3 and twice > 1000


def test_a_wild_value_that_is_given_again_is_still_no_step():
    values = np.r_[np.random.default_rng(0).normal(50, 1, 60), 5000][None]
    states = advanced(values)
    BANK.advance(states, values[:, -1:], 60)
    np.testing.assert_array_equal(states.smoothers, advanced(values).smoothers)


def test_the_naive_forecast_repeats_the_last_known_value_of_each_phase():
    values = np.arange(30.0)[None].repeat(2, axis=0)
    values[1, 24] = np.nan
    forecast = seasonal_naive(values, 7, np.arange(2)[:, None], np.arange(30, 40)[None])
    np.testing.assert_array_equal(forecast[0], np.r_[23:30, 23:26])
    assert forecast[1, 1] == 17
    assert naive_errors(values, 7)[0] == 7


@pytest.mark.parametrize(("period", "expected"), [(12, (12,)), (5, (5,)), (1, ())])
def test_a_period_is_found_on_numbered_steps(period, expected):
    rng = np.random.default_rng(0)
    values = np.resize(rng.normal(0, 5, period), 120) + rng.normal(size=(6, 120)).cumsum(axis=1)
    assert find_periods(values, TimeAxis(0, False, 0.0, 1.0)) == expected


def test_histories_from_a_pass_in_runs_are_the_cells_means(monkeypatch):
    monkeypatch.setattr("daskelm._terms.series.history.MAX_CELLS", 60)
    rng = np.random.default_rng(0)
    X, y, weights = (
        rng.integers([9, 20], size=(400, 2)) * 1.0,
        rng.normal(size=(400, 1)),
        0.1 + rng.random(400),
    )
    axis = TimeAxis(1, False, 0.0, 1.0).spanning(X[:, 1])
    grid = CellGrid(axis, SeriesIndex.of(X[:, :1], (0,)), 0, 1)
    sums = pd.DataFrame({"y": weights * y[:, 0], "w": weights}).groupby(list(X.T)).sum()
    with dask.config.set({"daskelm.block-bytes": 1000}):
        for rows in axis.mark(Block(X, y, weights)), rows_of(X, y, weights).apply(axis.mark):
            runs = [history[TARGETS] for history in grid.histories(rows, Coupling("add"))]
            assert len(runs) == 3
            np.testing.assert_allclose(np.vstack(runs), (sums.y / sums.w).unstack())


def test_the_variance_that_series_and_steps_share_is_recovered():
    rng = np.random.default_rng(0)
    run, series, step = np.indices((60, 20, 10)).reshape(3, -1)
    parts = rng.normal(size=(60, 1, 1)), rng.normal(size=(60, 20, 1)), rng.normal(size=(60, 1, 10))
    shares = np.array([0.1, 0.4, 0.2, 0.3])
    errors = sum(map(np.multiply, np.sqrt(shares), [*parts, rng.normal(size=(60, 20, 10))]))
    found = _error_shares(errors.ravel(), run, np.c_[series, step] * 1.0)
    # With one row for each series and step, the last two shares are one.
    np.testing.assert_allclose([*found[:3], found[3:].sum()], shares, atol=0.06)


@pytest.mark.parametrize("n_knots", [2, 3, 9])
def test_a_slow_level_is_the_ridge_regression_on_its_windows(n_knots):
    rng, steps = np.random.default_rng(n_knots), np.arange(100)
    values = rng.normal(steps - 50, 5, (4, 100))
    values[rng.random(values.shape) < 0.3] = values[0, :60] = np.nan
    windows = windows_at(steps, np.linspace(0, 99, n_knots))
    for series, heights in zip(values, _regression(values, windows), strict=True):
        known = ~np.isnan(series)
        expected = Ridge(1, fit_intercept=False).fit(windows.T[known], series[known]).coef_
        np.testing.assert_allclose(heights, expected, atol=1e-9)


@pytest.mark.parametrize("period", [30, 45, 210])
@pytest.mark.parametrize("weekly", [0, 2])
def test_a_smooth_season_is_found_exactly_beside_the_week(period, weekly):
    days, rng = np.arange(1200), np.random.default_rng(0)
    waves = 3 * np.sin(2 * np.pi * days / period) + weekly * np.sin(2 * np.pi * days / 7)
    axis = TimeAxis.of(days * 86400.0, 0, True, len(days))
    assert find_periods(waves + rng.normal(0, 0.3, (5, len(days))), axis) == (7, period)
