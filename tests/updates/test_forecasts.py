"""Updating a forecast week after week."""

import copy

import dask
import numpy as np
import pandas as pd
import pytest

from daskelm import ELMClassifier, ELMRegressor, load
from tests.forecasts.test_models import fitted, panel, rmse
from tests.helpers import assert_onnx_agrees

pytestmark = pytest.mark.filterwarnings("ignore::daskelm.DriftWarning")
rng = np.random.default_rng(0)
X, SERIES, STEP = panel(12, 294)
LEVEL = rng.uniform(50, 400, (12, 1)) * np.exp(rng.normal(0, 0.02, (12, 294)).cumsum(axis=1))
MEAN = LEVEL.ravel() * (1 + rng.uniform(0, 0.5, 12)[SERIES] * (STEP % 7 > 4))
y = rng.poisson(MEAN)
# One series starts after the fit, and one ends.
THERE = ~((SERIES == 0) & (STEP < 200)) & ~((SERIES == 1) & (STEP >= 200))


def between(start, stop):
    own = THERE & (start <= STEP) & (stop > STEP)
    return X[own], y[own]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"tilings": 0, "loss": "poisson"}], ids=str)
def test_twenty_weeks_forecast_as_well_as_a_refit_and_do_not_grow(options, tmp_path):
    model, sizes = fitted(*between(0, 140), horizon=14, **options), []
    stale = copy.copy(model)
    for start in range(140, 280, 7):
        model.partial_fit(*between(start, start + 7))
        sizes.append(model._model.series_state.intercepts.heights.size)
    assert sizes[-1] == sizes[-5]
    model.save(tmp_path / "m")
    model, (future, actual) = load(tmp_path / "m"), between(280, 294)
    found = model.forecast(interval=0.9).merge(future.assign(actual=actual), how="outer")
    assert not found.isna().any(axis=None)
    refit = fitted(*between(0, 280), horizon=14, **options)
    error = rmse(found.prediction, found.actual)
    assert error < 1.2 * rmse(refit.predict(future), actual)
    assert error < 0.5 * rmse(stale.predict(future), actual)
    assert found.actual.between(found.lower, found.upper).mean() > 0.75
    assert_onnx_agrees(model, future)


def test_the_order_and_chunks_of_new_rows_change_nothing(tmp_path):
    model, (rows, targets) = fitted(*between(0, 140), horizon=14), between(140, 220)
    expected, order = copy.copy(model).partial_fit(rows, targets), rng.permutation(len(rows))
    with dask.config.set({"daskelm.block-bytes": 5000, "daskelm.checkpoint": tmp_path}):
        model.partial_fit(rows.iloc[order], targets[order], time="when")
    pd.testing.assert_frame_equal(model.forecast(), expected.forecast(), atol=1e-4, rtol=0)


def test_business_days_go_on_from_any_weekday():
    table, series, _ = panel(3, 103, "B")
    model = fitted(table[old := table.when <= "2021-05-21"], series[old], tilings=0, horizon=5)
    model.partial_fit(table[~old], series[~old])
    expected = pd.bdate_range(table.when.max(), periods=6)[1:]
    assert model.forecast().when.drop_duplicates().tolist() == expected.tolist()


@pytest.mark.parametrize("kind", [ELMRegressor, ELMClassifier])
def test_a_time_that_is_no_input_must_be_given(kind):
    walk = np.where((STEP // 60 + SERIES) % 2, 1.5, -1.5) + rng.normal(size=len(X))
    targets, names = walk if kind is ELMRegressor else walk > 0, X[["id"]]
    old, new, later = STEP < 230, (STEP >= 230) & (STEP < 280), STEP >= 280
    model = kind(10, series="id", horizon=5, random_state=0)
    before = model.fit(names[old], targets[old], time=STEP[old]).score(names[later], targets[later])
    with pytest.raises(ValueError, match="needs time"):
        model.partial_fit(names[new], targets[new])
    model.partial_fit(names[new], targets[new], time=STEP[new])
    assert before < 0.3 < 0.5 < model.score(names[later], targets[later])


@pytest.mark.slow
def test_a_weekly_refresh_by_the_commands(cli):
    for name, (rows, targets) in ("old", between(0, 196)), ("week", between(196, 203)):
        rows.assign(sales=targets).to_csv(f"{name}.csv", index=False)
    options = "--time-column", "when", "--horizon", 7, "--neurons", 10, "--tilings", 4
    cli("train", "old.csv", "--target", "sales", *options, "-o", "m")
    cli("train", "week.csv", "--update", "m", "--time-column", "when", "-o", "m")
    cli("forecast", "m", "-o", "next.csv")
    found = pd.read_csv("next.csv", parse_dates=["when"])
    assert found.when.min() == X.when[203] and "s0" in set(found.id)
    cli("report", "m", "-o", "report.html")


@pytest.mark.parametrize("update", [False, True])
def test_a_jump_in_the_last_week_of_trends_does_not_lower_their_forecasts(update):
    rows, series, step = panel(3, 100)
    trends = (1 + series) * (3 + 0.03 * step) - 10 + np.random.default_rng(0).normal(0, 0.07, 300)
    jumped, late = trends + (step >= 93), step >= 93
    if update:
        model = fitted(rows[~late], jumped[~late]).partial_fit(rows[late], jumped[late])
    else:
        model = fitted(rows, jumped)
    rises = model.forecast(1).prediction.to_numpy() - trends[step == 99]
    assert rises.min() > 0


def test_a_step_is_followed_as_by_a_refit():
    rows, series, step = panel(8, 250)
    means = 50 + 10 * series + 10 * (step % 7 > 4) + 60 * (step >= 180)
    targets = np.random.default_rng(0).normal(means, 2)
    model = fitted(rows[step < 180], targets[step < 180], horizon=14)
    for start in range(180, 236, 7):
        is_new = (step >= start) & (step < start + 7)
        model.partial_fit(rows[is_new], targets[is_new])
    assert rmse(model.predict(rows[step >= 236]), means[step >= 236]) < 2.5


@pytest.mark.parametrize(
    ("time", "message"), [("2042-04-13", "2042-04-13"), (None, "time is missing")]
)
def test_a_wrong_time_is_refused_and_changes_nothing(time, message):
    model, (rows, targets) = fitted(*between(0, 60), tilings=0, horizon=7), between(60, 67)
    before = model.forecast()
    rows = rows.assign(when=rows.when.where(np.arange(len(rows)) != 3, pd.Timestamp(time)))
    with pytest.raises(ValueError, match=message):
        model.partial_fit(rows, targets)
    pd.testing.assert_frame_equal(model.forecast(), before)


@pytest.mark.parametrize("wrong", [-1, 1e6])
def test_a_refund_or_a_wild_value_hardly_moves_the_forecast(wrong):
    model, (rows, targets) = fitted(*between(0, 100), horizon=7), between(100, 107)
    clean = copy.copy(model).partial_fit(rows, targets).forecast()
    spoiled = model.partial_fit(
        rows, np.where(np.arange(len(rows)) == 1, wrong, targets)
    ).forecast()
    assert (spoiled.prediction / clean.prediction - 1).abs().mean() < 0.05


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_a_new_kind_of_promotion_is_learned_from_single_steps(loss):
    X, series, steps = panel(40, 100, "7D")
    rng = np.random.default_rng(0)
    draws = rng.random(len(X))
    X["promotion"] = np.select([draws < 0.12, (draws > 0.85) & (steps >= 80)], ["ad", "tv"], "no")
    means = rng.uniform(100, 400, 40)[series] * X.promotion.map({"no": 1, "ad": 1.5, "tv": 2})
    y = rng.poisson(means)
    model = fitted(X[steps < 80], y[steps < 80], horizon=4, series="id", loss=loss)
    for step in range(80, 96):
        model.partial_fit(X[steps == step], y[steps == step])
    ratios = model.predict(X[steps >= 96]) / means[steps >= 96]
    assert ratios.groupby(X.promotion).mean().tolist() == pytest.approx([1, 1, 1], abs=0.1)
