"""No row validates a model that was trained on its copy, whatever order the rows come in."""

import itertools

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from daskelm import ELMClassifier, ELMRegressor
from daskelm._data.columns.columns import Columns
from daskelm._data.rows.rows import Rows
from daskelm._data.scan.scan import ScanRequest, scan
from daskelm._data.split.duplicates import Repeats
from tests.helpers import classification, frozen, regression


def repeats(X, y):
    rows = Rows.of(X, y[:, None] * 1.0)
    columns = Columns.of(rows, True)
    return Repeats.of(scan(rows, ScanRequest(columns, 0, True, False, 1000)), columns)


def test_copies_are_told_from_coincidences():
    rng = np.random.default_rng(0)
    reals, levels = rng.normal(size=(600, 3)), rng.integers(5, size=(1800, 3))
    thrice, coin = np.tile(np.arange(600), 3), rng.random(1800) < 0.5
    assert repeats(reals[thrice], coin[thrice]).many_copies
    assert repeats(levels[thrice], reals[thrice, 0]).many_copies
    assert repeats(reals[thrice], coin).coincide  # equal inputs, with targets of their own
    assert repeats(levels, levels.sum(axis=1)).coincide  # a look-up table
    assert repeats(reals[thrice] * coin[:, None], coin).coincide  # half of the rows are one
    assert repeats(reals, coin[:600]) == Repeats()


@pytest.mark.parametrize(
    "options", [{}, {"alpha": 1e-6}, {"tilings": 16}, {"l1_ratio": 0.5, "alpha": [1e-3, 0.1]}]
)
def test_copies_do_not_lower_the_validation_error(options):
    (X, y), rows = regression(3000), np.tile(np.arange(250), 6)
    model = ELMRegressor(150, random_state=0, **options).fit(X[rows], y[rows])
    error = np.sqrt(np.mean((model.predict(X[250:]) - y[250:]) ** 2))
    assert model.validation_["rmse"] > 0.7 * error


def test_copies_do_not_raise_the_validation_accuracy_of_a_frozen_layer():
    X, y = regression(200)[0], np.random.default_rng(1).random(200) < 0.5
    model = ELMClassifier(frozen(X, 150), tilings=16, random_state=0)
    assert model.fit(np.tile(X, (5, 1)), np.tile(y, 5)).validation_["accuracy"] < 0.75


@pytest.mark.parametrize("options", [{"tilings": 4}, {"loss": "log_loss"}])
def test_rows_may_come_in_a_new_order_at_each_pass(options):
    (X, y), reads = classification(400, classes=2), itertools.count()
    fixed = dd.from_pandas(pd.DataFrame(X).add_prefix("x").assign(y=y), 1)
    moving = fixed.map_partitions(
        lambda part: part.sample(frac=1, random_state=next(reads)), meta=fixed._meta
    )
    first, second = (
        ELMClassifier(10, random_state=0, **options)
        .fit(frame.drop(columns="y"), frame.y)
        .loss_path_
        for frame in (fixed, moving)
    )
    np.testing.assert_allclose(first, second, rtol=1e-4)


@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
def test_few_distinct_rows_count_as_often_as_they_occur(loss):
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(3000, 1))
    y = rng.random(3000) < 0.01 + 0.98 * X[:, 0]
    model = ELMClassifier(5, loss=loss, random_state=0).fit(X, y)
    np.testing.assert_allclose(model.predict_proba([[0], [1]])[:, 1], [0.01, 0.99], atol=0.015)
    assert model.validation_["rows"] == 3000


def test_heavy_rows_are_left_out_with_their_weight():
    X, y = regression(4000)
    weights = np.random.default_rng(0).lognormal(0, 3, 4000)
    model = ELMRegressor(20, random_state=0).fit(X, y, weights)
    exact = np.average((model.loo_predict(X, y, weights) - y) ** 2, weights=weights)
    assert model.validation_["rmse"] ** 2 == pytest.approx(exact, rel=0.01)


def test_a_row_without_a_group_is_refused():
    with pytest.raises(ValueError, match="group is missing in row 3"):
        ELMRegressor(5).fit(*regression(8), groups=["NA", "a", "a", None, "b", "b", "c", "c"])


def test_given_rows_have_targets_that_the_loss_takes():
    X, y = regression(60)
    with pytest.raises(ValueError, match=r"validate on.*needs targets"):
        ELMRegressor(5, loss="poisson").fit(X, y**2, eval_set=(X, y))


@pytest.mark.parametrize("options", [{}, {"tilings": 4}, {"loss": "log_loss"}])
def test_a_class_that_only_the_given_rows_have_is_a_miss(options):
    X, y = classification(400, classes=2)
    y[-20:] = 7
    model = ELMClassifier(10, random_state=0, **options)
    model.fit(X[:300], y[:300], eval_set=(X[300:], y[300:]))
    assert model.validation_["accuracy"] == pytest.approx(model.score(X[300:], y[300:]), abs=0.041)
    assert model.validation_["rows"] == 100
