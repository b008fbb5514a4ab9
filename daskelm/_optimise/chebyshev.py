"""Chebyshev iteration of the fourth kind, at one evaluation a step.

It needs only an upper bound on the curvature, and k steps go about as far as 2k(k + 1)/3 gradient
steps (Lottes, 2023). Its coefficients are fixed, so unlike conjugate gradients it does not magnify
the rounding by which workers and chunks differ.
"""

from collections.abc import Callable

import numpy as np

from daskelm._arrays import Floats
from daskelm._optimise.objective import Objective, Outcome

_CYCLE = 24  # steps; beginning anew then makes the convergence linear


def chebyshev_steps(
    objective: Objective,
    weights: Floats,
    most_evaluations: int,
    tol: float = 0.0,
    gains: Callable[[Floats], bool] = lambda _: True,
) -> Outcome:
    """Improve ``weights`` in place, while ``gains(weights)`` says that the last step was of use.

    The objective's diagonal should bound its curvature. Then no step leads above the value at which
    its cycle began. One that does is taken back with that cycle, and later ones are shorter.
    """
    flat, step = weights.reshape(-1), np.zeros(weights.size)
    length, k, n_steps, enough = 1.0, 0, 0, None
    for _evaluation in range(most_evaluations):
        value, gradient, diagonal = objective(weights, not k)
        if diagonal is not None:
            metric, start, highest = diagonal, flat.copy(), value + 1e-9 * abs(value)
        elif not value <= highest:  # or is NaN
            flat[:], length, k = start, length / 2, 0
            continue
        scaled = gradient / metric
        squares = gradient @ scaled
        enough = tol**2 * squares if enough is None else enough
        if squares <= enough:
            return Outcome(n_steps, "converged")
        scaled *= length * (8 * k + 4) / (2 * k + 3)
        step *= max(2 * k - 1, 0) / (2 * k + 3)
        step -= scaled
        flat += step
        del gradient, scaled  # each is as large as the model
        k, n_steps = (k + 1) % _CYCLE, n_steps + 1
        if not gains(weights):
            return Outcome(n_steps, "converged")
    return Outcome(n_steps, "stopped at its budget")
