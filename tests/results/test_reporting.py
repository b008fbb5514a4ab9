"""The summary and the report from Python, and comparisons with an incumbent (existing) model."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn import metrics

from daskelm import ELMClassifier, ELMRegressor, load
from daskelm._io.report.findings import compare
from daskelm._io.report.prediction_charts import sample_charts
from tests.helpers import regression

X, y = regression()
TABLE = pd.DataFrame(X, columns=["<b>", "b", "c", "d", "e"])


@pytest.fixture(autouse=True)
def skip_rendering(monkeypatch):
    """Laying charts out takes most of a report's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, file, **__: file.write(b"x"))


def test_the_summary_is_what_info_prints_and_a_notebook_shows(cli):
    model = ELMRegressor(5)
    assert "Hidden layer" not in model._repr_mimebundle_()["text/html"]
    model.fit(TABLE, y).save("m.elm")
    assert repr(model.summary()) + "\n" == cli("info", "m.elm").stdout
    table = model.summary()._repr_html_()
    assert "&lt;b&gt;" in table and "<b>" not in table
    assert model._repr_mimebundle_()["text/html"].endswith(table)
    with sklearn.config_context(display="text"):
        assert list(model._repr_mimebundle_()) == ["text/plain"]


def test_the_summary_puts_the_solver_and_the_validation_in_words():
    assert "ridge's dual form" in ELMRegressor(50).fit(X[:30], y[:30]).summary()
    model = ELMRegressor(5).fit(X[:300], y[:300], eval_set=(X[300:], y[300:]))
    assert "on rows held out from training, with a sample of 100 rows" in model.summary()


def test_a_report_from_python(tmp_path):
    labels = np.where(y > 0, "up", "down")
    model = ELMClassifier(5, random_state=0).fit(TABLE, labels)
    path = tmp_path / "page.html"
    model.report(path)
    assert "Permutation importance" in path.read_text() and "Confusion" not in path.read_text()
    model.report(path, TABLE.assign(old=0.3), labels, against="old")
    page = path.read_text()
    assert "Confusion" in page and "<th>Incumbent</th>" in page and "Lift over" in page


def test_an_incumbent_is_scored_on_the_models_own_scale(cli):
    years = 1 + np.arange(400) % 3
    old = years * np.exp(X[:, 0] / 2)
    counts = np.random.default_rng(0).poisson(years * np.exp(X[:, 0]))
    TABLE.assign(years=years, old=old, target=counts).to_csv("t.csv", index=False)
    flags = "--loss", "poisson", "--exposure-column", "years", "--drop", "old", "--neurons", 3
    cli("train", "t.csv", *flags, "-o", "m.elm")
    scores = json.loads(cli("evaluate", "m.elm", "t.csv", "--against", "old", "--json").stdout)
    expected = metrics.mean_poisson_deviance(counts / years, old / years, sample_weight=years)
    assert scores["against"]["deviance"] == pytest.approx(expected)
    assert (
        f"incumbent {expected:.4g}" in cli("evaluate", "m.elm", "t.csv", "--against", "old").stdout
    )
    cli("evaluate", "m.elm", "t.csv", "--against", "b", fails="not negative")
    cli("report", "m.elm", "-o", "page.html", "--against", "old", fails="--against needs --data")
    cli("report", "m.elm", "-o", "page.html", "--against", "old", "--data", "t.csv")
    assert "Lift over the incumbent" in Path("page.html").read_text()
    model = load("m.elm")
    table = TABLE.assign(years=years)
    rows = model._rows_as_in_training(table, counts, sample_weight=None, offset=None, incumbent=old)
    lift, *_ = sample_charts(model._model, compare(model._model, rows, "", ()).sample)
    actual, predicted, incumbent = (line.get_ydata() for line in lift.axes.lines)
    assert predicted[0] < incumbent[0]
    assert np.abs(predicted - actual).sum() < np.abs(incumbent - actual).sum() / 2


def test_an_incumbent_of_classes_is_a_probability(cli):
    probabilities = (0.5 + X[:, 0] / 3).clip(0, 1)
    TABLE.assign(old=probabilities, target=y > 0).to_parquet("t.parquet")
    ELMClassifier(5).fit(TABLE, y > 0).save("m.elm")
    scores = json.loads(cli("evaluate", "m.elm", "t.parquet", "--against", "old", "--json").stdout)
    assert scores["against"]["auc"] == pytest.approx(metrics.roc_auc_score(y > 0, probabilities))
    assert scores["against"]["log_loss"] == pytest.approx(metrics.log_loss(y > 0, probabilities))
    cli("evaluate", "m.elm", "t.parquet", "--against", "b", fails="probability of the class True")
    cli("evaluate", "m.elm", "t.parquet", "--quantiles", 0.5, fails="need a regressor")
    ELMClassifier(5).fit(TABLE, np.arange(400) % 3).save("m.elm")
    cli("evaluate", "m.elm", "t.parquet", "--against", "old", fails="of two classes")
