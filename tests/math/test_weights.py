"""Binary and ternary weights and batch intrinsic plasticity are as paper 1 describes them."""

from math import comb

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit

from daskelm._math.arrays import dense
from daskelm._terms.dense.builders.random_neurons import batch_intrinsic_plasticity, draw_weights
from daskelm._terms.dense.options import WEIGHT_SCHEMES


def draw(scheme, n_neurons, n_inputs):
    return draw_weights(scheme, n_neurons, n_inputs, np.random.default_rng(0))


@given(st.sampled_from(WEIGHT_SCHEMES), st.integers(1, 300), st.integers(1, 12))
def test_unit_length(scheme, n_neurons, n_inputs):
    weights = dense(draw(scheme, n_neurons, n_inputs))
    assert weights.shape == (n_neurons, n_inputs)
    np.testing.assert_allclose(np.linalg.norm(weights, axis=1), 1)


@given(st.sampled_from([("binary", 1), ("ternary", 2)]), st.integers(1, 400), st.integers(2, 25))
def test_sparsest_first_without_repeats(kind, n_neurons, n_inputs):
    scheme, n_signs = kind
    weights = dense(draw(scheme, n_neurons, n_inputs))
    assert len(np.unique(weights.round(9), axis=0)) == n_neurons
    levels = [min(comb(n_inputs, k) * n_signs**k, 400) for k in range(1, n_inputs + 1)]
    sizes = np.repeat(np.arange(1, n_inputs + 1), levels)[:n_neurons]
    exact = weights[: len(sizes)] * np.sqrt(sizes)[:, None]
    np.testing.assert_array_equal(np.count_nonzero(exact, axis=1), sizes)
    assert set(exact.round(9).ravel()) <= ({0, 1} if scheme == "binary" else {-1, 0, 1})


def test_further_weights_are_rotated_copies():
    first, second = dense(draw("ternary", 52, 3)).reshape(2, 26, 3)
    np.testing.assert_allclose(first @ first.T, second @ second.T, atol=1e-12)
    assert not np.allclose(first, second)


@pytest.mark.parametrize("scheme", ["binary", "ternary"])
def test_wide_inputs_stay_sparse(scheme):
    assert draw(scheme, 1000, 100_000).nnz == 1000


def test_plasticity_is_the_papers_regression():
    inputs = np.random.default_rng(1).gamma(3, size=(6, 4000))
    slope, bias = batch_intrinsic_plasticity(
        inputs.copy(), np.random.default_rng(2).random(len(inputs))
    )
    for row, mean, a, b in zip(
        inputs, np.random.default_rng(2).random(6), slope, bias, strict=True
    ):
        targets = np.sort(np.random.default_rng(3).exponential(mean, 4000)).clip(1e-3, 1 - 1e-3)
        expected = np.polyval(np.polyfit(np.sort(row), logit(targets), 1), row)
        assert np.abs(expit(a * row + b) - expit(expected)).mean() < 0.01
