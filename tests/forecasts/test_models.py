"""Whole fits with a time, judged on the rows that come later."""

import dask
import dask.dataframe as dd
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss

from daskelm import ELMClassifier, ELMRegressor, load


def panel(n_series, n_steps, step="D"):
    """The table, and each row's series and step."""
    series, steps = np.divmod(np.arange(n_series * n_steps), n_steps)
    when = pd.date_range("2021-01-04", periods=n_steps, freq=step)[steps]
    return pd.DataFrame({"id": [f"s{i}" for i in series], "when": when}), series, steps


def fitted(X, y, kind=ELMRegressor, **options):
    return kind(20, **{"tilings": 8, "random_state": 0} | options).fit(X, y, time="when")


def rmse(found, expected):
    return np.sqrt(np.mean((np.asarray(found) - expected) ** 2))


def kalman(Y, n_ahead):
    """The best forecast of a level and slope that wander as in the test below."""
    F, state, P = np.array([[1.0, 1], [0, 1]]), np.array([Y[:, 0], 0 * Y[:, 0]]), np.diag([4, 0.1])
    for y in Y.T[1:]:
        state, P = F @ state, F @ P @ F.T + np.diag([1, 0.01])
        gain = P[:, :1] / (P[0, 0] + 4)
        state, P = state + gain * (y - state[0]), P - gain * P[0]
    return state[0][:, None] + state[1][:, None] * np.arange(1, n_ahead + 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"tilings": 0, "series": "id"}, {"loss": "huber"}], ids=str
)
def test_wandering_series_are_forecast_nearly_as_well_as_can_be(options):
    (X, _, steps), rng = panel(100, 92, "MS"), np.random.default_rng(0)
    slopes = rng.normal(0, 0.1, (100, 92)).cumsum(axis=1)
    Y = (
        200
        + (slopes + rng.normal(size=slopes.shape)).cumsum(axis=1)
        + rng.normal(0, 2, slopes.shape)
    )
    y, past = Y.ravel(), steps < 80
    model = fitted(X[past], y[past], horizon=12, **options)
    error = rmse(model.predict(X[~past]), y[~past])
    assert error < 1.08 * rmse(kalman(Y[:, :80], 12), Y[:, 80:])
    assert model.validation_["rmse"] == pytest.approx(error, rel=0.2)
    assert (
        model.validation_["naive"]["rmse"] > 1.2 * error and len(model.validation_["origins"]) == 3
    )
    lower, upper = model.predict_interval(X[~past], 0.9).T
    assert 0.82 < np.mean((lower <= y[~past]) & (y[~past] <= upper)) < 0.97
    widths = (upper - lower).reshape(100, 12).mean(axis=0)
    assert (np.diff(widths) > 0).all() and widths[-1] > 1.5 * widths[0]


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared_error", "poisson", "gamma", "tweedie"])
def test_seasons_grow_with_the_level_and_predictions_are_means(loss):
    (X, series, steps), rng = panel(12, 300), np.random.default_rng(0)
    means = (5 + 3 * series) * np.exp(steps / 200) * np.where(steps % 7 > 4, 2, 1)
    y, past = means * rng.gamma(9, 1 / 9, len(X)), steps < 280
    predicted = fitted(X[past], y[past], loss=loss).predict(X[~past])
    assert rmse(predicted / means[~past], 1) < 0.15
    assert predicted.sum() == pytest.approx(means[~past].sum(), rel=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
def test_the_rates_of_classes_are_those_of_the_present(loss):
    (X, series, steps), rng = panel(12, 420), np.random.default_rng(0)
    chances = 0.5 + 0.4 * np.where(series % 2, 1, -1) * np.tanh((steps - 250) / 30)
    y, past = np.where(rng.random(len(X)) < chances, "yes", "no"), steps < 400
    model = fitted(X[past], y[past], ELMClassifier, loss=loss)
    assert log_loss(y[~past], model.predict_proba(X[~past])) < 0.45  # the best is 0.33
    assert set(model.forecast(3).query("id == 's1'").prediction) == {"yes"}


def test_what_first_appears_late_is_learned():
    (X, series, steps), rng = panel(30, 214), np.random.default_rng(0)
    truth = rng.normal(0, 5, 30)[series] + 2 * (steps % 7 > 4)
    y, past = truth + rng.normal(size=len(X)), (steps < 200) & ((series < 20) | (steps >= 180))
    late = (steps >= 200) & (series >= 20)
    assert rmse(fitted(X[past], y[past]).predict(X[late]), truth[late]) < 0.6


def test_a_falling_series_stops_at_zero_and_a_month_has_its_first_days():
    (X, _, steps), rng = panel(4, 640), np.random.default_rng(0)
    truth = 5.0 * (X.when.dt.day <= 3) + (10 - steps / 57).clip(0)
    y, past = (truth + rng.normal(0, 0.5, len(X))).clip(0), steps < 550
    model = fitted(X[past], y[past], tilings=16)
    assert model.predict_interval(X[~past]).min() >= 0
    assert rmse(model.predict(X[~past]), truth[~past]) < 0.4 * truth[~past].std()


@pytest.fixture(scope="module")
def shops():
    (X, series, steps), rng = panel(12, 120, "B"), np.random.default_rng(0)
    X = X.assign(when=X.when.dt.tz_localize("Europe/Zurich"), size=series % 3 + 0.5)
    walk = rng.normal(0, 0.03, (12, 120)).cumsum(axis=1).ravel()
    y = np.exp(3 + walk + series / 6 + rng.normal(0, 0.5, (12, 5))[series, steps % 5])
    kept = (steps < 110) & ((series != 4) | (steps < 60))  # one shop has closed
    return fitted(X[kept], y[kept], horizon=10), X[kept], y[kept], X[(steps >= 110) & (series != 4)]


def test_forecast_gives_the_next_rows_of_the_live_series(shops, tmp_path):
    model, *_, later = shops
    model.save(tmp_path / "m.elm")
    with pytest.warns(UserWarning, match="Left out 1 of 12 series"):
        found = load(tmp_path / "m.elm").forecast(interval=0.8)
    assert list(found) == ["id", "when", "prediction", "lower", "upper"]
    found = later.merge(found.astype({"id": later.id.dtype}), how="outer", on=["id", "when"])
    assert len(found) == len(later)
    np.testing.assert_allclose(found.prediction, model.predict(found))
    np.testing.assert_allclose(found[["lower", "upper"]], model.predict_interval(found, 0.8))


@pytest.mark.filterwarnings("ignore::daskelm.DriftWarning")
def test_onnx_agrees_in_the_past_far_ahead_and_for_new_series(shops):
    model, X, _, later = shops
    far = later.assign(when=later.when + pd.Timedelta(days=500))
    rows = pd.concat(
        [X[::9], later, far, later.assign(id="new"), later[:3].assign(when=later.when[:0])]
    )
    inputs = {
        "id": rows.id.to_numpy(object),
        "when": (rows.when - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(),
        "size": rows["size"].to_numpy(),
    }
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    (found,) = session.run(None, {name: own[:, None] for name, own in inputs.items()})
    assert model._model.series_state.periods == (5,)
    np.testing.assert_allclose(found, model.predict(rows), rtol=1e-6)


def test_a_cluster_other_chunks_and_a_checkpoint_give_the_same_model(shops, client, tmp_path):
    model, X, y, later = shops
    table = dd.from_pandas(X.assign(y=y), 5)
    for _ in range(2):
        with dask.config.set({"scheduler": client, "daskelm.checkpoint": tmp_path}):
            other = clone(model).fit(table[list(X)], table.y, time="when")
        np.testing.assert_allclose(other.predict(later), model.predict(later), rtol=1e-4)


def test_several_targets_with_weights_and_a_time_that_is_no_input():
    (X, series, steps), rng = panel(10, 150), np.random.default_rng(0)
    levels = np.where(steps > 100, series, -series)
    Y = np.c_[levels, -1000 * levels] + rng.normal(0, [0.3, 300], (len(X), 2))
    model = ELMRegressor(20, tilings=4, horizon=5, random_state=0)
    model.fit(X[["id"]], Y, rng.uniform(0.5, 2, len(X)), time=steps)
    assert rmse(model.predict(X[["id"]][::150]) / [1, -1000], np.arange(10)[:, None]) < 1
    with pytest.raises(ValueError, match="time is not among"):
        model.forecast()


def test_refusals():
    X, _, steps = panel(3, 50)
    with pytest.raises(ValueError, match=r"needs 'price'.*as future"):
        fitted(X.assign(price=steps % 4), steps).forecast()
    with pytest.raises(ValueError, match="no column 'shop'"):
        fitted(X, steps, series="shop")
    with pytest.raises(ValueError, match="horizon needs time"):
        ELMRegressor(horizon=3).fit(X, steps)
    with pytest.raises(ValueError, match="cannot merge"):
        (model := fitted(X, steps, tilings=0, horizon=3)).merge(model)


@pytest.mark.parametrize(("n_series", "n_steps"), [(1, 3), (1, 8), (30, 2), (30, 4)])
@pytest.mark.parametrize(
    "options", [{"tilings": 0}, {"tilings": 2}, {"tilings": 0, "horizon": 50}], ids=str
)
def test_tiny_and_constant_tables(n_series, n_steps, options):
    X = panel(n_series, n_steps)[0]
    np.testing.assert_allclose(fitted(X, np.full(len(X), 7.0), **options).forecast(2).prediction, 7)


@pytest.mark.parametrize("tilings", [0, 8])
def test_counts_that_start_after_a_run_of_zeros(tilings):
    rng, day = np.random.default_rng(0), np.arange(2000)
    X = pd.DataFrame({"x": rng.normal(size=2000), "listed": day >= 1750})
    model = ELMRegressor(10, tilings=tilings, loss="poisson", random_state=0)
    model.fit(X, rng.poisson(3 * X.listed * np.exp(0.3 * X.x)), time=day)
    assert model.predict(X[X.listed]).mean() == pytest.approx(3.1, rel=0.2)
    assert model.predict_interval(X[X.listed]).max() < 30


@pytest.mark.filterwarnings("ignore::daskelm.DriftWarning")
@pytest.mark.parametrize("merged", [False, True])
def test_more_rows_leave_no_stale_forecast_and_intervals_that_widen(merged, tmp_path):
    X, series, steps = panel(4, 130)
    y = series + np.random.default_rng(0).normal(size=len(X))
    old, new, last = steps < 70, (steps >= 70) & (steps < 100), steps == 129
    model = fitted(X[old], y[old], tilings=0)
    if merged:
        other = ELMRegressor(FrozenEstimator(model.hidden_)).fit(X[new], y[new], time="when")
        model = model.merge(other)
    else:
        model.partial_fit(X[new], y[new])
    model.save(tmp_path / "m.elm")
    model = load(tmp_path / "m.elm")
    with pytest.raises(ValueError, match="updated or merged"):
        model.forecast()
    near, far = (np.diff(model.predict_interval(X[own])).mean() for own in (steps == 100, last))
    assert far > 1.05 * near


@pytest.mark.parametrize("day", ["2023-03-26", "2023-10-29"])
def test_a_forecast_has_each_hour_once_where_the_clocks_change(day):
    start = pd.Timestamp(day, tz="Europe/Berlin")
    times = pd.date_range(start - pd.Timedelta(days=4), start + pd.Timedelta(days=2), freq="h")
    X = pd.DataFrame({"when": times[times < start]})
    model = fitted(X, np.random.default_rng(0).normal(X.when.dt.hour), tilings=0, horizon="1D")
    found = model.forecast()
    assert list(found.when) == list(times[times.day == start.day])
    np.testing.assert_allclose(found.prediction, model.predict(found[["when"]]))


def test_long_identifiers_and_declared_codes_come_back_as_they_were():
    X, series, _ = panel(3, 30)
    for names in series + 2**62, pd.Categorical([f"00{number}" for number in series]):
        found = fitted(X.assign(id=names), series, tilings=0, series="id").forecast(1)
        assert sorted(found.id) == sorted(set(names))


def test_under_hubers_loss_one_wild_target_does_not_sway_the_forecast():
    X, series, steps = panel(6, 120)
    y = np.random.default_rng(0).normal(10 * series)
    y[(series == 2) & (steps == 114)] = 1e5
    found = fitted(X, y, tilings=0, series="id", horizon=7, loss="huber").forecast()
    assert rmse(found.prediction, 10 * found.id.str[1:].astype(int)) < 2


@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_late_shift_of_a_calm_level_is_followed(factor):
    X, series, steps = panel(8, 186)
    means = 20 * (series + 1) * np.where(steps > 164, factor, 1)
    model = fitted(X, np.random.default_rng(0).poisson(means), tilings=0, series="id", horizon=14)
    followed = (model.forecast().prediction.mean() / 90 - 1) / (factor - 1)
    assert 0.6 < followed < 1.2


@pytest.mark.slow
def test_intervals_hold_for_the_largest_and_the_smallest_series():
    (X, series, steps), rng = panel(40, 200), np.random.default_rng(0)
    y, past = 1.2**series * rng.gamma(25, 1, len(X)), steps < 160
    lower, upper = fitted(X[past], y[past], horizon=40).predict_interval(X[~past]).T
    covered = ((lower <= y[~past]) & (y[~past] <= upper)).reshape(40, -1)
    assert 0.8 < covered[-3:].mean() < 0.99 and covered[:3].mean() > 0.8


@pytest.mark.parametrize("stray", ["1970-01-01", "2022-01-11"])
def test_a_stray_time_is_left_out_and_pointed_out(stray):
    X, _, steps = panel(12, 40)
    X.loc[7, "when"] = pd.Timestamp(stray)
    with pytest.warns(UserWarning, match=f"Left out 1 row.*{stray}"):
        forecast = fitted(X, steps % 7, series="id").forecast(2)
    np.testing.assert_allclose(forecast.prediction, np.tile([5, 6], 12), atol=0.3)


def test_rows_that_are_no_series_get_no_states():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=1500), "when": np.arange(1500) // 3})
    model = fitted(X, X.x + rng.normal(0, 0.3, 1500))
    assert "series smoothing: backtests showed no gain" in model.summary()
    assert model.criterion_ == "forward" and model.validation_["rmse"] < 0.36


def test_one_short_series_has_an_interval():
    X = pd.DataFrame({"when": pd.date_range("2020-01-01", periods=100)})
    model = ELMRegressor(horizon=7, random_state=0)
    forecast = model.fit(X, np.random.default_rng(0).normal(50, 1, 100), time="when").forecast(
        interval=0.9
    )
    assert 2 < (forecast.upper - forecast.lower).mean() < 6


@pytest.mark.parametrize("n_steps", [14, 40])
def test_intervals_of_one_short_random_walk_cover_its_next_steps(n_steps):
    (X, _, steps), is_covered = panel(1, n_steps + 6, "YS"), []
    for seed in range(20):
        y = 100 + np.random.default_rng(seed).normal(size=len(X)).cumsum()
        model = fitted(X[:n_steps], y[:n_steps], horizon=6, tilings=0)
        lower, upper = model.predict_interval(X[steps >= n_steps], 0.9).T
        is_covered.append((lower < y[n_steps:]) & (y[n_steps:] < upper))
        assert np.mean(upper - lower) < 20  # The true width is 6 on average.
    assert np.mean(is_covered) > 0.8


def test_named_series_keep_their_spelling():
    X, series, _ = panel(3, 30)
    names = np.array(["1.1", "1.10", "1.2"])[series]
    assert set(fitted(X.assign(id=names), series, tilings=0, series="id").forecast(1).id) == set(
        names
    )


def test_a_named_series_keeps_its_leading_zeros(cli):
    X, series, steps = panel(3, 30)
    X.assign(id=[f"00{own}" for own in series], target=steps % 7).to_csv("t.csv", index=False)
    cli("train", "t.csv", "--time-column=when", "--series-column=id", "--neurons=5", "-om.elm")
    cli("forecast", "m.elm", "--horizon=1", "-o", "f.csv")
    assert set(pd.read_csv("f.csv", dtype=str).id) == {"000", "001", "002"}


def test_constant_series_with_large_weights_are_forecast_as_they_are():
    X, series, _ = panel(2, 60)
    model = ELMRegressor(series="id", horizon=3, random_state=0)
    model.fit(X, 3.0 + 2 * series, np.full(len(X), 100.0), time="when")
    np.testing.assert_allclose(model.forecast(1).prediction, [3, 5], atol=1e-6)


def test_the_first_steps_of_young_series_do_not_inflate_the_errors():
    (X, series, steps), rng = panel(400, 46, "YS"), np.random.default_rng(0)
    slopes = rng.normal(0, 3, 400)[series]
    y = 500 + slopes * steps + rng.normal(size=(400, 46)).cumsum(axis=1).ravel()
    later = steps >= 40
    past = ~later & (steps >= rng.integers(0, 30, 400)[series])
    model = fitted(X[past], y[past], horizon=6, series="id")
    error = rmse(model.predict(X[later]), y[later])
    assert model.validation_["rmse"] == pytest.approx(error, rel=0.2)
    lower, upper = model.predict_interval(X[later], 0.9).T
    assert np.mean((lower <= y[later]) & (y[later] <= upper)) > 0.85
    assert np.mean(upper - lower) < 4 * error  # Normal errors of known size would need 3.3.


def test_the_lengths_of_months_get_no_weight_from_shocks_that_all_series_share():
    """A quarter's phase in the year differs by a day in leap years, and could tell dates apart."""
    (X, _, steps), rng = panel(150, 48, "QS"), np.random.default_rng(0)
    season = np.array([10, -5, 15, -20])[steps % 4]
    y = 100 + season + rng.normal(0, 5, 48)[steps] + rng.normal(0, 3, len(X))
    past = steps < 40
    for seed in range(3):
        model = ELMRegressor(horizon=8, series="id", tilings=8, random_state=seed)
        model.fit(X[past], y[past], time="when")
        assert model.alpha_ > 5e-4
        assert np.abs(model.predict(X[~past]) - 100 - season[~past]).max() < 15


@pytest.mark.parametrize("is_seasonal", [False, True])
def test_a_time_adds_to_the_calendar_only_if_the_targets_follow_it(is_seasonal):
    (X, _, steps), rng = panel(1, 900), np.random.default_rng(0)
    X["id"] = rng.normal(size=900)
    y = X["id"] + is_seasonal * np.sin(steps / 30.44 * 2 * np.pi) + rng.normal(0, 0.3, 900)
    assert ("time of month" in fitted(X, y).summary()) == is_seasonal


def test_a_few_short_random_walks_are_forecast_mostly_from_their_own_past():
    errors = []
    for seed in range(8):
        (X, _, steps), rng = panel(3, 36, "YS"), np.random.default_rng(seed)
        Y = 100 + rng.normal(size=(3, 36)).cumsum(axis=1)
        model = fitted(X[steps < 30], Y[:, :30].ravel(), horizon=6, series="id", tilings=0)
        assert model._fitted.series_state.posterior.mixture.weights[:, 0].mean() > 0.6
        ours = rmse(model.predict(X[steps >= 30]), Y[:, 30:].ravel())
        errors.append([ours, rmse(Y[:, 29:30], Y[:, 30:])])
    ours, last_value = np.mean(errors, axis=0)
    assert ours < 1.25 * last_value


def test_an_input_that_explains_a_short_series_keeps_its_effect():
    (X, _, steps), rng = panel(1, 110, "W"), np.random.default_rng(0)
    X["promotion"] = rng.random(110) < 0.3
    y = 50 + 20 * X["promotion"] + rng.normal(0, 2, 110)
    model = ELMRegressor(horizon=10, random_state=0)
    model.fit(X[steps < 100], y[steps < 100], time="when")
    assert rmse(model.predict(X[steps >= 100]), y[steps >= 100]) < 3.5


@pytest.mark.parametrize("weight", [1e-6, 0.01])
def test_days_of_negligible_weight_do_not_move_their_series(weight):
    days = pd.date_range("2024-01-01", periods=150)
    X = pd.MultiIndex.from_product([list("ABC"), days], names=["shop", "day"]).to_frame(index=False)
    is_sold_out = (X.shop == "A") & (X.day > days[-8])
    y = np.where(is_sold_out, 0, np.random.default_rng(0).poisson(50, len(X)))
    model = ELMRegressor(horizon=7, series="shop", random_state=0)
    model.fit(X, y, np.where(is_sold_out, weight, 1), time="day")
    np.testing.assert_allclose(model.forecast().groupby("shop").prediction.mean(), 50, rtol=0.2)


@pytest.mark.parametrize("seed", [1, 4])
def test_a_level_that_comes_late_does_not_spoil_the_backtests(seed):
    rng, n_rows = np.random.default_rng(seed), 10_000
    X = pd.DataFrame(rng.normal(size=(n_rows, 4)), columns=list("abcd"))
    X["channel"] = rng.choice(list("uvwxyz"), n_rows)
    age = np.sort(rng.random(n_rows))
    X["when"] = pd.Timestamp("2022-01-01") + pd.to_timedelta((730 * age).astype(int), "D")
    y = X.a + np.sin(2 * X.b) + X.c * X.d / 2 + (X.channel == "u")
    is_new = (age > 0.75) & (rng.random(n_rows) < 0.3)
    X.loc[is_new, "channel"] = "new"
    y += 3 * X.c * is_new + rng.normal(0, 0.3, n_rows)
    model = ELMRegressor(random_state=seed).fit(X[age < 0.85], y[age < 0.85], time="when")
    assert model.score(X[age >= 0.85], y[age >= 0.85]) > 0.85


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_states_do_no_harm_to_rare_events(class_weight):
    X, series, steps = panel(100, 150)
    rng = np.random.default_rng(0)
    X["x"] = rng.normal(size=len(X))
    risks = 1 / (1 + np.exp(4.5 - X.x.to_numpy() - rng.normal(0, 0.5, 100)[series]))
    y, is_past = rng.random(len(X)) < risks, steps < 130
    options = {"kind": ELMClassifier, "loss": "log_loss", "class_weight": class_weight}
    with_series, without = (
        fitted(X[is_past], y[is_past], **options, **more).predict_proba(X[~is_past])[:, 1]
        for more in ({"series": "id", "horizon": 20}, {})
    )
    assert with_series.mean() == pytest.approx(without.mean(), rel=0.15)
    assert np.corrcoef(with_series, without)[0, 1] > 0.9


def test_a_new_customer_is_not_taken_for_one_who_left_at_once():
    X, series, steps = panel(1500, 12, "MS")
    rng = np.random.default_rng(0)
    X["x"] = rng.normal(size=len(X))
    has_joined = steps >= rng.integers(-4, 10, 1500)[series]
    leaves = has_joined & (rng.random(len(X)) < 1 / (1 + np.exp(2.8 - X.x.to_numpy())))
    is_customer = has_joined & (leaves.reshape(1500, -1).cumsum(axis=1).ravel() == leaves)
    model = ELMClassifier(random_state=0).fit(X[is_customer], leaves[is_customer], time="when")
    newcomers = X[steps == 11].assign(id="new")
    assert model.predict_proba(newcomers)[:, 1].mean() < 2 * leaves[is_customer].mean()


def test_series_that_all_live_briefly_are_backtested():
    X, series, steps = panel(400, 300)
    rng = np.random.default_rng(0)
    ages = steps - rng.integers(-5, 300, 400)[series]
    X = X[(ages >= 0) & (ages < 10)]
    model = fitted(X, rng.normal(100, 5, len(X)), series="id", horizon=14)
    assert model.validation_["rows"] >= 20


@pytest.mark.parametrize("validation", ["time", "groups"])
def test_an_amount_does_not_pass_for_the_identifier_of_a_loan(validation):
    X, loans, steps = panel(6000, 24, "MS")
    rng = np.random.default_rng(0)
    X = X.drop(columns="id").assign(x=rng.normal(size=len(X)))
    X["amount"] = rng.lognormal(11, 0.6, 6000).round()[loans]
    has_begun = steps >= rng.integers(0, 20, 6000)[loans]
    fails = has_begun & (rng.random(len(X)) < 1 / (1 + np.exp(3.2 - X.x.to_numpy())))
    is_open = has_begun & (fails.reshape(6000, -1).cumsum(axis=1).ravel() == fails)
    options = {"time": "when"} if validation == "time" else {"groups": loans[is_open]}
    model = ELMClassifier(random_state=0).fit(X[is_open], fails[is_open], **options)
    new_loans = X[steps == 23].assign(amount=rng.lognormal(11, 0.6, 6000).round())
    assert model.predict_proba(new_loans)[:, 1].mean() < 2 * fails[is_open].mean()
