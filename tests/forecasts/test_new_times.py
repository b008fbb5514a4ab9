"""Plans and updates whose rows do not keep to the steps of training."""

import copy
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest

from tests.forecasts.test_models import fitted, panel


@cache
def _case(step):
    X, series, steps = panel(4, 80, step)
    y, is_past = 100.0 * (1 + series) + np.cos(steps**2), steps < 74
    return fitted(X[is_past], y[is_past], horizon=6, series="id"), X[~is_past], y[~is_past]


def case(step):
    return copy.deepcopy(_case(step))


@pytest.mark.parametrize(("step", "shift"), [("MS", "27D"), ("D", "86399s")])
def test_rows_that_would_count_for_another_step_are_refused(step, shift):
    model, X, y = case(step)
    shifted = X.assign(when=X["when"] + pd.Timedelta(shift))
    with pytest.raises(ValueError, match="not dated like the model's steps"):
        model.forecast(future=shifted)
    with pytest.raises(ValueError, match="not dated like the model's steps"):
        model.partial_fit(shifted, y)
    with pytest.warns(UserWarning, match="not dated like the model's steps"):
        model.predict(shifted)


@pytest.mark.parametrize("step", ["MS", "BME", "W", "B", "D", "h"])
def test_rows_as_in_training_or_a_little_late_pass_in_silence(step):
    model, X, y = case(step)
    late = X.assign(when=X["when"] + pd.Timedelta("20s"))
    with warnings.catch_warnings(action="error"):
        model.forecast(future=late, total_by="id")
        model.partial_fit(late, y)


@pytest.mark.parametrize("step", ["MS", "W"])
def test_a_daily_plan_does_not_multiply_a_longer_step(step):
    model, X, _ = case(step)
    daily = pd.concat(X.assign(when=X["when"] + pd.Timedelta(days=day)) for day in range(28))
    with pytest.raises(ValueError, match="not dated like"):
        model.forecast(future=daily, total_by="id")


def test_a_week_that_a_holiday_has_moved_is_learned_with_a_warning():
    model, X, y = case("W-FRI")
    is_first = X["when"] == X["when"].min()
    with pytest.warns(UserWarning, match="not dated like"):
        model.partial_fit(X[is_first].assign(when=X["when"] - pd.Timedelta("1D")), y[is_first])
    assert model.forecast()["when"].min() > X["when"].min()


@pytest.mark.parametrize("start", ["2023-03-15", "2023-10-18", "2023-10-21"])
def test_quiet_nights_and_changes_of_the_clocks_raise_no_alarm(start):
    hours = pd.date_range(start, periods=24 * 14, freq="h", tz="Europe/Berlin")
    X = pd.DataFrame({"id": "shop", "when": hours})
    y = np.random.default_rng(0).poisson(np.where(np.isin(hours.hour, range(8, 20)), 200, 1))
    with warnings.catch_warnings(action="error"):
        model = fitted(X[:240], y[:240], horizon=24, series="id")
        model.forecast(future=X[240:], total_by="id")
        for day in range(240, len(X), 24):
            model.partial_fit(X[day : day + 24], y[day : day + 24])


def test_series_that_differ_only_in_case_at_the_same_times_stay_apart():
    X, series, steps = panel(2, 80)
    X["id"] = np.array(["abc", "ABC"])[series]
    with pytest.warns(UserWarning, match="letter case counts"):
        model = fitted(X, 100.0 * (1 + series) + np.cos(steps**2), horizon=1, series="id")
    np.testing.assert_allclose(np.sort(model.forecast()["prediction"]), [100, 200], rtol=0.05)


def test_a_step_counts_once_in_a_total_however_it_is_stamped():
    model, X, _ = case("D")
    twice = pd.concat([X, X[:3].assign(when=X["when"][:3] + pd.Timedelta("1h"))])
    with pytest.raises(ValueError, match=r"3 row.*count twice"):
        model.forecast(future=twice, total_by="id")


def test_days_that_were_read_as_months_are_pointed_out():
    model, X, _ = case("D")
    swapped = X.assign(when=np.tile(pd.date_range("2021-04-01", periods=6, freq="MS"), 4))
    with pytest.warns(UserWarning, match="order of day and month"):
        model.forecast(future=swapped)


def test_a_few_repeated_steps_are_pointed_out():
    model, X, y = case("D")
    with pytest.warns(UserWarning, match="several rows at the same time"):
        model.partial_fit(pd.concat([X, X[:1]]), np.r_[y, 90])
    X, series, steps = panel(4, 80)
    y = 100.0 * (1 + series) + np.cos(steps**2)
    with pytest.warns(UserWarning, match="several rows at the same time"):
        fitted(pd.concat([X, X[-5:]]), np.r_[y, [-2] * 5], horizon=6, series="id")


def test_an_incomplete_last_step_is_pointed_out():
    model, X, y = case("W")
    with pytest.warns(UserWarning, match="has only 50% of the expected total"):
        model.partial_fit(X, np.where(X["when"] == X["when"].max(), y / 2, y))
    X, series, steps = panel(4, 80, "W")
    y = 100.0 * (1 + series) * np.where(steps == 79, 0.5, 1) + np.cos(steps**2)
    with pytest.warns(UserWarning, match="has only 50% of the expected total"):
        fitted(X, y, horizon=6, series="id")


def test_a_series_that_may_have_been_renamed_is_pointed_out():
    model, X, y = case("D")
    with pytest.warns(UserWarning, match="1 series are new, while 1 have no new rows"):
        model.partial_fit(X.replace("s3", "t3"), y)
