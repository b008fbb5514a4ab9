"""A model file gives back its model, reveals no training rows, and is refused if damaged."""

from dataclasses import dataclass

import numpy as np
import pytest
import scipy.sparse as sp

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer, load
from daskelm._data.columns.inputs import round_numbers_between, round_outwards
from daskelm._data.records import record
from daskelm._io.format import archive
from daskelm._io.format.archive import Schema
from daskelm._io.format.model import read_model
from daskelm._terms.dense.ridge import anonymise
from tests.helpers import classification, frozen, regression, weights

X, y = classification(300)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        ELMRegressor(10, alpha=np.array([0.1, 1.0]), random_state=np.random.RandomState(0)),
        ELMRegressor(HiddenLayer(400, activation="rbf", dtype=np.float32)),
        ELMRegressor(frozen(X), alpha=0, neuron_step=10),
        ELMRegressor(HiddenLayer(30, weights="adaptive"), l1_ratio=(0.5, 1)),
        ELMClassifier(10, loss="log_loss", alpha=0.1, class_weight={0: 2}),
        ELMClassifier(10, solver="qr"),
    ],
)
def test_round_trip(model, tmp_path):
    model.fit(X, y).save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    for name in (name for name in vars(model) if name.endswith("_") and name != "hidden_"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(model, name))
    assert loaded.fit(X, y).n_neurons_ == model.n_neurons_
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_sparse_rows_round_trip(tmp_path):
    data = sp.random_array(
        (40, 2000), density=0.05, format="csr", random_state=np.random.default_rng(0)
    )
    model = ELMRegressor(10).fit(data, y[:40])
    model.save(tmp_path / "model")
    np.testing.assert_allclose(load(tmp_path / "model").leverage(data), model.leverage(data))


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    model = ELMRegressor(5).fit(X, y)
    path = tmp_path / "model"
    model.save(path)
    content = path.read_bytes()
    n_refused = 0
    for place in range(0, len(content), 97):
        for damaged in (
            content[:place],
            content[:place] + bytes([content[place] ^ 64]) + content[place + 1 :],
        ):
            path.write_bytes(damaged)
            try:
                np.testing.assert_array_equal(load(path).predict(X), model.predict(X))
            except ValueError as error:
                if "is damaged" in str(error):
                    n_refused += 1
    assert n_refused > 1.5 * len(content) / 97


def test_newer_and_foreign_files_are_refused(tmp_path):
    archive.write(tmp_path / "newer", "model", 99, {})
    with pytest.raises(ValueError, match=r"format 99.*Upgrade daskelm"):
        load(tmp_path / "newer")
    np.savez(tmp_path / "pickled.npz", metadata=np.array([{}]))
    with pytest.raises(ValueError, match="not a daskelm model"):
        load(tmp_path / "pickled.npz")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    model = ELMRegressor(5).fit(X, y)
    path = tmp_path / "model"
    path.write_text("old")
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_the_summary_is_read_only_when_needed(tmp_path):
    path = tmp_path / "model"
    ELMRegressor(200).fit(X, y).save(path)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1  # This hits the summary, which is most of the file.
    path.write_bytes(content)
    assert read_model(path, summary=False)[0].readout.summary is None
    with pytest.raises(ValueError, match="damaged"):
        read_model(path)


def test_a_file_names_no_class_and_no_attribute():
    @dataclass
    class Before:
        count: int

    @dataclass
    class After:
        total: int

    document = Schema(record("tag", Before, "count")).to_document((Before(3),))
    assert document == [{"type": "tag", "count": 3}]
    assert Schema(record("tag", After, count="total")).from_document(document) == (After(3),)


def test_edited_weights_are_the_ones_that_predict_and_are_saved(tmp_path):
    model = ELMRegressor(5).fit(X, y)
    model.predict(X)
    model.coef_[1:] = 0
    model.intercept_ = 7.0
    expected = model.hidden_.transform(X)[:, 0] * model.coef_[0] + 7
    model.save(tmp_path / "model")
    for estimator in (model, load(tmp_path / "model")):
        np.testing.assert_allclose(estimator.predict(X), expected)


def test_a_model_without_its_summary_is_small_and_predicts_the_same(tmp_path):
    X, y = regression(1500)
    model = ELMRegressor(600, random_state=0).fit(X, y)
    whole = tmp_path / "whole"
    small = tmp_path / "small"
    model.save(whole)
    model.save(small, summary=False)
    assert small.stat().st_size < whole.stat().st_size / 10
    np.testing.assert_array_equal(load(small).predict(X), model.predict(X))
    for method in (lambda m: m.partial_fit(X, y), lambda m: m.leverage(X), model.merge):
        with pytest.raises(ValueError, match="summary"):
            method(load(small))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"hidden": 400}, {"hidden": 5, "tilings": 4}])
def test_no_value_of_a_row_is_saved(options, tmp_path):
    X, y = regression(300, 3)
    ELMRegressor(**options, random_state=0).fit(X, y).save(tmp_path / "model")
    arrays = dict(np.load(tmp_path / "model"))
    saved = np.concatenate([array.ravel() for array in arrays.values() if array.dtype.kind == "f"])
    ordered = np.sort(X, axis=0)
    for revealing in X, y, (X - X.mean(axis=0)) / X.std(axis=0), (ordered[1:] + ordered[:-1]) / 2:
        assert not np.isin(revealing.round(12), saved.round(12)).any()


def test_residuals_do_not_add_up_to_targets():
    X = regression(300, 3)[0]
    residuals = ELMRegressor(5, random_state=0).fit(X, X[:, 0])._model.residuals
    assert np.isin((residuals.predictions + residuals.scaled).round(6), X.round(6)).mean() < 0.1


@pytest.mark.filterwarnings("ignore:An update keeps")
@pytest.mark.parametrize("sparse", [False, True])
def test_saved_synthetic_rows_serve_as_the_real_ones(sparse, tmp_path):
    X, Y = regression(80, outputs=2)
    w = weights(80)
    X = sp.random_array((80, 1100), density=0.02, rng=0, format="csr") if sparse else X
    model = ELMRegressor(100, alpha=0.01, random_state=0).fit(X[:50], Y[:50], w[:50])
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    np.testing.assert_allclose(loaded.leverage(X), model.leverage(X), rtol=1e-5)
    first, second = (estimator.partial_fit(X[50:], Y[50:]).coef_ for estimator in (loaded, model))
    np.testing.assert_allclose(first, second, atol=1e-7)


def test_sparse_rows_that_are_too_wide_to_mix_are_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(anonymise, "_MAX_FILLED_ENTRIES", 100)
    X = sp.random_array((30, 1100), density=0.02, rng=0, format="csr")
    with pytest.warns(UserWarning, match="without its summary"):
        ELMRegressor(5).fit(X, np.arange(30)).save(tmp_path / "model")
    assert load(tmp_path / "model")._model.readout.summary is None


def test_round_numbers_separate_and_enclose_the_same_values():
    values = np.unique(np.random.default_rng(0).lognormal(0, 9, 500))
    assert (
        (values[:-1] < round_numbers_between(values)) & (round_numbers_between(values) < values[1:])
    ).all()
    low, high = round_outwards(np.array([values[:-1], values[1:]]))
    assert ((low > 0) | (values[:-1] < 1e-3 * values[1:])).all()
    assert ((low <= values[:-1]) & (high >= values[1:])).all()


def test_any_array_of_another_length_is_refused(tmp_path):
    X, y = regression(300, 3, outputs=2)
    ELMRegressor(5, tilings=4, random_state=0).fit(X**3, y).save(tmp_path / "model")
    arrays = dict(np.load(tmp_path / "model"))
    edits = [{name: array[:-1]} for name, array in arrays.items() if "choice" not in name]
    cuts, masks = (f"content.model.tiles.tilings.{name}" for name in ("cuts", "masks"))
    huge = np.where(np.arange(4) > 0, np.uint32(2**32 - 1), arrays[cuts])
    edits.append({cuts: huge, masks: np.full_like(arrays[masks], 2**32 - 1)})
    indices = "content.model.dense.features.layer.warp.inputs"
    edits.append({indices: arrays[indices] + 1})
    for edit in edits:
        np.savez(tmp_path / "edited.npz", **arrays | edit)
        with pytest.raises(ValueError, match="is damaged"):
            load(tmp_path / "edited.npz")
