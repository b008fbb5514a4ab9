"""Nonlinear conjugate gradients against SciPy's minimisers."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.sparse.linalg import cg

from daskelm._math.optimise.first_order import PointEvaluation, conjugate_gradients


@pytest.mark.parametrize("n_steps", [1, 3, 6])
def test_a_quadratic_takes_the_steps_of_the_linear_method(n_steps):
    rng = np.random.default_rng(0)
    root, target = rng.normal(size=(40, 20)), rng.normal(size=20)
    hessian = root.T @ root

    def objective(point, _):
        gradient = hessian @ point - target
        return PointEvaluation(point @ (gradient - target) / 2, gradient, hessian.diagonal().copy())

    conjugate_gradients(objective, point := np.zeros(20), 0.01, n_steps + 1)
    expected, _ = cg(hessian, target, maxiter=n_steps, M=np.diag(1 / hessian.diagonal()))
    np.testing.assert_allclose(point, expected, atol=1e-8)


def test_poisson_fits_reach_their_optimum():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        H = (rng.random((300, 30)) < 0.15).astype(float)
        counts = rng.poisson(np.exp(H @ rng.normal(0, 0.6, 30)))

        def objective(point, _, H=H, counts=counts):
            means = np.exp(H @ point)
            value = means.sum() - counts @ H @ point + point @ point / 2
            return PointEvaluation(value, H.T @ (means - counts) + point, H.T @ means + 1)

        start = np.zeros(30)
        minimum = minimize(lambda point, f=objective: f(point, False)[:2], start, jac=True).fun
        conjugate_gradients(objective, point := start.copy(), 1 / 16, 40)
        excess = objective(point, False).value - minimum
        assert excess < 1e-3 * (objective(start, False).value - minimum), seed
