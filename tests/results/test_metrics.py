"""Streamed metrics, against scikit-learn."""

import json
from functools import reduce
from operator import add

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor

from daskelm import ELMClassifier, ELMRegressor
from daskelm._data.rows.rows import Rows
from daskelm._math.losses import make_loss
from daskelm._model.metrics import score
from daskelm._model.results.figures import ClassSums, ErrorSums, Histogram
from tests.helpers import classification, regression, sales, weights


def class_metrics(model, X, y, w):
    chances, predicted = model.predict_proba(X), model.predict(X)
    truth = y[:, None] == model.classes_
    if chances.shape[1] == 2:
        truth, chances = truth[:, 1], chances[:, 1]
    squares = ((chances - truth) ** 2).reshape(len(y), -1).sum(axis=1)
    return {
        "accuracy": metrics.accuracy_score(y, predicted, sample_weight=w),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, predicted, sample_weight=w),
        "log_loss": metrics.log_loss(y, chances, sample_weight=w),
        "brier": np.average(squares, weights=w),
        "auc": metrics.roc_auc_score(truth, chances, sample_weight=w),
        "average_precision": metrics.average_precision_score(truth, chances, sample_weight=w),
    }


def real_metrics(model, X, y, w):
    predicted = model.predict(X)
    return {
        "rmse": metrics.mean_squared_error(y, predicted, sample_weight=w) ** 0.5,
        "mae": metrics.mean_absolute_error(y, predicted, sample_weight=w),
        "r2": metrics.r2_score(y, predicted, sample_weight=w),
    }


@pytest.mark.parametrize(
    ("kind", "constant", "expected", "data"),
    [
        (ELMClassifier, DummyClassifier, class_metrics, classification(classes=2)),
        (ELMClassifier, DummyClassifier, class_metrics, classification(classes=4)),
        (ELMRegressor, DummyRegressor, real_metrics, regression()),
        (ELMRegressor, DummyRegressor, real_metrics, regression(outputs=3)),
    ],
    ids=["two classes", "four classes", "one output", "three outputs"],
)
def test_the_model_and_the_constant(kind, constant, expected, data, small_blocks):
    (X, y), w = data, weights(400)
    model = kind(20, random_state=0).fit(X[:200], y[:200])
    found, _ = score(model._model, Rows.of(X, y, w))
    assert model.score(X, y, w) == pytest.approx(found.get("r2", found.get("accuracy")))
    assert found.keys() == model.validation_.keys()
    baseline = found.pop("baseline")
    assert found == pytest.approx({"rows": 400} | expected(model, X, y, w))
    assert baseline == pytest.approx(expected(constant().fit(X, y, w), X, y, w), abs=1e-9)


def test_many_rows_take_flat_memory_and_lose_few_digits():
    rng, w = np.random.default_rng(0), np.ones(200_000)
    logits = rng.normal(-4, 1, (200_000, 1))
    truth, y = (rng.random(200_000) < expit(logits[:, 0])) * 1, 1e6 + rng.exponential(size=200_000)
    y[0], runs = 1e9, np.split(np.arange(200_000), 8)
    sums = reduce(add, (ClassSums.of(logits[run], truth[run], w[run]) for run in runs))
    assert len(sums.rankings.items[0].values) <= 2**14
    found = sums.figures(make_loss("log_loss"))
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(truth, logits), abs=1e-5)
    precision = metrics.average_precision_score(truth, logits)
    assert found["average_precision"] == pytest.approx(precision, abs=1e-4)
    loss = make_loss("squared_error")
    sums = reduce(add, (ErrorSums.of(loss, logits[run], y[run, None], w[run]) for run in runs))
    assert sums.figures(loss)["baseline"]["mae"] == pytest.approx(np.abs(y - y.mean()).mean())


def test_a_histogram_is_the_same_for_any_chunks():
    values, sums = np.random.default_rng(0).standard_cauchy(5000), np.ones((1, 5000))
    whole = Histogram.of(100, values, sums)
    parts = reduce(add, (Histogram.of(100, v, sums[:, :50]) for v in values.reshape(100, 50)))
    assert 40 < len(whole.values) <= 100
    np.testing.assert_array_equal(parts.values, whole.values)
    np.testing.assert_array_equal(parts.sums, whole.sums)


def test_one_class_has_no_auc_and_an_unknown_one_is_a_miss(cli):
    table = sales().assign(target=lambda t: np.where(t.pop("price") > 150, "dear", "cheap"))
    table.to_parquet("all.parquet")
    summary = cli("train", "all.parquet", "--neurons", 20, "-o", "m.elm").stdout
    assert "AUC 0.9" in summary and "class codes" not in summary
    table.assign(target="free").to_parquet("odd.parquet")
    found = json.loads(cli("evaluate", "m.elm", "odd.parquet", "--json").stdout)
    assert (found["auc"], found["accuracy"], found["balanced_accuracy"]) == (None, 0, 0)
    assert "undefined" in cli("evaluate", "m.elm", "odd.parquet").stdout
    cli("report", "m.elm", "--data", "odd.parquet", "-o", "page.html")


@pytest.mark.parametrize("command", [("evaluate",), ("predict", "-o", "out.csv")], ids=str)
def test_drift_gets_a_line_per_column_within_the_one_pass(command, cli, small_blocks):
    table = sales()
    table.to_parquet("old.parquet")
    cli("train", "old.parquet", "--target", "price", "--neurons", 5, "-o", "m.elm")
    assert "Column" not in cli(*command, "m.elm", "old.parquet").stderr
    later = table.sold + pd.Timedelta(days=1000)
    table.assign(sold=later, town="Chur", rooms=table.rooms.mask(table.index < 30)).to_parquet(
        "new.parquet"
    )
    said = cli(*command, "m.elm", "new.parquet").stderr
    assert said.count("Column") == 3 and "Pass 2" not in said
    assert "'sold': of the rows, 100% lie outside" in said and "10% have a gap" in said
