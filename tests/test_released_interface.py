"""A program written against the first release: every documented name, used once.

Nothing here may be removed, or changed without an upgrade step in the changelog. New names get
their tests elsewhere.
"""

import json
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import zarr
from sklearn.frozen import FrozenEstimator

import daskelm
from daskelm import ELMClassifier, ELMRegressor, HiddenLayer, load
from tests.helpers import classification, regression, sales

X, y = regression(200, 3)
LAYER = {
    "n_neurons": 1000, "weights": "auto", "activation": "sigmoid", "scale": "auto",
    "include_linear": True, "missing": "impute", "dtype": "float64", "random_state": None,
}  # fmt: skip
READOUT = {
    "hidden": None, "alpha": "auto", "l1_ratio": 0.0, "criterion": "auto", "neuron_step": None,
    "solver": "auto", "max_iter": 1000, "tol": 1e-6, "random_state": None,
}  # fmt: skip
SUMMARY = {
    "task", "target", "classes", "rows", "inputs", "columns", "neurons", "layer", "loss", "solver",
    "passes", "alpha", "l1_ratio", "criterion", "candidates", "validation_loss", "weights",
    "nonzero_weights", "relevance",
}  # fmt: skip
CSV = (
    "--encoding", "cp1252", "--delimiter", ":", "--decimal", ",", "--skip-rows", 1,
    "--date-format", "%d/%m/%Y",
)  # fmt: skip


def test_defaults():
    assert daskelm.__version__
    assert HiddenLayer().get_params().items() >= LAYER.items()
    assert ELMRegressor().get_params().items() >= READOUT.items()
    classifier = READOUT | {"loss": None, "class_weight": None}
    assert ELMClassifier().get_params().items() >= classifier.items()


@pytest.mark.parametrize(
    "options",
    [
        *({"weights": w} for w in ("ternary", "binary", "gaussian", "uniform", "adaptive")),
        *({"activation": a} for a in ("tanh", "relu", "fourier", "rbf")),
        {"scale": "bip"},
        {"scale": 0.5},
        {"include_linear": False},
        {"missing": "error"},
        {"dtype": "float32"},
    ],
    ids=str,
)
def test_layer(options):
    frame = pd.DataFrame(X, columns=list("abc"))
    layer = HiddenLayer(n_neurons=6, random_state=0, **options).fit(X=frame, y=y)
    names = layer.get_feature_names_out(input_features=None)
    assert layer.transform(X=frame).shape == (200, len(names))
    assert (layer.n_features_in_, list(layer.feature_names_in_)) == (3, ["a", "b", "c"])


@pytest.mark.parametrize(
    ("options", "criterion", "solver"),
    [
        ({}, "loo", "gram"),
        ({"hidden": 300}, "loo", "rows"),
        ({"criterion": "gcv", "solver": "qr"}, "gcv", "qr"),
        ({"criterion": "kfold", "l1_ratio": [0.5, 1], "alpha": [0.01, 0.1]}, "kfold", "gram"),
        ({"alpha": 0.01, "neuron_step": 5, "criterion": "loo", "solver": "gram"}, "loo", "gram"),
        ({"alpha": 0.01, "solver": "apg", "max_iter": 500, "tol": 1e-4}, None, "apg"),
        ({"alpha": 0.01, "solver": "newton"}, None, "newton"),
    ],
    ids=str,
)
def test_regressor(options, criterion, solver):
    model = ELMRegressor(**{"hidden": 20, "random_state": 0} | options)
    model.fit(X=X, y=y, sample_weight=np.ones(200))
    scores = model.hidden_.transform(X) @ model.coef_.T + model.intercept_
    np.testing.assert_allclose(model.predict(X=X), scores, atol=1e-8)
    assert model.score(X=X, y=y, sample_weight=None) > 0.3
    assert (model.criterion_, model.solver_) == (criterion, solver)
    assert model.alpha_ in model.alphas_ and model.l1_ratio_ in np.atleast_1d(model.l1_ratio)
    assert model.loss_path_.ndim == 1 + np.iterable(model.l1_ratio)
    assert 1 <= model.n_neurons_ <= model.hidden_.n_neurons and model.n_passes_ >= 1
    direct = solver in ("gram", "qr", "rows") and not model.l1_ratio_
    assert model.n_iter_ == 1 if direct else model.n_iter_ < model.max_iter
    assert model.feature_importances_.shape == (model.n_features_in_,)


@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 2}], ids=str)
@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
def test_classifier(loss, class_weight):
    inputs, labels = classification(200, 3)
    model = ELMClassifier(20, loss=loss, class_weight=class_weight, alpha=0.01, random_state=0)
    model.fit(inputs, labels)
    best = model.classes_[model.decision_function(X=inputs).argmax(axis=1)]
    np.testing.assert_array_equal(model.predict(inputs), best)
    np.testing.assert_allclose(model.predict_proba(X=inputs).sum(axis=1), 1)


def test_updating_merging_saving_and_settings(tmp_path):
    settings = {"block-bytes": "2 kB", "batch-bytes": "4 kB", "fan-in": 3, "checkpoint-blocks": 9}
    layer = FrozenEstimator(HiddenLayer(10).fit(X))
    with dask.config.set({f"daskelm.{key}": value for key, value in settings.items()}):
        with dask.config.set({"daskelm.checkpoint": tmp_path / "progress"}):
            model = ELMRegressor(layer, alpha=0.1).fit(X, y)
        leverage = model.leverage(X=X, sample_weight=None)
        left_out = model.loo_predict(X=X, y=y, sample_weight=None)
    np.testing.assert_allclose((y - left_out) * (1 - leverage), y - model.predict(X), atol=1e-9)
    model.merge(model).save(path=tmp_path / "model")
    model.partial_fit(X=X, y=y, sample_weight=None)
    np.testing.assert_allclose(load(path=tmp_path / "model").coef_, model.coef_, atol=1e-9)
    classifier = ELMClassifier(layer).partial_fit(X, y > 0, classes=[False, True])
    assert list(classifier.classes_) == [False, True]


@pytest.mark.slow
def test_commands(cli):
    table = sales().assign(w=1.0, id=np.arange(300), dear=lambda t: (t.price > 150) * 1)
    text = table.to_csv(index=False, sep=":", decimal=",", date_format="%d/%m/%Y")
    Path("t.csv").write_bytes(f"Sales\n{text}".encode("cp1252"))
    columns = "--target", "price", "--weight-column", "w", "--drop", "id,dear"
    data = "t.csv", *CSV, "--wait", 1

    def facts(*arguments):
        return json.loads(cli(*arguments, "--json").stdout)

    model = (
        "--neurons", 9, "--weights", "gaussian", "--activation", "tanh", "--missing", "impute",
        "--dtype", "float64", "--alpha", "0.1,1", "--l1-ratio", 0, "--solver", "gram",
        "--criterion", "loo", "--max-iter", 50, "--tol", 1e-5, "--seed", 1, "--task", "regression",
    )  # fmt: skip
    train = "train", *data, *columns, "--categorical", "rooms", *model, "--output", "a.elm"
    assert facts(*train, "--dry-run").keys() >= {
        "rows", "blocks", "solver", "passes", "threads", "bytes_per_worker", "bytes_at_client",
        "estimated_seconds",
    }  # fmt: skip
    trained = facts(*train, "--checkpoint", "progress")
    assert trained.keys() >= SUMMARY | {"rows_dropped", "seconds", "model"}
    assert facts("info", "a.elm").keys() >= SUMMARY
    assert facts("evaluate", "a.elm", *data, *columns).keys() >= {"rows", "rmse", "mae", "r2"}
    cli("train", *data, "--layer-from", "a.elm", "-o", "b.elm")
    assert facts("merge", "a.elm", "b.elm", "-o", "c.elm")["rows"] == 600
    assert facts("train", *data, "--update", "c.elm", "--force", "-o", "d.elm")["rows"] == 900
    cli("report", "a.elm", "--data", *data, *columns, "-o", "page.html")
    assert "<img" in Path("page.html").read_text()

    inputs = "--features", "area,town,garden"
    cli("convert", *data, *inputs, "--categorical", "town", "--target", "dear", "-o", "s.zarr")
    assert zarr.open_group("s.zarr", mode="r")["X"].shape == (300, 3)
    Path("job.yaml").write_text("data: s.zarr\nmodel: {neurons: 5, alpha: 0.1}\noutput: e.elm\n")
    cli("train", "--config", "job.yaml", "--loss", "log_loss", "--class-weight", "balanced")
    assert facts("evaluate", "e.elm", "s.zarr").keys() >= {"rows", "accuracy", "log_loss"}
    for flag in ("--probabilities", "--proba"):
        cli("predict", "e.elm", *data, *inputs, "--drop", "w", "--keep", "id", flag, "-o", "p.csv")
        assert list(pd.read_csv("p.csv")) == ["id", "prediction", "probability_0", "probability_1"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["demo", "train", "predict", "evaluate", "convert", "report"])
def test_commands_take_a_place_to_run(command, cli):
    shown = cli(command, "-h").stdout
    assert all(f"{flag} " in shown for flag in ("--workers", "--scheduler", "--scheduler-file"))
