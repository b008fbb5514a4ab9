import json
import shutil
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer, load
from daskelm._format import archive as _archive
from tests.helpers import classification, frozen

X, y = classification(300)
FORMATS = Path(__file__).parent / "formats"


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
    data = sp.random_array((40, 2000), density=0.05, format="csr", rng=0)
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
    _archive.write(tmp_path / "newer", "model", 99, {})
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


@pytest.mark.parametrize("name", ["gram", "qr", "rows", "adaptive"])
def test_model_format_1_still_opens(name):
    rows = pd.read_csv(FORMATS / "rows.csv")
    expected = json.loads((FORMATS / "expected.json").read_text())[name]
    model = load(FORMATS / f"1-{name}.elm")
    np.testing.assert_allclose(
        getattr(model, "decision_function", model.predict)(rows), expected, atol=1e-8
    )
    assert model.merge(model)._model.n_rows == 2 * model._model.n_rows


def test_store_format_1_still_opens(cli):
    cli("predict", FORMATS / "1-gram.elm", FORMATS / "1-rows.zarr", "-o", "out.csv")
    expected = json.loads((FORMATS / "expected.json").read_text())["gram"]
    np.testing.assert_allclose(pd.read_csv("out.csv").prediction, expected, atol=1e-8)


def test_checkpoint_format_1_still_resumes(tmp_path):
    from daskelm._rows.progress import observed_by

    folder, started = shutil.copytree(FORMATS / "1-checkpoint", tmp_path / "checkpoint"), []
    data = np.arange(120.0).reshape(40, 3) % 7, np.arange(40) % 3
    with dask.config.set({"daskelm.checkpoint": folder}), observed_by(lambda *a: started.append(a)):
        model = ELMClassifier(4, random_state=0).fit(*data)
    assert not started
    np.testing.assert_allclose(model.coef_, ELMClassifier(4, random_state=0).fit(*data).coef_)
