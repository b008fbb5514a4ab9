"""Chebyshev iteration against its known error polynomial, and its safeguards."""

import numpy as np
import pytest

from daskelm._math.optimise.first_order import PointEvaluation, chebyshev_steps

CURVATURES = np.geomspace(1e-3, 1, 50)


def bowl(bound, noise=0.0):
    """Return a quadratic objective that reports this ``bound`` on its curvature."""
    rng = np.random.default_rng(0)

    def objective(point, with_bound):
        gradient = CURVATURES * point * (1 + noise * rng.normal(size=len(point)))
        diagonal = np.full(len(point), bound) if with_bound else None
        return PointEvaluation(CURVATURES @ point**2 / 2, gradient, diagonal)

    return objective


@pytest.mark.parametrize("k", [1, 2, 7, 20])
def test_the_error_follows_the_polynomial_of_the_fourth_kind(k):
    point = np.ones(50)
    assert chebyshev_steps(bowl(1.0), point, k) == (k, "stopped at its budget")
    angles = np.arcsin(np.sqrt(CURVATURES))
    expected = np.sin((2 * k + 1) * angles) / ((2 * k + 1) * np.sin(angles))
    np.testing.assert_allclose(point, expected, atol=1e-12)


def test_rounding_is_not_magnified():
    chebyshev_steps(bowl(1.0), exact := np.ones(50), 20)
    chebyshev_steps(bowl(1.0, noise=1e-7), rounded := np.ones(50), 20)
    np.testing.assert_allclose(rounded, exact, atol=1e-6)


def test_a_bound_that_is_too_low_is_raised():
    point = np.ones(50)
    assert chebyshev_steps(bowl(0.05), point, 2000, 1e-9).status == "converged"
    np.testing.assert_allclose(point, 0, atol=1e-5)


def test_it_ends_with_the_step_that_gains_nothing():
    verdicts = iter([True, True, False])
    outcome = chebyshev_steps(bowl(1.0), np.ones(50), 99, is_improving=lambda _: next(verdicts))
    assert outcome == (3, "converged")
