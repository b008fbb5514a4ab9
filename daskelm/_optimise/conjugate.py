"""Preconditioned nonlinear conjugate gradients, at one evaluation a step."""

import numpy as np

from daskelm._arrays import Floats
from daskelm._kernels.vectors import advance, turn
from daskelm._optimise.objective import Objective, Outcome

_NEARLY_QUADRATIC = 0.1  # the misfit of a parabola, over the curvature, up to which it is trusted
_QUADRATIC = 1e-6  # that up to which it is followed beyond its step: an exponential soon leaves it
_PATIENCE = 3  # steps; the first ones only settle what all weights share, and gain little
_LONGEST_GROWTH = 4  # of a step's length, where no parabola says how far to go


def conjugate_gradients(
    objective: Objective,
    weights: Floats,
    length: float,
    most_evaluations: int,
    tol: float = 0.0,
    least_gain: float = 0.0,
) -> Outcome:
    """Improve ``weights`` in place, from a first step of ``length`` preconditioned gradients.

    An evaluation measures the objective one step ahead. Where that is quadratic, this gives the
    best length and the gradient there, so squared loss takes exact conjugate steps. It has
    converged once the preconditioned gradient has shrunk by ``tol``, no direction descends, or the
    last few steps have each gained less than ``least_gain`` of the objective on average.
    """
    value, gradient, diagonal = objective(weights, True)
    step, trial = np.zeros_like(gradient), np.empty_like(weights)
    state = weights.ravel(), gradient, step
    keep, enough, n_steps, values = 0.0, None, 0, [value]
    inferred = doubted = False  # of the value and gradient, which a parabola may have given
    for _evaluation in range(most_evaluations - 1):
        if doubted:  # against too low a value, every step would look too far
            value, gradient[:], _ = objective(weights, False)
            inferred = doubted = False
            continue
        if not (descent := -turn(*state, trial.ravel(), diagonal, keep, length)) > 0:
            return Outcome(n_steps, "converged")
        enough = tol**2 * descent / length if enough is None else enough
        tried, ahead, _ = objective(trial, False)
        curvature = ahead @ step + descent
        best = descent / curvature if curvature > 0 else 1.0
        misfit = max(best, 1) * abs(tried - (value - descent + curvature / 2))
        allowed = _NEARLY_QUADRATIC if best <= 1 else _QUADRATIC
        if misfit <= allowed * curvature + 1e-12 * abs(value):
            taken, value, inferred = best, value - best * descent / 2, True
        elif tried < value:
            taken, best, value, inferred = 1.0, min(best, _LONGEST_GROWTH), tried, False
        else:  # too far: try again with a shorter step
            keep, length = 0.0, length * min(best if np.isfinite(tried) else 0.1, 0.5)
            doubted = inferred
            continue
        squares, change, slope = advance(*state, ahead, diagonal, taken)
        n_steps += 1
        del ahead
        values.append(value)
        recent = values[-1 - _PATIENCE] - value if n_steps >= _PATIENCE else np.inf
        if squares <= enough or (least_gain and recent < _PATIENCE * least_gain * abs(value)):
            return Outcome(n_steps, "converged")
        # Hestenes and Stiefel's momentum, unless it would lead uphill.
        momentum = max(change / curvature, 0) if curvature > 0 else 0.0
        length *= best
        keep = length * momentum if momentum * slope < squares else 0.0
    return Outcome(n_steps, "stopped at its budget")
