"""Bad data and bad parameters are refused, with a message that says what is wrong and where."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer
from tests.helpers import CountingStore, frozen, regression, write_group

X, y = regression(300)


def spoiled(values, index, bad_value):
    """Return a copy of the array with one entry replaced."""
    values = values.copy()
    values[index] = bad_value
    return values


@pytest.mark.parametrize("hidden", [10, frozen(X, 10)])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((spoiled(X, (250, 3), np.inf), y), r"infinity.* column 3, row 250 \(block 3\)"),
        ((sp.csr_array(spoiled(X, (250, 3), np.nan)), y), "NaN.* column 3, row 250"),
        ((X, spoiled(y, 7, np.nan)), r"y has NaN in row 7 \(block 0\)"),
        ((X, y[:-1]), "X has 300 rows but y has 299"),
        ((da.from_array(X, 100), da.from_array(y[:-1])), "X has 300 rows but y has 299"),
        ((da.empty((0, 5)), np.empty(0)), "no rows"),
        (
            (da.from_array(X)[da.from_array(y) > 99], da.from_array(y)[da.from_array(y) > 99]),
            "no rows",
        ),
        ((X, y, spoiled(np.ones(300), 9, -1)), "sample_weight is -1.0 in row 9"),
        ((X, y, np.zeros(300)), "weight is zero"),
        ((X, np.full(300, "a")), "y must hold real numbers"),
        ((X[:, 0], y), "2D array"),
    ],
)
def test_bad_data(data, message, hidden, small_blocks):
    with pytest.raises(ValueError, match=message):
        ELMRegressor(hidden).fit(*data)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ELMRegressor(0), "n_neurons must be"),
        (ELMRegressor("many"), "hidden must be"),
        (ELMRegressor(HiddenLayer(weights="tertiary")), "weights must be one of 'auto', 'ternary'"),
        (ELMRegressor(HiddenLayer(activation="relu", scale="bip")), "invertible"),
        (ELMRegressor(HiddenLayer(dtype="int8")), "dtype must be"),
        (ELMRegressor(alpha=-1), "alpha must be"),
        (ELMRegressor(alpha=[]), "alpha must be"),
        (ELMRegressor(alpha="best"), "alpha must be"),
        (ELMRegressor(l1_ratio=2), "l1_ratio must be"),
        (ELMRegressor(solver="svd"), "solver must be"),
        (ELMRegressor(l1_ratio=0.5, criterion="loo"), "L1 term. Use criterion='kfold'"),
        (ELMRegressor(neuron_step=10), "one fixed alpha"),
        (ELMClassifier(loss="log_loss", solver="gram"), "Use solver='newton'"),
        (ELMClassifier(loss="log_loss", criterion="gcv"), "log loss. Use criterion='kfold'"),
        (ELMClassifier(class_weight="equal"), "class_weight must be"),
    ],
)
def test_bad_options(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y > 0)


def test_bad_labels():
    with pytest.raises(ValueError, match="only one class, 'a'"):
        ELMClassifier().fit(X, np.full(300, "a"))
    with pytest.raises(ValueError, match="continuous"):
        ELMClassifier().fit(X, y)
    with pytest.raises(ValueError, match="more than 1000 classes"):
        ELMClassifier().fit(np.tile(X, (4, 1)), np.arange(1200))


def test_wrong_column_count_and_gaps_at_prediction():
    model = ELMRegressor(HiddenLayer(5, missing="error")).fit(X, y)
    with pytest.raises(ValueError, match="X has 4 features, but ELMRegressor is expecting 5"):
        model.predict(da.from_array(X[:, :4]))
    with pytest.raises(ValueError, match=r"NaN.* column 1, row 2"):
        model.predict(spoiled(X, (2, 1), np.nan))


def test_a_layer_too_wide_is_refused_before_any_read():
    store = CountingStore()
    group = write_group(store, 10**6, X=np.ones((10**6, 1)), y=np.ones(10**6))
    with pytest.raises(
        MemoryError, match=r"500,001 columns .* needs about [\d.]+ TiB .* solver='apg'"
    ):
        ELMRegressor(500_000).fit(group["X"], group["y"])
    assert not store.reads


def test_a_failed_fit_leaves_the_model_as_it_was():
    model = ELMRegressor(5).fit(X, y)
    before = model.predict(X)
    for method in (model.fit, model.partial_fit):
        with pytest.raises(ValueError, match="NaN"):
            method(X, spoiled(y, 0, np.nan))
    np.testing.assert_array_equal(model.predict(X), before)


def test_leverage_needs_ridge():
    with pytest.raises(ValueError, match="l1_ratio=0"):
        ELMRegressor(5, alpha=0.1, l1_ratio=1).fit(X, y).leverage(X)


@pytest.mark.parametrize("options", [{}, {"solver": "qr"}, {"solver": "newton", "alpha": 0.1}])
@pytest.mark.parametrize(("unit", "weight"), [(1e40, 1), (1e-40, 1), (1, 1e60), (1, 1e-60)])
def test_what_float32_cannot_hold_is_refused(unit, weight, options):
    model = ELMRegressor(HiddenLayer(20, dtype="float32"), **options)
    with pytest.raises(ValueError, match="float32"):
        model.fit(X, unit * y, np.full(300, weight))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_overflow_is_never_returned():
    with pytest.raises(ValueError, match="overflowed"):
        ELMRegressor(5).fit(X, 1e140 * y, np.full(300, 1e140))
    model = ELMRegressor(HiddenLayer(5, weights="gaussian")).fit(1e-140 * X, 1e100 * y)
    with pytest.raises(ValueError, match="overflows"):
        model.predict(1e140 * X)
