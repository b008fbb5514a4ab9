"""Every way to use a model reads weights, exposures, categories and notation as training did."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from daskelm import ELMRegressor, load

SMALL = "--neurons", 5, "--seed", 0, "--target", "y"
FORECAST = "--tilings", 4, "--time-column", "when", "--horizon", 7
GERMAN = {"index": False, "sep": ";", "decimal": ","}


def table(n_rows=200):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.uniform(500, 2000, n_rows).round(), "z": rng.random(n_rows)})
    rows["size"] = rng.uniform(1, 2000, n_rows).round(1)
    return rows.assign(y=rng.poisson(rows["size"] * (rows.x / 1000 + rows.z)))


def dated(n_rows=200):
    return table(n_rows).assign(when=pd.date_range("2024-01-01", periods=n_rows))


def test_a_path_and_a_shared_layer_keep_the_decimal_comma(cli):
    table().to_csv("t.csv", **GERMAN)
    cli("train", "t.csv", *SMALL, "--decimal", ",", "-o", "m.elm")
    Path("new.csv").write_text("x;z;size\n1.234;1;1.500\n")
    expected = load("m.elm").predict({"x": 1234, "z": 1, "size": 1500})
    np.testing.assert_allclose(load("m.elm").predict("new.csv"), expected)
    cli("train", "t.csv", "--layer-from", "m.elm", "-o", "shard.elm")
    shard = load("shard.elm")
    np.testing.assert_allclose(
        shard.predict("new.csv"), shard.predict({"x": 1234, "z": 1, "size": 1500})
    )


def test_a_plan_is_read_with_the_decimal_comma(cli):
    dated().drop(columns="z").to_csv("t.csv", **GERMAN)
    roles = "--exposure-column", "size", "--loss", "poisson", "--decimal", ","
    cli("train", "t.csv", *SMALL, *FORECAST, *roles, "-o", "m.elm")
    model, plan = load("m.elm"), {"when": ["2024-07-19"], "x": ["1.234"], "size": ["1.200"]}
    expected = model.predict(pd.DataFrame(plan | {"x": [1234], "size": [1200]}))
    np.testing.assert_allclose(model.forecast(future=pd.DataFrame(plan)).prediction, expected)
    pd.DataFrame(plan).to_csv("plan.csv", **GERMAN)
    cli("forecast", "m.elm", "--future", "plan.csv", "-o", "out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv").prediction, expected)


@pytest.mark.parametrize("flag", ["--weight-column", "--exposure-column"])
def test_rows_are_left_out_with_their_weights_or_exposures(cli, flag):
    (rows := table()).to_parquet("t.parquet")
    cli("train", "t.parquet", *SMALL, flag, "size", "--loss", "squared_error", "-o", "m.elm")
    model, units = load("m.elm"), rows["size"] if flag == "--exposure-column" else 1
    expected = units * model.loo_predict(rows, rows.y / units, rows["size"])
    np.testing.assert_allclose(model.loo_predict(rows, rows.y), expected)
    np.testing.assert_allclose(model.leverage(rows), model.leverage(rows, rows["size"]))


def test_a_fit_from_a_path_remembers_its_weights(cli):
    table().to_parquet("t.parquet")
    model = ELMRegressor(5, random_state=0).fit("t.parquet", "y", "size")
    assert model.score("t.parquet", "y") == model.score("t.parquet", "y", "size")
    with pytest.raises(ValueError, match="trained with the weights in 'size'"):
        model.partial_fit(table().drop(columns="size"), table().y)


def test_a_backtest_keeps_numbers_that_were_declared_categories(cli):
    rows = dated()[["when"]].assign(offer=np.random.default_rng(0).integers(6, size=200))
    rows["y"] = np.array([5, 40, 10, 30, 0, 20.5])[rows.offer] + np.cos(np.arange(200) ** 2)
    rows.to_parquet("t.parquet")
    cli("train", "t.parquet", *SMALL, *FORECAST, "--categorical", "offer", "-o", "m.elm")
    model, X = load("m.elm"), rows.drop(columns="y")
    expected = model.backtest(X.astype({"offer": "category"}), rows.y, origins=1)
    pd.testing.assert_frame_equal(model.backtest(X, rows.y, origins=1), expected)


def test_rows_to_validate_on_keep_the_spelling_of_their_series(cli):
    days = pd.date_range("2024-01-01", periods=60).repeat(2)
    rows = pd.DataFrame({"id": ["1.1", "1.10"] * 60, "when": days})
    rows["y"] = np.random.default_rng(0).normal([10, 1000] * 60)
    rows[:100].to_csv("t.csv", index=False)
    rows[100:].to_csv("v.csv", index=False)
    roles = "--series-column", "id", "--validate", "v.csv"
    cli("train", "t.csv", *SMALL, *FORECAST, *roles, "-o", "m.elm")
    assert load("m.elm").validation_["rmse"] < 5
