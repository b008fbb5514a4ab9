"""The best model is the default. A named layer, or an option that needs it, gives a plain ELM."""

import json
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.base import clone

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer, load
from daskelm._cli.main import train
from daskelm._cli.train import TrainJob
from daskelm._fit.settings import with_defaults
from tests.helpers import classification, regression

X, y = regression(260, 3)
LABELS = classification(260, 3)[1]
# These are the layer's weights, the tilings and the loss of a classifier.
BEST = "adaptive", "auto", "log_loss"
PLAIN = "auto", 0, "squared_error"


def choices(settings):
    return settings.layer.weights, settings.tilings, settings.readout.loss


def settings_from_flags(flags):
    arguments = ["t.csv", "-o", "m", "--task", "classification", *flags.split()]
    return TrainJob(train.make_context("train", arguments).params)._settings(classify=True)


@pytest.fixture(autouse=True)
def csv_file(cli):
    pd.DataFrame(X).add_prefix("x").assign(y=LABELS).to_csv("t.csv", index=False)


@pytest.mark.parametrize(
    ("options", "flags", "expected"),
    [
        ({}, "", BEST),
        ({"alpha": 0.1, "max_iter": 5, "tol": 0.1}, "--alpha 0.1 --max-iter 5 --tol 0.1", BEST),
        ({"l1_ratio": [0], "solver": "auto"}, "--l1-ratio 0 --solver auto", BEST),
        ({"class_weight": "balanced"}, "--class-weight balanced --missing error", BEST),
        ({"monotonic_cst": {"x0": 1}}, "--monotonic x0=+ --dtype float32", BEST),
        ({"tilings": 4}, "--tilings 4", ("adaptive", 4, "log_loss")),
        ({"loss": "squared_error"}, "--loss squared_error", ("adaptive", "auto", "squared_error")),
        ({"hidden": 1000}, "--neurons 1000", PLAIN),
        ({"hidden": HiddenLayer()}, "--weights auto", PLAIN),
        ({"hidden": HiddenLayer(activation="relu")}, "--activation relu", PLAIN),
        ({"hidden": "auto"}, "--weights adaptive", ("adaptive", 0, "squared_error")),
        ({"hidden": 9, "tilings": 4}, "--neurons 9 --tilings 4", ("auto", 4, "squared_error")),
        ({"tilings": 0}, "--tilings 0", PLAIN),
        ({"l1_ratio": [0, 1]}, "--l1-ratio 0.0,1", PLAIN),
        ({"solver": "qr"}, "--solver qr", PLAIN),
        ({"criterion": "gcv"}, "--criterion gcv", PLAIN),
        ({"alpha": 0, "neuron_step": 5}, None, PLAIN),
        (None, "--best --neurons 9", BEST),
        (None, "--best --weights binary", ("binary", "auto", "log_loss")),
        (None, "--best --activation relu", ("auto", "auto", "log_loss")),
        (None, "--best --tilings 0", ("adaptive", 0, "log_loss")),
        (None, "--best --solver qr", ("adaptive", 0, "squared_error")),
    ],
    ids=str,
)
def test_which_model_the_options_choose(options, flags, expected):
    if options is not None:
        assert choices(with_defaults(ELMClassifier(**options)._given_settings())) == expected
    if flags is not None:
        assert choices(settings_from_flags(flags)) == expected


@pytest.mark.parametrize(("entry", "expected"), [("seed: 1", BEST), ("best: false", PLAIN)])
def test_job_files(entry, expected):
    Path("job.yaml").write_text(f"model: {{{entry}}}")
    assert choices(settings_from_flags("--config job.yaml")) == expected


def test_python_and_the_command_fit_one_best_model_which_loads_as_it_was(cli):
    facts = json.loads(cli("train", "t.csv", "--tilings", 4, "-o", "a", "--json").stdout)
    assert (facts["loss"], facts["criterion"], facts["hint"]) == ("log_loss", "holdout", None)
    model = ELMClassifier(tilings=4, random_state=0).fit(X, LABELS)
    model.save("b")
    assert load("b").get_params() == model.get_params()
    assert model.hidden is None and load("b").hidden_.get_params() == model.hidden_.get_params()
    for other in (load("a"), clone(load("a")).fit(X, LABELS), load("b")):
        np.testing.assert_allclose(other.predict_proba(X), model.predict_proba(X), atol=1e-4)


def test_a_first_partial_fit_is_plain_and_stays_so_when_loaded():
    model = ELMClassifier(random_state=0).partial_fit(X[:40], LABELS[:40])
    model.save("m")
    named = ELMClassifier(1000, random_state=0).partial_fit(X[:40], LABELS[:40])
    expected = named.partial_fit(X[40:80], LABELS[40:80]).decision_function(X)
    for estimator in (model, load("m")):
        scores = estimator.partial_fit(X[40:80], LABELS[40:80]).decision_function(X)
        np.testing.assert_allclose(scores, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "labels"),
    [
        (X[:30], LABELS[:30]),
        (sp.csr_array(X[:30]), LABELS[:30]),
        (X, np.arange(260) % 101),
        (X, y > np.quantile(y, 0.95)),
    ],
    ids=["few rows", "sparse", "many classes", "few events"],
)
def test_rows_that_allow_no_tiles_get_the_quick_loss(inputs, labels):
    model = ELMClassifier(random_state=0).fit(inputs, labels)
    assert (model.criterion_, model.n_tilings_, model.n_passes_) == ("loo", 0, 2)
    model.save("m")
    assert load("m").merge(model).partial_fit(inputs, labels).n_samples_seen_ == 3 * len(labels)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"solver": "apg"}, "Only squared"),
        ({"loss": "log_loss"}, "Only squared"),
        ({"class_weight": "balanced"}, "all rows at once"),
    ],
)
def test_a_plain_elm_that_cannot_update_lacks_partial_fit_and_says_why(options, reason):
    model = ELMClassifier(5, **options)
    assert not hasattr(model, "partial_fit")
    with pytest.raises(ValueError, match=reason):
        model.partial_fit(X, LABELS)


def test_an_offset_keeps_log_loss_without_tiles():
    model = ELMClassifier(alpha=0.1, random_state=0).fit(X[:30], y[:30] > 0, offset=X[:30, 0])
    assert model.solver_ == "newton"


def test_a_checkpoint_of_other_settings_says_which_to_pass():
    with dask.config.set({"daskelm.checkpoint": "c"}):
        ELMRegressor(1000, random_state=0).fit(X[:40], y[:40])
        with pytest.raises(ValueError, match=r"To resume it, fit with .*tilings=0"):
            ELMRegressor(random_state=0).fit(X[:40], y[:40])


def test_the_default_model_has_no_coefficients_and_says_what_it_left_out(tmp_path):
    model = ELMRegressor(5).fit(X[:40], y[:40])
    assert hasattr(model, "coef_") and "Left out" not in model.summary()
    model.set_params(hidden=None).fit(X[:40], y[:40]).save(tmp_path / "model.elm")
    for fitted in model, load(tmp_path / "model.elm"):
        assert not hasattr(fitted, "coef_") and not hasattr(fitted, "intercept_")
        assert "tile neurons: there are fewer than 250 rows" in fitted.summary()
