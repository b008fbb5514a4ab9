"""The time axis and the series' names, against pandas and their definitions."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskelm import ELMRegressor, HiddenLayer
from daskelm._data.rows.block import Block
from daskelm._fit.forecast.timing import usual_window
from daskelm._terms.series.index import SeriesIndex, find_series, names_of
from daskelm._terms.series.time_axis import TimeAxis, parsed_horizon


def seconds(times):
    return (times - pd.Timestamp(0)).total_seconds().to_numpy()


def axis_of(times, is_dated=True):
    return TimeAxis.of(times, 0, is_dated, len(times)).spanning(times)


def next_times(axis, count):
    return axis.times(axis.last_step + 1 + np.arange(count))


STEPS = "30min", "h", "bh", "D", "B", "W", "4W", "SMS", "MS", "ME", "BME", "QS", "YE"
CALENDARS = {step: pd.date_range("1960-01-04", periods=230, freq=step) for step in STEPS} | {
    "three weekdays": pd.bdate_range("2023-01-01", periods=230, freq="C", weekmask="Mon Wed Fri"),
    "4-4-5": pd.Timestamp("2001-02-04")
    + pd.to_timedelta(np.resize([28, 28, 35], 230).cumsum(), "D"),
    "the 30th": pd.DatetimeIndex(
        [pd.Timestamp("2001-07-30") + pd.DateOffset(months=count) for count in range(230)]
    ),
}


@pytest.mark.parametrize("name", CALENDARS)
def test_the_next_times_are_those_of_the_calendar(name):
    times = seconds(CALENDARS[name])
    axis = axis_of(np.delete(times[:200], [5, 77]))
    np.testing.assert_array_equal(next_times(axis, 30), times[200:])
    np.testing.assert_array_equal(np.diff(axis.steps(times)), 1)


def test_late_stamps_keep_their_step():
    times = seconds(pd.date_range("2024-02-01", periods=500, freq="20min"))
    late = times + np.random.default_rng(0).integers(20, size=500)
    np.testing.assert_allclose(next_times(axis_of(late[:400]), 100), times[400:], atol=20, rtol=0)


def test_random_times_and_months_written_as_numbers_are_not_counted_on():
    assert not axis_of(np.sort(np.random.default_rng(0).uniform(0, 1e8, 500))).is_regular
    assert not axis_of(np.arange(202401.0, 202413), is_dated=False).is_regular
    assert axis_of(np.arange(202001.0, 202312), is_dated=False).is_regular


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
    axis = axis_of(seconds(pd.date_range("2020-01-01", periods=100, freq=step)))
    assert axis.steps_in(horizon) == n_steps


@pytest.mark.parametrize("horizon", [0, -3, 2.5, True, "soon", "-1D", "2.5", 10**7, "6m", "P3M"])
def test_other_horizons_are_refused(horizon):
    with pytest.raises(ValueError, match="horizon must be"):
        parsed_horizon(horizon)


def test_only_a_few_far_times_are_stray():
    days = np.arange(1000.0, 1200).repeat(3)
    low, high = usual_window(np.r_[0, days, 1565])
    assert 0 < low < 1000 and 1199 < high < 1565
    assert usual_window(np.r_[days, days + 400])[1] > 1599  # A long closure is no mistake.
    openings = np.add.outer(1440.0 * np.arange(9), np.arange(480)).ravel()
    assert (
        usual_window(np.r_[openings, 1440 * 9])[1] > 1440 * 9
    )  # Nor is the next morning's first row.


@given(st.lists(st.tuples(*[st.sampled_from([0, 1, 2.5, np.nan])] * 2), min_size=2, max_size=12))
def test_rows_share_a_series_if_they_share_its_name(cells):
    X = np.array(cells, float)
    names = names_of(X, (0, 1))
    known = names[: len(X) // 2]
    index = SeriesIndex.of(known, (0, 1))
    numbers, is_same = index(X), (names[:, None] == known).all(axis=2)
    np.testing.assert_array_equal(numbers[:, None] == numbers[: len(known)], is_same)
    np.testing.assert_array_equal(numbers == len(index), ~is_same.any(axis=1))
    np.testing.assert_array_equal(index.names, np.unique(known, axis=0))


def test_the_columns_that_name_a_series_are_found_wherever_they_stand():
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([range(60), list("abcdef"), range(100, 108)])
    keys = index.to_frame(index=False, name=["day", "shop", "item"])
    table = pd.DataFrame({f"sky{i}": rng.choice(["sun", "rain"], 60)[keys.day] for i in range(5)})
    table = table.join(keys).assign(cents=rng.integers(999, size=len(keys)))

    def series_of(rows):
        columns = HiddenLayer(1).fit(rows)._features.columns
        sample = columns.read(Block(rows, time=rows.day.to_numpy(float)))
        return list(map(columns.name, find_series(sample, columns, len(rows))))

    assert series_of(table) == ["shop", "item"]
    assert series_of(table.sample(6000, replace=True, random_state=0)[["day", "shop"]]) == []


def test_times_that_skip_every_next_step_are_irregular():
    fridays = pd.date_range("2015-01-01", periods=120, freq="WOM-3FRI")
    assert not axis_of(seconds(fridays)).is_regular


@pytest.mark.parametrize("is_elapsed", [True, False])
def test_steps_follow_elapsed_time_or_the_clock_as_the_rows_do(is_elapsed):
    zone = "Europe/Berlin"
    times = pd.date_range("2023-03-01", periods=990, freq="6h", tz=zone if is_elapsed else None)
    X = pd.DataFrame({"t": times if is_elapsed else times.tz_localize(zone)})
    model = ELMRegressor(3, horizon=40, random_state=0).fit(X[:950], np.arange(950) % 4, time="t")
    assert list(model.forecast().t) == list(X.t[950:])


def test_lengths_are_worded_by_the_calendar():
    def axis_of(times):
        return TimeAxis.of(times.to_numpy("M8[s]").astype(float), 0, True, len(times))

    business_days = axis_of(pd.bdate_range("2021-01-04", periods=100))
    assert [business_days.in_words(n) for n in (1, 5)] == ["1 day", "7 days"]
    assert axis_of(pd.date_range("2021", periods=900, freq="h")).in_words(60) == "2.5 days"
