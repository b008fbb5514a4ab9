"""The compiled loops against their definitions, and the solver against a direct one."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import spsolve
from sklearn.linear_model import LogisticRegression

from daskelm._codes.axes import Axis
from daskelm._codes.coded import Coded, Offset
from daskelm._kernels.ranks import rank
from daskelm._losses import make_loss
from daskelm._tiles import kernels
from daskelm._tiles.choose import _Draw
from daskelm._tiles.kernels import SHIFT
from daskelm._tiles.solve import Problem, solve
from daskelm._tiles.tilings import Tiles, Tilings

AXES = Axis(0, "value", 300, 600, np.arange(299.0)), Axis(1, "level", 7), Axis(2, "level", 100_001)


def example(seed, n_rows, n_tilings=6, most_tiles=64):
    """Codes, tilings, and the matrix of zeros and ones that they stand for."""
    rng = np.random.default_rng(seed)
    codes = np.array([rng.integers(axis.top + 1, size=n_rows) for axis in AXES], np.uint32)
    draw = _Draw(AXES, rng)
    placed = [draw.place(draw.shape(), most_tiles, most_tiles) for _ in range(n_tilings)]
    cuts, masks, sizes = zip(*placed, strict=True)
    tilings = Tilings(np.array(cuts), np.array(masks, np.uint32), np.cumsum([0, *sizes]))
    axis, scale, offset, stride = np.moveaxis(tilings.cuts.astype(np.int64), -1, 0)[..., None]
    bins = (codes[axis[..., 0]] * scale + offset) // 2**SHIFT
    tiles = (bins * stride).sum(axis=1) % (tilings.masks[:, None] + 1) + tilings.starts[:-1, None]
    rows = np.tile(np.arange(n_rows), n_tilings)
    return (
        codes,
        tilings,
        sp.csr_array((np.ones(len(rows)), (rows, tiles.ravel())), shape=(n_rows, tilings.n_tiles)),
    )


@given(st.integers(0, 999), st.sampled_from([1, 50, 2049]), st.sampled_from([64, 2**17]))
def test_looking_up_and_scattering_are_products_with_the_matrix(seed, n_rows, most_tiles):
    codes, tilings, A = example(seed, n_rows, most_tiles=most_tiles)
    rng = np.random.default_rng(seed)
    weights, values = rng.normal(size=(2, tilings.n_tiles)), rng.normal(size=(2, n_rows))
    tilings.look_up(codes, weights, scores := np.zeros((2, n_rows)))
    tilings.scatter(codes, values, sums := np.zeros_like(weights))
    np.testing.assert_allclose(scores, weights @ A.T, atol=1e-12)
    np.testing.assert_allclose(sums, values @ A, atol=1e-10)
    Tiles.of(AXES, tilings, weights)  # which checks that every tile has a weight


@given(st.lists(st.integers(-5, 5), max_size=9, unique=True))
def test_a_rank_counts_the_edges_below(edges):
    edges, values = np.sort(np.array(edges, float)), np.r_[-6:6:0.5, np.nan]
    rank(values, edges, 77, codes := np.empty(len(values), np.uint32))
    np.testing.assert_array_equal(codes, [*np.searchsorted(edges, values[:-1]), 77])


@pytest.mark.parametrize("n_segments", [0, 3])
def test_the_others_in_a_tile(n_segments):
    codes, tilings, A = example(0, 200, n_tilings=1)
    slopes, segments = (
        np.random.default_rng(0).random((2, 2, 200), np.float32),
        np.arange(200, dtype=np.int8) % 3,
    )
    tiling = tilings.cuts[0], tilings.masks[0], tilings.n_tiles
    kernels.sum_others(codes, *tiling, slopes, segments, n_segments, found := np.empty_like(slopes))
    own = segments if n_segments else np.arange(200)
    np.testing.assert_allclose(
        found, slopes @ ((A @ A.T).toarray() * (own[:, None] != own)), atol=1e-4
    )
    step = found[:, 0] / (found[:, 1] + 2)
    gain = np.sum(step * slopes[:, 0] - slopes[:, 1] * step**2 / 2)
    assert kernels.gains(slopes, found, np.float32([2]))[0] == pytest.approx(gain, rel=1e-4)


def solved(loss, Y, offsets, seed=0):
    codes, tilings, A = example(seed, Y.shape[1])
    w, ridge = (
        np.random.default_rng(0).uniform(0.5, 2, Y.shape[1]),
        np.linspace(0.5, 3, len(tilings)),
    )
    rows = Coded(codes, np.array([offsets, offsets]), Y, w, np.zeros(len(w), np.int8))
    problem = Problem(tilings, make_loss(loss), Offset(1.0, np.zeros(len(Y))), np.ones(1, bool))
    weights, half = np.zeros((len(Y), tilings.n_tiles)), np.arange(len(w)) < 100
    with ThreadPoolExecutor(2) as pool:
        solve(
            partial(problem.sums, [rows[half], rows[~half]], pool=pool),
            tilings,
            ridge,
            weights,
            500,
            1e-10,
        )
    return weights, A, w, np.repeat(ridge, np.diff(tilings.starts))


def test_the_read_out_equals_a_direct_sparse_solve():
    Y, offsets = np.random.default_rng(1).normal(size=(2, 3, 500))
    weights, A, w, ridge = solved("squared_error", Y, offsets)
    normal = A.T @ sp.diags_array(w) @ A + sp.diags_array(ridge)
    np.testing.assert_allclose(
        weights.T, spsolve(normal.tocsc(), A.T @ (w * (Y - offsets)).T), atol=1e-7
    )


@pytest.mark.parametrize("n_classes", [2, 4])
def test_log_loss_equals_logistic_regression(n_classes):
    labels = np.random.default_rng(1).integers(n_classes, size=500)
    Y = np.where(labels == np.arange(n_classes)[n_classes == 2 :, None], 1.0, -1.0)
    weights, A, w, ridge = solved("log_loss", Y, np.zeros_like(Y))
    expected = LogisticRegression(fit_intercept=False, tol=1e-10, max_iter=10**4)
    expected.fit(A @ sp.diags_array(ridge**-0.5), labels, w)
    np.testing.assert_allclose(weights, expected.coef_ / np.sqrt(ridge), atol=1e-4)


def test_tilings_that_lead_outside_their_weights_are_refused():
    _, tilings, _ = example(0, 5)
    with pytest.raises(ValueError, match="do not fit"):
        Tiles.of(
            AXES,
            Tilings(tilings.cuts, tilings.masks, tilings.starts // 2),
            np.ones((1, tilings.n_tiles // 2)),
        )
