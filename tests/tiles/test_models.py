"""Whole fits with tile neurons: in memory, by passes, on a cluster and from the command line."""

import json
import os
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from distributed import WorkerPlugin
from sklearn.base import clone
from sklearn.metrics import log_loss

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer, load
from daskelm._data.codes.axes import encode, fit_axes
from daskelm._data.rows.progress import observed_by
from daskelm._io.format.checkpoint import Checkpoint
from daskelm._terms.tiles import budget
from tests.helpers import (
    CountingStore,
    frozen,
    limit_memory,
    limit_tilings,
    regression,
    weights,
    write_group,
)


def shops(n_rows, n_shops=300, noise=0.5):
    """Each shop has its own level, and its own response to an offer."""
    rng = np.random.default_rng(0)
    shop, effects = rng.integers(n_shops, size=n_rows), rng.normal(size=(2, n_shops))
    X = pd.DataFrame({"shop": [f"s{i}" for i in shop], "offer": rng.random(n_rows) < 0.5})
    X["price"] = np.where(rng.random(n_rows) < 0.05, np.nan, rng.normal(size=n_rows))
    signal = effects[0, shop] + effects[1, shop] * X["offer"] + np.sin(X["price"].fillna(2))
    return X, (signal + noise * rng.normal(size=n_rows)).to_numpy()


X, y = shops(12_000)
TRAIN, TEST = slice(8000), slice(8000, None)


def rmse(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


@pytest.fixture
def out_of_core(monkeypatch, tmp_path):
    """Samples so small that a few thousand rows need passes."""
    limit_memory(monkeypatch, 2000)
    with dask.config.set({"temporary-directory": tmp_path / "scratch"}):
        yield


def test_every_level_counts_and_the_validation_is_honest(tmp_path):
    model = ELMRegressor(30, tilings=48, random_state=0).fit(X[TRAIN], y[TRAIN])
    dense = ELMRegressor(200, random_state=0).fit(X[TRAIN], y[TRAIN])
    assert rmse(model, X[TEST], y[TEST]) < 0.62 < 1 < rmse(dense, X[TEST], y[TEST])
    assert model.validation_["rmse"] == pytest.approx(rmse(model, X[TEST], y[TEST]), rel=0.1)
    assert (model.n_tilings_, model.solver_, model.criterion_, model.n_passes_) == (
        48,
        "backfit",
        "holdout",
        2,
    )
    model.save(tmp_path / "model")
    odd = X[TEST].assign(shop="new", price=1e9, offer=None)
    for rows in (X[TEST], odd):
        np.testing.assert_array_equal(load(tmp_path / "model").predict(rows), model.predict(rows))
    assert np.abs(model.predict(odd)).max() < np.abs(y).max()


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
@pytest.mark.parametrize("edges", [[0], [-1, 0, 1]])
def test_classes(edges, loss):
    labels = np.array(list("abcd"))[np.digitize(y, edges)]
    tiled, dense = (
        ELMClassifier(30, tilings=tilings, loss=loss, random_state=0).fit(X[TRAIN], labels[TRAIN])
        for tilings in (32, 0)
    )
    tested = log_loss(labels[TEST], tiled.predict_proba(X[TEST]))
    assert tested < 0.8 * log_loss(labels[TEST], dense.predict_proba(X[TEST]))
    assert tiled.validation_["log_loss"] == pytest.approx(tested, rel=0.2)


def test_several_outputs_and_weights():
    w, Y = weights(8000) * (np.arange(8000) % 10 > 0), np.c_[y, 1e3 - 2 * y]
    spoiled = np.where(w[:, None] > 0, Y[TRAIN], 1e6)
    model = ELMRegressor(30, tilings=32, random_state=0).fit(X[TRAIN], spoiled, w)
    predicted = model.predict(X[TEST])
    np.testing.assert_allclose(predicted[:, 1], 1e3 - 2 * predicted[:, 0], atol=1e-4)
    assert np.std(predicted[:, 0] - y[TEST]) < 0.65
    model.fit(X[TRAIN], 1e100 * spoiled, 1e-9 * w)
    np.testing.assert_allclose(model.predict(X[TEST]) / 1e100, predicted, atol=1e-3)


@pytest.mark.slow
def test_whole_numbers_that_repeat_can_be_identifiers():
    rng = np.random.default_rng(0)
    ids = rng.integers(12_000, size=120_000)
    targets = rng.normal(size=12_000)[ids] + 0.3 * rng.normal(size=len(ids))
    model = ELMRegressor(5, tilings=8, random_state=0).fit(ids[:100_000, None], targets[:100_000])
    assert rmse(model, ids[100_000:, None], targets[100_000:]) < 0.45


def test_text_identifiers_are_accepted_if_they_repeat():
    frame = pd.DataFrame({"user": [f"u{i % 950}" for i in range(1000)]})
    assert ELMRegressor(5, tilings=4).fit(frame, y[:1000]).n_tilings_ == 4
    for model, rows in ((ELMRegressor(5), frame), (ELMRegressor(5, tilings=4), frame[:950])):
        assert "user: left out" in model.fit(rows, y[: len(rows)]).summary()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_on_noise_there_are_no_tiles_and_no_skill(seed, monkeypatch):
    limit_tilings(monkeypatch, 64)
    noise = np.random.default_rng(seed + 1).choice([-1.0, 1.0], len(y))
    model = ELMRegressor(HiddenLayer(40, weights="adaptive"), tilings="auto", random_state=seed)
    assert model.fit(X, noise).n_tilings_ == 0
    assert model.validation_["r2"] < 0.005


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [
        (np.ones((400, 2)), y[:400]),
        (regression(400)[0], np.ones(400)),
        (np.full((400, 1), np.nan), y[:400]),
    ],
)
@pytest.mark.parametrize("tilings", [4, "auto"])
def test_with_nothing_to_learn_it_gives_the_mean(inputs, targets, tilings):
    model = ELMRegressor(5, tilings=tilings, random_state=0).fit(inputs, targets)
    np.testing.assert_allclose(model.predict(inputs), targets.mean(), atol=1e-6)


def test_wide_sparse_rows_and_a_frozen_layer():
    inputs = sp.random_array(
        (600, 2000), density=0.01, format="lil", random_state=np.random.default_rng(0)
    )
    inputs[:, 1500] = regression(600)[0][:, :1]
    targets = np.sign(inputs[:, [1500]].toarray()[:, 0])
    model = ELMRegressor(frozen(inputs, 5), tilings=16, random_state=0).fit(
        inputs[:500], targets[:500]
    )
    assert model.score(inputs[500:], targets[500:]) > 0.7


NUMBERS = np.c_[X["shop"].str[1:].astype(float), X["offer"], X["price"]]
MODELS = {
    "squared": (ELMRegressor(HiddenLayer(20, weights="adaptive"), tilings=16, random_state=0), y),
    "log loss": (
        ELMClassifier(20, tilings=16, loss="log_loss", random_state=0),
        np.digitize(y, [-1, 1]),
    ),
}


def outputs(model):
    return getattr(model, "predict_proba", model.predict)(NUMBERS)


@pytest.mark.parametrize("name", MODELS)
def test_chunks_threads_and_a_dying_worker_change_nothing(name, out_of_core, client, tmp_path):
    class DiesOnce(WorkerPlugin):
        def transition(self, key, start, finish, **_):
            if finish == "memory" and key[0].startswith("elm-tiles"):
                try:
                    (tmp_path / "died").touch(exist_ok=False)
                except FileExistsError:
                    return
                os._exit(1)

    model, targets = MODELS[name]
    expected = outputs(clone(model).fit(NUMBERS, targets))
    chunked = da.from_array(NUMBERS, (777, 2))
    with dask.config.set({"scheduler": "synchronous", "daskelm.block-bytes": 30_000}):
        np.testing.assert_allclose(outputs(clone(model).fit(chunked, targets)), expected, atol=1e-4)
    client.register_plugin(DiesOnce(), name="dies")
    try:
        with client.as_current():
            fitted = clone(model).fit(chunked, targets)
    finally:
        client.wait_for_workers(2, timeout=60)
        client.unregister_worker_plugin("dies")
    assert (tmp_path / "died").exists()
    np.testing.assert_allclose(outputs(fitted), expected, atol=1e-4)


def test_passes_come_near_a_fit_in_memory_and_end_with_their_gains(out_of_core, monkeypatch):
    model = ELMRegressor(20, tilings=48, random_state=0)
    passes = clone(model).fit(X[TRAIN], y[TRAIN])
    monkeypatch.setattr(budget, "_KEPT_BYTES", 2**28)
    assert rmse(passes, X[TEST], y[TEST]) < 1.04 * rmse(
        model.fit(X[TRAIN], y[TRAIN]), X[TEST], y[TEST]
    )
    assert (passes.solver_, model.solver_) == ("chebyshev", "backfit")
    monkeypatch.setattr(budget, "_KEPT_BYTES", 0)
    noise = np.random.default_rng(1).normal(size=len(y))
    assert model.fit(X, noise).n_passes_ < passes.n_passes_


def test_a_long_source_is_read_three_times_and_nothing_is_left(out_of_core, tmp_path, monkeypatch):
    # As for millions of rows: the sample is enough for the dense term, and few rows are held out.
    monkeypatch.setattr("daskelm._terms.dense.start.MAX_VALIDATION_ROWS", 0)
    monkeypatch.setattr("daskelm._terms.dense.start._ROWS_PER_COLUMN", 50)
    monkeypatch.setattr("daskelm._fit.plan.MAX_VALIDATION_ROWS", 150)
    store = CountingStore()
    group = write_group(store, 1000, X=NUMBERS, y=y)
    model = ELMRegressor(20, tilings=16, random_state=0).fit(group["X"], group["y"])
    assert set(store.reads.values()) == {3}
    assert 3 + 2 <= model.n_passes_ <= 3 + budget.FIRST_PASSES
    assert not list((tmp_path / "scratch").iterdir())


def test_a_checkpoint_resumes_on_other_threads(out_of_core, tmp_path, monkeypatch):
    model, record, started = MODELS["squared"][0], Checkpoint.record, []
    whole = clone(model).fit(NUMBERS, y)

    def record_then_die(journal, *arguments):
        record(journal, *arguments)
        if journal.n_passes == 6:
            raise KeyboardInterrupt

    with dask.config.set({"daskelm.checkpoint": tmp_path / "progress"}):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Checkpoint, "record", record_then_die)
            clone(model).fit(NUMBERS, y)
        assert not list((tmp_path / "scratch").iterdir())
        with (
            dask.config.set(num_workers=3),
            observed_by(lambda label, *_: started.append(label) or bool),
        ):
            resumed = clone(model).fit(NUMBERS, y)
    assert started[:3] == ["sample", "encode", "tiles"] and len(started) == whole.n_passes_ - 4
    np.testing.assert_allclose(outputs(resumed), outputs(whole), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tilings": -1}, "tilings must be"),
        ({"tilings": "many"}, "tilings must be"),
        ({"l1_ratio": 0.5}, "no L1 term"),
        ({"solver": "qr"}, "solver of their own"),
        ({"criterion": "loo"}, "held-out rows"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ELMRegressor(5, **{"tilings": 4} | options).fit(NUMBERS, y)


def test_what_cannot_be_exact_is_refused():
    data = NUMBERS[:500], y[:500]
    model = ELMRegressor(5, tilings=4).fit(*data)
    for refused in (
        lambda: model.leverage(data[0]),
        lambda: model.loo_predict(*data),
        lambda: model.merge(model),
    ):
        with pytest.raises(ValueError, match=r"tiles|no summary"):
            refused()
    with pytest.raises(ValueError, match="up to 100 classes"):
        ELMClassifier(5, tilings=4).fit(NUMBERS, np.arange(len(y)) % 101)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "sizes"), [("linear", (60, 250)), ("curved", (1000,))])
def test_an_automatic_layer_is_as_large_as_pays(target, sizes, monkeypatch):
    monkeypatch.setattr("daskelm._terms.dense.builders._MAX_SMALL_TABLE_ROWS", 1000)
    inputs, noise = regression(2400, 4)[0], np.random.default_rng(5).normal(size=2400)
    targets = (
        inputs[:, 0] + noise
        if target == "linear"
        else np.sin(3 * inputs[:, 0]) * inputs[:, 1] * inputs[:, 2]
    )
    model = ELMRegressor("auto", random_state=0).fit(inputs, targets)
    assert model.n_neurons_ == model.hidden_.n_neurons in sizes
    assert target == "curved" or model.hidden_.dtype == "float32"


@pytest.mark.slow
def test_best_on_the_command_line(cli, monkeypatch, out_of_core):
    limit_tilings(monkeypatch, 16)
    X.assign(target=y > 0)[:5000].to_parquet("t.parquet")

    def train(*flags):
        return json.loads(
            cli("train", "t.parquet", "-o", "m", "--json", "--neurons", 30, *flags).stdout
        )

    assert "have a pooled level of 'shop'" in train()["hint"]
    plan_, facts = train("--best", "--dry-run"), train("--best")
    assert (facts["loss"], facts["hint"]) == ("log_loss", None)
    assert 0 < facts["tilings"] <= 16  # a round that gains nothing makes none
    assert 9 < facts["passes"] <= plan_["passes"] and plan_["temporary_bytes"] > 5000 * 8
    assert f"in {facts['tilings']} tilings" in cli("info", "m").stdout
    assert train("--best", "--l1-ratio", 1, "--alpha", 0.01)["tilings"] == 0
    Path("job.yaml").write_text("model: {best: true, tilings: 3, loss: squared_error}")
    assert [train("--config", "job.yaml")[key] for key in ("tilings", "loss")] == [
        3,
        "squared_error",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["none", "groups", "eval_set"])
def test_the_held_out_rows_do_not_set_the_final_rate(way, monkeypatch):
    limit_tilings(monkeypatch, 8)
    rng, part = np.random.default_rng(0), np.arange(1000) // 200
    inputs = rng.normal(size=(1000, 3))
    for seed in range(5):
        labels = rng.random(1000) < np.where(part == seed, 0.9, 0.1)
        given = {"groups": part, "eval_set": (inputs, rng.random(1000) < 0.95)}
        model = ELMClassifier(10, loss="log_loss", tilings="auto", random_state=seed)
        model.fit(inputs, labels, **({} if way == "none" else {way: given[way]}))
        assert model.predict_proba(inputs)[:, 1].mean() == pytest.approx(labels.mean(), abs=0.05)


@pytest.mark.parametrize("has_eval_set", [False, True])
def test_an_unseen_level_is_taken_for_one_that_was_seen_once(has_eval_set):
    rng = np.random.default_rng(0)
    ids = np.r_[rng.integers(300, size=5000), 1000 + np.arange(600)]
    X = pd.DataFrame({"name": [f"n{i}" for i in ids], "x": rng.normal(size=len(ids))})
    y = np.where(ids < 1000, 3 + rng.normal(size=1600)[ids], 0) + rng.normal(0, 0.1, len(ids))
    how = {"eval_set": (X[:500], y[:500])} if has_eval_set else {}
    model = ELMRegressor(5, tilings=16, random_state=0).fit(X[500:], y[500:], **how)
    assert abs(model.predict(X[:500].assign(name="new")).mean()) < 0.5


@pytest.mark.filterwarnings("ignore::daskelm.DriftWarning")
def test_validation_takes_the_levels_that_only_it_has_for_unseen_ones():
    rng = np.random.default_rng(0)
    ids = np.where(
        rng.random(12_000) < 0.2, 1000 + np.arange(12_000), rng.integers(300, size=12_000)
    )
    X = pd.DataFrame({"name": [f"n{i}" for i in ids], "x": rng.normal(size=len(ids))})
    y = X["x"] + np.where(ids < 1000, rng.normal(0, 0.5, 300)[ids % 300], 2)
    y += rng.normal(0, 0.3, len(ids))
    model = ELMRegressor(random_state=0).fit(X[:6000], y[:6000])
    error = np.sqrt(np.mean((model.predict(X[6000:]) - y[6000:]) ** 2))
    assert model.validation_["rmse"] == pytest.approx(error, rel=0.15)


@pytest.mark.filterwarnings("ignore::daskelm.DriftWarning")
def test_new_levels_are_learned_from_one_row_in_each_update():
    rng = np.random.default_rng(0)
    effects = 3 * rng.normal(size=70)

    def rows(shops):
        X = pd.DataFrame({"shop": [f"s{shop}" for shop in shops], "x": rng.normal(size=len(shops))})
        return X, effects[shops] + rng.normal(size=len(shops))

    model = ELMRegressor(5, tilings=16, random_state=0).fit(*rows(rng.integers(30, size=3000)))
    new_shops = np.arange(30, 70)
    for _ in range(4):
        model.partial_fit(*rows(np.r_[rng.integers(30, size=150), new_shops]))
    assert model.score(*rows(new_shops.repeat(20))) > 0.7


@pytest.mark.parametrize("n_sampled", [0, 1])
def test_a_flag_that_the_sample_hardly_has_keeps_its_axis(n_sampled):
    columns = ELMRegressor(2).fit([[0.0], [1.0]] * 5, np.arange(10.0))._model.columns
    sample = (np.arange(50_000) < n_sampled).astype(float)[:, None]
    (axis,) = fit_axes(columns, sample, np.ones(1))
    assert np.ptp(encode([axis], np.array([[0.0], [1.0]])))
