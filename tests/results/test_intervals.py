"""Conformal prediction intervals."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn.frozen import FrozenEstimator

from daskelm import ELMClassifier, ELMRegressor, load
from daskelm._model.results.intervals import ErrorSize, Residuals
from tests.files.formats.examples import FOLDER
from tests.helpers import classification, regression, sales


def covered(bounds, y):
    return (bounds[..., 0] <= y) & (y <= bounds[..., 1])


def test_they_follow_the_size_and_the_skew_of_the_errors():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (16_000, 3))
    y = 5 * X[:, 0] + np.exp(X[:, 1]) * (rng.exponential(size=16_000) - 1)
    model = ELMRegressor(20, random_state=0).fit(X[:6000], y[:6000])
    X, y = X[6000:], y[6000:]
    bounds, calm, wild = model.predict_interval(X), X[:, 1] < -0.5, X[:, 1] > 0.5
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
    band = Residuals.of(0 * Y, Y, np.ones(39), None, False).band(0.9)
    np.testing.assert_allclose(band(np.zeros((1, 1)), None), [[[1, 37]]])  # the 2nd and the 38th
    heavy = Residuals.of(0 * Y, Y, np.where(Y[:, 0] < 10, 1e6, 1), None, False)
    assert heavy.scaled.max() == 9


def test_the_sizes_of_errors_are_left_out_ones():
    X, _ = regression(300, 3)
    logs = X[:, :1] - X[:, 0].mean()
    model, sizes = ErrorSize.fit(X, logs := logs.clip(-3, 3) + 0.01 * X[:, 1:2] ** 2)
    assert np.abs(np.log(sizes) - logs).mean() > np.abs(np.log(model(X)) - logs).mean()
    np.testing.assert_allclose(np.log(model(X)), logs, atol=0.1)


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


def test_the_sample_is_bounded():
    X, Y = regression(30_000, 3)
    assert ELMRegressor(2).fit(X, Y)._model.residuals.scaled.shape == (10_000, 1)


def test_updates_and_merges_keep_the_residuals_that_they_find():
    X, y = regression(6000)
    first = ELMRegressor(40, random_state=0).fit(X[:1500], y[:1500])
    layer = FrozenEstimator(first.hidden_)
    merged = ELMRegressor(layer).fit(X[1500:3000], y[1500:3000]).merge(first)
    for model in (merged, first.partial_fit(X[1500:3000], y[1500:3000])):
        bounds = model.predict_interval(X[3000:])
        assert covered(bounds, y[3000:]).mean() == pytest.approx(0.9, abs=0.04)


def test_refusals(cli):
    X, y = regression(50)
    model = ELMRegressor(5).fit(X, y)
    for coverage, message in ((90, "between 0 and 1"), (0.99, "too few")):
        with pytest.raises(ValueError, match=message):
            model.predict_interval(X, coverage)
    with pytest.raises(ValueError, match="gives no intervals"):
        load(FOLDER / "1-elastic-net.elm").predict_interval(X[:, :3])
    ELMClassifier(5).fit(*classification()).save("m.elm")
    cli("predict", "m.elm", "t.csv", "-o", "o.csv", "--interval", 0.9, fails="need a regressor")


def test_the_command(cli):
    (table := sales()).to_parquet("t.parquet")
    predict = "predict", "m.elm", "t.parquet", "-o", "out.parquet", "--interval", 0.8
    cli("train", "t.parquet", "--target", "price", "--neurons", 9, "-o", "m.elm")
    cli(*predict)
    out = pd.read_parquet("out.parquet")
    assert list(out) == ["prediction", "lower", "upper"]
    np.testing.assert_allclose(out[["lower", "upper"]], load("m.elm").predict_interval(table, 0.8))
    cli("train", "t.parquet", "--target", "price,rooms", "--neurons", 9, "-o", "m.elm")
    cli(*predict)
    assert list(pd.read_parquet("out.parquet"))[2:4] == ["lower_price", "lower_rooms"]
