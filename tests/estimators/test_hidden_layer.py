"""Random hidden layers compute their definitions, and cope with awkward inputs."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import expit
from sklearn.metrics.pairwise import rbf_kernel

from daskelm import ELMRegressor, HiddenLayer
from daskelm._math.arrays import dense
from daskelm._math.kernels.neurons import ACTIVATIONS
from tests.helpers import regression

X, y = regression(600)
Z = (X - X.mean(axis=0)) / X.std(axis=0)
FUNCTIONS = {"sigmoid": expit, "tanh": np.tanh, "relu": lambda z: z.clip(0), "fourier": np.cos}


@pytest.mark.parametrize("activation", FUNCTIONS)
def test_output_is_the_definition(activation):
    layer = HiddenLayer(20, activation=activation, scale=1.5, random_state=0).fit(X)
    neurons = layer._features.layer.neurons[0]
    np.testing.assert_allclose(np.linalg.norm(dense(neurons.weights), axis=1), 1.5)
    expected = FUNCTIONS[activation](Z @ neurons.weights.T + neurons.bias)
    np.testing.assert_allclose(layer.transform(X), np.hstack([Z, expected]), atol=1e-12)


def test_rbf_is_the_gaussian_kernel_at_sampled_rows():
    H = HiddenLayer(20, activation="rbf", scale=0.5, include_linear=False).fit_transform(X)
    np.testing.assert_allclose(H, rbf_kernel(Z, Z[H.argmax(axis=0)], gamma=0.25), atol=1e-12)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_fits_an_even_target(activation, dtype):
    layer = HiddenLayer(100, activation=activation, dtype=dtype)
    model = ELMRegressor(layer, random_state=0).fit(X[:400, :2], X[:400, 0] ** 2)
    assert model.hidden_.transform(X[:, :2]).dtype == dtype
    assert model.score(X[400:, :2], X[400:, 0] ** 2) > 0.98


def test_units_and_constant_columns_change_nothing():
    raw = np.column_stack([X * 1e4 + 1e6, np.full(len(X), 0.1)])
    model = ELMRegressor(50, random_state=0).fit(raw, y)
    expected = ELMRegressor(50, random_state=0).fit(X, y).predict(X)
    raw[:, -1] = 99
    np.testing.assert_allclose(model.predict(raw), expected, atol=1e-8)
    assert model.feature_importances_[-1] == 0


@pytest.mark.parametrize(
    "options", [{}, {"solver": "qr"}, {"hidden": 80}, {"alpha": 0}, {"l1_ratio": 0.5}], ids=str
)
def test_nothing_but_constants_gives_the_mean(options):
    """Whether centring leaves any rounding to fit depends on the number of rows."""
    for n_rows in (49, 50, 61):
        model = ELMRegressor(**{"hidden": 10} | options, random_state=0)
        model.fit(np.ones((n_rows, 3)), y[:n_rows])
        np.testing.assert_allclose(model.predict(np.zeros((2, 3))), y[:n_rows].mean())
        assert abs(model.coef_).max() < 1e-6


@pytest.mark.parametrize("activation", ["sigmoid", "relu", "rbf"])
def test_wide_sparse_input_gives_the_dense_model_and_stays_sparse(activation):
    data = sp.random_array(
        (80, 1500), density=0.05, format="csr", random_state=np.random.default_rng(0)
    )
    model = ELMRegressor(HiddenLayer(40, activation=activation), alpha=0.1, random_state=0)
    expected = model.fit(data.toarray(), y[:80]).predict(data)
    np.testing.assert_allclose(model.fit(data, y[:80]).predict(data), expected, atol=1e-8)
    np.testing.assert_allclose(model.predict(data.toarray()), expected, atol=1e-8)
    H = model.hidden_.transform(data)
    assert sp.issparse(H)
    np.testing.assert_allclose(H @ model.coef_ + model.intercept_, expected, atol=1e-8)


def test_far_inputs_are_tamed_by_default_and_not_by_explicit_settings():
    far = np.array([[1e6, -1e6, 0, 0, 0]])
    assert abs(ELMRegressor(100, random_state=0).fit(X, y).predict(far)) < 10 * np.ptp(y)
    paper = HiddenLayer(10, weights="ternary").fit(X)
    assert paper.transform(far)[0, 0] == pytest.approx(1e6 / X[:, 0].std())


def test_heavy_tails_are_tamed_by_default():
    tails, errors = np.exp(2 * X), {}
    for weights in ("auto", "ternary"):
        model = ELMRegressor(HiddenLayer(100, weights=weights), random_state=0).fit(
            tails[:400], y[:400]
        )
        errors[weights] = np.std(model.predict(tails[400:]) - y[400:])
    assert errors["auto"] < 0.85 * errors["ternary"]


def test_wide_tables_get_neurons_that_join_inputs():
    layer = HiddenLayer(100).fit(np.tile(X, 120))._features.layer
    assert set(np.count_nonzero(dense(layer.neurons[0].weights), axis=1)) == {3}


def test_names_of_the_columns():
    layer = HiddenLayer(2).fit(np.where(X[:, :2] > 2.5, [np.nan, 0], X[:, :2]))
    assert list(layer.get_feature_names_out(["a", "b"])) == [
        "a",
        "b",
        "a missing",
        "neuron0",
        "neuron1",
    ]


def test_a_float32_model_predicts_a_row_alike_in_any_batch():
    X, y = regression(2000)
    model = ELMRegressor(HiddenLayer(200, dtype="float32"), alpha=1e-7, random_state=0).fit(X, y)
    singly = [model.predict(row[None])[0] for row in X[:20]]
    np.testing.assert_allclose(singly, model.predict(X)[:20], atol=1e-9)
