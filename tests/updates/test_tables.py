"""Updating the best model of a table, judged beside a fit on all rows."""

import copy
import json
import warnings
from dataclasses import replace
from functools import cache

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.frozen import FrozenEstimator

from daskelm import ELMClassifier, ELMRegressor, load
from daskelm._data.codes import identifiers, precision
from daskelm._io.format.checkpoint import Checkpoint
from daskelm._terms.factors.term import Factors
from daskelm._terms.tiles import solve
from tests.files.formats.examples import FOLDER
from tests.helpers import assert_onnx_agrees, contrary, limit_tilings, term_of, worst_move

pytestmark = pytest.mark.filterwarnings("ignore::daskelm.DriftWarning")
N = 9000


def draw_table():
    """Return each row's shop, day and noise, the inputs, and the targets before that noise."""
    rng = np.random.default_rng(0)
    shops, noise = rng.integers(30, size=N), rng.normal(size=N)
    shops[:3000] %= 20  # The other shops open later.
    days = np.r_[np.arange(6000) // 100, rng.integers(60, size=3000)]
    inputs = pd.DataFrame(
        {
            "shop": [f"s{i}" for i in shops],
            "x": rng.normal(size=N),
            "when": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"),
        }
    )
    means = rng.normal(size=30)[shops] + rng.normal(size=60)[days] + np.sin(2 * inputs.x.to_numpy())
    return shops, days, noise, inputs, means


SHOP, DAY, NOISE, X, SCORE = draw_table()
y = SCORE + 0.3 * NOISE
OLD, NEW, ALL, TEST = slice(3000), slice(3000, 6000), slice(6000), slice(6000, None)


def regressor(**options):
    return ELMRegressor(20, **{"tilings": 16, "random_state": 0} | options)


@cache
def fitted():
    return regressor().fit(X[OLD], y[OLD])


@cache
def updated():
    return copy.copy(fitted()).partial_fit(X[NEW], y[NEW])


def rmse(found, expected):
    return np.sqrt(np.mean((found - expected) ** 2))


def test_new_levels_and_dates_are_learned_and_old_ones_kept():
    before, after = (own.predict(X[TEST]) for own in (fitted(), updated()))
    refit = regressor().fit(X[ALL], y[ALL]).predict(X[TEST])
    for own in SHOP[TEST] >= 20, DAY[TEST] >= 30:
        assert rmse(after[own], y[TEST][own]) < 0.5 * rmse(before[own], y[TEST][own])
    for own in (SHOP[TEST] < 20) & (DAY[TEST] < 30), slice(None):
        assert rmse(after[own], y[TEST][own]) < 1.25 * rmse(refit[own], y[TEST][own])
    assert updated().n_samples_seen_ == 6000 and fitted().n_samples_seen_ == 3000


def test_an_updated_model_exports_its_new_dates(tmp_path):
    model = updated()
    assert_onnx_agrees(model, X[TEST][:50])
    assert "rows that the model had not yet learned" in model.summary()
    model.report(tmp_path / "report.html")


def test_chunks_workers_and_a_restart_change_nothing(client, monkeypatch, tmp_path):
    expected, record = updated().predict(X[TEST]), Checkpoint.record
    lazy = dd.from_pandas(X[NEW].assign(y=y[NEW]), npartitions=5)
    with client.as_current():
        model = copy.copy(fitted()).partial_fit(lazy[list(X)], lazy.y)
    np.testing.assert_allclose(model.predict(X[TEST]), expected, atol=1e-4)

    def record_then_die(journal, *arguments):
        record(journal, *arguments)
        if journal.n_passes == 5:
            raise KeyboardInterrupt

    model = copy.copy(fitted())
    with dask.config.set({"daskelm.checkpoint": tmp_path, "daskelm.block-bytes": 30_000}):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Checkpoint, "record", record_then_die)
            model.partial_fit(X[NEW], y[NEW])
        assert model._fitted is fitted()._fitted
        model.partial_fit(X[NEW], y[NEW])
    np.testing.assert_allclose(model.predict(X[TEST]), expected, atol=1e-4)


COUNTS = np.random.default_rng(1).poisson(np.exp(SCORE / 2), (2, N)).T
CASES = {
    "poisson": lambda: (regressor(loss="poisson"), COUNTS[:, 0], {}),
    "huber": lambda: (regressor(loss="huber"), y + 500 * (np.arange(N) % 97 == 0), {}),
    "offset": lambda: (regressor(), y + 9 * NOISE[::-1], {"offset": 9 * NOISE[::-1]}),
    "weights": lambda: (
        regressor(),
        np.where(NOISE[::-1] > 0, y, -y),
        {"sample_weight": 1e3 * (NOISE[::-1] > 0), "groups": np.arange(N) % 50},
    ),
    "sizes": lambda: (regressor(loss="tweedie"), COUNTS * [1, 1e4], {}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_loss_and_further_column_learns(case):
    model, targets, given = CASES[case]()
    mean, rows = np.exp(SCORE / 2) if model.loss in ("poisson", "tweedie") else SCORE, X[TEST]
    errors = []
    for method, own in (model.fit, OLD), (model.partial_fit, NEW):
        method(X[own], targets[own], **{name: values[own] for name, values in given.items()})
        found = model.predict(rows, **{"offset": 0} if case == "offset" else {})
        errors.append(rmse(found[:, 1] / 1e4 if case == "sizes" else found, mean[TEST]))
    assert errors[1] < 0.75 * errors[0]


@pytest.mark.parametrize("n_classes", [2, 3])
def test_classes_are_learned_but_not_added(n_classes):
    labels = np.searchsorted([0.0, 1.5][: n_classes - 1], y)
    model = ELMClassifier(20, tilings=16, loss="log_loss", class_weight="balanced", random_state=0)
    before = model.fit(X[OLD], labels[OLD]).score(X[TEST], labels[TEST])
    with pytest.raises(ValueError, match="adds no class"):
        model.partial_fit(X[NEW], labels[NEW] + 1)
    assert model.partial_fit(X[NEW], labels[NEW]).score(X[TEST], labels[TEST]) > before + 0.08


def test_constraints_still_hold():
    table, targets = contrary(1600)
    table.loc[800::5, "kind"] = "later"
    model = regressor(monotonic_cst={"up": 1, "down": -1}).fit(table[:800], targets[:800])
    before = model.predict(table[800:])
    model.partial_fit(table[800:], new := targets[800:] - 2 * table.up[800:])
    assert rmse(model.predict(table[800:]), new) < 0.8 * rmse(before, new)
    for name, direction in model.monotonic_cst.items():
        assert worst_move(model.predict, table, name, direction) <= 1e-12


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_without_tiles_the_dense_part_and_new_levels_learn(loss):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(3000, 3))).add_prefix("x")
    table["kind"] = np.where(np.arange(3000) < 200, "a", rng.choice(["a", "new"], 3000))
    means = np.exp(1 + table.x0 / 3 + (table.kind == "new") / 2).to_numpy()
    counts, known = rng.poisson(means), (table.kind == "a").to_numpy()
    model = regressor(tilings="auto", loss=loss).fit(table[:200], counts[:200])
    before = model.predict(table)
    after = model.partial_fit(table[200:], counts[200:]).predict(table)
    for own in known, ~known:
        assert rmse(after[own], means[own]) < 0.95 * rmse(before[own], means[own])
    assert_onnx_agrees(model, table[190:220])
    assert model.predict_contributions(table[190:220]).shape == (30, 5)


def test_a_best_model_of_ridge_alone_updates_exactly():
    table, sites = X[["x"]], X.shop
    model = regressor(tilings="auto", alpha=1e-3).fit(table[:100], y[:100])
    model.partial_fit(table[100:900], y[100:900], groups=sites[100:900])
    whole = ELMRegressor(FrozenEstimator(model.hidden_), alpha=1e-3).fit(table[:900], y[:900])
    np.testing.assert_allclose(model.coef_, whole.coef_, atol=1e-4)
    assert "chosen for 11% of its rows" in model.summary()


def test_an_update_of_ridge_alone_keeps_to_the_groups():
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(70), 4)
    inputs = rng.normal(size=(70, 2))[site]
    targets = inputs[:, 0] + rng.normal(size=70)[site] + rng.normal(0, 0.01, len(site))
    # So few rows allow no tiles.
    model = ELMRegressor(random_state=0).fit(inputs[:240], targets[:240], groups=site[:240])
    new_sites = rng.normal(size=(500, 2))
    before = rmse(model.predict(new_sites), new_sites[:, 0])
    model.partial_fit(inputs[240:], targets[240:], groups=site[240:])
    assert rmse(model.predict(new_sites), new_sites[:, 0]) < 1.5 * before


@pytest.mark.parametrize("kind", ["text", "integer"])
def test_new_users_get_factors(kind, monkeypatch):
    limit_tilings(monkeypatch, 8)
    monkeypatch.setattr(identifiers, "MAX_RANKED_INTEGERS", 100)
    rng = np.random.default_rng(0)
    user, item = rng.integers(150, size=12_000), rng.integers(60, size=12_000)
    user[:6000] %= 120
    taste = np.vecdot(rng.normal(size=(150, 2))[user], rng.normal(size=(60, 2))[item])
    names = [f"u{i}" for i in user] if kind == "text" else user * 37 % 151
    table, ratings = (
        pd.DataFrame({"user": names, "item": item}),
        taste + 0.3 * rng.normal(size=12_000),
    )
    model = ELMRegressor(5, tilings="auto", random_state=0).fit(table[:6000], ratings[:6000])
    assert term_of(model, Factors)
    before = model.predict(test := table[10_000:])
    after = model.partial_fit(table[6000:10_000], ratings[6000:10_000]).predict(test)
    taste, new = taste[10_000:], user[10_000:] >= 120
    assert rmse(after[new], taste[new]) < 0.4 * rmse(before[new], taste[new])
    assert rmse(after[~new], taste[~new]) < rmse(before[~new], taste[~new])
    assert_onnx_agrees(model, test[:100])


def test_growth_ends_and_the_summary_says_so(monkeypatch):
    monkeypatch.setattr(solve, "_SMALL_MODEL_WEIGHTS", 0)
    model = regressor().fit(X[:1000], y[:1000])
    first = model._model.terms[1].tilings.n_tiles
    for week in range(1, 21):
        model.partial_fit(X[:700].assign(when=X.when[:700] + pd.Timedelta(days=7 * week)), y[:700])
    assert first < model._model.terms[1].tilings.n_tiles <= 2 * first
    assert "no room for new values of 'when'" in model.summary()
    assert "chosen for 7% of its rows" in model.summary()
    assert rmse(model.predict(X[:700]), y[:700]) < 0.7


def test_small_additions_are_not_rounded_away():
    codes = precision.packed(np.ones(10_000))
    for seed in range(100):
        codes = precision.packed(precision.unpacked(codes) + 0.01, seed)
    assert precision.unpacked(codes).mean() == pytest.approx(2, rel=0.03)
    every = np.arange(256, dtype=np.uint8).repeat(100)
    np.testing.assert_array_equal(precision.packed(precision.unpacked(every)), every)


def test_what_cannot_be_updated_says_why(tmp_path):
    fitted().save(tmp_path / "m", summary=False)
    for path in tmp_path / "m", FOLDER / "2-tiles.elm":
        with pytest.raises(ValueError, match="once more on all rows"):
            load(path).partial_fit(X, y)
    model = copy.copy(fitted())
    for given, message in ({"time": "when"}, "without time"), ({"sample_weight": 0}, "no rows"):
        with pytest.raises(ValueError, match=message):
            model.partial_fit(X, y, **given)
    for refused in (
        model.leverage,
        lambda X: model.loo_predict(X, y),
        lambda X: model.merge(model),
    ):
        with pytest.raises(ValueError, match=r"Name a layer, as in ELMRegressor\(1000\)"):
            refused(X)
    tiles = model._model.terms[1]
    posterior = replace(tiles.posterior, precision=tiles.posterior.precision[:, 1:])
    with pytest.raises(ValueError, match="do not fit"):
        replace(tiles, posterior=posterior).check(X.shape[1], 1)


def test_the_command_updates(cli):
    for name, own in ("old", OLD), ("new", NEW):
        X[own].assign(target=y[own], prior=NOISE[own]).to_csv(f"{name}.csv", index=False)
    options = "--neurons", 20, "--tilings", 16, "--offset-column", "prior"
    cli("train", "old.csv", "--target", "target", *options, "-o", "m")
    update = "train", "new.csv", "--update", "m", "-o", "m"
    cli(*update, "--tilings", 8, fails="cannot change --tilings")
    passes = json.loads(cli(*update, "--dry-run", "--json").stdout)["passes"]
    facts = json.loads(cli(*update, "--json").stdout)
    assert (facts["rows"], facts["upkeep"]["fitted_rows"], facts["refit"]) == (6000, 3000, [])
    assert 5 < facts["passes"] <= passes and facts["upkeep"]["latest"]["rmse"] > 1
    assert "before the model had learned them" in cli("info", "m").stdout
    cli("train", "new.csv", "--update", "m", "--force", "-o", "n")
    cli("merge", "m", "n", "-o", "o", fails="--neurons 1000")


def shops_with_one_more(n_rows, n_of_last, seed, effect):
    """Return rows of five shops and of a sixth, whose target is higher by ``effect(x)``."""
    rng = np.random.default_rng(seed)
    x, shop = rng.normal(size=n_rows), np.arange(n_rows) % 5
    shop[:n_of_last] = 5
    y = np.sign(np.sin(4 * x)) + effect(x) * (shop == 5) + 0.3 * rng.normal(size=n_rows)
    return pd.DataFrame({"x": x, "shop": [f"s{number}" for number in shop]}), y


@pytest.mark.parametrize("n_early", [3, 20])
def test_a_level_that_had_few_rows_is_learned(n_early):
    model = regressor().fit(*shops_with_one_more(4000, n_early, 0, lambda x: 0))
    model.partial_fit(*shops_with_one_more(2000, 600, 1, lambda x: 3))
    X, y = shops_with_one_more(2000, 600, 2, lambda x: 3)
    errors = model.predict(X) - y
    assert abs(errors[:600].mean()) < 0.3 and abs(errors[600:].mean()) < 0.1


def test_an_effect_that_an_update_cannot_learn_is_pointed_out():
    model = regressor().fit(*shops_with_one_more(4000, 0, 0, lambda x: 0))
    with pytest.warns(UserWarning, match="a fit on all rows would do better"):
        model.partial_fit(*shops_with_one_more(3000, 900, 1, lambda x: 3 * np.sin(200 * x)))


@pytest.mark.parametrize("change", [{"monotonic_cst": {"x": 1}}, {"loss": "huber"}])
def test_an_update_refuses_parameters_that_it_would_ignore(change):
    model = regressor().fit(X[OLD], y[OLD]).set_params(**change)
    with pytest.raises(ValueError, match=f"cannot change {min(change)}"):
        model.partial_fit(X[NEW], y[NEW])


def test_levels_without_an_effect_are_not_learned_from_noise():
    def table(n_rows, seed):
        X, y = shops_with_one_more(n_rows, 0, seed, lambda x: 0)
        codes = np.random.default_rng(seed).integers(150, size=(3, n_rows)).astype(str)
        return X.assign(
            **{name: "c" + row for name, row in zip("abc", codes.astype(object), strict=True)}
        ), y

    model = regressor().fit(*table(3000, 0))
    n_tilings = model.n_tilings_
    assert model.partial_fit(*table(2000, 1)).n_tilings_ == n_tilings


def test_a_column_that_creeps_out_of_its_range_is_pointed_out():
    def table(n_rows, shift):
        x = np.random.default_rng(shift).uniform(100, 200, n_rows) + shift
        return pd.DataFrame({"price": x}), np.sign(np.sin(x / 3))

    model = ELMRegressor(random_state=0).fit(*table(3000, 0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for shift in range(20, 120, 20):
            model.partial_fit(*table(500, shift))
    assert model.n_tilings_ and any("'price'" in str(each.message) for each in caught)
