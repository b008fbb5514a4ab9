"""PRESS in 16-bit integers against NumPy and scikit-learn, on any processor."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import RidgeCV

from daskelm import ELMRegressor
from daskelm._math.kernels.press import (
    INT16_LENGTH,
    ROUNDING_VARIANCE,
    pack_directions,
    squared_projections,
)
from daskelm._terms.dense.ridge import press
from tests.helpers import frozen, regression


@given(st.integers(0, 999), st.integers(1, 70), st.integers(1, 14), st.sampled_from([1, 64, 150]))
def test_integer_projections_never_overflow(seed, width, n_directions, n_rows):
    rng = np.random.default_rng(seed)
    directions = rng.normal(size=(n_directions, width)) ** 5
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    H = rng.normal(size=(width, n_rows)) * 10.0 ** rng.integers(-6, 6, n_rows)
    H[:, 0], H[:, -1] = 0, -7 * directions[0]  # the least and the largest sum
    out = np.empty((n_directions, n_rows), np.float32)
    squared_projections(pack_directions(directions), H, out)
    tolerance = 4 * np.sqrt(width) / INT16_LENGTH * np.sum(H**2, axis=0) + 1e-30
    assert (abs(out - (directions @ H) ** 2) <= tolerance).all()


def test_rounding_adds_nothing_on_average():
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(100, 100)))[0]
    H, out = basis[:50].T @ rng.normal(size=(50, 2000)), np.empty((50, 2000), np.float32)
    squared_projections(pack_directions(basis[50:]), H, out)
    assert abs(out.mean()) < 0.1 * 50 * ROUNDING_VARIANCE


@pytest.mark.slow
@pytest.mark.parametrize("case", ["plain", "heavy weights", "outliers"])
def test_leave_one_out_in_integers_agrees_with_ridge_cv(case, monkeypatch):
    X, y = regression(12_000, 12)
    rng = np.random.default_rng(0)
    weights = rng.exponential(size=len(y)) ** 3 if case == "heavy weights" else np.ones(len(y))
    if case == "outliers":
        X[0], y[:3] = 8, 1000
    counts = []
    count_directions = press._count_int16_directions

    def count_and_record(*arguments):
        counts.append(count_directions(*arguments))
        return counts[-1]

    monkeypatch.setattr(press, "HAS_FAST_INTEGERS", True)
    monkeypatch.setattr(press, "_count_int16_directions", count_and_record)
    layer, alphas = frozen(X, 300), np.logspace(-7, 0, 8)
    model = ELMRegressor(layer, alpha=alphas).fit(X, y, weights)
    peer = RidgeCV(alphas * weights.sum(), store_cv_results=True)
    errors = peer.fit(layer.transform(X), y, weights).cv_results_
    assert counts[0] > 200
    np.testing.assert_allclose(model.loss_path_, errors.sum(axis=0) / weights.sum(), rtol=1e-6)


def test_packed_directions_fill_whole_tiles_on_either_kind_of_processor():
    packed = pack_directions(np.eye(31))
    assert len(packed) % 5 == len(packed) % 6 == 0
