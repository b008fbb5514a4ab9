"""Quantiles, in Python and in the commands."""

import json

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import stats
from sklearn.metrics import mean_pinball_loss

from daskelm import ELMRegressor, load

LEVELS = [0.9, 0.1, 0.5]
rng = np.random.default_rng(0)
X = rng.uniform(size=(3000, 2))
MEANS = np.exp(3 * X[:, 0])
LAWS = {
    "squared_error": stats.expon(9 * X[:, 0], 0.2 + X[:, 1]),
    "poisson": stats.poisson(MEANS),
    "gamma": stats.gamma(3, scale=MEANS / 3),
}


@pytest.mark.parametrize("loss", LAWS)
def test_they_are_nearly_as_good_as_the_true_ones(loss):
    y, new = LAWS[loss].rvs((2, len(X)), random_state=0)
    model = ELMRegressor(10, loss=loss, random_state=0).fit(X, y)
    for level, found in zip(LEVELS, model.predict_quantiles(X, LEVELS).T, strict=True):
        best = mean_pinball_loss(new, LAWS[loss].ppf(level), alpha=level)
        assert mean_pinball_loss(new, found, alpha=level) < 1.05 * best
        assert (found % 1).any() == (loss != "poisson")


def test_they_keep_their_order_and_the_bounds_even_in_separate_calls():
    Y = (X + np.random.default_rng(1).normal(0, 0.3, X.shape)).clip(0, 1)
    model = ELMRegressor(10, random_state=0).fit(X, Y, sample_weight=1 + X[:, 0])
    wide, levels = 3 * X[:200] - 1, np.linspace(0.01, 0.99, 25)
    apart = np.concatenate([model.predict_quantiles(wide, [level]) for level in levels], axis=2)
    assert (np.diff(apart) >= 0).all() and (apart.min(), apart.max()) == (0, 1)
    lazy = model.predict_quantiles(da.from_array(wide, (70, 2)), levels)
    assert lazy.shape == (200, 2, 25)
    np.testing.assert_allclose(lazy.compute(), apart)
    for wrong, message in ([50], "between 0 and 1"), ([], "between"), ([1e-5], "too few"):
        with pytest.raises(ValueError, match=message):
            model.predict_quantiles(X, wrong)


def test_the_commands_write_and_score_quantiles_of_counts_over_an_exposure(cli):
    table = pd.DataFrame({"x": X[:600, 0], "years": 0.5 + 3 * X[:600, 1]})
    table["target"] = np.random.default_rng(0).poisson(MEANS[:600] * table.years)
    table.to_parquet("t.parquet")
    flags = "--loss", "poisson", "--exposure-column", "years", "--neurons", 3
    cli("train", "t.parquet", *flags, "-o", "m.elm")
    asked = "m.elm", "t.parquet", "--quantiles", "0.1,0.9"
    cli("predict", *asked, "--interval", 0.5, "-o", "out.csv")
    cli("predict", *asked, "-o", "out.zarr")
    out = pd.read_csv("out.csv")
    assert list(out) == ["prediction", "lower", "upper", "q0.1", "q0.9"]
    np.testing.assert_array_equal(out["q0.9"], load("m.elm").predict_quantiles(table, [0.9])[:, 0])
    np.testing.assert_array_equal(out["q0.9"], zarr.open_array("out.zarr/q0.9"))
    found = json.loads(cli("evaluate", *asked, "--json").stdout)["quantiles"][1]
    pinball = mean_pinball_loss(table.target, out["q0.9"], alpha=0.9)
    covered = np.mean(table.target <= out["q0.9"])
    assert found == pytest.approx({"quantile": 0.9, "pinball": pinball, "coverage": covered})
    assert f"pinball loss {pinball:.4g}, with {covered:.1%}" in cli("evaluate", *asked).stdout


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
