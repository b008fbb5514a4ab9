"""What a release stored opens in this version, and behaves as it did."""

import json
import shutil

import dask
import numpy as np
import pandas as pd
import pytest

from daskelm import ELMClassifier, load
from tests.files.formats.examples import FOLDER, behaviour, examples

EXPECTED = json.loads((FOLDER / "1-expected.json").read_text())


def assert_behaves(name, stages):
    _, inputs, targets = examples()[name]
    found = behaviour(load(FOLDER / f"1-{name}.elm"), inputs, targets)
    tolerance = 1e-3 if name == "rbf" else 1e-6  # float32
    for stage in stages & EXPECTED[name].keys():
        for method, values in EXPECTED[name][stage].items():
            np.testing.assert_allclose(found[stage][method], values, atol=tolerance, err_msg=stage)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_format_1_model_predicts_merges_and_updates_as_it_did(name):
    assert_behaves(name, {"as saved", "refitted", "merged", "updated"})


@pytest.mark.parametrize("name", ["gram", "qr", "rows", "adaptive"])
def test_model_format_1_still_opens(name):
    rows = pd.read_csv(FOLDER / "rows.csv")
    expected = json.loads((FOLDER / "expected.json").read_text())[name]
    model = load(FOLDER / f"1-{name}.elm")
    np.testing.assert_allclose(
        getattr(model, "decision_function", model.predict)(rows), expected, atol=1e-8
    )
    assert model.merge(model)._model.n_rows == 2 * model._model.n_rows


def test_store_format_1_still_opens(cli):
    cli("predict", FOLDER / "1-gram.elm", FOLDER / "1-rows.zarr", "-o", "out.csv")
    expected = json.loads((FOLDER / "expected.json").read_text())["gram"]
    np.testing.assert_allclose(pd.read_csv("out.csv").prediction, expected, atol=1e-8)


def test_a_format_1_checkpoint_gives_the_right_model_and_says_what_it_redoes(tmp_path, recwarn):
    folder = shutil.copytree(FOLDER / "1-checkpoint", tmp_path / "checkpoint")
    data = np.arange(120.0).reshape(40, 3) % 7, np.arange(40) % 3
    expected = ELMClassifier(4, random_state=0).fit(*data).coef_
    with dask.config.set({"daskelm.checkpoint": folder}):
        with pytest.raises(ValueError, match=r"other data or settings \(hidden n_neurons\)"):
            ELMClassifier(5, random_state=0).fit(*data)
        for _ in range(2):
            np.testing.assert_allclose(ELMClassifier(4, random_state=0).fit(*data).coef_, expected)
    assert ["passes are redone" in str(warning.message) for warning in recwarn] == [True]


@pytest.mark.parametrize("name", ["frame", "labels"])
def test_no_stored_meaning_depends_on_the_hash_of_pandas(name, monkeypatch):
    original = pd.util.hash_array
    monkeypatch.setattr(pd.util, "hash_array", lambda *a, **k: original(*a, **k) * np.uint64(3))
    assert_behaves(name, {"as saved", "refitted", "merged", "updated"})
