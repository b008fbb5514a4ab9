"""The estimators take the paths that the commands take, and show the progress of long fits."""

import gc
import json
import sys
from pathlib import Path

import dask
import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support

from daskelm import ELMClassifier, ELMRegressor, load
from daskelm._io.report import progress
from tests.helpers import regression, sales

TABLE = sales().assign(people=np.arange(300) % 3 + 1)
X = TABLE.drop(columns=["price", "people"])


@pytest.mark.parametrize("path", ["t.csv", Path("t.parquet"), "t.zarr"])
def test_a_path_gives_the_model_of_its_frame(path, cli, tmp_path):
    TABLE.to_csv("t.csv", index=False)
    TABLE.to_parquet("t.parquet")
    cli("convert", "t.parquet", "--target", "price", "-o", "t.zarr")
    expected = ELMRegressor(9, random_state=0).fit(X, TABLE.price, TABLE.people)
    (tmp_path / "scratch").mkdir()
    with dask.config.set(temporary_directory=tmp_path / "scratch"):
        model = ELMRegressor(9, random_state=0).fit(path, "price", "people")
        np.testing.assert_allclose(model.predict(path), expected.predict(X), strict=True)
        assert model.predict_interval(path).shape == (300, 2)
        assert model.score(path, "price") == pytest.approx(
            expected.score(X, TABLE.price, TABLE.people)
        )
        assert model.partial_fit(path, "price", "people").n_samples_seen_ == 600
    gc.collect()
    assert not list((tmp_path / "scratch").rglob("*.parquet"))


def test_columns_are_named_for_every_role(cli):
    TABLE.to_csv("t.csv", index=False)
    model = ELMClassifier(9).fit("t.csv", "garden", groups="rooms")
    assert model.criterion_ == "groups" and model.classes_.tolist() == [False, True]
    assert model.predict_proba("t.csv").shape == (300, 2)
    model = ELMRegressor(9).fit(
        "t.csv", "price", time="sold", offset="people", eval_set=("t.csv", "price")
    )
    assert "people" not in model.feature_names_in_
    np.testing.assert_allclose(model.predict("t.csv"), model.predict(TABLE))
    with pytest.raises(ValueError, match="must name its columns"):
        model.fit("t.csv", TABLE.price)


def test_a_later_files_labels_are_read_as_the_models_classes_were(cli):
    table = X.assign(grade=np.resize(["1", "2", "spoilt"], len(X)))
    table.to_csv("all.csv", index=False)
    graded = table[table.grade != "spoilt"]
    graded.to_csv("graded.csv", index=False)
    model = ELMClassifier(9).fit("all.csv", "grade")
    assert model.score("graded.csv", "grade") == pytest.approx(model.score(graded, graded.grade))
    assert model.partial_fit("graded.csv", "grade").classes_.tolist() == ["1", "2", "spoilt"]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_fit_shows_progress_only_in_a_terminal(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "parent_process", lambda: None)
    ELMRegressor(5).fit(*regression())
    capsys.readouterr()
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    ELMRegressor(5).fit(*regression())
    assert ("Fitting for" in capsys.readouterr().err) == is_terminal


def test_evaluate_gives_precision_and_recall_at_a_threshold(cli):
    TABLE.to_parquet("t.parquet")
    data = "t.parquet", "--target", "garden", "--weight-column", "people"
    cli("train", *data, "--neurons", 3, "-o", "m.elm")
    metrics = json.loads(cli("evaluate", "m.elm", *data, "--threshold", 0.3, "--json").stdout)
    flagged = load("m.elm").predict_proba(TABLE)[:, 1] >= 0.3
    expected = precision_recall_fscore_support(
        TABLE.garden, flagged, average="binary", sample_weight=TABLE.people
    )
    assert [metrics[key] for key in ("precision", "recall", "f1")] == pytest.approx(expected[:3])
    assert "From 0.3 up" in cli("evaluate", "m.elm", *data, "--threshold", 0.3).stdout
