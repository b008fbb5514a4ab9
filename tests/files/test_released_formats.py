"""The files that earlier releases stored open in this version, and behave as they did."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from daskelm import DependenceWarning, load
from daskelm._data.scan.sample import hash_words
from tests.files.formats.examples import (
    FOLDER,
    X,
    behaviour,
    examples,
    fit_checkpointed,
    fit_checkpointed_tiles,
    recorded,
)

RELEASED = 1, 2, 3, 4


@pytest.mark.slow
@pytest.mark.parametrize(("version", "name"), [(n, name) for n in RELEASED for name in examples(n)])
def test_a_model_predicts_merges_and_updates_as_it_did(version, name):
    _, inputs, targets = examples(version)[name]
    actual = behaviour(load(FOLDER / f"{version}-{name}.elm"), inputs, targets, version)
    tolerance = 1e-3 if name == "rbf" else 1e-6  # That example is in float32.
    for stage, outputs in recorded(version, name).items():
        for method, values in outputs.items():
            np.testing.assert_allclose(actual[stage][method], values, atol=tolerance, err_msg=stage)


def test_a_format_2_model_gains_no_hard_bounds_or_rounding(tmp_path):
    for name in "boxes", "tweedie":
        load(FOLDER / f"2-{name}.elm").save(tmp_path / name)
    # All targets of the first lay between 0 and 1, which today would make zero a hard bound.
    support = load(tmp_path / "boxes")._model.support
    assert support.score_limits.tolist() == [[-0.25], [1.25]]
    assert np.isinf((support + support.of_new_rows(X, np.full((1, 1), 0.5))).hard_bounds).all()
    residuals = load(tmp_path / "tweedie")._model.residuals
    assert not (residuals.is_whole.any() or residuals.keeps_zeros.any())


@pytest.mark.filterwarnings("error::daskelm.DriftWarning")
@pytest.mark.parametrize("name", ["gram", "qr", "rows", "adaptive"])
def test_model_format_1_still_opens(name):
    rows = pd.read_csv(FOLDER / "rows.csv")
    expected = json.loads((FOLDER / "expected.json").read_text())[name]
    model = load(FOLDER / f"1-{name}.elm")
    np.testing.assert_allclose(
        getattr(model, "decision_function", model.predict)(rows), expected, atol=1e-8
    )
    assert model.merge(model)._model.n_rows == 2 * model._model.n_rows


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiles", "factors", "levels", "monotone", "updated"])
def test_a_format_3_model_with_tiles_can_be_updated(name):
    inputs = examples(3)[name][1]
    model = load(FOLDER / f"3-{name}.elm")
    if name == "levels":
        inputs = inputs.assign(when=inputs.when + pd.Timedelta(days=100))
    before = model.predict(inputs)
    assert (model.partial_fit(inputs, before + 1).predict(inputs) - before).mean() > 0.05


@pytest.mark.parametrize("version", RELEASED[:2])
def test_a_model_would_refit_as_the_plain_elm_that_it_is(version):
    given = clone(load(FOLDER / f"{version}-labels.elm"))._given_settings()
    assert (given.unset, given.tilings) == ((), 0)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_store_still_opens(version, cli):
    cli("predict", FOLDER / "1-gram.elm", FOLDER / f"{version}-rows.zarr", "-o", "out.csv")
    expected = json.loads((FOLDER / "expected.json").read_text())["gram"]
    np.testing.assert_allclose(pd.read_csv("out.csv").prediction, expected, atol=1e-8)


def test_a_format_1_checkpoint_gives_the_right_model_and_says_what_it_redoes(tmp_path, recwarn):
    folder = shutil.copytree(FOLDER / "1-checkpoint", tmp_path / "checkpoint")
    with pytest.raises(ValueError, match=r"other data or settings \(hidden n_neurons\)"):
        fit_checkpointed(folder, n_neurons=5)
    for _ in range(2):
        np.testing.assert_allclose(fit_checkpointed(folder).coef_, fit_checkpointed(None).coef_)
    messages = [
        str(warning.message) for warning in recwarn if warning.category is not DependenceWarning
    ]
    assert ["passes are redone" in message for message in messages] == [True]


@pytest.mark.parametrize("version", RELEASED[1:])
def test_a_later_checkpoint_is_resumed(tmp_path, version):
    folder = shutil.copytree(FOLDER / f"{version}-checkpoint", tmp_path / "checkpoint")
    # Another CPU may round its way to another leave-one-out pass, but not to another summary.
    summary = folder / "pass-00002-summarise.npz"
    written = summary.stat().st_mtime_ns
    resumed = fit_checkpointed(folder).coef_
    np.testing.assert_allclose(resumed, fit_checkpointed(None).coef_, atol=1e-8)
    assert summary.stat().st_mtime_ns == written


@pytest.mark.parametrize("version", RELEASED[1:])
def test_a_checkpoint_with_tiles_gives_the_right_model(tmp_path, version):
    folder = shutil.copytree(FOLDER / f"{version}-tile-checkpoint", tmp_path / "checkpoint")
    resumed = fit_checkpointed_tiles(folder).predict(X[:13])
    np.testing.assert_allclose(resumed, fit_checkpointed_tiles(None).predict(X[:13]), atol=1e-8)


def test_words_have_the_hashes_by_which_released_models_know_their_rows():
    assert hash_words(["bern", "zürich"]).tolist() == [875840683934125730, 18342499151149537057]


def test_an_update_adds_a_series_to_a_format_3_forecast_of_classes(tmp_path):
    _, inputs, labels = examples(3)["class-levels"]
    week = inputs[-21:].replace({"shop": {"c": "d"}})
    model = load(FOLDER / "3-class-levels.elm")
    model.partial_fit(week.assign(when=week.when + pd.Timedelta(days=7)), labels[-21:])
    model.save(tmp_path / "model.elm")
    assert list(load(tmp_path / "model.elm").forecast(1).shop) == list("abcd")


@pytest.mark.parametrize("name", ["levels", "count-levels", "log-levels"])
def test_an_update_carries_a_format_3_forecast_over(name, tmp_path):
    model = load(FOLDER / f"3-{name}.elm")
    expected = model.forecast(21)
    time = expected.columns[-2]
    is_new = expected[time] <= expected[time].unique()[13]
    rows, risen = (
        expected.drop(columns="prediction"),
        expected.prediction + expected.prediction.std(),
    )
    model.partial_fit(rows[is_new], risen[is_new]).save(tmp_path / "model.elm")
    forecast = load(tmp_path / "model.elm").forecast(7, interval=0.8)
    np.testing.assert_array_equal(forecast[time], rows[time][~is_new])
    assert (
        np.abs(forecast.prediction - risen[~is_new].to_numpy()).mean()
        < 0.4 * expected.prediction.std()
    )
