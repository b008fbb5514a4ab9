from dataclasses import dataclass

import numpy as np
import pytest
import scipy.sparse as sp

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer, load
from daskelm._data.records import record
from daskelm._io.format import archive
from daskelm._io.format.documents import Schema
from daskelm._io.format.model import read_model
from tests.helpers import classification, frozen, regression

X, y = classification(300)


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
    model, path = ELMRegressor(5).fit(X, y), tmp_path / "model"
    model.save(path)
    content, refused = path.read_bytes(), 0
    for place in range(0, len(content), 97):
        for damaged in (
            content[:place],
            content[:place] + bytes([content[place] ^ 64]) + content[place + 1 :],
        ):
            path.write_bytes(damaged)
            try:
                np.testing.assert_array_equal(load(path).predict(X), model.predict(X))
            except ValueError as error:
                refused += "is damaged" in str(error)
    assert refused > 1.5 * len(content) / 97


def test_newer_and_foreign_files_are_refused(tmp_path):
    archive.write(tmp_path / "newer", "model", 99, {})
    with pytest.raises(ValueError, match=r"format 99.*Upgrade daskelm"):
        load(tmp_path / "newer")
    np.savez(tmp_path / "pickled.npz", metadata=np.array([{}]))
    with pytest.raises(ValueError, match="not a daskelm model"):
        load(tmp_path / "pickled.npz")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    model, path = ELMRegressor(5).fit(X, y), tmp_path / "model"
    path.write_text("old")
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_the_summary_is_read_only_when_needed(tmp_path):
    ELMRegressor(200).fit(X, y).save(path := tmp_path / "model")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1  # in the summary, which is most of the file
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
    for own in (model, load(tmp_path / "model")):
        np.testing.assert_allclose(own.predict(X), expected)


def test_a_model_without_its_summary_is_small_and_predicts_the_same(tmp_path):
    X, y = regression(1500)
    model = ELMRegressor(600, random_state=0).fit(X, y)
    model.save(whole := tmp_path / "whole")
    model.save(small := tmp_path / "small", summary=False)
    assert small.stat().st_size < whole.stat().st_size / 10
    np.testing.assert_array_equal(load(small).predict(X), model.predict(X))
    for method in (lambda m: m.partial_fit(X, y), lambda m: m.leverage(X), model.merge):
        with pytest.raises(ValueError, match="summary"):
            method(load(small))
