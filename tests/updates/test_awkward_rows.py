"""Whatever its rows, an update is refused with the model intact, or ends near a refit."""

import contextlib
import copy
import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from daskelm import ELMClassifier, ELMRegressor

BEST = {"hidden": 20, "tilings": 8, "random_state": 0}
MODELS = {
    "plain": ELMRegressor(20, random_state=0),
    "best": ELMRegressor(**BEST),
    "poisson": ELMRegressor(**BEST, loss="poisson"),
    "huber": ELMRegressor(**BEST, loss="huber"),
    "monotone": ELMRegressor(**BEST, monotonic_cst={"price": -1}),
    "classes": ELMClassifier(**BEST, loss="log_loss"),
    "forecast": ELMRegressor(**BEST, horizon=7, series="shop"),
}


def sales(days, seed):
    rng = np.random.default_rng(seed)
    shop, day = (grid.ravel() for grid in np.meshgrid(np.arange(12), days))
    rows = pd.DataFrame(
        {"shop": [f"s{number}" for number in shop], "price": rng.uniform(1, 2, len(day))}
    )
    rows["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")
    return rows.assign(y=rng.poisson((40 + 10 * shop) / rows.price) * 1.0)


def spoiled(rows, fault, rng):
    chosen = rng.choice(rows.index, 2, replace=False)
    if fault == "repeated":
        return pd.concat([rows, rows.loc[chosen.repeat(20)]], ignore_index=True)
    column, value = {
        "negative": ("y", -1),
        "wild": ("y", 1e6),
        "wild input": ("price", 1e6),
        "early": ("day", pd.Timestamp("1970-01-01")),
        "late": ("day", pd.Timestamp("2042-01-01")),
        "new levels": ("shop", "new"),
    }[fault]
    rows.loc[chosen, column] = value
    return rows


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "fault", ["negative", "wild", "wild input", "early", "late", "repeated", "new levels"]
)
@pytest.mark.parametrize("kind", MODELS)
def test_an_update_is_refused_or_ends_near_a_refit(kind, fault):
    def learn(method, rows):
        y = rows.y > 60 if kind == "classes" else rows.y
        return method(rows.drop(columns="y"), y, time="day" if kind == "forecast" else None)

    def error(model):
        if kind == "classes":
            return np.sqrt(np.mean((model.predict_proba(test)[:, 1] - (test.y > 60)) ** 2))
        return np.sqrt(np.mean((model.predict(test) - test.y) ** 2))

    old, test = sales(range(90), 0), sales(range(118, 125), 2)
    new = spoiled(sales(range(90, 118), 1), fault, np.random.default_rng(len(kind + fault)))
    model = learn(clone(MODELS[kind]).fit, old)
    before = error(model)
    try:
        learn(model.partial_fit, new)
    except ValueError:
        assert error(model) == before
        assert fault in ("negative", "wild", "wild input", "early", "late")
        return
    # The refit has the clean rows, so that a fault which harms both does not pass.
    refit = learn(
        clone(MODELS[kind]).fit, pd.concat([old, sales(range(90, 118), 1)], ignore_index=True)
    )
    assert error(model) < 1.3 * error(refit)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["plain", "best", "poisson", "huber"])
def test_one_wild_target_in_a_tiny_update_harms_neither_predictions_nor_intervals(kind):
    old, new, test = (sales(range(90), seed).drop(columns="day") for seed in range(3))
    fitted = clone(MODELS[kind]).fit(old.drop(columns="y"), old.y)
    X = test.drop(columns="y")
    for n_rows, wild in itertools.product([1, 2, 5, 20], [400, 1e4, 1e6]):
        model, rows = copy.copy(fitted), new[:n_rows].copy()
        rows.loc[0, "y"] = wild
        with contextlib.suppress(ValueError):
            model.partial_fit(rows.drop(columns="y"), rows.y)
        assert model.score(X, test.y) > fitted.score(X, test.y) - 0.03
        lower, upper = model.predict_interval(X, 0.9).T
        assert 0.85 < test.y.between(lower, upper).mean() < 0.97


def test_new_targets_in_another_unit_are_named():
    old, new = (sales(range(30), seed).drop(columns="day") for seed in range(2))
    model = clone(MODELS["best"]).fit(old.drop(columns="y"), old.y)
    with pytest.warns(UserWarning, match="360 of the new targets.* far beyond all earlier ones"):
        model.partial_fit(new.drop(columns="y"), 1000 * new.y)


def test_an_update_of_one_segment_keeps_the_intervals_of_the_others():
    rng = np.random.default_rng(0)

    def table(n_rows, segments):
        X = pd.DataFrame({"x": rng.normal(size=n_rows), "segment": rng.choice(segments, n_rows)})
        return X, 2 * X.x + rng.normal(size=n_rows) * X.segment.map({"a": 0.3, "b": 1, "c": 5})

    model = clone(MODELS["best"]).fit(*table(3000, list("abc"))).partial_fit(*table(4000, ["a"]))
    X, y = table(6000, list("abc"))
    assert y.between(*model.predict_interval(X, 0.9).T).groupby(X.segment).mean().min() > 0.8


@pytest.mark.slow
def test_a_row_that_is_a_few_days_late_does_not_move_a_panels_end():
    old, new = sales(range(90), 0), sales([90], 1)
    new.loc[2, "day"] += pd.Timedelta(days=10)
    model = clone(MODELS["forecast"]).fit(old.drop(columns="y"), old.y, time="day")
    with pytest.raises(ValueError, match="long after the others"):
        model.partial_fit(new.drop(columns="y"), new.y)
    both = pd.concat([old, new], ignore_index=True)
    with pytest.warns(UserWarning, match="Left out 1 row"):
        model.fit(both[["shop", "day"]], both.y, time="day")
    assert model.forecast().day.min() == pd.Timestamp("2024-04-01")


@pytest.mark.slow
def test_a_series_of_one_row_gets_an_interval_like_the_others():
    old, new = sales(range(90), 0), sales([90], 1)
    new.loc[0, ["shop", "y"]] = "new", 2000
    model = clone(MODELS["forecast"]).fit(old[["shop", "day"]], old.y, time="day")
    forecast = model.partial_fit(new[["shop", "day"]], new.y).forecast(interval=0.9)
    shares = ((forecast.upper - forecast.lower) / forecast.prediction).groupby(forecast.shop).mean()
    assert 0.5 < shares["new"] / shares.median() < 2


@pytest.mark.filterwarnings("ignore:.*far beyond all earlier ones")
def test_counts_without_tiles_follow_a_jump_of_their_level():
    rng = np.random.default_rng(0)
    X, is_new = rng.normal(size=(3000, 3)), np.arange(3000) >= 200
    means = np.exp(0.6 * X[:, 0] * X[:, 1].clip(-1, 1) + 2 * is_new)
    counts = rng.poisson(means)
    model = ELMRegressor(loss="poisson", random_state=0).fit(X[~is_new], counts[~is_new])
    assert model.n_tilings_ == 0
    model.partial_fit(X[is_new], counts[is_new])
    assert model.predict(X[is_new]).mean() == pytest.approx(means[is_new].mean(), rel=0.05)
