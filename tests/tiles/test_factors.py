"""Factor neurons, and levels beyond those that tiles tell apart."""

import json
from dataclasses import replace
from functools import cache

import dask
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.metrics import mean_poisson_deviance

from daskelm import ELMClassifier, ELMRegressor, load
from daskelm._data.codes import identifiers
from daskelm._data.codes.coded import Coded
from daskelm._data.rows.block import Block
from daskelm._data.rows.progress import observed_by
from daskelm._data.rows.spool import Spool
from daskelm._io.format.checkpoint import Checkpoint
from daskelm._io.onnx import to_onnx
from daskelm._math.losses.regression import SquaredError
from daskelm._terms.factors import candidates, kernels, stage, sweeps, tune
from daskelm._terms.factors.rows import FactorRows
from daskelm._terms.factors.term import Factors
from daskelm._terms.tiles import budget
from daskelm._terms.tiles import stage as tile_stage
from tests.helpers import limit_memory, limit_tilings

rng = np.random.default_rng(0)
USER, ITEM, NOISE = rng.integers(150, size=8000), rng.integers(60, size=8000), rng.normal(size=8000)
USER_EFFECT = rng.normal(size=150)[USER] / 2
INTERACTION = np.vecdot(rng.normal(size=(150, 2))[USER], rng.normal(size=(60, 2))[ITEM])
X = pd.DataFrame({"user": [f"u{i}" for i in USER], "item": 7 * ITEM, "x": rng.normal(size=8000)})
y = USER_EFFECT + INTERACTION + 0.3 * NOISE
TRAIN, TEST = slice(6000), slice(6000, None)


@pytest.fixture(autouse=True)
def few_tilings(monkeypatch):
    limit_tilings(monkeypatch, 8)


def regressor(**options):
    return ELMRegressor(5, **{"tilings": "auto", "random_state": 0} | options)


@cache
def fitted():
    return regressor().fit(X[TRAIN], y[TRAIN])


def factors_of(model):
    return next((term for term in model._model.terms if isinstance(term, Factors)), None)


def exported(model, rows):
    session = onnxruntime.InferenceSession(to_onnx(model._model).SerializeToString())
    feed = {n: rows[[n]].to_numpy(object if n == "user" else float) for n in rows}
    return session.run(None, feed)[0]


def partition_few_levels(monkeypatch):
    monkeypatch.setattr("daskelm._terms.factors.rows.MIN_PARTITIONED_LEVELS", 100)
    monkeypatch.setattr("daskelm._terms.factors.rows.SHARED_LEVELS", 20)
    monkeypatch.setattr("daskelm._terms.factors.rows._ROWS_PER_PIECE", 1000)


def test_rows_in_memory_give_the_same_factors_when_partitioned(monkeypatch):
    expected = fitted().predict(X[TEST])
    partition_few_levels(monkeypatch)
    model = regressor().fit(X[TRAIN], y[TRAIN])
    np.testing.assert_allclose(model.predict(X[TEST]), expected, atol=1e-4)


def test_each_level_gets_its_ridge_regression():
    rng = np.random.default_rng(0)
    codes = np.arange(40, dtype=np.uint32) % 3
    inputs, input_variances = rng.random((2, 40, 1, 4), np.float32)
    inputs[..., 0], input_variances[..., 0] = 1, 0
    targets, weights = rng.random((2, 40, 1))
    ridge = 1 + rng.random((1, 4))
    sums = np.zeros((4, 1, kernels.n_sums(4)))
    table, short, variances = np.zeros((3, 4, 1, 4))
    mean = rng.normal(size=(1, 4)).astype(np.float32)
    prior = np.tile(ridge, (4, 1, 1)), np.tile(mean, (4, 1, 1))
    table += rng.normal(size=table.shape)  # The solution does not depend on the start.
    start = short[:] = table.copy()
    gradients = weights * (np.vecdot(table[codes], inputs) - targets)
    rows = np.arange(40, dtype=np.uint32)
    kernels.accumulate(codes, inputs, input_variances, rows, True, gradients, weights, sums)
    kernels.solve(sums, *prior, np.array([np.inf]), 1.0, table, variances)
    kernels.solve(sums, *prior, np.array([0.01]), 1.0, short, variances)
    for level in range(4):  # of which the last has no rows
        A, d, t, w = (
            array[codes == level, 0].astype(float)
            for array in (inputs, input_variances, targets, weights)
        )
        gram = A.T * w @ A + np.diag(ridge[0])
        expected = np.linalg.solve(gram + np.diag(w @ d), A.T @ (w * t) + ridge[0] * mean[0])
        np.testing.assert_allclose(table[level, 0], expected)
        np.testing.assert_allclose(variances[level, 0], np.linalg.inv(gram).diagonal())
        assert w @ (A @ (short - start)[level, 0]) ** 2 == pytest.approx(0.01**2 * w.sum())


def test_pairs_that_were_never_seen_are_predicted_and_honestly_validated():
    model, pairs = fitted(), 60 * USER + ITEM
    errors = model.predict(X[TEST]) - y[TEST]
    assert errors[~np.isin(pairs[TEST], pairs[TRAIN])].std() < 0.6 < INTERACTION.std() / 2
    assert model.validation_["rmse"] == pytest.approx(errors.std(), rel=0.25)
    assert factors_of(model).pairs == ((0, 1),)
    assert model.n_tilings_ == 0  # they would add only noise


def test_tiles_stay_for_what_only_they_can_fit():
    target = INTERACTION / 2 + 2 * np.sign(np.sin(5 * X["x"].to_numpy())) + 0.3 * NOISE
    model = regressor().fit(X[TRAIN], target[TRAIN])
    assert model.n_tilings_ and factors_of(model) and model.score(X[TEST], target[TEST]) > 0.8


def test_beside_factors_the_tiles_fit_the_rest_and_the_refit_is_as_good_as_validated(monkeypatch):
    limit_tilings(monkeypatch, 64)
    target = INTERACTION + USER_EFFECT + np.sign(np.sin(5 * X["x"].to_numpy())) + 0.3 * NOISE
    model = regressor().fit(X[TRAIN], target[TRAIN])
    assert [type(term).__name__ for term in model._model.terms] == ["Dense", "Factors", "Tiles"]
    error = np.std(model.predict(X[TEST]) - target[TEST])
    assert error < min(model.validation_["rmse"], 0.6)


def test_the_rank_grows_until_it_is_enough(monkeypatch):
    monkeypatch.setattr(tune, "FIRST_RANK", 1)
    assert factors_of(regressor().fit(X[TRAIN], y[TRAIN])).rank >= 2


def test_the_validation_targets_do_not_reach_their_own_scores():
    model = regressor().fit(X[TRAIN], (USER_EFFECT + INTERACTION + NOISE)[TRAIN])
    assert factors_of(model) and model.validation_["rmse"] > 1


def test_there_are_no_factors_where_they_cannot_help():
    assert factors_of(regressor().fit(X[TRAIN], (USER_EFFECT + NOISE)[TRAIN])) is None
    assert factors_of(regressor(tilings=4).fit(X[TRAIN], y[TRAIN])) is None


def test_a_time_keeps_the_factors_and_backtests_solve_them_from_earlier_rows():
    model = regressor().fit(X[TRAIN], y[TRAIN], time=np.arange(6000))
    error = np.std(model.predict(X[TEST]) - y[TEST])
    assert factors_of(model) and error < model.validation_["rmse"] < INTERACTION.std()


def test_effects_that_are_left_over_are_no_interaction():
    rng, loss = np.random.default_rng(0), SquaredError("squared_error")
    effects = 2 * rng.normal(size=3000)

    def rows(n):
        codes = np.array([rng.integers(3000, size=n), rng.integers(30, size=n)], np.uint32)
        Y = (effects[codes[0]] + rng.normal(size=n))[None]
        return Coded(codes, np.zeros((1, n)), np.empty((0, n)), Y, np.ones(n), np.zeros(n, np.int8))

    sample, problem = rows(15_000), sweeps.FactorProblem(loss, np.ones(1), np.ones(1))
    assert not tune.FactorTuner(
        problem, FactorRows(Spool([sample]), [3000, 30]), rows(5000), 0
    ).shows_interaction()


@pytest.mark.parametrize("loss", ["log_loss", "classes", "poisson", "two targets"])
def test_other_losses(loss, monkeypatch):
    monkeypatch.setattr(tune, "_MAX_SWEEPS", 6)
    if loss in ("log_loss", "classes"):
        labels = np.digitize(y, [0] if loss == "log_loss" else [-0.6, 0.6])
        model = ELMClassifier(5, tilings="auto", loss="log_loss", random_state=0)
        model.fit(X[TRAIN], labels[TRAIN])
        assert model.score(X[TEST], labels[TEST]) > (0.75 if loss == "log_loss" else 0.62)
    elif loss == "poisson":
        counts = np.random.default_rng(1).poisson(3 * np.exp(INTERACTION / 3))
        scores = np.log(regressor(loss=loss).fit(X[TRAIN], counts[TRAIN]).predict(X[TEST]))
        assert np.corrcoef(scores, INTERACTION[TEST])[0, 1] > 0.7
    else:
        Y = np.c_[y, 1e6 * (NOISE / 3 - INTERACTION)]
        model = regressor().fit(X[TRAIN], Y[TRAIN], np.full(6000, 1e-9))
        assert model.score(X[TEST], Y[TEST]) > 0.75 and model.validation_["r2"] > 0.7


def test_huber_with_an_offset_and_outliers():
    offset, spoiled = 5 * X["x"].to_numpy() ** 2, np.where(np.arange(8000) % 50, y, 1e4)
    model = regressor(loss="huber").fit(X[TRAIN], (spoiled + offset)[TRAIN], offset=offset[TRAIN])
    assert np.std(model.predict(X[TEST], offset=offset[TEST]) - (y + offset)[TEST]) < 0.8


def test_a_constrained_column_gets_neither_vectors_nor_codes(monkeypatch):
    monkeypatch.setattr(identifiers, "MAX_RANKED_INTEGERS", 20)
    model = regressor(monotonic_cst={"item": 1}).fit(X[TRAIN], (y + ITEM / 30)[TRAIN])
    rows = pd.DataFrame({"user": "u0", "item": np.arange(420), "x": 0.0})
    assert factors_of(model) is None and np.diff(model.predict(rows)).min() > -1e-9


def test_a_continuous_column_may_be_half_of_a_pair():
    rows, sensitivity = X[["user", "x"]], np.random.default_rng(1).normal(size=150)[USER]
    target = sensitivity * np.sin(4 * X["x"].to_numpy()) + 0.2 * NOISE
    model = regressor().fit(rows[TRAIN], target[TRAIN])
    assert factors_of(model).pairs == ((0, 1),) and model.score(rows[TEST], target[TEST]) > 0.6
    np.testing.assert_allclose(exported(model, rows[:200]), model.predict(rows[:200]), atol=1e-5)


def test_files_records_and_onnx_agree(tmp_path):
    model, rows = fitted(), X[:12].copy()
    rows.loc[0, "user"], rows.loc[1, "item"] = "new", 10**6
    expected = model.predict(rows)
    model.save(tmp_path / "m")
    loaded = load(tmp_path / "m")
    np.testing.assert_allclose([loaded.predict(r)[0] for r in rows.to_dict("records")], expected)
    np.testing.assert_allclose(exported(model, rows), expected, atol=1e-5)
    factors = factors_of(model)
    for damage in {"tables": (factors.tables[0][:-1], factors.tables[1])}, {"links": ((0, 2),)}:
        with pytest.raises(ValueError, match="do not fit"):
            replace(factors, **damage).check(3, 1)


def test_the_dry_run_and_the_summary_know_of_factors(cli, monkeypatch):
    X.assign(y=y)[TRAIN].to_parquet("t.parquet")
    train = "train", "t.parquet", "-o", "m", "--neurons", 5, "--tilings", "auto"
    with monkeypatch.context() as patch:
        limit_memory(patch, 2000)
        assert json.loads(cli(*train, "--dry-run", "--json").stdout)["passes"] > 20
    assert " x " in next(line for line in cli(*train).stdout.splitlines() if "Factor" in line)


@pytest.mark.parametrize("partitioned", [False, True])
def test_blocks_workers_ranges_and_a_restart_change_nothing(
    partitioned, client, monkeypatch, tmp_path
):
    limit_memory(monkeypatch, 1000)  # too thin to show the pair
    monkeypatch.setattr(tune, "_MAX_SWEEPS", 3)
    rows, record, started = X.astype({"item": "category"}), Checkpoint.record, []

    def predictions():
        return regressor().fit(rows[TRAIN], y[TRAIN]).predict(rows[TEST])

    def record_then_die(journal, *arguments):
        record(journal, *arguments)
        if journal.n_passes == 32:
            raise KeyboardInterrupt

    expected = predictions()
    assert np.std(expected - y[TEST]) < 0.7
    if partitioned:
        partition_few_levels(monkeypatch)
    with dask.config.set({"daskelm.block-bytes": 60_000}), client.as_current():
        np.testing.assert_allclose(predictions(), expected, atol=1e-4)
    monkeypatch.setattr(sweeps, "MAX_SUMS_BYTES", 100_000)
    with dask.config.set({"daskelm.checkpoint": tmp_path / "progress"}):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Checkpoint, "record", record_then_die)
            predictions()
        with observed_by(lambda label, *_: started.append(label) or bool):
            model = regressor().fit(rows[TRAIN], y[TRAIN])
    assert started.count("factors") + started.count("tiles") <= model.n_passes_ - 32
    np.testing.assert_allclose(model.predict(rows[TEST]), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["text", "integer"])
def test_levels_beyond_the_tiles_have_their_own_effects(kind, monkeypatch):
    for module in budget, candidates, stage, sweeps, tile_stage:
        monkeypatch.setattr(module, "MAX_TILE_CODES", 128)
    monkeypatch.setattr(identifiers, "MAX_RANKED_INTEGERS", 100)
    monkeypatch.setattr("daskelm._fit.plan.ADAPTIVE_ROWS", 3000)  # so that a pass counts them
    rng = np.random.default_rng(0)
    ids, effects = rng.integers(1000, size=8000), rng.normal(size=1000)
    names = 10**9 + 2 * np.arange(1000)
    names = names if kind == "integer" else np.char.add("u", names.astype(str))
    column, target = "id" if kind == "integer" else "user", effects[ids] + 0.1 * NOISE
    model = regressor(tilings=4).fit(pd.DataFrame({column: names[ids], "x": X["x"]}), target)
    rows = pd.DataFrame({column: names, "x": 0.0})
    assert np.std(model.predict(rows) - effects) < 0.4
    new = rows.assign(**{column: rows[column] + (1 if kind == "integer" else "x")})
    assert (
        not factors_of(model).scores(model._model.features.columns.read(Block(new)).X).std() > 1e-9
    )
    both = pd.concat([rows[::9], new[::9]])
    np.testing.assert_allclose(exported(model, both), model.predict(both), atol=1e-5)


def test_sizes_follow_the_rows_and_the_memory(monkeypatch):
    def weights(n_rows, memory):
        monkeypatch.setattr("distributed.system.MEMORY_LIMIT", memory)
        with dask.config.set(num_workers=2):
            rounds, tiles, _ = budget.TileBudget.of(n_rows, 1, 128)
        return rounds * tiles

    assert weights(2 * 10**9, 2**40) == 8 * weights(2 * 10**6, 2**40)
    assert weights(2 * 10**6, 2**29) < weights(2 * 10**6, 2**40) < weights(2 * 10**9, 2**33)
    assert 8 * 7 * weights(2 * 10**9, 2**33) < 2**32


def test_sweeps_go_on_through_a_rise_of_the_loss_while_dimensions_drop_out(monkeypatch):
    monkeypatch.undo()
    rng = np.random.default_rng(6)
    user, item = rng.integers(1200, size=24_000), rng.integers(120, size=24_000)
    products = np.vecdot(rng.normal(size=(1200, 4))[user], rng.normal(size=(120, 4))[item])
    target = products / 2 + 0.3 * rng.normal(size=24_000)
    table = pd.DataFrame({"u": user, "i": item}).astype("category")
    model = regressor().fit(table[:20_000], target[:20_000])
    assert np.std(model.predict(table[20_000:]) - target[20_000:]) < 0.43


@pytest.mark.parametrize("seed", range(3))
def test_counts_whose_means_span_many_orders_keep_the_effects_of_all_identifiers(monkeypatch, seed):
    limit_tilings(monkeypatch, 128)
    rng = np.random.default_rng(seed)
    user, item = rng.integers(400, size=20_000), rng.integers(100, size=20_000)
    means = 10 * np.exp(rng.normal(0, 0.7, 400)[user] + rng.normal(0, 2.2, 100)[item])
    table, counts = pd.DataFrame({"user": user, "item": item}, dtype="category"), rng.poisson(means)
    model = regressor(loss="poisson").fit(table[:16_000], counts[:16_000])
    predicted = model.predict(table[16_000:])
    assert mean_poisson_deviance(counts[16_000:], predicted) < 3  # The truth has 1.
    assert predicted.sum() == pytest.approx(counts[16_000:].sum(), rel=0.03)


def test_tables_in_another_layout_score_the_same():
    factors = factors_of(fitted())
    other = replace(factors, tables=tuple(np.asfortranarray(t, float) for t in factors.tables))
    numbers = fitted()._model.columns.read(Block(X[TEST])).X
    np.testing.assert_array_equal(other.scores(numbers), factors.scores(numbers))
