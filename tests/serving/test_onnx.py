"""onnxruntime gives what ``predict`` gives, in the cases that tests/properties does not cover."""

import json
import sys

import numpy as np
import onnx
import pandas as pd
import pytest
import scipy.sparse as sp

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer, load
from tests.files.formats.examples import FOLDER, examples
from tests.helpers import (
    assert_onnx_agrees,
    classification,
    contrary,
    regression,
    run_onnx,
    sales,
    worst_move,
)

X, y = regression(600)
X[:, 4] = np.exp(2 * X[:, 4])  # a heavy tail
NEW = regression(200, seed=1)[0] * np.geomspace(0.5, 30, 200)[:, None]
NEW[::7, 1] = np.nan


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "float32"},
        {"include_linear": False},
        *({"weights": kind} for kind in ("binary", "gaussian", "uniform", "adaptive")),
        *({"activation": kind} for kind in ("tanh", "relu", "fourier", "rbf")),
    ],
    ids=str,
)
def test_each_kind_of_layer(options):
    assert_onnx_agrees(ELMRegressor(HiddenLayer(60, **options), random_state=0).fit(X, y), NEW)


@pytest.mark.parametrize(
    ("model", "targets"),
    [
        *((ELMRegressor(30, loss=name), np.exp(y / 2)) for name in ("poisson", "gamma", "tweedie")),
        (ELMRegressor(30), y[:, None]),
        (ELMRegressor(HiddenLayer(5, include_linear=False), l1_ratio=1, alpha=100), y),
        *(
            (ELMClassifier(30, loss=loss), labels)
            for loss in ("squared_error", "log_loss")
            for labels in (y > 0, np.array(["a", "ü", "c"])[classification(600)[1]])
        ),
    ],
)
def test_each_loss_and_shape_of_target(model, targets):
    assert_onnx_agrees(model.set_params(random_state=0).fit(X, targets), NEW)


@pytest.mark.parametrize("name", examples(1))
def test_models_of_format_1(name):
    assert_onnx_agrees(load(FOLDER / f"1-{name}.elm"), examples(1)[name][1])


@pytest.mark.slow
@pytest.mark.parametrize("tilings", [0, 150])
def test_a_table_with_everything_that_training_did_not_have(tilings):
    rng, table = np.random.default_rng(0), sales(12_000)
    # Times span 1970, and they and two numbers have a hole.
    seconds = rng.uniform(0, 4e7, len(table)) + 7e7 * rng.integers(-1, 1, len(table)) + 1e7
    table = table.assign(
        sold=pd.to_datetime(np.where(table.index % 31, seconds.round(), np.nan), unit="s"),
        shop=pd.Categorical(rng.zipf(1.5, len(table)) % 300),
        customer=rng.integers(-4000, 4000, len(table)) * 3,
        left=rng.normal(size=len(table)) + 20 * (rng.random(len(table)) < 0.5),
        right=rng.normal(size=len(table)) - 30 * table.garden,
    )
    price = table.pop("price") + 9 * table.sold.dt.day_of_week.fillna(0) + 5 * (table.customer % 7)
    price += 20 * (table.sold.dt.hour.fillna(0) % 5)
    model = ELMRegressor(40, tilings=tilings, random_state=0).fit(table, price)
    assert len(model._model.support.holes) == 3
    if tilings:
        _, tiles = model._model.terms
        used = {tiles.axes[axis].part for axis, scale, *_ in np.vstack(tiles.tilings.cuts) if scale}
        assert used == {"value", "level", "time of day", "weekday", "time of year"}
        assert tiles.axes[-1].column == list(table).index("customer")
        assert tiles.axes[-1].column in tiles.column_shares
        assert tiles.axes[-1].part == "level"
    new = table[:2000].assign(
        sold=pd.to_datetime(np.r_[np.nan, rng.uniform(-2e8, 2e8, 1999).round()], unit="s"),
        town=rng.choice(np.array(["Bern", "BERN", "zürich", "Chur", None, "N/A"], object), 2000),
        shop=rng.choice(np.array([1, 2, 2.0, 250, 999, None], object), 2000),
        rooms=rng.choice([-5, 3, 100, np.nan], 2000),
        customer=rng.choice([*table.customer[:50], 10**9, 0.5, np.nan], 2000),
        left=rng.uniform(-10, 30, 2000),
        right=rng.uniform(-40, 10, 2000),
    )
    for rows in (new, new[5:6], table[:1], table[:300]):
        assert_onnx_agrees(model, rows)


def test_the_date_of_a_short_span_is_an_axis():
    table = sales(1000).query("sold < '2024-09-01'")
    model = ELMRegressor(10, tilings=30, random_state=0).fit(table[["sold"]], table.price)
    assert "date" in {axis.part for axis in model._model.terms[1].axes}
    assert_onnx_agrees(model, sales(seed=1))


def test_wide_sparse_weights_stay_sparse():
    wide = sp.random_array((300, 5000), density=0.01, format="csr", rng=0)
    model = ELMRegressor(200, random_state=0).fit(wide, y[:300])
    assert_onnx_agrees(model, wide)
    assert model.to_onnx().ByteSize() < 8 * 5000 * 10


def test_rows_that_predict_refuses_get_no_number():
    rows = X[:3].copy()
    rows[1:, 0] = np.inf, np.nan
    for missing, expected in ("impute", [False, True, False]), ("error", [False, True, True]):
        model = ELMRegressor(HiddenLayer(10, missing=missing)).fit(X, y)
        assert np.isnan(run_onnx(model.to_onnx(), rows)[0]).tolist() == expected


def test_the_command_exports_with_notes_for_the_caller(cli):
    (table := sales()).to_parquet("sales.parquet")
    cli("train", "sales.parquet", "--target", "town", "--neurons", 20, "-o", "m.elm")
    cli("export", "m.elm", "-o", "m.onnx")
    graph = onnx.load("m.onnx")
    np.testing.assert_array_equal(run_onnx(graph, table)[0], load("m.elm").predict(table))
    notes = {note.key: json.loads(note.value) for note in graph.metadata_props}
    assert notes["classes"] == ["Basel", "Bern", "Zürich"]
    assert notes["kinds"]["sold"] == "timestamp"
    cli("export", "m.elm", "-o", "m.elm", fails="overwrite the input")


def test_a_column_cannot_be_named_like_an_output():
    model = ELMRegressor(5).fit(pd.DataFrame({"prediction": y}), y)
    with pytest.raises(ValueError, match="'prediction' cannot name"):
        model.to_onnx()


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"daskelm\[onnx\]"):
        ELMRegressor(5).fit(X, y).to_onnx()


@pytest.mark.filterwarnings("ignore::daskelm.DriftWarning")
@pytest.mark.parametrize("classify", [False, True])
def test_constraints_and_offsets(classify):
    X, y = contrary()
    X["old"] = np.linspace(-1, 1, len(X))
    options = {
        "tilings": 16,
        "max_iter": 10,
        "monotonic_cst": {"up": 1, "down": -1},
        "random_state": 0,
    }
    if classify:
        model = ELMClassifier(20, loss="log_loss", **options).fit(X, y > 2, offset="old")
    else:
        model = ELMRegressor(20, loss="gamma", **options).fit(X, np.exp(y / 3), offset="old")
    graph = model.to_onnx()

    def exported(rows):
        results = run_onnx(graph, rows.fillna({"old": 0.0}).assign(old=lambda own: own["old"] % 3))
        return results[1][:, 1] if classify else results[0]

    rows = X.assign(old=X["old"] % 3)
    expected = model.predict_proba(rows)[:, 1] if classify else model.predict(rows)
    np.testing.assert_allclose(exported(X), expected, rtol=1e-6)
    assert worst_move(exported, X, "up", 1) < 1e-9 < 0.01 < worst_move(exported, X, "up", -1)
    assert np.isnan(run_onnx(graph, X.assign(old=np.nan))[-1]).all()


@pytest.mark.parametrize("declared", [False, True])
def test_levels_are_matched_as_in_python(declared):
    levels = ["Bern", "Zürich", "ab", "7", "2.5", "true", "New York", None, "Basel", "Genf"]
    X = pd.DataFrame({"c": pd.Series(levels * 20, dtype="category" if declared else object)})
    model = ELMRegressor(3, random_state=0).fit(X, np.arange(200) % 10)
    spellings = "bErN, Bern ,ZÜRICH,züRich,AB,007,7.000,+7,25e-1,1e999,tRUE,new YORK,nUlL,  ,x,1.0"
    assert_onnx_agrees(model, pd.DataFrame({"c": spellings.split(",")}))
    assert_onnx_agrees(model, pd.DataFrame({"c": [""]}))
