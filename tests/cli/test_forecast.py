"""Forecasts as the commands give, word and draw them."""

import json
import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from daskelm import ELMRegressor, load

TRAIN = "train", "t.csv", "--time-column", "day", "--neurons", 10, "-o", "m.elm"
SHOPS = ["007", "=A1", "<b>"]


@pytest.fixture(autouse=True)
def table(cli):
    days = pd.date_range("2024-01-01", periods=120)
    table = pd.MultiIndex.from_product([SHOPS, days], names=["shop", "day"]).to_frame(index=False)
    noise = np.random.default_rng(0).normal(size=len(table))
    table["target"] = np.repeat([20, 40, 60], 120) + 9 * (table.day.dt.day_of_week > 4) + noise
    table.to_csv("t.csv", index=False)
    return table


def titles(cli, *flags):
    with patch("matplotlib.figure.Figure.savefig", lambda _, file, **__: file.write(b"slow")):
        cli("report", "m.elm", "-o", "page.html", *flags)
    return set(re.findall('<img alt="(.*?)"', Path("page.html").read_text()))


def test_the_commands_forecast_as_python_does(table, cli, monkeypatch):
    job = "data: {series-column: [shop]}\nmodel: {horizon: 14D}"
    Path("job.yaml").write_text(job)
    cli(*TRAIN, "--config", "job.yaml")
    model = ELMRegressor(10, horizon="14D", series="shop", random_state=0)
    expected = model.fit(table[["shop", "day"]], table.target, time="day").forecast(5, interval=0.8)
    monkeypatch.setattr("daskelm._fit.forecast.future._ROWS_AT_ONCE", 10)
    for name in "out.csv", "out.parquet":
        shown = cli("forecast", "m.elm", "-o", name, "--horizon", 5, "--interval", 0.8).stdout
        assert "15 forecasts" in shown
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), expected, check_dtype=False)
    text = pd.read_csv("out.csv", dtype=str)
    assert set(text.shop) == {"007", "'=A1", "<b>"} and text.day[0] == "2024-04-30"


def test_the_summary_states_the_horizon_and_the_backtests(cli):
    shown = cli(*TRAIN, "--horizon", "2W").stdout
    assert "14 days ahead, in 14 steps of 1 day" in shown and "no trend" not in shown
    assert "each series follows its own trend" in shown
    assert re.search("^Series smoothing +3 series by shop", shown, re.MULTILINE)
    facts = json.loads(cli("info", "m.elm", "--json").stdout)
    assert (facts["forecast"]["horizon"], facts["forecast"]["series"]) == (14, ["shop"])
    last = facts["validation"]["origins"][-1]
    assert f"RMSE {last['rmse']:.4g} (seasonal naive {last['naive']:.4g})" in shown
    assert "Try --best: forecasts gain from each series' level" in cli(*TRAIN).stdout


def test_the_report_draws_the_series_that_are_named(cli):
    cli(*TRAIN, "--horizon", 7, "--series-column", "shop")
    assert "RMSE by distance ahead" in titles(cli)
    drawn = titles(cli, "--data", "t.csv", "--series", "<b>,007")
    assert {title for title in drawn if "Forecast" in title} == {
        "Forecast for &lt;b&gt;",
        "Forecast for 007",
    }
    cli(
        "report",
        "m.elm",
        "-o",
        "page.html",
        "--data",
        "t.csv",
        "--series",
        "X",
        fails="no series 'X'",
    )


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_planned_rows_totals_and_backtests(suffix, table, cli):
    table = table.assign(price=np.arange(360) % 11, region=np.where(table.shop == "007", "N", "S"))
    table["target"] -= table.price
    is_past = table.day < "2024-04-23"
    table[is_past].to_csv("t.csv", index=False)
    plan = table[~is_past][["price", "day", "shop"]]
    getattr(plan, f"to_{suffix}")(f"plan.{suffix}", index=False)
    cli(*TRAIN, "--horizon", 7, "--series-column", "shop", "--season", 7)
    cli("forecast", "m.elm", "-o", "out.csv", fails="Give the rows to forecast as --future")
    cli("forecast", "m.elm", "--future", f"plan.{suffix}", "--total-by", "region", "-o", "out.csv")
    expected = table[~is_past].groupby("region").target.sum()
    np.testing.assert_allclose(
        pd.read_csv("out.csv", index_col=0).prediction[expected.index], expected, rtol=0.1
    )

    cli("backtest", "m.elm", "t.csv", "--origins", "2024-04-01,2024-04-10", "-o", "back.parquet")
    X, y = table[is_past].drop(columns="target"), table.target[is_past]
    expected = load("m.elm").backtest(X, y, origins=["2024-04-01", "2024-04-10"])
    pd.testing.assert_frame_equal(pd.read_parquet("back.parquet"), expected, check_dtype=False)


def test_small_counts_are_quantities(table, cli):
    table.assign(target=np.random.default_rng(0).poisson(0.5, 360)).to_csv("t.csv", index=False)
    cli(*TRAIN, "--horizon", 7)
    assert load("m.elm").forecast().prediction.mean() == pytest.approx(0.5, abs=0.2)


def test_classes_are_forecast_and_drawn(table, cli):
    table.assign(target=np.where(table.target > 45, "busy", "calm")).to_csv("t.csv", index=False)
    assert re.search(r"Backtests +after \S+ accuracy", cli(*TRAIN, "--horizon", 7).stdout)
    cli("forecast", "m.elm", "-o", "out.csv")
    assert set(pd.read_csv("out.csv").query("shop == '<b>'").prediction) == {"busy"}
    assert "Accuracy by distance ahead" in titles(cli)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "t.csv", "-o", "m.elm", "--horizon", 3), "--horizon needs --time-column"),
        ((*TRAIN, "--horizon", "soon"), "--horizon must be"),
        ((*TRAIN, "--series-column", "shop", "--drop", "shop"), "inputs has no column 'shop'"),
        (("forecast", "m.elm", "-o", "out.zarr"), "must end in .parquet or .csv"),
        (("forecast", "m.elm", "-o", "out.csv"), "Train it with --time-column"),
    ],
)
def test_mistakes(arguments, message, cli):
    ELMRegressor(2).fit(np.eye(9), np.arange(9.0)).save("m.elm")
    cli(*arguments, fails=message)
    assert not list(Path().glob("out*"))
