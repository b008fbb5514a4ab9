"""The time axis, the series and the smoothing, against their slow definitions."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskelm import HiddenLayer
from daskelm._data.rows.block import Block
from daskelm._terms.levels.backtest import naive
from daskelm._terms.levels.series import SeriesIndex, find_series
from daskelm._terms.levels.smoothing import (
    Priors,
    Remainders,
    Window,
    running_sums,
    simple_forecasts,
)
from daskelm._terms.levels.timeline import Season, Timeline, parsed_horizon


def seconds(times):
    return (times - pd.Timestamp(0)).total_seconds().to_numpy()


def timeline(times):
    return Timeline.of(times, times[[0, -1]], 0, True)


@pytest.mark.parametrize(
    "step", ["30min", "h", "bh", "D", "B", "W", "4W", "MS", "ME", "BME", "QS", "YE"]
)
def test_the_next_times_are_those_of_pandas(step):
    times = seconds(pd.date_range("1960-01-04", periods=230, freq=step))
    known = np.delete(times[:200], [5, 77])  # holidays
    np.testing.assert_array_equal(timeline(known).ahead(30), times[200:])


def test_the_middle_of_the_month_stays_so_and_random_times_have_no_rule():
    times = seconds(pd.date_range("2020-01-01", periods=40, freq="MS") + pd.Timedelta(days=14))
    np.testing.assert_array_equal(timeline(times[:30]).ahead(10), times[30:])
    assert not timeline(np.sort(np.random.default_rng(0).uniform(0, 1e8, 500))).rule


@pytest.mark.parametrize(
    ("step", "horizon", "n_steps"),
    [
        ("D", "28D", 28),
        ("B", timedelta(14), 10),
        ("ME", "6 months", 6),
        ("h", "2D", 48),
        ("W", "7", 7),
    ],
)
def test_a_horizon_in_steps(step, horizon, n_steps):
    line = timeline(seconds(pd.date_range("2020-01-01", periods=100, freq=step)))
    assert line.steps_in(horizon) == line.with_horizon(horizon, 0).steps_in(None) == n_steps


@pytest.mark.parametrize("horizon", [0, -3, 2.5, True, "soon", "-1D", "2.5", 10**7])
def test_other_horizons_are_refused(horizon):
    with pytest.raises(ValueError, match="horizon must be"):
        parsed_horizon(horizon)


@given(st.lists(st.tuples(*[st.sampled_from([0, 1, 2.5, np.nan])] * 2), min_size=2, max_size=12))
def test_rows_share_a_series_if_they_share_its_name(names):
    X = np.array(names, float)
    known = X[: len(X) // 2]
    numbers = (index := SeriesIndex.of(known, (0, 1)))(X)
    same = np.equal(
        *np.broadcast_arrays(*(np.nan_to_num(own, nan=9) for own in (X[:, None], known)))
    )
    np.testing.assert_array_equal(numbers[:, None] == numbers[: len(known)], same.all(axis=2))
    np.testing.assert_array_equal(numbers == len(index), ~same.all(axis=2).any(axis=1))


def series_of(table, y):
    columns = HiddenLayer(1).fit(table)._features.columns
    sample = columns.read(Block(table, y[:, None], time=table.day.to_numpy(float)))
    return [columns.name(own) for own in find_series(sample, columns, len(table))]


def test_the_columns_that_name_a_series_are_found():
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([range(60), list("abcdef"), range(100, 108)])
    table = index.to_frame(index=False, name=["day", "shop", "item"])
    table["sky"], table["cents"] = (
        rng.choice(["sun", "rain"], 60)[table.day],
        rng.integers(999, size=2880),
    )
    noise = rng.normal(size=len(table))
    assert series_of(table, noise) == ["shop", "item"]
    log = table.sample(6000, replace=True, random_state=0, ignore_index=True)[
        ["day", "shop", "sky"]
    ]
    noise = rng.normal(size=len(log))
    assert series_of(log, noise + (log.shop == "a").to_numpy()) == []
    assert series_of(log, noise + ((log.shop == "a") * log.day / 30).to_numpy()) == ["shop"]


def test_smoothed_levels_lines_and_seasons_are_weighted_means_and_fits():
    rng = np.random.default_rng(0)
    times, series = rng.integers(100, size=900).astype(float), rng.integers(3, size=900)
    y, w = rng.normal(size=900) + series * times / 20, rng.uniform(0.5, 2, 900)
    rows, line = (
        Remainders(series, times, y[:, None], y[:, None], w[:, None]),
        timeline(np.arange(100.0)),
    )
    windows = [Window(np.inf), Window(9, line=True), Window(9, season=Season("", 0, 1, 7))]
    *_, sums = running_sums(rows, 3, windows, np.array([20.0, 55, 80]), line)
    mean, forecasts = simple_forecasts(windows, sums, Priors(1e-12, 1e-12), line)
    level, _, straight, _, season = (
        own(np.array([2]), np.array([87.0]), line) for own in forecasts
    )
    own = (series == 2) & (times <= 80)
    times, y, w = times[own], y[own], (w * 0.5 ** ((80 - times) / 9))[own]
    assert mean[2] + level == pytest.approx(np.average(y, weights=w))
    assert mean[2] + straight == pytest.approx(np.polyval(np.polyfit(times, y, 1, w=w**0.5), 87))
    slot = np.average(y, weights=w * (times % 7 == 87 % 7))
    assert season == pytest.approx(slot - np.average(y, weights=w))


def test_the_naive_forecast_repeats_each_series_last_week():
    days = seconds(pd.date_range("2024-01-01", periods=40))
    times, series, y = np.tile(days, 2), np.repeat([0, 1], 40), np.arange(80.0)
    panel, later = Block(y[:, None], y[:, None], time=times), np.r_[30:40, 70:80]
    found = naive(panel, series, days[29], later, timeline(days))[:, 0]
    np.testing.assert_array_equal(found, np.r_[23:30, 23:26, 63:70, 63:66])


def test_months_written_as_numbers_are_not_counted_on():
    months = np.add.outer(100 * np.arange(2020, 2024), np.arange(1.0, 13)).ravel()
    assert not Timeline.of(months, months[[0, -1]], 0, False).rule
    counter = np.arange(202001.0, 202312)
    assert Timeline.of(counter, counter[[0, -1]], 0, False).rule == "even"
