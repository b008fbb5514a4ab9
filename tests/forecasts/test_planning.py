"""A planner's job: planned inputs, holidays, totals, contributions and backtests."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest

from daskelm import ELMRegressor, load
from tests.forecasts.test_models import fitted, panel, rmse
from tests.helpers import assert_onnx_agrees


@pytest.fixture(scope="module")
def shops():
    """Forty series of very different sizes in eight regions, with promotions."""
    (X, series, steps), rng = panel(40, 164), np.random.default_rng(0)
    X = X.assign(region=[f"r{number % 8}" for number in series], promotion=rng.random(len(X)) < 0.2)
    means = 1.3**series * np.where(steps % 7 > 4, 1.4, 1) * np.where(X.promotion, 1.5, 1)
    y, is_past = means * rng.gamma(100, 0.01, len(X)), steps < 150
    model = fitted(X[is_past], y[is_past], horizon=14, series="id")
    future = X[~is_past].assign(mean=means[~is_past], actual=y[~is_past]).reset_index(drop=True)
    return model, X[is_past], y[is_past], future


def test_planned_inputs_serve_series_of_every_size(shops):
    model, *_, future = shops
    with pytest.raises(ValueError, match=r"needs 'promotion'.*as future"):
        model.forecast()
    forecast = model.forecast(future=future.drop(columns="region"), interval=0.9)
    np.testing.assert_allclose(forecast.prediction, model.predict(future))
    assert (forecast.prediction / future["mean"] - 1).abs().groupby(future.id).mean().max() < 0.15
    is_covered = future.actual.between(forecast.lower, forecast.upper).to_numpy()
    assert is_covered.reshape(4, -1).mean(axis=1).min() > 0.8 and is_covered.mean() < 0.98
    assert_onnx_agrees(model, future[["id", "when", "region", "promotion"]])
    with pytest.raises(ValueError, match="new series, and so needs the column 'region'"):
        model.forecast(future=future.drop(columns="region").assign(id="new"))


@pytest.mark.filterwarnings("ignore:.*(unseen|not seen|Left out)")
@pytest.mark.parametrize("kept", ["id", "region"])
def test_totals_keep_unseen_levels_apart(shops, kept):
    model, *_, future = shops
    future = future.assign(**{kept: "new " + future[kept].astype(str)})
    summed = model.forecast(future=future).prediction.groupby(future[kept]).sum()
    totals = model.forecast(future=future, total_by=kept).set_index(kept).prediction
    assert sorted(totals.index) == sorted(summed.index)
    np.testing.assert_allclose(totals[summed.index], summed)
    retitled = model.forecast(future=future.rename(columns={"id": "ID"}), total_by=kept)
    np.testing.assert_allclose(retitled.prediction, totals)


def test_a_plan_that_is_unlike_the_past_is_pointed_out(shops):
    model, *_, future = shops
    with pytest.warns(UserWarning, match="'promotion'.*gap, which training never had"):
        model.forecast(future=future.assign(promotion=future.promotion.where(future.promotion)))
    is_kept = np.arange(len(future)) % 14 != 3
    with pytest.warns(UserWarning, match="lacks 40 row"):
        model.forecast(future=future[is_kept], total_by="region")
    with warnings.catch_warnings(action="error"):
        model.forecast(future=future, total_by="region")


@pytest.mark.parametrize("dtype", [object, "category"])
def test_letter_case_splits_no_series(dtype):
    X, series, steps = panel(3, 80)
    X["id"] = np.array(["tea", "jam", "oil"])[series]
    y = 10.0**series + np.cos(steps**2) / 10
    clean = fitted(X, y, horizon=3, series="id").forecast()
    X["id"] = X["id"].where(steps < 50, X["id"].str.title()).astype(dtype)
    model = fitted(X[steps < 70], y[steps < 70], horizon=3, series="id")
    model.partial_fit(X[steps >= 70].assign(id=lambda new: new["id"].str.upper()), y[steps >= 70])
    pd.testing.assert_frame_equal(model.forecast(), clean, rtol=0.1)


def test_identifiers_that_differ_only_in_case_are_pointed_out():
    X, series, steps = panel(3, 80)
    X["id"], y = np.array(["S01", "S02", "S03"])[series], series + np.cos(steps**2)
    mixed = X.assign(id=X["id"].where(steps < 70, X["id"].str.lower()))
    with pytest.warns(UserWarning, match="letter case counts. So 's01' is not 'S01'"):
        fitted(mixed, y, horizon=3, series="id")
    model = fitted(X[steps < 70], y[steps < 70], horizon=3, series="id")
    with pytest.warns(UserWarning, match="letter case counts. So 's01' is not 'S01'"):
        model.partial_fit(mixed[steps >= 70], y[steps >= 70])


def test_a_far_time_is_refused_among_rows_after_a_pause():
    X, _, steps = panel(1, 400)
    model = fitted(X, np.cos(steps**2), horizon=3, series="id")
    new = X[-2:].assign(when=X["when"].max() + pd.to_timedelta([100, 9000], "D"))
    with pytest.raises(ValueError, match="long after the others"):
        model.partial_fit(new, [0.0, 0.0])


@pytest.mark.parametrize("kept", [["id"], ["region", "when"]])
def test_totals_have_bounds_of_their_own(shops, kept):
    model, *_, future = shops
    rows = model.forecast(future=future, interval=0.8).assign(region=future.region, y=future.actual)
    summed = rows.groupby(kept, as_index=False)[["prediction", "lower", "upper", "y"]].sum()
    totals = model.forecast(future=future, total_by=kept, interval=0.8).sort_values(
        kept, ignore_index=True
    )
    np.testing.assert_allclose(totals.prediction, summed.prediction)
    assert (totals.upper - totals.lower < summed.upper - summed.lower).mean() > 0.9
    assert 0.6 < summed.y.between(totals.lower, totals.upper).mean() < 0.98


def test_contributions_add_up_and_tell_the_parts_apart(shops):
    model, *_, future = shops
    forecast = model.forecast(future=future, contributions=True)
    parts = forecast[["level", "trend", "season", "contribution_region", "contribution_promotion"]]
    np.testing.assert_allclose(parts.sum(axis=1), forecast.prediction)
    shares = parts.div(forecast.level + forecast.contribution_region, axis=0)
    is_weekend = future.when.dt.day_of_week > 4
    assert shares.season[is_weekend].mean() - shares.season[~is_weekend].mean() > 0.2
    assert shares.contribution_promotion[future.promotion].mean() == pytest.approx(0.5, abs=0.15)
    assert shares.trend.abs().mean() < 0.03


@pytest.mark.slow
def test_a_backtest_is_a_fit_of_the_earlier_rows_beside_last_week(shops):
    model, X, y, _ = shops
    origin = pd.Timestamp("2021-04-30")
    result = model.backtest(X, y, origins=[origin])
    assert list(result) == ["origin", "id", "when", "target", "prediction", "naive"]
    assert len(result) == 40 * 14 and (result.origin == origin).all()
    spoiled = model.backtest(X, np.where(X.when > origin, 7 * y + 1, y), origins=[origin])
    np.testing.assert_allclose(spoiled.prediction, result.prediction)
    first_week = result[result.when <= origin + pd.Timedelta(days=7)]
    week_before = X.assign(y=y, when=X.when + pd.Timedelta(days=7))
    joined = first_week.astype({"id": X.id.dtype}).merge(week_before, on=["id", "when"])
    np.testing.assert_allclose(joined.naive, joined.y)
    assert rmse(result.prediction / result.target, 1) < 0.7 * rmse(result.naive / result.target, 1)
    with pytest.raises(ValueError, match="origins must lie between"):
        model.backtest(X, y, origins=["2030-01-01"])


def test_the_scaled_metrics_are_those_of_their_definitions(shops, cli):
    model, X, y, future = shops
    model.save("m.elm")
    future.drop(columns="mean").rename(columns={"actual": "target"}).to_parquet("future.parquet")
    metrics = json.loads(cli("evaluate", "m.elm", "future.parquet", "--json").stdout)
    errors = model.predict(future) - future.actual
    naive = pd.Series(y).groupby(X.id.to_numpy()).diff(7).abs().groupby(X.id.to_numpy()).mean()
    assert metrics["mase"] == pytest.approx((errors.abs().groupby(future.id).mean() / naive).mean())
    assert metrics["wape"] == pytest.approx(errors.abs().sum() / future.actual.sum())
    assert metrics["bias"] == pytest.approx(errors.sum() / future.actual.sum())


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_shops_close_on_moving_holidays(loss, tmp_path):
    X, series, _ = panel(4, 822)
    is_closed = X.when.isin(
        pd.to_datetime(["2021-04-02", "2022-04-15", "2023-04-07"])
    )  # Good Friday
    y = np.random.default_rng(0).poisson(np.where(is_closed, 0, 100 * (series + 1)))
    options = {"tilings": 0, "horizon": 7, "holidays": "DE-BY", "loss": loss}
    fitted(X, y, **options).save(tmp_path / "m.elm")
    forecast = load(tmp_path / "m.elm").forecast()
    shares = forecast.prediction / (100 * (forecast.id.str[1:].astype(int) + 1))
    assert shares[forecast.when == "2023-04-07"].max() < 0.05
    np.testing.assert_allclose(shares[forecast.when != "2023-04-07"], 1, atol=0.2)
    with pytest.raises(ValueError, match="holidays must be like"):
        fitted(X, y, **options | {"holidays": "Atlantis"})


def test_a_named_season_is_followed_from_two_cycles():
    steps = np.arange(75)
    y = np.resize(np.random.default_rng(0).uniform(50, 150, 25), 75)
    model = ELMRegressor(5, season=25, horizon=15).fit(
        pd.DataFrame({"t": steps[:60]}), y[:60], time="t"
    )
    assert rmse(model.forecast().prediction, y[60:]) < 3
    with pytest.raises(ValueError, match="season must be"):
        ELMRegressor(season=2.5).fit(steps[:, None], y, time=steps)


def test_series_keep_their_own_weekdays():
    X, series, _ = panel(3, 70)
    is_open = (series > 0) | (X.when.dt.day_of_week < 6)
    forecast = fitted(X[is_open], series[is_open], tilings=0, horizon=7).forecast()
    assert forecast.id.value_counts().sort_index().tolist() == [6, 7, 7]

    weekly, series, _ = panel(4, 44, "W-THU")
    weekly.loc[series == 0, "when"] -= pd.Timedelta(days=4)
    is_past = weekly.groupby("id").cumcount() < 40
    forecast = fitted(
        weekly[is_past], series[is_past], tilings=0, series="id", horizon=4
    ).forecast()
    assert forecast.sort_values(["id", "when"]).when.tolist() == weekly.when[~is_past].tolist()


def test_a_series_weekdays_are_those_of_its_recent_weeks():
    X, series, steps = panel(6, 200)
    is_sunday, rng = X.when.dt.day_of_week == 6, np.random.default_rng(0)
    has_row = np.select(
        [series == 0, series == 1, series == 2, series == 3],
        [
            ~is_sunday | (steps // 7 == 26),  # It opened on one Sunday.
            ~is_sunday | (steps < 100),  # It has given Sundays up.
            ~is_sunday | (steps > 150),  # It has taken them up.
            rng.random(len(X)) < 0.4,  # Its gaps follow no weekday.
        ],
        True,
    )
    is_early = has_row & (steps < 190)
    model = fitted(X[is_early], series[is_early], series="id", horizon=7)
    model.partial_fit(X[has_row & ~is_early], series[has_row & ~is_early])
    assert model.forecast().id.value_counts().sort_index().tolist() == [6, 6, 7, 7, 7, 7]


def test_late_series_are_forecast_and_ended_ones_are_counted():
    X, series, steps = panel(5, 80)
    kept = steps < np.array([30, 75, 80, 80, 80])[series]
    model = fitted(X[kept], series[kept], tilings=0, horizon=7)
    with pytest.warns(UserWarning, match="Left out 1 of 5 series"):
        assert set(model.forecast().id) == {"s1", "s2", "s3", "s4"}


def test_several_rows_at_one_time_are_not_averaged_in_silence():
    X = panel(3, 40)[0].sample(600, replace=True, random_state=0)
    with pytest.warns(UserWarning, match="several rows at the same time"):
        model = fitted(X, np.random.default_rng(0).gamma(4, 5, 600), tilings=0, series="id")
    with pytest.warns(UserWarning, match="first sum the rows"):
        model.forecast()


@pytest.mark.parametrize("fault", ["refund", "wild value", "step"])
def test_what_happens_to_one_series_leaves_the_others_alone(fault):
    X, series, steps = panel(10, 120)
    means = 3 * 2.5**series * np.where(steps % 7 > 4, 1.4, 1)
    y = np.random.default_rng(0).poisson(means).astype(float)
    spoiled = {
        "refund": np.where(steps == 50, -3, y),
        "wild value": np.where(steps == 119, 100 * y, y),
        "step": np.where(steps > 100, 30 * y, y),
    }[fault]
    forecast = fitted(X, np.where(series == 9, spoiled, y), horizon=7, series="id").forecast()
    others = forecast[forecast.id != "s9"]
    expected = (
        3 * 2.5 ** others.id.str[1:].astype(int) * np.where(others.when.dt.day_of_week > 4, 1.4, 1)
    )
    assert (others.prediction / expected - 1).abs().mean() < 0.1


def test_more_rows_than_the_client_holds_give_nearly_the_same_forecast(shops, monkeypatch):
    model, X, y, future = shops
    monkeypatch.setattr("daskelm._fit.forecast.timing._MAX_PANEL_ROWS", 3000)
    monkeypatch.setattr("daskelm._fit.forecast.panel._MIN_SERIES", 10)
    monkeypatch.setattr("daskelm._fit.forecast.stage._MAX_SERIES_WITH_TWO_BANKS", 10)
    other = fitted(X, y, horizon=14, series="id")
    assert other.n_passes_ > model.n_passes_
    assert rmse(other.predict(future) / future["mean"], 1) < 0.1


@pytest.mark.parametrize(
    "flags", [("--weight-column", "size"), ("--exposure-column", "size", "--loss", "poisson")]
)
def test_a_backtest_in_python_reads_weights_and_exposures_as_the_command_does(cli, flags):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"when": pd.date_range("2024-01-01", periods=200)})
    table["size"] = rng.integers(1, 20, 200)
    table["sold"] = rng.poisson(3 * table["size"])
    table.to_parquet("t.parquet")
    layer = "--neurons", 5, "--tilings", 4, "--seed", 0
    times = "--time-column", "when", "--horizon", 7
    cli("train", "t.parquet", "--target", "sold", *layer, *times, *flags, "-o", "m.elm")
    cli("backtest", "m.elm", "t.parquet", "--origins", 1, "-o", "runs.parquet")
    runs = load("m.elm").backtest(table.drop(columns="sold"), table.sold, origins=1)
    np.testing.assert_allclose(runs.prediction, pd.read_parquet("runs.parquet").prediction, 1e-5)


def test_names_of_series_keep_their_spelling_in_a_path_with_one_offset_for_all(tmp_path):
    days = pd.date_range("2024-01-01", periods=40).repeat(2)
    table = pd.DataFrame({"id": ["1.1", "1.10"] * 40, "when": days, "sold": [10.0, 50.0] * 40})
    table.to_csv(path := tmp_path / "t.csv", index=False)
    model = ELMRegressor(5, tilings=4, series="id", random_state=0)
    model.fit(path, "sold", time="when", offset=1.0)
    np.testing.assert_allclose(model.predict(table[-2:], offset=1.0), [10, 50], rtol=0.05)


def test_a_plan_or_an_update_that_does_not_follow_the_training_rows_is_pointed_out(recwarn):
    days = pd.date_range("2024-01-01", periods=47).repeat(2)
    X = pd.DataFrame({"id": ["b", "a"] * 47, "when": days})
    y = np.random.default_rng(0).normal([10, 50] * 47)
    model = ELMRegressor(5, tilings=4, series="id", random_state=0).fit(X[:79], y[:79], time="when")
    assert "after 2024-02-09" in model.summary()
    recwarn.clear()
    model.forecast(future=X[80:])
    assert not recwarn.list
    # One series ended a day before the other.
    assert len(model.forecast(future=X[79:])) == len(X) - 79
    with pytest.raises(ValueError, match="would count twice"):
        model.forecast(future=pd.concat([X[80:]] * 2), total_by="id")
    with pytest.raises(ValueError, match=r"1 row.* learned already, up to 2024-02-09"):
        model.forecast(future=X[78:], total_by="id")
    model.forecast(future=X[80:].replace({"a": "c"}))
    messages = " ".join(str(warning.message) for warning in recwarn)
    assert "has not seen" in messages and "Left out 1 of 2 series" in messages
    recwarn.clear()
    model.partial_fit(X[79:86], y[79:86])
    assert not any("no later than" in str(warning.message) for warning in recwarn)
    with pytest.warns(UserWarning, match="In 1 series, some new rows are no later"):
        model.partial_fit(X[85:], y[85:])


def three_series(times, n_copies=1):
    keys = [list("abc"), times, range(n_copies)]
    return pd.MultiIndex.from_product(keys, names=["id", "when", "copy"]).to_frame(index=False)[
        ["id", "when"]
    ]


def small_forecaster():
    return ELMRegressor(5, tilings=4, series="id", horizon=6, random_state=0)


def test_the_errors_of_several_rows_at_one_time_cancel_in_their_total():
    X = three_series(pd.date_range("2024-01-01", periods=106), 25)
    past = X.when < "2024-04-10"
    y = np.random.default_rng(0).normal(100, 10, past.sum())
    model = small_forecaster().fit(X[past], y, time="when")
    totals = model.forecast(future=X[~past], total_by=["id", "when"], interval=0.9)
    assert (totals.upper - totals.lower).mean() == pytest.approx(2 * 1.645 * 10 * 25**0.5, rel=0.3)


def test_a_total_that_offsets_make_negative_has_bounds_around_it():
    X, rng = three_series(pd.date_range("2024-01-01", periods=106)), np.random.default_rng(0)
    X["cost"], past = -rng.uniform(140, 160, len(X)), X.when < "2024-04-10"
    y = X.cost + rng.normal(100, 5, len(X))
    model = small_forecaster().fit(X[past], y[past], time="when", offset="cost")
    totals = model.forecast(future=X[~past], total_by="id", interval=0.9)
    assert ((totals.lower < totals.prediction) & (totals.upper < -200)).all()


def test_the_hour_that_autumn_repeats_has_two_totals():
    X = three_series(pd.date_range("2024-10-20", "2024-10-26 23:00", freq="h", tz="Europe/Berlin"))
    model = small_forecaster().fit(X, np.random.default_rng(0).normal(100, 2, len(X)), time="when")
    totals = model.forecast(total_by="when")
    assert list(totals.when.dt.hour[:5]) == [0, 1, 2, 2, 3]
    np.testing.assert_allclose(totals.prediction, 300, rtol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "price"),
    [("squared_error", 1), ("poisson", 1), ("squared_error", 2.99), ("tweedie", 2.99)],
)
def test_rare_demand_has_unbiased_totals_and_sane_quantiles(loss, price):
    (X, series, steps), rng = panel(1500, 42), np.random.default_rng(0)
    # Demand is rare, and comes in lumps. So a series' recent errors are large only by chance.
    chances = rng.uniform(0.02, 0.3, 1500)[series]
    y = price * (rng.random(len(X)) < chances) * rng.geometric(0.4, len(X))
    is_past = steps < 36
    model = fitted(X[is_past], y[is_past], horizon=6, series="id", loss=loss)
    total = model.predict(X[~is_past]).sum()
    medians, highs = model.predict_quantiles(X[~is_past], [0.5, 0.95]).T
    assert total == pytest.approx(price * chances[~is_past].sum() / 0.4, rel=0.04)
    assert medians.mean() < 0.05 * price and highs.max() < 25 * price
    assert np.mean(y[~is_past] <= highs) > 0.92


def test_a_series_that_ends_early_is_forecast_from_its_own_last_step(tmp_path):
    (X, series, steps), rng = panel(30, 200), np.random.default_rng(0)
    # Each series has a weekly season and a late rise of its own, which no slow level follows.
    ends = rng.integers(120, 190, 30)[series]
    means = 50 + rng.normal(0, 5, (30, 7))[series, steps % 7] + 20 * (steps > ends - 15)
    y, is_past = rng.normal(means), steps < ends
    is_next = ~is_past & (steps < ends + 7)
    model = fitted(X[is_past], y[is_past], horizon=7, series="id")
    model.save(tmp_path / "model.elm")
    forecast = load(tmp_path / "model.elm").forecast(future=X[is_next], interval=0.9)
    np.testing.assert_allclose(forecast.prediction, model.predict(X[is_next]))
    assert rmse(forecast.prediction, means[is_next]) < 3
    assert np.mean((forecast.lower <= y[is_next]) & (y[is_next] <= forecast.upper)) > 0.8
    assert_onnx_agrees(model, X)


def test_small_changes_of_a_huge_level_are_forecast_as_well_as_any():
    (X, series, steps), rng = panel(30, 107), np.random.default_rng(0)
    means = 1e8 + rng.normal(0, 5, (30, 7))[series, steps % 7]
    y, is_past = rng.normal(means), steps < 100
    model = fitted(X[is_past], y[is_past], horizon=7, series="id")
    assert rmse(model.predict(X[~is_past]), means[~is_past]) < 1


@pytest.mark.parametrize("share", [0.1, 0.5, 0.85])
def test_random_gaps_close_no_weekday(share):
    X, series, _ = panel(60, 100)
    has_row = np.random.default_rng(0).random(len(X)) < share
    model = fitted(X[has_row], series[has_row], tilings=0, series="id", horizon=7)
    assert set(model.forecast().id.value_counts()) == {7}


def test_totals_of_small_counts_have_whole_bounds_that_can_be_zero():
    X, series, steps = panel(100, 214)
    y = np.random.default_rng(0).poisson(np.geomspace(0.01, 0.5, 100)[series])
    model = fitted(X[steps < 200], y[steps < 200], series="id", horizon=14)
    totals = model.forecast(total_by="id", interval=0.9).set_index("id")
    actual = pd.Series(y[steps >= 200], X.id[steps >= 200]).groupby(level=0).sum()
    assert not (totals[["lower", "upper"]] % 1).any(axis=None)
    assert actual[totals.index].between(totals.lower, totals.upper).mean() > 0.85
