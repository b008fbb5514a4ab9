"""Structural breaks: a forecast follows what the inputs do now, and not what they did."""

import numpy as np
import pandas as pd
import pytest

from daskelm import ELMClassifier, ELMRegressor, load
from tests.helpers import assert_onnx_agrees


def has_break(model):
    return "the inputs' effect changed" in str(model.summary())


def events(n_days=400):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(20 * n_days, 3)), columns=list("abc"))
    days = np.arange(len(X)) // 20
    return X.assign(when=pd.Timestamp("2022") + pd.to_timedelta(days, "D")), days, rng


def promoted_sales(first_changed_day):
    rng = np.random.default_rng(0)
    shops, days = np.divmod(np.arange(20 * 500), 500)
    X = pd.DataFrame({"shop": [f"s{i}" for i in shops], "promotion": rng.random(len(days)) < 0.2})
    X["when"] = pd.Timestamp("2023") + pd.to_timedelta(days, "D")
    lift = np.where(days >= first_changed_day, 1.5, 0.2)
    means = np.geomspace(30, 300, 20)[shops] * (1 + lift * X["promotion"].to_numpy())
    return X, rng.poisson(means), means, days


def test_a_slope_that_changed_lately_is_learned_and_dated():
    X, days, rng = events()
    means = X["a"] + 3 * X["b"] * (days >= 300)
    y, is_past = means + 0.3 * rng.normal(size=len(X)), days < 350
    model = ELMRegressor(random_state=0).fit(X[is_past], y[is_past], time="when")
    # The slope of all rows would leave an error of 2.6.
    assert np.std(model.predict(X[~is_past]) - means[~is_past]) < 0.4
    assert "changed at about 2022-10-28" in str(model.summary())


@pytest.mark.parametrize("is_dated", [True, False])
def test_a_break_is_saved_and_exported(is_dated, tmp_path):
    X, days, rng = events(100)
    X = X if is_dated else X.assign(when=days)
    y = X["a"] + 3 * X["b"] * (days >= 70) + rng.normal(size=len(X))
    model = ELMRegressor(random_state=0).fit(X[days < 90], y[days < 90], time="when")
    assert has_break(model)
    model.save(tmp_path / "m.elm")
    np.testing.assert_array_equal(load(tmp_path / "m.elm").predict(X), model.predict(X))
    assert_onnx_agrees(model, X[::10])


def test_what_only_earlier_rows_have_shown_stays_known():
    X, days, rng = events()
    X["rare"] = (rng.random(len(X)) < 0.02) & (days < 300)
    y = np.where(days >= 350, -3, 3) * X["a"] + 20 * X["rare"] + rng.normal(size=len(X))
    model = ELMRegressor(random_state=0).fit(X[days < 390], y[days < 390], time="when")
    assert has_break(model)
    later = X[days >= 390]
    assert np.mean(model.predict(later.assign(rare=True)) - model.predict(later)) > 14
    lower, upper = model.predict_interval(later, 0.9).T
    assert np.mean(upper - lower) < 6  # The noise alone takes 3.3.


def test_outliers_hide_no_break():
    X, days, rng = events()
    y = np.where(days >= 340, -3, 3) * X["a"] + rng.normal(size=len(X))
    y += 200 * (rng.random(len(X)) < 0.003)
    assert has_break(ELMRegressor(loss="huber", random_state=0).fit(X, y, time="when"))


def test_a_class_that_is_new_in_the_last_weeks_is_found():
    X, days, rng = events()
    y = np.where((days >= 300) & (X["b"] > 0.5), 2, X["a"] + 0.3 * rng.logistic(size=len(X)) > 0)
    model = ELMClassifier(random_state=0).fit(X[days < 350], y[days < 350], time="when")
    assert np.mean(model.predict(X[(days >= 350) & (y == 2)]) == 2) > 0.85


@pytest.mark.parametrize("case", ["squared_error", "poisson", "huber", "groups", "eval_set"])
def test_a_promotion_has_its_present_effect(case):
    X, y, means, days = promoted_sales(430)
    is_past = days < 486
    extras = {"groups": X["shop"][is_past], "eval_set": (X[~is_past], y[~is_past])}
    extras = {name: value for name, value in extras.items() if name == case}
    model = ELMRegressor(horizon=14, series="shop", random_state=0)
    model.set_params(**{} if extras else {"loss": case})
    model.fit(X[is_past], y[is_past], time="when", **extras)
    # With the effect of the whole history, the error is about 0.2.
    assert np.abs(model.predict(X[~is_past]) / means[~is_past] - 1).mean() < 0.06


def test_an_update_keeps_the_present_effect():
    X, y, means, days = promoted_sales(400)
    model = ELMRegressor(horizon=14, series="shop", random_state=0)
    model.fit(X[days < 472], y[days < 472], time="when")
    model.partial_fit(X[(days >= 472) & (days < 486)], y[(days >= 472) & (days < 486)])
    assert np.abs(model.predict(X[days >= 486]) / means[days >= 486] - 1).mean() < 0.06


@pytest.mark.parametrize("change", ["none", "level", "noise", "season", "last days"])
def test_other_changes_are_no_break(change):
    X, days, rng = events(1050)
    noise, is_late = rng.normal(size=len(X)), days >= 950
    effects = {
        "none": 0,
        "level": 3 * is_late,
        "noise": 3 * noise * is_late,
        "season": 3 * X["b"] * (X["when"].dt.month >= 9),
        "last days": 3 * X["b"] * (days >= 1045),
    }
    y = X["a"] + effects[change] + noise
    assert not has_break(ELMRegressor(random_state=0).fit(X, y, time="when"))
