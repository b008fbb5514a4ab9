"""Validation by groups, forward in time, and on given rows."""

import json

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer
from tests.helpers import regression, weights

ALPHAS = [1e-4, 1e-2, 1.0]
MODELS = {
    "ridge": ELMRegressor(150),
    "elastic net": ELMRegressor(100, l1_ratio=0.5),
    "newton": ELMRegressor(100, solver="newton"),
    "adaptive": ELMRegressor(HiddenLayer(100, weights="adaptive")),
    "tiles": ELMRegressor(20, tilings=24),
}


def subjects(n_groups, seed):
    """Each subject has inputs that give it away, and an effect that no other shares."""
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(n_groups), 25)
    X = np.c_[rng.normal(size=(n_groups, 6))[groups], rng.normal(size=len(groups))]
    return (
        X,
        X[:, -1] + rng.choice([-1, 1], n_groups)[groups] + 0.1 * rng.normal(size=len(groups)),
        groups,
    )


def rmse(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


def brute_force(H, y, w, splits):
    def errors(alpha, train, test):
        fitted = Ridge(alpha * w[train].sum()).fit(H[train], y[train], w[train])
        return w[test] @ (fitted.predict(H[test]) - y[test]) ** 2

    total = sum(w[test].sum() for _, test in splits)
    return [sum(errors(alpha, *split) for split in splits) / total for alpha in ALPHAS]


@pytest.mark.parametrize(
    ("solver", "rtol"), [("gram", 1e-6), ("qr", 1e-6), ("auto", 1e-6), ("newton", 1e-3)]
)
@pytest.mark.parametrize("way", ["groups", "time", "eval_set"])
def test_losses_equal_a_loop_over_the_same_splits(way, solver, rtol, small_blocks):
    n = 40 if solver == "auto" else 300  # which is row space
    (X, y), w, rows = regression(n), weights(n), np.arange(n)
    model, kept = ELMRegressor(50, alpha=ALPHAS, solver=solver, random_state=0), rows >= 0
    if way == "groups":  # five groups are five folds
        model.fit(X, y, w, groups=np.array(list("abcde"))[rows % 5])
        splits = [(rows % 5 != fold, rows % 5 == fold) for fold in range(5)]
    elif way == "time":  # three times give two forecasts
        time = np.digitize(rows[::-1], [0.3 * n, 0.65 * n])
        model.fit(X, y, w, time=time)
        splits = [(time < later, time == later) for later in (1, 2)]
    else:
        kept = rows < 0.75 * n
        model.fit(X[kept], y[kept], w[kept], eval_set=(X[~kept], y[~kept], w[~kept]))
        splits = [(kept, ~kept)]
    H = model.hidden_.transform(X)
    np.testing.assert_allclose(model.loss_path_, brute_force(H, y, w, splits), rtol=rtol)
    final = Ridge(model.alpha_ * w[kept].sum()).fit(H[kept], y[kept], w[kept])
    np.testing.assert_allclose(model.predict(X), final.predict(H), atol=1e-3)
    assert model.criterion_ == {"time": "forward", "eval_set": "holdout"}.get(way, way)
    assert model.validation_["rmse"] == pytest.approx(model.loss_path_.min() ** 0.5, rel=1e-3)
    assert solver == "newton" or model.n_passes_ == 2 + (way != "groups")


@pytest.mark.parametrize("name", MODELS)
def test_the_error_is_that_on_new_groups(name):
    (X, y, groups), new = subjects(100, seed=0), subjects(400, seed=1)
    model = clone(MODELS[name]).set_params(random_state=0)
    assert model.fit(X, y).validation_["rmse"] < 0.7 * rmse(model, *new[:2])
    model.fit(X, y, groups=groups)
    assert model.validation_["rmse"] == pytest.approx(rmse(model, *new[:2]), rel=0.15)
    assert rmse(model, *new[:2]) < 1.25  # a subject's effect alone is 1


@pytest.mark.slow
@pytest.mark.parametrize("slope", [0, 0.05])
@pytest.mark.parametrize("name", ["ridge", "adaptive", "tiles"])
def test_the_error_is_that_on_later_times_and_a_trend_is_used_if_it_holds(name, slope):
    rng = np.random.default_rng(0)
    days = np.repeat(np.arange(240), 20)
    X = pd.DataFrame({"day": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")})
    X["x"] = rng.normal(size=len(days))
    y = X["x"] + rng.choice([-1, 1], 240)[days] + slope * days
    past = days < 200
    model = (
        clone(MODELS[name]).set_params(random_state=0).fit(X[past], y[past], time=X["day"][past])
    )
    # Backtests have less history, from which smoothers learn a trend less well.
    highest = 1.4 if name == "tiles" and slope else 1.15
    assert 0.85 < model.validation_["rmse"] / rmse(model, X[~past], y[~past]) < highest
    assert rmse(model, X[~past], y[~past]) < 1.25


@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
def test_any_container_and_a_cluster_give_the_same_classifier(loss, client):
    X, y, groups = subjects(60, seed=0)
    model = ELMClassifier(20, loss=loss, alpha=ALPHAS, random_state=0)
    expected = clone(model).fit(X, y > 0, groups=groups + 2**60).loss_path_
    names = da.from_array((groups + 2**60).astype(str), 333)
    with dask.config.set({"scheduler": client, "daskelm.block-bytes": 20_000}):
        model.fit(da.from_array(X, (400, 7)), y > 0, groups=names)
    np.testing.assert_allclose(model.loss_path_, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"groups": np.zeros(400)}, "at least two"),
        ({}, {"time": np.zeros(400)}, "at least two"),
        ({}, {"time": np.r_[np.nan, 1:400]}, "time is missing in row 0"),
        ({}, {"time": ["soon"] * 400}, "'soon'"),
        ({}, {"groups": np.arange(399)}, "groups has 399"),
        ({}, {"groups": np.arange(400), "eval_set": regression()}, "only one of"),
        ({}, {"eval_set": (np.ones((5, 4)), np.ones(5))}, "4 features"),
        ({"criterion": "loo"}, {"groups": np.arange(400)}, "single rows"),
    ],
)
def test_refusals(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        ELMRegressor(5, **options).fit(*regression(), **arguments)


@pytest.mark.slow
def test_the_commands(cli):
    X, y, groups = subjects(40, seed=0)
    when = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(1000), "h")
    table = pd.DataFrame({"x": X[:, -1], "when": when, "who": groups, "y": y})
    table[:800].to_csv("a.csv", index=False)
    table[800:][table.columns[::-1]].to_parquet("b.parquet")

    def train(*flags):
        return json.loads(cli("train", "a.csv", "--neurons", 9, "-o", "m", "--json", *flags).stdout)

    assert "--time-column when" in train()["caveat"]
    assert "--group-column" in train("--features", "who")["caveat"]
    facts = train("--group-column", "who")
    assert (facts["criterion"], facts["inputs"], facts["caveat"]) == ("groups", 2, None)
    facts = train("--time-column", "when")
    assert (facts["criterion"], facts["inputs"], facts["rows"]) == ("forward", 3, 800)
    assert "trend" in facts["columns"]["when"]
    facts = train("--validate", "b.parquet", "--drop", "who")
    tested = json.loads(cli("evaluate", "m", "b.parquet", "--json").stdout)
    assert facts["validation_loss"] == pytest.approx(tested["rmse"] ** 2)
    flags = "--validate", "b.parquet", "--group-column", "who"
    cli("train", "a.csv", "-o", "m", *flags, fails="only one of --group-column and --validate")


@pytest.mark.parametrize("layer", ["auto", "adaptive"])
@pytest.mark.parametrize("way", ["groups", "time"])
def test_few_patterns_that_recur_in_every_group(way, layer):
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(3000, 2))
    y = X.sum(axis=1) + rng.choice([-1.0, 1.0], 3000)
    model = ELMRegressor(HiddenLayer(10, weights=layer), random_state=0)
    model.fit(X, y, **{way: np.arange(3000) // 30})
    assert model.validation_["rmse"] == pytest.approx(model.loss_path_.min() ** 0.5, rel=1e-3)
    assert model.validation_["rmse"] == pytest.approx(1, rel=0.05)


def test_a_fault_in_the_given_rows_is_said_to_be_there():
    X, y = regression()
    with pytest.raises(ValueError, match="In the rows to validate on: The class 7"):
        ELMClassifier(5).fit(X, (y > 0) * 1, eval_set=(X, np.full(400, 7)))


def test_a_class_that_only_the_latest_rows_have_does_not_choose_the_penalty():
    time, X = np.arange(900), np.random.default_rng(0).normal(size=(900, 2))
    y = np.where(time >= 846, 2, X[:, 0] > 0)
    model = ELMClassifier(15, loss="log_loss", random_state=0).fit(X, y, time=time)
    assert model.score(X[:846], y[:846]) > 0.9


@pytest.mark.parametrize("seed", [0, 5, 12])
def test_a_few_lucky_groups_do_not_make_the_probabilities_bold(seed):
    rng = np.random.default_rng(seed)
    traits = rng.normal(size=(2060, 3))
    labels = traits[:, 0] + rng.normal(size=2060) > 0
    subjects = np.r_[np.arange(60).repeat(30), 60:2060]
    X, y = np.c_[traits[subjects], rng.normal(size=(len(subjects), 3))], labels[subjects]
    model = ELMClassifier(random_state=seed).fit(X[:1800], y[:1800], groups=subjects[:1800])
    assert log_loss(y[1800:], model.predict_proba(X[1800:])) < np.log(2)
