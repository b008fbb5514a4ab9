"""The compiled layer against its definition in NumPy."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from daskelm._data.columns.moments import Moments
from daskelm._data.rows.hashing import hash_rows, mix
from daskelm._math.kernels.columns import all_within, standardise
from daskelm._math.kernels.neurons import ACTIVATIONS, activate
from daskelm._terms.dense.neurons import Neurons

FUNCTIONS = {
    "sigmoid": expit,
    "tanh": np.tanh,
    "relu": lambda z: z.clip(0),
    "fourier": np.cos,
    "rbf": lambda z: np.exp(z.clip(max=40)),
}
LAYOUTS = st.sampled_from([np.ascontiguousarray, np.asfortranarray, lambda X: X[::-1].copy()[::-1]])


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_exact_to_rounding(name, dtype):
    z = np.r_[np.linspace(-45, 45, 20_001), 1e-30, -1e30, 1e30, 700, -700].astype(dtype)
    z = z[z <= 0] if name == "rbf" else z[abs(z) < 1e3] if name == "fourier" else z
    out, zero = z[None].copy(), np.zeros(1, dtype)
    activate(zero, ACTIVATIONS.index(name), zero, out)
    # A cosine is as uncertain as its argument.
    tolerance = 8 * np.finfo(dtype).eps * (1 + abs(z) * (name == "fourier"))
    assert (abs(out[0] - FUNCTIONS[name](z.astype(float))) < tolerance).all()


@given(
    st.integers(0, 999),
    st.sampled_from(ACTIVATIONS),
    st.sampled_from([1, 7, 256, 300]),
    st.sampled_from([0.02, 0.2, 1.0]),
    st.integers(1, 3),
    st.booleans(),
    st.sampled_from([("float64", 1e-12), ("float32", 1e-4)]),
)
def test_neurons_are_their_definition(seed, name, n_rows, density, faces, sparse, precision):
    rng, (dtype, tolerance) = np.random.default_rng(seed), precision
    if faces > 1:  # Only boxes have several faces. They are sigmoids, and read dense inputs.
        name, sparse = "sigmoid", False
    U = rng.normal(size=(30, n_rows)).astype(dtype)
    weights = rng.normal(size=(9 * faces, 30)) * (rng.random((9 * faces, 30)) < density)
    bias, centre, decay = rng.normal(size=9 * faces), rng.normal(size=9), 0.5 * (name == "rbf")
    neurons, out = Neurons(name, weights, bias, decay, faces), np.empty((9, n_rows), dtype)
    neurons.compiled(dtype).write_outputs(sp.csr_array(U) if sparse else U, out, centre)
    z = (weights @ U + bias[:, None]).reshape(faces, 9, -1).min(axis=0) - decay * (U**2).sum(axis=0)
    np.testing.assert_allclose(out, FUNCTIONS[name](z) - centre[:, None], tolerance, tolerance)


def table(seed, n_rows, dtype):
    rng = np.random.default_rng(seed)
    X = rng.normal([0, 1e4, 0, 5], [1, 1, 0, 1], (n_rows, 4))
    X[rng.random(X.shape) < [0.3, 0, 0, 1]] = np.nan
    X[::2, 2] = -0.0
    return X.astype(dtype), rng.uniform(0.1, 2, n_rows)


@pytest.mark.filterwarnings("ignore:All-NaN")
@given(st.integers(0, 999), st.sampled_from([1, 5, 128, 700]), st.sampled_from("fd"), LAYOUTS)
def test_sweeps_over_columns_are_their_definitions(seed, n_rows, dtype, layout):
    X, weights = table(seed, n_rows, dtype)
    in_float64 = X.astype(float)
    cell_weights = np.where(np.isnan(X), 0, weights[:, None])
    count = cell_weights.sum(axis=0)
    moments = Moments.of(layout(X), weights)
    mean = np.nansum(cell_weights * in_float64, axis=0) / np.where(count, count, 1)
    squares = np.nansum(cell_weights * (in_float64 - mean) ** 2, axis=0)
    expected = count, weights @ np.isnan(X), mean, squares
    for name, values in zip(("count", "gaps", "mean", "squares"), expected, strict=True):
        np.testing.assert_allclose(getattr(moments, name), values, 1e-9, 1e-12)
    np.testing.assert_array_equal([moments.low, moments.high], [np.nanmin(X, 0), np.nanmax(X, 0)])

    bits = (np.fmin(in_float64 + 0.0, np.inf).view(np.uint64) + np.uint64(1 << 15)) >> np.uint64(16)
    factors = mix(np.arange(4, dtype=np.uint64), seed) | np.uint64(1)
    hashes = mix((bits ^ bits >> np.uint64(32)) @ factors, seed)
    np.testing.assert_array_equal(hash_rows(layout(X), seed), hashes)

    out, parameters = np.empty((4, n_rows)), np.array([[m, 2, 0.25, -1, 3] for m in mean])
    standardise(layout(X), np.arange(X.shape[1]), parameters, out)
    np.testing.assert_allclose(out.T, np.nan_to_num(2 * (in_float64 - mean), nan=0.25).clip(-1, 3))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("odd_one", [0, -9, 9, np.nan, -np.inf])
def test_one_value_beyond_a_limit_is_found(odd_one, dtype):
    values = np.r_[np.ones(70), odd_one, -np.ones(9)].astype(dtype)
    assert all_within(values, 9) == (odd_one == 0)
