"""Planned inputs and seasons whose effects a level, a trend or the backtests could hide."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from daskelm import DriftWarning, ELMClassifier, ELMRegressor
from daskelm._fit.forecast.backtests import Backtester


def table(n_series, n_steps, step, **inputs):
    series, steps = np.divmod(np.arange(n_series * n_steps), n_steps)
    when = pd.date_range("2019-01-06", periods=n_steps, freq=step)[steps]
    inputs = {name: values.ravel() for name, values in inputs.items()}
    return pd.DataFrame({"id": [f"s{i}" for i in series], "when": when, **inputs}), steps


def relative_errors(X, steps, means, horizon, noise, **options):
    """Those of the forecasts of the last steps, with a row for each series."""
    y = means.ravel() * np.random.default_rng(1).normal(1, noise, means.size)
    is_past = steps <= steps.max() - horizon
    model = ELMRegressor(horizon=horizon, series="id", random_state=0, **options)
    model.fit(X[is_past], y[is_past], time="when")
    return model.predict(X[~is_past]).reshape(-1, horizon) / means[:, -horizon:] - 1


SIZES = np.geomspace(50, 500, 8)[:, None]


def test_an_input_that_rises_with_the_time_keeps_its_effect():
    spend = 100 + 3 * np.arange(72) + np.random.default_rng(0).normal(0, 12, (1, 72))
    spend[:, 60:] *= 0.6
    X, steps = table(1, 72, "MS", spend=spend)
    # Without the planned cut, the forecast would be half too high.
    assert np.abs(relative_errors(X, steps, 50 + 2 * spend, 12, 0.005)).mean() < 0.1


@pytest.mark.parametrize("n_weeks", [136, 240])
def test_the_slow_level_takes_no_part_of_the_yearly_season(n_weeks):
    X, steps = table(8, n_weeks + 26, "W")
    means = SIZES * (1 + 0.5 * np.sin(2 * np.pi * np.arange(n_weeks + 26) / 52.18))
    # Last year's values would be 4% off.
    assert np.abs(relative_errors(X, steps, means, 26, 0.05)).mean() < 0.03


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_the_slow_level_takes_no_part_of_a_long_promotion(loss):
    days, rng = np.arange(428), np.random.default_rng(0)
    starts = np.c_[rng.integers(0, 330, (8, 3)), np.tile([372, 400], 4)][..., None]
    promotion = ((days >= starts) & (days < starts + 28)).any(axis=1)
    X, steps = table(8, 428, "D", promotion=promotion)
    means = SIZES * (1 + 0.4 * (days % 7 > 4)) * (1 + promotion)
    assert np.abs(relative_errors(X, steps, means, 28, 0.05, loss=loss)).mean() < 0.03


def test_a_promotion_that_no_backtest_has_met_keeps_its_effect():
    days, biases = np.arange(514), []
    for seed, first in enumerate([20, 40, 60, 80, 105]):
        promotion = np.isin(days // 5, np.array([first, first + 90, first + 180, 505]) // 5)
        X, steps = table(24, 514, "D", promotion=np.tile(promotion, 24))
        levels = np.exp(np.random.default_rng(seed).normal(0, 0.01, (24, 514)).cumsum(axis=1))
        means = np.tile(SIZES, (3, 1)) * levels * (1 + 0.4 * (days % 7 > 4)) * (1 + promotion)
        biases.append(relative_errors(X, steps, means, 14, 0.1)[:, promotion[-14:]].mean())
    # Backtests alone would give a third of the weight to smoothers that know no inputs.
    assert np.mean(biases) == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize("first_day", [100, 150])
def test_a_long_promotion_ends_when_the_plan_says_so(first_day):
    days, errors = np.arange(214), []
    promotion = (days >= first_day) & (days < 200)
    X, steps = table(8, 214, "D", promotion=np.tile(promotion, 8))
    for seed in range(5):
        levels = np.exp(np.random.default_rng(seed).normal(0, 0.002, (8, 214)).cumsum(axis=1))
        means = SIZES * levels * (1 + 0.4 * (days % 7 > 4)) * (1 + promotion)
        errors.append(relative_errors(X, steps, means, 14, 0.03))
    # If it went on, the error would be 1.
    assert np.abs(errors).mean() < 0.1


def test_series_reopen_at_their_own_size_after_a_closure_in_the_last_months():
    months, errors = np.arange(84), []
    is_closed = (months >= 68) & (months < 72)
    X, steps = table(8, 84, "MS", is_closed=np.tile(is_closed, 8))
    for seed in range(6):
        levels = np.exp(np.random.default_rng(seed).normal(0, 0.005, (8, 84)).cumsum(axis=1))
        means = SIZES * levels * (1 + 0.2 * np.sin(months * np.pi / 6)) * (1 - 0.8 * is_closed)
        errors.append(relative_errors(X, steps, means, 12, 0.03))
    # Last year's values would be a quarter too low.
    assert np.abs(errors).mean() < 0.12


def test_two_values_are_enough_for_a_forecast():
    X, _ = table(1, 2, "D")
    model = ELMRegressor(horizon=1, random_state=0).fit(X, [10.0, 11.0], time="when")
    forecast = model.forecast()
    assert forecast["when"].item() == pd.Timestamp("2019-01-08")
    assert 10 <= forecast["prediction"].item() <= 12


def test_updates_learn_a_season_that_the_fit_was_too_short_for():
    X, steps = table(8, 52, "MS")
    means = SIZES * (1 + 0.5 * np.sin(2 * np.pi * (np.arange(52) / 12 + np.arange(8)[:, None] / 8)))
    y = means.ravel() * np.random.default_rng(0).normal(1, 0.05, means.size)
    model = ELMRegressor(horizon=12, series="id", random_state=0)
    model.fit(X[steps < 12], y[steps < 12], time="when")
    assert "with seasons" not in model.summary()
    later = (steps >= 12) & (steps < 40)
    model.partial_fit(X[later], y[later])
    assert "seasons of 12 months" in model.summary() and "Refit" in model.summary()
    # Without a season, the error is 0.4.
    assert np.abs(model.predict(X[steps >= 40]) / means[:, 40:].ravel() - 1).mean() < 0.25


def test_a_class_that_has_become_common_is_forecast_at_its_new_rate():
    days, misses = np.arange(12_000) // 30, []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        X = pd.DataFrame({"x": rng.normal(size=len(days)), "day": days})
        chances = expit(X["x"] - 3 * (days < 317))
        y, is_past = rng.random(len(days)) < chances, days < 367
        model = ELMClassifier(random_state=0).fit(X[is_past], y[is_past], time="day")
        misses.append(model.predict_proba(X[~is_past])[:, 1].mean() - 0.5)
    # Log odds that were linear in the change of the rate would overshoot by a quarter.
    assert np.abs(misses).mean() < 0.15


@pytest.mark.parametrize("seed", range(3))
def test_an_input_can_change_the_sign_of_a_series(seed):
    rng = np.random.default_rng(seed)
    weather = np.tile(rng.normal(size=730), (20, 1))
    sizes = np.geomspace(10, 1000, 20)[:, None]
    means = sizes * (rng.uniform(-0.5, 0.5, (20, 1)) + weather)
    X, steps = table(20, 730, "D", weather=weather)
    y, is_past = rng.normal(means, 0.04 * sizes).ravel(), steps < 716
    model = ELMRegressor(horizon=14, series="id", random_state=0)
    model.fit(X[is_past], y[is_past], time="when")
    largest = model.predict(X[~is_past]).reshape(20, 14)[-5:]
    assert np.abs(largest - means[-5:, 716:]).sum() < 0.3 * np.abs(means[-5:, 716:]).sum()


@pytest.mark.parametrize("n_months", [3, 6])
def test_young_series_borrow_the_season_of_older_ones(n_months):
    X, steps = table(30, 60, "MS")
    means = np.geomspace(100, 1000, 30)[:, None] * np.exp(
        0.7 * np.cos(np.arange(3, 63) * np.pi / 6)
    )
    is_young = np.arange(len(X)) // 60 % 3 == 0
    is_past = (steps < 54) & (~is_young | (steps >= 54 - n_months))
    y = np.random.default_rng(0).poisson(means.ravel())
    model = ELMRegressor(horizon=6, series="id", random_state=0)
    model.fit(X[is_past], y[is_past], time="when")
    rows = is_young & (steps >= 54)
    assert np.abs(model.predict(X[rows]) / means.ravel()[rows] - 1).mean() < 0.1


def test_an_input_of_young_series_alone_is_learned_and_they_can_validate():
    rng, is_young = np.random.default_rng(0), np.arange(12)[:, None] % 3 == 0
    promotion = is_young & (rng.random((12, 514)) < 0.3)
    means = (
        np.geomspace(50, 500, 12)[:, None] * (1 + 0.5 * (np.arange(514) % 7 > 4)) * (1 + promotion)
    )
    X, steps = table(12, 514, "D", promotion=promotion)
    y, is_young = rng.poisson(means.ravel()), is_young.repeat(514)
    is_past, is_test = (steps < 500) & (~is_young | (steps > 380)), is_young & (steps >= 500)
    model = ELMRegressor(horizon=14, series="id", random_state=0)
    model.fit(X[is_past], y[is_past], time="when")
    on, off = (model.predict(X[is_test].assign(promotion=flag)).sum() for flag in (True, False))
    assert on > 1.3 * off
    X = X.drop(columns="promotion")
    model.fit(X[is_past], y[is_past], time="when", eval_set=(X[is_test], y[is_test]))
    assert model.validation_["rows"] == is_test.sum()


def test_a_wild_score_in_a_backtest_does_not_cost_the_inputs_their_weight(monkeypatch):
    static_scores = Backtester._static_scores

    def with_one_wild(backtester, number, cut):
        scores = static_scores(backtester, number, cut)
        scores[backtester.panel.rows.time.argmax()] = 1e6
        return scores

    monkeypatch.setattr(Backtester, "_static_scores", with_one_wild)
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"year": np.repeat(np.arange(1990, 2020), 100), "x": rng.normal(size=3000)})
    y = 3 * np.sin(X.x) + rng.normal(0, 0.3, len(X))
    model = ELMRegressor(random_state=0).fit(X[:2500], y[:2500], time="year")
    assert model.score(X[2500:], y[2500:]) > 0.9


def test_an_input_that_rises_with_the_time_warns_where_it_is_no_longer_followed():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"day": np.arange(1000), "price": np.cumsum(rng.normal(1, 2, 1000))})
    y = X.price + rng.normal(0, 0.1, 1000)
    model = ELMRegressor(random_state=0).fit(X[:500], y[:500], time="day")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.predict(X[500:550])
    with pytest.warns(DriftWarning, match="'price'"):
        model.predict(X[900:])
