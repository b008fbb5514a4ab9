"""The parts of the iterative solvers, each against its definition or against scikit-learn."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import ElasticNet

from daskelm._data.rows.block import Block
from daskelm._data.split.splitters import Split
from daskelm._math.arrays import Stacked, spans
from daskelm._math.losses import make_loss
from daskelm._math.optimise.apg_lbfgs import Penalty, Point, apg
from daskelm._math.optimise.quadratic import FactoredCurvature, QuadraticSolver
from daskelm._terms.dense.readout.descent import shift_to_least_penalty
from daskelm._terms.dense.readout.loss_pass import PassRequest, loss_sums
from daskelm._terms.dense.readout.sampled_hessian import sample_rows
from tests.helpers import classification, frozen, weights


@pytest.mark.parametrize(("loss", "k"), [("log_loss", 1), ("log_loss", 3), ("squared_error", 1)])
def test_gradient_and_curvature_match_differences(loss, k):
    X, y = classification(80, classes=max(k, 2))
    Y = np.where(y[:, None] == (np.arange(k) if k > 1 else 1), 1.0, -1.0)
    block, layer = Block(X, Y, weights(80)), frozen(X, 6).estimator._features.layer
    coef, step = 0.3 * np.random.default_rng(0).normal(size=(2, 1, k, layer.width + 1))

    def at(point, form=None):
        split = Split(np.ones((1, 1), bool), np.zeros((1, 1), bool))
        return loss_sums(block, layer, PassRequest(make_loss(loss), point, split, form))

    here, above, below = at(coef, "full"), at(coef + 1e-6 * step), at(coef - 1e-6 * step)
    slope = (above.training_loss[0] - below.training_loss[0]) / 2e-6
    assert slope == pytest.approx(np.vdot(here.gradient, step), 1e-6)
    change, (curvature,) = (above.gradient - below.gradient).ravel() / 2e-6, here.curvatures.items
    np.testing.assert_allclose(
        curvature.items[0] @ step.ravel(), change, atol=1e-3 * abs(change).max()
    )


def test_sampled_rows_are_unbiased_however_they_are_joined():
    rng = np.random.default_rng(0)
    H, w, errors = rng.normal(size=(60, 3)), 1 + rng.random((60, 2)), rng.random((60, 2))
    estimates = []
    for draws in rng.random((1000, 60)):
        a, b, c = (
            sample_rows(H[rows], w[rows], errors[rows], draws[rows], 20) for rows in spans(60, 20)
        )
        sample, other = (a + b) + c, a + (b + c)
        assert len(sample.H) == 20 and sample.threshold == other.threshold
        np.testing.assert_array_equal(sample.H, other.H)
        estimates.append(sample.unbiased_weights.T @ sample.H**2)
    error = np.std(estimates, axis=0) / np.sqrt(len(estimates))
    assert (abs(np.mean(estimates, axis=0) - w.T @ H**2) < 5 * error).all()
    assert (error < 0.04 * w.T @ H**2).all()


def least_squares(seed, n, d):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(n, d)) + rng.normal(size=(n, 1))
    return A, A[:, 0] - A[:, 1] + rng.normal(size=n)


def reference(A, y, alpha, ratio):
    options = {"fit_intercept": False, "tol": 1e-13, "max_iter": 10**6}
    return ElasticNet(alpha, l1_ratio=ratio, **options).fit(A, y).coef_


def test_plain_apg_finds_the_optimum_faster_than_gradient_descent():
    A, y = least_squares(0, 60, 20)
    calls = []

    def smooth(points):
        calls.append(1)
        return [Point(b, np.mean((A @ b - y) ** 2) / 2, A.T @ (A @ b - y) / 60) for b in points]

    penalty = Penalty(np.full(20, 0.02), np.full(20, 0.02))
    (start,) = smooth([np.zeros(20)])

    def proximal_step(point, penalty, lipschitz):
        moved = point.coef - point.smooth_gradient(penalty) / lipschitz
        coef = np.sign(moved) * (abs(moved) - penalty.l1 / lipschitz).clip(0)
        return coef, np.sum((coef - point.coef) ** 2)

    minimum = apg(smooth, proximal_step, penalty, start, tolerance=1e-10, max_iter=5000)
    expected = reference(A, y, 0.04, 0.5)
    np.testing.assert_allclose(minimum.coef, expected, atol=1e-8)
    np.testing.assert_array_equal(minimum.coef == 0, expected == 0)
    assert len(calls) < 400  # without momentum it takes over 1000


@given(st.integers(0, 999), st.integers(2, 60), st.sampled_from([0.0, 0.01]))
def test_the_active_set_copes_with_equal_columns_free_coefficients_and_any_start(seed, n, l2):
    (A, y), rng = least_squares(seed, n, 25), np.random.default_rng(seed)
    A = np.column_stack([A, A[:, :3], np.zeros(n), np.ones(n)])
    penalty = Penalty(*np.outer([0.02, l2], np.arange(30) < 29))
    start, curvature = rng.normal(size=30) * (rng.random(30) < 0.5), A.T @ A / n
    coef, _ = QuadraticSolver(curvature).solve(A.T @ y / n, penalty, start, 1e-10, 200)
    assert abs(penalty.violation(coef, A.T @ (A @ coef - y) / n)).max() < 1e-9


@given(
    st.integers(0, 999),
    st.sampled_from([0.2, 1.0]),
    st.sampled_from([(40, 15), (15, 40)]),
    st.booleans(),
)
def test_quadratic_solver_matches_coordinate_descent(seed, ratio, shape, factored):
    (n, d), (A, y) = shape, least_squares(seed, *shape)
    curvature = FactoredCurvature(Stacked.of(A / np.sqrt(n))) if factored else A.T @ A / n
    penalty = Penalty(np.full(d, 0.03 * ratio), np.full(d, 0.03 * (1 - ratio)))
    coef, violation = QuadraticSolver(curvature).solve(
        A.T @ y / n, penalty, np.zeros(d), 1e-11, 200
    )
    assert violation <= 1e-11
    np.testing.assert_allclose(coef, reference(A, y, 0.03, ratio), atol=1e-6)


@given(st.integers(0, 999), st.integers(3, 6), st.sampled_from([0, 0.3, 1]))
def test_shifting_all_classes_finds_the_least_penalty(seed, k, ratio):
    coef = np.random.default_rng(seed).normal(size=(1, k, 1))
    penalty = Penalty(np.full(coef.shape, ratio), np.full(coef.shape, 1 - ratio))
    best = min(penalty(coef - shift) for shift in np.linspace(-3, 3, 601))
    assert penalty(shift_to_least_penalty(coef, penalty)) <= best + 1e-12


def test_stacked_equals_the_dense_matrix():
    rng = np.random.default_rng(0)
    left, right = (
        sp.random_array((9, 6), density=0.3, format="csr", random_state=rng),
        rng.normal(size=(9, 3)),
    )
    mean, scale = rng.normal(size=9), rng.random(9)
    ours = Stacked.of(right, left).centred(mean).scale_rows(scale)
    full = scale[:, None] * (np.hstack([left.toarray(), right]) - mean)
    values = rng.normal(size=(9, 2))
    np.testing.assert_allclose(ours @ values, full @ values)
    np.testing.assert_allclose(ours.transposed_dot(values), full.T @ values)
    np.testing.assert_allclose(ours.inner(ours), full @ full.T)
    np.testing.assert_allclose(ours.squared_norms(), np.sum(full**2, axis=1))
    np.testing.assert_allclose(ours.columns(np.array([1, 7])).toarray(), full[:, [1, 7]])
