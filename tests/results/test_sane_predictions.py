"""Predictions and probabilities take possible values, and add up to the right totals.

A *hard bound* is an end of the targets' range that many targets equal exactly, as with five stars.
"""

import numpy as np
import pytest
from scipy.special import expit

from daskelm import ELMClassifier, ELMRegressor, load
from tests.helpers import regression


def exported(model, X):
    """Return the last output of the model's ONNX graph: predictions, or else probabilities."""
    runtime = pytest.importorskip("onnxruntime")
    return runtime.InferenceSession(model.to_onnx().SerializeToString()).run(None, {"X": X})[-1]


@pytest.mark.parametrize("options", [{}, {"tilings": 4}, {"loss": "poisson"}])
def test_nothing_goes_beyond_a_hard_bound(options, tmp_path):
    X, y = regression(1500)
    stars = (3 + 2 * X[:, 0] + y).clip(1, 5)
    ELMRegressor(30, random_state=0, **options).fit(X, stars).save(tmp_path / "model")
    model = load(tmp_path / "model")
    for values in model.predict(2 * X), model.predict_interval(2 * X), exported(model, 2 * X):
        assert 1 <= values.min() < 1.001 and 4.999 < values.max() <= 5


def test_a_hard_bound_lasts_until_an_update_goes_beyond_it():
    X = regression(600)[0]
    y = X[:, 0].clip(-0.3, 0.3)
    model = ELMRegressor(5, random_state=0).fit(X, y).partial_fit(X, y)
    assert np.abs(model.predict(X)).max() == 0.3
    predicted = model.partial_fit(X, X[:, 0].clip(-0.3)).predict(X)
    assert predicted.min() == -0.3 and predicted.max() > 0.6


def test_a_log_link_stays_near_its_targets():
    X = np.floor(np.random.default_rng(2).lognormal(size=(1000, 2)))
    model = ELMRegressor(20, loss="poisson", alpha=1e-6, random_state=0).fit(X, X.max(axis=1))
    far = np.random.default_rng(0).uniform(0, 1.5 * X.max(), (500, 2))
    assert model.predict(far).max() < 1.26 * X.max()
    np.testing.assert_allclose(exported(model, far), model.predict(far), rtol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_a_few_large_offsets_do_not_set_the_level(seed):
    rng = np.random.default_rng(seed)
    X, offset = rng.normal(size=(3000, 3)), rng.normal(5, 4, 3000)
    means = np.exp(0.4 * X[:, 0] + offset)
    model = ELMRegressor(loss="gamma", random_state=0)
    model.fit(X, rng.gamma(2, means / 2), offset=offset)
    assert np.mean(model.predict(X, offset=offset) / means) == pytest.approx(1, abs=0.1)


@pytest.mark.filterwarnings("error:validation_ may be too kind")
@pytest.mark.parametrize("n_cells", [100, 1000])
def test_a_table_of_frequencies_is_learned_and_updated(n_cells):
    rng = np.random.default_rng(0)

    def chances(X):
        return expit(X[:, 0] + np.sin(2 * X[:, 1]) - 2)

    def tallies():
        X = rng.normal(size=(n_cells, 3))
        n_events = rng.binomial(200, chances(X))
        weights = np.r_[n_events, 200 - n_events]
        return {"X": np.r_[X, X], "y": np.repeat([1, 0], n_cells), "sample_weight": weights}

    new = rng.uniform(-1.5, 1.5, (1000, 3))
    model = ELMClassifier(random_state=0)
    for learn in model.fit, model.partial_fit:
        learn(**tallies())
        error = np.abs(model.predict_proba(new)[:, 1] - chances(new)).mean()
        assert error < 0.5 / np.sqrt(n_cells)


def test_tweedie_tiles_keep_the_total_for_new_rows():
    X, signal = regression(42_000)
    means, ratios = 10 * np.exp(np.sin(signal) - 2), []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        y = rng.gamma(2 * rng.poisson(means / 10), 5)[:2000]
        model = ELMRegressor(10, loss="tweedie", tilings=32, random_state=seed).fit(X[:2000], y)
        luck = y.sum() / means[:2000].sum()
        ratios.append(model.predict(X[2000:]).sum() / means[2000:].sum() / luck)
    assert np.mean(ratios) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("tilings", "loss"), [(0, "squared_error"), (8, "squared_error"), (8, "poisson")]
)
def test_a_targets_unit_does_not_change_anothers_fit(tilings, loss):
    X, Y = regression(500, outputs=2)
    Y = np.abs(Y)
    model = ELMRegressor(30, loss=loss, tilings=tilings, random_state=0)
    first, second = (
        model.fit(X, Y * units).predict(X) / units for units in ([1, 2.0**-12], [1, 2.0**12])
    )
    np.testing.assert_allclose(first, second, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("n_common", [1, 3])
def test_a_class_that_the_sample_may_lack_gets_its_share(n_common):
    X, y = regression(60_000, 3)
    y = np.searchsorted(np.linspace(-1, 1, n_common - 1), y)
    y[:4] = n_common
    model = ELMClassifier(5, random_state=0).fit(X, y)
    probabilities = model.predict_proba(X)
    assert 1 < probabilities[:, -1].sum() < 12
    np.testing.assert_array_equal(probabilities.argmax(axis=1), model.predict(X))
    np.testing.assert_allclose(exported(model, X[:99]), probabilities[:99], rtol=1e-4, atol=1e-12)


def test_few_events_get_no_tiles():
    X, y = regression(2000)
    tiled, dense = (
        ELMClassifier(10, tilings=tilings, loss="log_loss", random_state=0).fit(X, y > 4)
        for tilings in ("auto", 0)
    )
    np.testing.assert_allclose(tiled.predict_proba(X), dense.predict_proba(X), atol=1e-4)


def test_tiles_that_are_asked_for_do_not_learn_few_events_by_heart():
    X, _ = regression(2000)
    model = ELMClassifier(10, tilings=16, loss="log_loss", random_state=0)
    y = np.arange(2000) < 6
    assert model.fit(X, y).predict_proba(X[y])[:, 1].mean() < 0.02
