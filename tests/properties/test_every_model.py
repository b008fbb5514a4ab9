"""What holds for every kind of fitted model, checked through the public interface alone.

Each model is fitted once in a process and shared, so no test may change one. A new kind of model
needs an entry in `MODELS`, and then has to pass every test here.
"""

import copy
import pickle
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from daskelm import load
from tests.helpers import assert_onnx_agrees
from tests.properties.problems import (
    Problem,
    assert_contributions_add_up,
    predicted_means,
    relative_error,
)

pytestmark = pytest.mark.filterwarnings("ignore::daskelm.DriftWarning")


class Recipe(NamedTuple):
    """How a model is made, and words of its summary which show that it is of the intended kind."""

    problem: Problem
    parameters: dict
    in_summary: str
    is_updated: bool = False


MODELS = {
    "plain ridge": Recipe(Problem(), {"hidden": 60}, "60 neurons"),
    "elastic net": Recipe(Problem(), {"hidden": 60, "l1_ratio": 0.5}, "l1_ratio 0.5"),
    "tiles": Recipe(Problem(), {}, "Tile neurons"),
    "factors": Recipe(Problem("factors"), {}, "Factor neurons"),
    "two classes": Recipe(Problem("two classes"), {}, "log loss"),
    "three classes": Recipe(Problem("three classes"), {}, "log loss"),
    "Poisson with an offset": Recipe(Problem("Poisson", "offset"), {}, "added to the score"),
    "several targets": Recipe(Problem("several targets"), {}, "Tile neurons"),
    "forecast": Recipe(Problem("time"), {"series": "shop"}, "4 series by shop"),
    "updated tiles": Recipe(Problem(), {}, "Last update", is_updated=True),
}


@cache
def fitted(name):
    recipe = MODELS[name]
    model = recipe.problem.fit(**recipe.parameters)
    if recipe.is_updated:
        update = recipe.problem.update_rows()
        shops = update.X["shop"].cat.rename_categories({"west": "new"})
        model.partial_fit(update.X.assign(shop=shops), update.y)
    return model


@pytest.fixture(params=MODELS)
def name(request):
    return request.param


@pytest.fixture
def model(name):
    return fitted(name)


@pytest.fixture
def problem(name):
    return MODELS[name].problem


@pytest.fixture
def rows(problem):
    """Training rows, later rows, and rows with gaps, new levels and numbers far out of range."""
    later = problem.test_rows().X[:20]
    odd = [
        later[:5].assign(rising=40.0, stepped=-9.0),
        later[:5].assign(shop="new"),
        later[:5].assign(shop=None, rising=np.nan),
    ]
    if "factors" in problem:
        odd.append(later[:5].assign(user="new", item=1000))
    return pd.concat([problem.training_rows().X[::50], later, *odd], ignore_index=True)


def test_it_predicts_new_rows(model, problem):
    assert relative_error(model, problem.test_rows()) < 0.45


@pytest.mark.parametrize("with_summary", [True, False], ids=["whole", "for prediction"])
def test_a_loaded_model_predicts_the_same(model, rows, with_summary, tmp_path):
    model.save(tmp_path / "model.elm", summary=with_summary)
    loaded = load(tmp_path / "model.elm")
    assert type(loaded) is type(model)
    assert loaded.validation_ == model.validation_
    np.testing.assert_array_equal(loaded.predict(rows), model.predict(rows), strict=True)
    np.testing.assert_array_equal(predicted_means(loaded, rows), predicted_means(model, rows))


def test_an_unpickled_model_predicts_the_same(model, rows):
    unpickled = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(predicted_means(unpickled, rows), predicted_means(model, rows))


def test_onnx_equals_predict(model, rows):
    assert_onnx_agrees(model, rows)


def test_contributions_add_up(model, rows):
    assert_contributions_add_up(model, rows)


def test_a_record_equals_a_frame(model, rows):
    records, expected = rows.to_dict("records"), predicted_means(model, rows)
    singly = [predicted_means(model, record)[0] for record in records]
    np.testing.assert_allclose(singly, expected, rtol=0, atol=1e-9)
    np.testing.assert_allclose(predicted_means(model, records), expected, rtol=0, atol=1e-9)


def test_an_update_learns_that_targets_have_risen(name, model, problem):
    update, test = problem.update_rows(shift=1.0), problem.test_rows(shift=1.0)
    updated = copy.copy(model).partial_fit(update.X, update.y, **update.arguments)
    # The update is a sixth to a third of all rows, so a refit would leave 0.7 to 0.45 of the error.
    assert relative_error(updated, test) < 0.85 * relative_error(model, test)


def test_an_update_leaves_the_original_unchanged(model, problem, rows, tmp_path):
    update, before, after = problem.update_rows(), tmp_path / "before.elm", tmp_path / "after.elm"
    model.save(before)
    saved = before.read_bytes()
    updated, updated_from_file = (
        original.partial_fit(update.X, update.y, **update.arguments)
        for original in (copy.copy(model), load(before))
    )
    assert updated.n_samples_seen_ == model.n_samples_seen_ + len(update.y)
    np.testing.assert_allclose(
        predicted_means(updated_from_file, rows), predicted_means(updated, rows), rtol=0, atol=1e-8
    )
    # A shallow copy shares its arrays, so an update that wrote into them would show here.
    model.save(after)
    assert after.read_bytes() == before.read_bytes() == saved


def test_the_summary_describes_the_model_also_once_loaded(name, model, tmp_path):
    summary = model.summary()
    assert MODELS[name].in_summary in summary
    assert f"{model.n_samples_seen_:,} rows" in summary
    model.save(tmp_path / "model.elm")
    assert load(tmp_path / "model.elm").summary() == summary
