"""Permutation importance, partial dependence, and the report that shows them."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.inspection import partial_dependence, permutation_importance

from daskelm import DriftWarning, ELMClassifier, ELMRegressor
from daskelm._data.rows.block import Block
from daskelm._fit.explain import explain
from daskelm._io.report.drawing import bulk
from daskelm._model.metrics import compute_metrics
from tests.helpers import regression, sales


def test_a_random_column_of_many_levels_ranks_last(cli):
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, 4000))
    table = pd.DataFrame({"id": rng.integers(100, size=4000), "x": x, "z": z})
    table.assign(target=x + 0.5 * z + noise).to_parquet("t.parquet")
    summary = cli(
        "train", "t.parquet", "--categorical", "id", "--neurons", 200, "-o", "m.elm"
    ).stdout
    assert re.search(r"Importance +x \d\d%, z \d\d%, id [01]%", summary)
    shares = json.loads(cli("info", "m.elm", "--json").stdout)["importance"]
    assert shares == pytest.approx({"x": 0.8, "z": 0.2, "id": 0}, abs=0.05)


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
def test_on_new_rows_importance_and_effects_match_scikit_learn(container):
    X, y = regression(6000, 4)
    model = ELMRegressor(80, random_state=0).fit(X[:2000], y[:2000])
    X, y = X[2000:], y[2000:]
    explanation = explain(model._model, Block(container(X), y[:, None]), model.predict(X)[:, None])
    rises = permutation_importance(model, X, y, n_repeats=3, random_state=0).importances_mean
    assert explanation.importance == pytest.approx(dict(enumerate(rises / rises.sum())), abs=0.03)
    effect = next(effect for effect in explanation.effects if effect.column == 0)
    expected = partial_dependence(model, X[:200], [0], grid_resolution=50, percentiles=(0, 1))
    means = np.interp(effect.values, expected["grid_values"][0], expected["average"][0])
    np.testing.assert_allclose(effect.means, means, atol=0.02)


def test_one_outlier_does_not_squash_a_chart():
    for values in (np.linspace(0, 1, 20), np.linspace(0, 1, 3000)):
        assert bulk(np.r_[values, 1e6]) == pytest.approx((0, 1), abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "always", "with_data"),
    [
        ("price", {"Means by prediction"}, {"Predicted against actual", "Interval coverage"}),
        ("garden", {"ROC curve", "Precision and recall", "Reliability"}, {"Confusion matrix"}),
    ],
)
def test_the_report_has_its_charts_with_or_without_data(target, always, with_data, cli):
    def chart_titles(*flags):
        cli("report", "m.elm", "-o", "page.html", *flags)
        page = Path("page.html").read_text()
        assert page.index("Constant") < page.index("<img")
        return set(re.findall('<img alt="(.*?)"', page))

    sales().to_parquet("t.parquet")
    cli("train", "t.parquet", "--target", target, "--neurons", 9, "-o", "m.elm")
    always = always | {"Residuals over time", "Permutation importance", "Effect of area"}
    assert chart_titles() >= always
    assert chart_titles("--data", "t.parquet") >= always | with_data


@pytest.mark.parametrize("hidden", [20, None])
def test_a_model_of_noise_has_no_importance(hidden):
    X, _ = regression(1000)
    model = ELMRegressor(hidden, random_state=0).fit(X, np.random.default_rng(1).normal(size=1000))
    assert "not clearly better than a constant" in model.summary()
    assert not model.feature_importances_.any()


def test_levels_that_tiles_have_memorised_are_not_important():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=3000), "id": rng.integers(900, size=3000).astype(str)})
    model = ELMRegressor(10, tilings=64, random_state=0)
    model.fit(X.astype({"id": "category"}), X.x + rng.normal(size=3000))
    assert model.feature_importances_[1] < 0.05


def test_many_classes_are_explained_by_the_common_ones_and_by_curves_that_match_the_table():
    X, y = regression(3000)
    labels = np.searchsorted(np.quantile(y, [0.02, 0.4, 0.6, 0.85, 0.99]), y)
    model = ELMClassifier(50, random_state=0).fit(X, labels)._model
    rows, scores = Block(X, model.classes.codes(labels)), model.predictor(X)
    explanation, metrics = explain(model, rows, scores), compute_metrics(model, rows, scores)
    assert explanation.classes == (1, 3, 2, 4) and explanation.effects[0].means.shape[1] == 4
    for curve, metric in ("mean roc", "auc"), ("mean precision", "average_precision"):
        x, heights = explanation.curves[curve]
        assert np.trapezoid(heights, x) == pytest.approx(metrics[metric], abs=0.03)


def test_a_prediction_warns_of_a_column_once(small_blocks):
    X, y = regression(2000)
    model = ELMRegressor(5).fit(X, y)
    with pytest.warns(DriftWarning) as caught:
        model.predict(X + 9 * np.eye(5)[0])
    assert len(caught) == 1


@pytest.mark.parametrize("loss", ["log_loss", "squared_error"])
def test_class_weights_leave_the_importances(loss):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 4))
    y = rng.logistic(size=len(X)) < 1.5 * X[:, 0] - 4
    model = ELMClassifier(20, loss=loss, class_weight="balanced", random_state=0).fit(X, y)
    assert model.feature_importances_[0] > 0.8


def test_importance_finds_the_causes_of_rare_events():
    rng = np.random.default_rng(3)
    X = rng.normal(size=(30_000, 30))
    y = rng.random(30_000) < 1 / (1 + np.exp(5.5 - X[:, 0] - X[:, 1]))
    importances = ELMClassifier(random_state=3).fit(X, y).feature_importances_
    assert importances[:2].min() > 0.15 and importances[:2].sum() > 0.7


def test_importance_does_not_follow_the_units_of_targets():
    X = np.random.default_rng(0).normal(size=(2000, 3))
    model = ELMRegressor(random_state=0).fit(X, X[:, :2] * [1000, 1] + X[:, 2:] / 100)
    assert model.feature_importances_[:2] == pytest.approx([0.5, 0.5], abs=0.15)
