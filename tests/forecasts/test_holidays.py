"""The effects of public holidays, beside inputs, odd series and short histories."""

import holidays
import numpy as np
import pandas as pd
import pytest

from tests.forecasts.test_models import fitted, panel

N_DAYS = 728  # The last week has Christmas 2022, whose second day is a Monday.
GERMAN_HOLIDAYS = list(holidays.DE(years=range(2021, 2024)))


@pytest.fixture
def shops():
    """Return a table, its series and days, its usual sales, and which rows are of holidays."""
    X, series, days = panel(20, N_DAYS)
    means = np.geomspace(50, 200, 20)[series] * (1 + 0.3 * (days % 7 > 4))
    return X, series, days, means, X.when.dt.date.isin(GERMAN_HOLIDAYS).to_numpy()


def christmas_forecast(X, days, means, first_day=0, **options):
    """Return the forecast for 26 December 2022, and which rows are of that day."""
    y, is_past = np.random.default_rng(1).poisson(means), (first_day <= days) & (days < N_DAYS - 10)
    model = fitted(X[is_past], y[is_past], series="id", horizon=10, holidays="DE", **options)
    is_christmas = (X.when == "2022-12-26").to_numpy()
    return model.predict(X[is_christmas]), is_christmas


def test_one_seasonal_item_does_not_inflate_the_others(shops):
    X, series, days, means, _ = shops
    is_season = X.when.dt.strftime("%m-%d").between("12-22", "12-28")
    means = np.where(series == 0, np.where(is_season, 400, 1), means)
    forecast, rows = christmas_forecast(X, days, means)
    assert np.mean(forecast[1:] / means[rows][1:]) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_a_promotion_on_every_holiday_counts_once(shops, loss):
    X, _, days, means, is_holiday = shops
    X["promotion"] = is_holiday | (np.random.default_rng(0).random(len(X)) < 0.1)
    means = means * (1 + X.promotion.to_numpy())
    forecast, rows = christmas_forecast(X, days, means, loss=loss)
    assert np.mean(forecast / means[rows]) == pytest.approx(1, abs=0.1)


def test_a_plan_to_open_on_a_holiday_is_followed(shops):
    X, _, days, means, is_holiday = shops
    X["open"] = ~is_holiday & (np.random.default_rng(0).random(len(X)) > 0.03)
    X.loc[days >= N_DAYS - 10, "open"] = True
    forecast, rows = christmas_forecast(X, days, means * X["open"].to_numpy())
    assert np.mean(forecast / means[rows]) == pytest.approx(1, abs=0.1)


def test_a_holiday_that_the_history_lacks_is_an_average_one(shops):
    X, _, days, means, is_holiday = shops
    forecast, _ = christmas_forecast(X, days, means * ~is_holiday, first_day=400)
    assert forecast.max() < 5


@pytest.mark.parametrize("opens_on_holidays", [False, True])
def test_a_holiday_on_a_closed_sunday_shows_nothing(shops, opens_on_holidays):
    X, _, days, usual, is_holiday = shops  # 26 December 2021 was a Sunday.
    means = usual * (days % 7 < 6) * (opens_on_holidays | ~is_holiday)
    forecast, rows = christmas_forecast(X, days, means)
    assert np.mean(forecast / usual[rows]) == pytest.approx(float(opens_on_holidays), abs=0.1)


def test_negative_series_get_their_own_factor(shops):
    X, _, days, means, is_holiday = shops
    y, is_past = -np.random.default_rng(1).poisson(means * (1 + is_holiday)), days < N_DAYS - 10
    model = fitted(X[is_past], y[is_past], series="id", horizon=10, holidays="DE")
    rows = ~is_past & is_holiday
    assert np.mean(model.predict(X[rows]) / means[rows]) == pytest.approx(-2, abs=0.2)


def test_an_offset_that_adds_is_refused(shops):
    X, _, _, means, _ = shops
    model = fitted(X[:100], means[:100]).set_params(holidays="DE")
    with pytest.raises(ValueError, match="Make the offset an input"):
        model.fit(X, means, time="when", offset=means)


def test_the_shops_that_trade_on_holidays_are_told_from_those_that_shut(shops):
    X, series, days, usual, is_holiday = shops
    forecast, rows = christmas_forecast(X, days, usual * ~(is_holiday & (series % 4 > 0)))
    np.testing.assert_allclose(forecast / usual[rows], series[rows] % 4 == 0, atol=0.25)


def test_each_hour_of_a_holiday_has_its_own_effect():
    X, _, _ = panel(2, 24 * 145, "h")  # The last week has Whit Monday, 24 May 2021.
    is_holiday = X.when.dt.date.isin(GERMAN_HOLIDAYS)
    is_at_work = X.when.dt.hour.between(8, 17) & (X.when.dt.day_of_week < 6) & ~is_holiday
    y = np.random.default_rng(0).normal(np.where(is_at_work, 300, 100), 3)
    is_past = X.when < "2021-05-22"
    model = fitted(X[is_past], y[is_past], series="id", horizon=168, holidays="DE")
    np.testing.assert_allclose(model.predict(X[~is_past & is_holiday]), 100, rtol=0.2)


@pytest.mark.parametrize("start, step", [("1985-01-01", "D"), ("2024-03-05", "10ms")])
def test_rows_that_meet_no_holiday_are_forecast_as_usual(start, step):
    X = pd.DataFrame({"when": pd.date_range(start, periods=300, freq=step)})
    y = np.random.default_rng(0).normal(100, 1, 300)
    forecast = fitted(X, y, horizon=5, holidays="DE").forecast()
    np.testing.assert_allclose(forecast.prediction, 100, atol=2)
