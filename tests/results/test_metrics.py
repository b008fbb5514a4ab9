"""Metrics that are added up over blocks of rows, compared with those of scikit-learn."""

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
from daskelm._model.results.metric_sums import ClassSums, ErrorSums, Histogram
from tests.helpers import classification, regression, sales, weights


def class_metrics(model, X, y, w):
    """Return scikit-learn's metrics of a classifier, under our names."""
    probabilities = model.predict_proba(X)
    predicted = model.predict(X)
    truth = y[:, None] == model.classes_
    if probabilities.shape[1] == 2:
        truth, probabilities = truth[:, 1], probabilities[:, 1]
    squares = ((probabilities - truth) ** 2).reshape(len(y), -1).sum(axis=1)
    return {
        "accuracy": metrics.accuracy_score(y, predicted, sample_weight=w),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, predicted, sample_weight=w),
        "log_loss": metrics.log_loss(y, probabilities, sample_weight=w),
        "brier": np.average(squares, weights=w),
        "auc": metrics.roc_auc_score(truth, probabilities, sample_weight=w),
        "average_precision": metrics.average_precision_score(truth, probabilities, sample_weight=w),
    }


def regression_metrics(model, X, y, w):
    """Return scikit-learn's metrics of a regressor, under our names."""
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
        (ELMRegressor, DummyRegressor, regression_metrics, regression()),
        (ELMRegressor, DummyRegressor, regression_metrics, regression(outputs=3)),
    ],
    ids=["two classes", "four classes", "one output", "three outputs"],
)
def test_the_metrics_of_model_and_baseline(kind, constant, expected, data, small_blocks):
    X, y = data
    w = weights(400)
    model = kind(20, random_state=0).fit(X[:200], y[:200])
    reported, _ = score(model._model, Rows.of(X, y, w))
    assert model.score(X, y, w) == pytest.approx(reported.get("r2", reported.get("accuracy")))
    assert reported.keys() == model.validation_.keys()
    baseline = reported.pop("baseline")
    assert reported == pytest.approx({"rows": 400} | expected(model, X, y, w))
    assert baseline == pytest.approx(expected(constant().fit(X, y, w), X, y, w), abs=1e-9)


def test_many_rows_take_flat_memory_and_lose_few_digits():
    rng = np.random.default_rng(0)
    w = np.ones(200_000)
    logits = rng.normal(-4, 1, (200_000, 1))
    truth = (rng.random(200_000) < expit(logits[:, 0])).astype(int)
    y = 1e6 + rng.exponential(size=200_000)
    y[0] = 1e9
    blocks = np.split(np.arange(200_000), 8)
    sums = reduce(add, (ClassSums.of(logits[rows], truth[rows], w[rows]) for rows in blocks))
    assert len(sums.histograms.items[0].values) <= 2**14
    reported = sums.metrics(make_loss("log_loss"))
    assert reported["auc"] == pytest.approx(metrics.roc_auc_score(truth, logits), abs=1e-5)
    precision = metrics.average_precision_score(truth, logits)
    assert reported["average_precision"] == pytest.approx(precision, abs=1e-4)
    loss = make_loss("squared_error")
    sums = reduce(
        add, (ErrorSums.of(loss, logits[rows], y[rows, None], w[rows]) for rows in blocks)
    )
    assert sums.metrics(loss)["baseline"]["mae"] == pytest.approx(np.abs(y - y.mean()).mean())


def test_a_histogram_is_the_same_for_any_chunks():
    values = np.random.default_rng(0).standard_cauchy(5000)
    sums = np.ones((1, 5000))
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
    reported = json.loads(cli("evaluate", "m.elm", "odd.parquet", "--json").stdout)
    assert (reported["auc"], reported["accuracy"], reported["balanced_accuracy"]) == (None, 0, 0)
    assert "undefined" in cli("evaluate", "m.elm", "odd.parquet").stdout
    cli("report", "m.elm", "--data", "odd.parquet", "-o", "page.html")


@pytest.mark.parametrize("command", [("evaluate",), ("predict", "-o", "out.csv")], ids=str)
def test_drift_gets_a_line_per_column_within_the_one_pass(command, cli, small_blocks):
    table = sales()
    table.to_parquet("old.parquet")
    cli("train", "old.parquet", "--target", "price", "--neurons", 5, "-o", "m.elm")
    assert "Column" not in cli(*command, "m.elm", "old.parquet").stderr
    later = table.sold + pd.Timedelta(days=1000)
    drifted = table.assign(sold=later, town="Chur", rooms=table.rooms.mask(table.index < 30))
    drifted.to_parquet("new.parquet")
    stderr = cli(*command, "m.elm", "new.parquet").stderr
    assert stderr.count("Column") == 3 and "Pass 2" not in stderr
    assert "'sold': of the rows, 100% lie outside" in stderr and "10% have a gap" in stderr
