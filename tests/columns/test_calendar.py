import numpy as np
import pandas as pd
import pytest

from daskelm import ELMRegressor, HiddenLayer
from daskelm._data.columns.calendar import CALENDAR_PARTS


@pytest.mark.parametrize("weekly", ["wave", "weekend"])
def test_daily_and_weekly_cycles_are_learned(weekly):
    times = pd.date_range("2024-01-01", periods=4000, freq="h")
    week = np.sin(np.arange(4000) * 2 * np.pi / 168) if weekly == "wave" else times.day_of_week >= 5
    y = np.sin(times.hour.to_numpy() * 2 * np.pi / 24) + week
    frame, test = pd.DataFrame({"when": times}), np.random.default_rng(0).random(4000) < 0.2
    model = ELMRegressor(300, random_state=0).fit(frame[~test], y[~test])
    assert model.score(frame[test], y[test]) > 0.98


@pytest.mark.parametrize(
    ("step", "count", "cycles"),
    [
        ("min", 600, []),
        ("h", 100, ["time of day"]),
        ("h", 400, ["time of day", "weekday"]),
        ("D", 600, ["weekday"]),
        ("D", 730, ["weekday", "time of year"]),
        ("W", 200, ["time of year"]),
        ("MS", 40, ["time of year"]),
        ("YS", 40, []),
    ],
)
def test_only_cycles_that_the_times_can_show_are_inputs(step, count, cycles):
    frame = pd.DataFrame({"t": pd.date_range("2021-01-01", periods=count, freq=step)})
    names = HiddenLayer(1).fit(frame).get_feature_names_out()
    assert [name[2:-4] for name in names if name.endswith("sin")] == cycles


def test_parts_are_those_of_the_calendar():
    seconds = np.random.default_rng(0).integers(-(10**9), 4 * 10**9, 500).astype(float)
    times = pd.to_datetime(seconds, unit="s")
    np.testing.assert_array_equal(CALENDAR_PARTS["weekday"](seconds), times.day_of_week)
    np.testing.assert_array_equal(
        CALENDAR_PARTS["time of year"](seconds), 31 * (times.month - 1) + times.day - 1
    )
    np.testing.assert_array_equal(
        CALENDAR_PARTS["time of day"](seconds) // 60, 60 * times.hour + times.minute
    )
    assert all(np.isnan(part(np.array([np.nan]))) for part in CALENDAR_PARTS.values())
