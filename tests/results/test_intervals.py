"""Conformal prediction intervals and quantiles, in Python and in the commands."""

import json

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import stats
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import mean_pinball_loss

from daskelm import ELMClassifier, ELMRegressor, load
from daskelm._model.results.intervals import ErrorScale, Residuals
from tests.files.formats.examples import FOLDER
from tests.helpers import classification, regression, sales

LEVELS = [0.9, 0.1, 0.5]
UNIFORM_X = np.random.default_rng(0).uniform(size=(3000, 2))
MEANS = np.exp(3 * UNIFORM_X[:, 0])
# For each loss, the true distribution of the target in each row of UNIFORM_X.
DISTRIBUTIONS = {
    "squared_error": stats.expon(9 * UNIFORM_X[:, 0], 0.2 + UNIFORM_X[:, 1]),
    "poisson": stats.poisson(MEANS),
    "gamma": stats.gamma(3, scale=MEANS / 3),
}


def covered(bounds, y):
    """Return whether each target lies within its lower and upper bound."""
    return (bounds[..., 0] <= y) & (y <= bounds[..., 1])


def test_intervals_follow_the_size_and_the_skew_of_the_errors():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (16_000, 3))
    y = 5 * X[:, 0] + np.exp(X[:, 1]) * (rng.exponential(size=16_000) - 1)
    model = ELMRegressor(20, random_state=0).fit(X[:6000], y[:6000])
    X, y = X[6000:], y[6000:]
    bounds = model.predict_interval(X)
    calm = X[:, 1] < -0.5
    wild = X[:, 1] > 0.5
    for rows in (calm, wild):
        assert covered(bounds, y)[rows].mean() == pytest.approx(0.9, abs=0.06)
    assert np.diff(bounds)[wild].mean() > 3 * np.diff(bounds)[calm].mean()
    below, above = np.abs(bounds - model.predict(X)[:, None]).mean(axis=0)
    assert above > 1.5 * below
    assert covered(model.predict_interval(X, 0.5), y).mean() == pytest.approx(0.5, abs=0.03)


def test_rows_with_equal_inputs_are_not_sorted_by_their_own_residuals():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 3, (12_000, 1))
    y = 4 * X[:, 0] + rng.normal(size=12_000)
    bounds = ELMRegressor(5, random_state=0).fit(X[:6000], y[:6000]).predict_interval(X[6000:])
    assert covered(bounds, y[6000:]).mean() == pytest.approx(0.9, abs=0.04)


def test_with_few_rows_the_bounds_are_the_conformal_order_statistics():
    Y = np.arange(39.0)[:, None]
    band = Residuals.of(0 * Y, Y, np.ones(39), Z=None, relative=False).band(0.9)
    np.testing.assert_allclose(band(np.zeros((1, 1)), None), [[[1, 37]]])  # the 2nd and the 38th
    heavy = Residuals.of(0 * Y, Y, np.where(Y[:, 0] < 10, 1e6, 1), Z=None, relative=False)
    assert heavy.scaled.max() == 9


def test_the_training_rows_error_scales_are_leave_one_out_ones():
    X, _ = regression(300, 3)
    log_errors = (X[:, :1] - X[:, 0].mean()).clip(-3, 3) + 0.01 * X[:, 1:2] ** 2
    model, left_out_scales = ErrorScale.fit(X, log_errors, max_features=6)
    fitted = np.log(model(X))
    assert np.abs(np.log(left_out_scales) - log_errors).mean() > np.abs(fitted - log_errors).mean()
    np.testing.assert_allclose(fitted, log_errors, atol=0.1)


def test_several_outputs_lazily_in_any_chunks_and_on_a_cluster(client, tmp_path):
    X, Y = regression(1200, outputs=2)
    expected = ELMRegressor(20, random_state=0).fit(X, Y).predict_interval(X, 0.8)
    assert expected.shape == (1200, 2, 2)
    np.testing.assert_allclose(covered(expected, Y).mean(axis=0), 0.8, atol=0.05)
    lazy = da.from_array(X, (170, 5))
    with dask.config.set({"scheduler": client, "daskelm.block-bytes": 8000}):
        ELMRegressor(20, random_state=0).fit(lazy, Y).save(tmp_path / "m.elm")
        bounds = load(tmp_path / "m.elm").predict_interval(lazy, coverage=0.8)
        assert isinstance(bounds, da.Array) and bounds.shape == expected.shape
        np.testing.assert_allclose(bounds.compute(), expected, atol=1e-6)


def test_a_model_keeps_a_bounded_number_of_residuals():
    X, Y = regression(30_000, 3)
    assert ELMRegressor(2).fit(X, Y)._model.residuals.scaled.shape == (10_000, 1)


def test_updates_and_merges_keep_their_coverage():
    X, y = regression(6000)
    first = ELMRegressor(40, random_state=0).fit(X[:1500], y[:1500])
    layer = FrozenEstimator(first.hidden_)
    merged = ELMRegressor(layer).fit(X[1500:3000], y[1500:3000]).merge(first)
    for model in (merged, first.partial_fit(X[1500:3000], y[1500:3000])):
        bounds = model.predict_interval(X[3000:])
        assert covered(bounds, y[3000:]).mean() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize(("n_outliers", "tilings"), [(1, 8), (40, 0), (40, 1)])
def test_intervals_survive_outliers(n_outliers, tilings):
    X, y = regression(6000, 3)
    y[:n_outliers] = 99_999
    model = ELMRegressor(5, alpha=1e3, tilings=tilings, random_state=0).fit(X[:2000], y[:2000])
    assert covered(model.predict_interval(X[2000:]), y[2000:]).mean() > 0.8


def test_counts_of_any_size_get_whole_bounds_as_wide_as_they_spread():
    rng = np.random.default_rng(0)
    means = np.exp(rng.uniform(0, 9, (2000, 1)))
    band = Residuals.of(means, 1.0 * rng.poisson(means), np.ones(2000), Z=None, relative=True).band(
        0.9
    )
    sizes = np.array([[30.0], [300], [8000]])
    bounds = band(sizes, None)[:, 0]
    assert not (bounds % 1).any()
    np.testing.assert_allclose(np.diff(bounds), 3.29 * sizes**0.5, rtol=0.25)


def test_targets_that_take_few_values_are_covered():
    X, y = regression(4000, 3)
    y = np.array([9.99, 19.99, 49.99])[np.digitize(y, [-0.5, 0.5])]
    model = ELMRegressor(20, random_state=0).fit(X[:2000], y[:2000])
    assert 0.87 < covered(model.predict_interval(X[2000:]), y[2000:]).mean() < 0.97


def test_coverage_holds_when_the_rows_come_from_few_groups():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(25), 40)
    coverages = []
    for _ in range(60):
        errors = rng.normal(size=(25, 1))[groups]  # A group's rows all have the same error.
        predictions = errors[::-1]
        residuals = Residuals.of(
            predictions,
            predictions + errors,
            np.ones(1000),
            Z=None,
            relative=False,
            clusters=groups,
        )
        bounds = residuals.band(0.8)(np.zeros((1, 1)), None)
        coverages.append(covered(bounds, rng.normal(size=1000)).mean())
    assert np.mean(coverages) == pytest.approx(0.8, abs=0.06)


def test_impossible_intervals_are_refused(cli):
    X, y = regression(50)
    model = ELMRegressor(5).fit(X, y)
    for coverage, message in ((90, "between 0 and 1"), (0.99, "too few")):
        with pytest.raises(ValueError, match=message):
            model.predict_interval(X, coverage)
    with pytest.raises(ValueError, match="gives no intervals"):
        load(FOLDER / "1-elastic-net.elm").predict_interval(X[:, :3])
    X, labels = classification()
    table = pd.DataFrame(X).add_prefix("x")
    table.to_csv("t.csv", index=False)
    ELMClassifier(5).fit(table, labels).save("m.elm")
    cli("predict", "m.elm", "t.csv", "-o", "o.csv", "--interval", 0.9, fails="need a regressor")


def test_the_predict_command_writes_intervals(cli):
    table = sales()
    table.to_parquet("t.parquet")
    predict = "predict", "m.elm", "t.parquet", "-o", "out.parquet", "--interval", 0.8
    cli("train", "t.parquet", "--target", "price", "--neurons", 9, "-o", "m.elm")
    cli(*predict)
    out = pd.read_parquet("out.parquet")
    assert list(out) == ["prediction", "lower", "upper"]
    np.testing.assert_allclose(out[["lower", "upper"]], load("m.elm").predict_interval(table, 0.8))
    cli("train", "t.parquet", "--target", "price,rooms", "--neurons", 9, "-o", "m.elm")
    cli(*predict)
    assert list(pd.read_parquet("out.parquet"))[2:4] == ["lower_price", "lower_rooms"]


@pytest.mark.parametrize("loss", DISTRIBUTIONS)
def test_quantiles_are_nearly_as_good_as_the_true_ones(loss):
    y, new_y = DISTRIBUTIONS[loss].rvs((2, len(UNIFORM_X)), random_state=0)
    model = ELMRegressor(10, loss=loss, random_state=0).fit(UNIFORM_X, y)
    for level, predicted in zip(LEVELS, model.predict_quantiles(UNIFORM_X, LEVELS).T, strict=True):
        best = mean_pinball_loss(new_y, DISTRIBUTIONS[loss].ppf(level), alpha=level)
        assert mean_pinball_loss(new_y, predicted, alpha=level) < 1.05 * best
        assert (predicted % 1).any() == (loss != "poisson")


def test_quantiles_keep_their_order_and_the_hard_bounds_even_in_separate_calls():
    Y = (UNIFORM_X + np.random.default_rng(1).normal(0, 0.3, UNIFORM_X.shape)).clip(0, 1)
    model = ELMRegressor(10, random_state=0).fit(UNIFORM_X, Y, sample_weight=1 + UNIFORM_X[:, 0])
    wide = 3 * UNIFORM_X[:200] - 1
    levels = np.linspace(0.01, 0.99, 25)
    separate = np.concatenate([model.predict_quantiles(wide, [level]) for level in levels], axis=2)
    assert (np.diff(separate) >= 0).all() and (separate.min(), separate.max()) == (0, 1)
    lazy = model.predict_quantiles(da.from_array(wide, (70, 2)), levels)
    assert lazy.shape == (200, 2, 25)
    np.testing.assert_allclose(lazy.compute(), separate)
    for wrong, message in ([50], "between 0 and 1"), ([], "between"), ([1e-5], "too few"):
        with pytest.raises(ValueError, match=message):
            model.predict_quantiles(UNIFORM_X, wrong)


def test_the_commands_write_and_score_quantiles_of_counts_over_an_exposure(cli):
    table = pd.DataFrame({"x": UNIFORM_X[:600, 0], "years": 0.5 + 3 * UNIFORM_X[:600, 1]})
    table["target"] = np.random.default_rng(0).poisson(MEANS[:600] * table.years)
    table.to_parquet("t.parquet")
    flags = "--loss", "poisson", "--exposure-column", "years", "--neurons", 3
    cli("train", "t.parquet", *flags, "-o", "m.elm")
    arguments = "m.elm", "t.parquet", "--quantiles", "0.1,0.9"
    cli("predict", *arguments, "--interval", 0.5, "-o", "out.csv")
    cli("predict", *arguments, "-o", "out.zarr")
    out = pd.read_csv("out.csv")
    assert list(out) == ["prediction", "lower", "upper", "q0.1", "q0.9"]
    np.testing.assert_array_equal(out["q0.9"], load("m.elm").predict_quantiles(table, [0.9])[:, 0])
    np.testing.assert_array_equal(out["q0.9"], zarr.open_array("out.zarr/q0.9"))
    reported = json.loads(cli("evaluate", *arguments, "--json").stdout)["quantiles"][1]
    pinball = mean_pinball_loss(table.target, out["q0.9"], alpha=0.9)
    share_covered = np.mean(table.target <= out["q0.9"])
    assert reported == pytest.approx(
        {"quantile": 0.9, "pinball": pinball, "coverage": share_covered}
    )
    assert (
        f"pinball loss {pinball:.4g}, with {share_covered:.1%}"
        in cli("evaluate", *arguments).stdout
    )


def test_a_forecast_has_quantiles_that_part_with_the_distance(cli):
    days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=400)})
    walk = np.random.default_rng(0).normal(size=400).cumsum()
    model = ELMRegressor(5, horizon=20, random_state=0).fit(days, walk, time="day")
    model.save("m.elm")
    cli("forecast", "m.elm", "--quantiles", "0.1,0.9", "-o", "out.parquet")
    out = pd.read_parquet("out.parquet")
    pd.testing.assert_frame_equal(out, model.forecast(quantiles=[0.1, 0.9]))
    widths = (out["q0.9"] - out["q0.1"]).to_numpy()
    assert widths[-1] > 1.5 * widths[0] > 0


def test_a_few_huge_weights_do_not_narrow_the_intervals():
    X, weights = UNIFORM_X, np.where(np.arange(3000) < 3, 1e4, 1)
    y = X[:, 0] + np.random.default_rng(0).normal(0, 0.2, 3000) * (weights == 1)
    lower, upper = ELMRegressor(5, random_state=0).fit(X, y, weights).predict_interval(X).T
    assert 0.85 < np.mean((lower <= y) & (y <= upper)) < 0.95
