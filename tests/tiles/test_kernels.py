"""The compiled loops against their definitions, and the solver against a direct one."""

import tracemalloc
from functools import partial
from unittest import mock

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import spsolve
from sklearn.linear_model import LogisticRegression

from daskelm._data.codes.axes import Axis
from daskelm._data.codes.coded import Coded
from daskelm._data.rows.runtime import on_threads, thread_pool
from daskelm._data.rows.spool import Spool
from daskelm._math.kernels.search import find_bins
from daskelm._math.losses import make_loss
from daskelm._math.optimise.first_order import chebyshev_steps
from daskelm._terms.stage import Blend, LossComparison
from daskelm._terms.tiles import budget, kernels
from daskelm._terms.tiles.backfit import backfit
from daskelm._terms.tiles.choose import CandidateSampler
from daskelm._terms.tiles.kernels import SHIFT
from daskelm._terms.tiles.solve import TileObjective
from daskelm._terms.tiles.tilings import Tilings
from daskelm._terms.tiles.tune import tune

AXES = Axis(0, "value", 300, 600, np.arange(299.0)), Axis(1, "level", 7), Axis(2, "level", 100_001)


def example(seed, n_rows, n_tilings=6, max_tiles=64):
    """Return codes, tilings, and the matrix of zeros and ones that they stand for."""
    rng = np.random.default_rng(seed)
    codes = np.array([rng.integers(axis.max_code + 1, size=n_rows) for axis in AXES], np.uint32)
    sampler = CandidateSampler(AXES, rng)
    tilings = sampler.tilings(sampler.shapes(n_tilings), max_tiles, max_tiles)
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
def test_looking_up_and_scattering_are_products_with_the_matrix(seed, n_rows, max_tiles):
    codes, tilings, A = example(seed, n_rows, max_tiles=max_tiles)
    rng = np.random.default_rng(seed)
    weights, values = rng.normal(size=(2, tilings.n_tiles)), rng.normal(size=(2, n_rows))
    scores = tilings.scores(codes, weights)
    tilings.scatter(codes, values, sums := np.zeros_like(weights))
    np.testing.assert_allclose(scores, weights @ A.T, atol=1e-12)
    np.testing.assert_allclose(sums, values @ A, atol=1e-10)
    tilings.check(AXES)  # which requires a weight for every tile


@given(st.lists(st.integers(-5, 5), max_size=9, unique=True))
def test_a_rank_counts_the_edges_below(edges):
    edges, values = np.sort(np.array(edges, float)), np.r_[-6:6:0.5, np.nan]
    find_bins(values, edges, 77, codes := np.empty(len(values), np.uint32))
    np.testing.assert_array_equal(codes, [*np.searchsorted(edges, values[:-1]), 77])


@pytest.mark.parametrize("n_segments", [0, 3])
def test_left_out_steps_and_their_gains_equal_their_definitions(n_segments):
    codes, tilings, A = example(0, 2500, max_tiles=2**12)
    derivatives = np.random.default_rng(0).random((2, 2500, 2), np.float32) - np.float32([0.4, 0])
    segments, shrinkages = (np.arange(2500) % 3).astype(np.int8), np.float32([2, 9])
    if not n_segments:
        derivatives[..., 1] = 0.7  # where the gain is exact
    given = codes, tilings.cuts, tilings.masks, tilings.sizes
    gains = kernels.left_out_gains(*given, derivatives, shrinkages, segments, n_segments)
    left_out_with = segments if n_segments else np.arange(2500)
    apart = left_out_with[:, None] != left_out_with
    g, h = np.moveaxis(derivatives, 2, 0)
    for index in 0, 5:
        tiles = A[:, slice(*tilings.starts[index : index + 2])]
        others = (tiles @ tiles.T).toarray() * apart
        step = g @ others / (h @ others + 9)
        tiling = tilings.one(index)
        steps = kernels.left_out_steps(codes, *tiling, derivatives, 9, segments, n_segments)
        np.testing.assert_allclose(steps, step, atol=1e-5)
        assert gains[index, 1] == pytest.approx(np.sum(step * g - h * step**2 / 2), rel=1e-3)


METHODS = pytest.mark.parametrize(("method", "atol"), [("passes", 1e-6), ("backfit", 1e-3)])


def solved(method, loss, Y, offsets):
    """Return the tiles' weights, their matrix, the rows' weights, and each tile's penalty."""
    codes, tilings, A = example(0, Y.shape[1])
    w = np.random.default_rng(0).uniform(0.5, 2, Y.shape[1])
    ridge = np.linspace(0.5, 3, len(tilings))
    rows = Coded(codes, offsets, np.empty((0, len(w))), Y, w, np.zeros(len(w), np.int8))
    weights, loss = np.zeros((len(Y), tilings.n_tiles)), make_loss(loss)
    if method == "passes":
        objective = TileObjective(Spool([rows]), loss, tilings)
        chebyshev_steps(partial(objective.under_penalties, ridge), weights, 2000, tol=1e-10)
    else:
        with mock.patch("daskelm._terms.tiles.backfit._MIN_STEPS", 20_000):
            fit = backfit(rows, loss, tilings, ridge, 0, on_threads)
        weights = fit.unit * fit.weights
    return weights, A, w, np.repeat(ridge, np.diff(tilings.starts))


@METHODS
def test_the_read_out_equals_a_direct_sparse_solve(method, atol):
    Y, offsets = np.random.default_rng(1).normal(size=(2, 3, 500))
    weights, A, w, ridge = solved(method, "squared_error", Y, offsets)
    normal = A.T @ sp.diags_array(w) @ A + sp.diags_array(ridge)
    np.testing.assert_allclose(
        weights.T, spsolve(normal.tocsc(), A.T @ (w * (Y - offsets)).T), atol=atol
    )


@pytest.mark.parametrize("n_classes", [2, 4])
@METHODS
def test_log_loss_equals_logistic_regression(n_classes, method, atol):
    labels = np.random.default_rng(1).integers(n_classes, size=500)
    Y = np.where(labels == np.arange(n_classes)[n_classes == 2 :, None], 1.0, -1.0)
    weights, A, w, ridge = solved(method, "log_loss", Y, np.zeros_like(Y))
    expected = LogisticRegression(fit_intercept=False, tol=1e-10, max_iter=10**4)
    expected.fit(A @ sp.diags_array(ridge**-0.5), labels, w)
    np.testing.assert_allclose(weights, expected.coef_ / np.sqrt(ridge), atol=max(atol, 1e-4))


def test_passes_hold_no_more_arrays_than_their_budget():
    codes, tilings, _ = example(0, 100, n_tilings=40, max_tiles=2**15)
    Y = np.random.default_rng(0).normal(size=(1, 100))
    rows = Coded(codes, 0 * Y, np.empty((0, 100)), Y, np.ones(100), np.zeros(100, np.int8))
    objective = TileObjective(Spool([rows]), make_loss("squared_error"), tilings)
    evaluate = partial(objective.under_penalties, np.ones(len(tilings)))
    evaluate(np.zeros((1, tilings.n_tiles)), False)  # This compiles the loops.
    tracemalloc.start()
    chebyshev_steps(evaluate, np.zeros((1, tilings.n_tiles)), 3)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.05 * budget._SOLVER_BYTES_PER_WEIGHT * tilings.n_tiles


def test_tilings_that_lead_outside_their_weights_are_refused():
    _, tilings, _ = example(0, 5)
    with pytest.raises(ValueError, match="do not fit"):
        Tilings(tilings.cuts, tilings.masks, tilings.starts // 2).check(AXES)


def test_a_sweep_gives_each_tiles_curvature():
    codes, tilings, A = example(0, 300)
    Y, w = np.random.default_rng(0).uniform(0.5, 2, (2, 1, 300))
    rows = Coded(codes, np.zeros((1, 300)), np.empty((0, 300)), Y, w[0], np.zeros(300, np.int8))
    loss = make_loss("squared_error")
    curvatures = backfit(rows, loss, tilings, np.ones(len(tilings)), 0, on_threads).curvatures
    np.testing.assert_allclose(curvatures, (w * loss.curvature(Y, Y)) @ A, rtol=1e-4)


@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
def test_a_backfit_is_the_same_by_parts_of_the_rows_and_on_any_threads(loss):
    codes, tilings, _ = example(0, 5000)
    Y = 2.0 * np.eye(3)[:, codes[1] % 3] - 1
    rows = Coded(codes, 0 * Y, np.empty((0, 5000)), Y, np.ones(5000), np.zeros(5000, np.int8))

    def solved_on(n_threads):
        with dask.config.set(num_workers=n_threads), thread_pool() as threads:
            fit = backfit(rows, make_loss(loss), tilings, np.ones(6), 0, threads)
        return fit.unit * fit.weights, fit.curvatures

    whole = solved_on(1)
    np.testing.assert_array_equal(solved_on(3), whole)
    with mock.patch("daskelm._terms.tiles.backfit._MIN_PART_ROWS", 700):
        by_parts = solved_on(1)
        np.testing.assert_array_equal(solved_on(3), by_parts)
    np.testing.assert_allclose(by_parts, whole, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
@pytest.mark.parametrize(("first_penalty", "base_noise"), [(0.5, 0.3), (15, 3), (500, 1)])
def test_tuning_by_interpolation_does_as_well_as_a_whole_grid(loss, first_penalty, base_noise):
    codes, tilings, A = example(0, 6000)
    rng, loss, zero = np.random.default_rng(0), make_loss(loss), np.zeros(1)
    signal = A @ rng.normal(0, 0.5, tilings.n_tiles)
    known, base_error, noise = rng.normal(size=(3, 1, 6000))
    Y, base = np.sign(signal + known + noise), (known + base_noise * base_error) / 2
    rows = Coded(codes, base, np.empty((0, 6000)), Y, np.ones(6000), np.zeros(6000, np.int8))
    sample, validation = rows[np.arange(6000) < 4000], rows[np.arange(6000) >= 4000]
    comparison, penalties = LossComparison(validation, loss), np.full(6, float(first_penalty))

    def loss_of(penalty, share, fit=None):
        blend = Blend(share, zero)
        fit = fit or backfit(blend.coded(sample), loss, tilings, penalty * penalties, 0, on_threads)
        of_tiles = fit.unit * tilings.scores(validation.codes, fit.weights)
        return comparison.total_loss(blend.scores(validation) + of_tiles)

    least = min(loss_of(2.0**k, share) for k in range(-6, 9) for share in np.linspace(0, 1, 5))
    setting, interpolated = tune(sample, comparison, tilings, penalties, zero, 0, on_threads)
    assert loss_of(*setting) < 1.01 * least
    assert loss_of(*setting, interpolated) < 1.01 * least
