"""Minimisers that evaluate the objective once a step, which is one pass over the rows."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from daskelm._math.arrays import Floats
from daskelm._math.kernels.vectors import advance, turn


class Outcome(NamedTuple):
    n_steps: int
    status: Literal["converged", "stopped at its budget"]


class Measured(NamedTuple):
    """The objective at a point, with flat arrays that the minimiser may overwrite."""

    value: float
    gradient: Floats
    diagonal: Floats | None  # the preconditioner, if it was asked for


Objective = Callable[[Floats, bool], Measured]


# Chebyshev iteration of the fourth kind, at one evaluation a step.
#
# It needs only an upper bound on the curvature, and k steps go about as far as 2k(k + 1)/3 gradient
# steps (Lottes, 2023). Its coefficients are fixed, so unlike conjugate gradients it does not
# magnify
# the rounding by which workers and chunks differ.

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


_METRIC_LIFE = 8  # steps; measuring it adds half to the cost of one
_SLACK = 1.2  # on the metric's bound; with momentum, steps diverge from 4/3 on


def projected_gradients(
    objective: Objective,
    project: Callable[[Floats, Floats], None],
    weights: Floats,
    most_evaluations: int,
    tol: float = 0.0,
) -> Outcome:
    """Improve ``weights`` in place. They are within the set whenever this stops.

    The objective's diagonal is the metric, and should bound its curvature. ``project(point,
    metric)`` moves a flat point in place to the nearest one of the set. Where the curvature
    proves larger, the step is taken back and later ones are shorter.
    """
    kept = weights.reshape(-1)
    ahead, length, age, n_steps = kept.copy(), 1.0, 0, 0
    metric = before = enough = None
    for _evaluation in range(most_evaluations):
        _, gradient, diagonal = objective(ahead.reshape(weights.shape), not age % _METRIC_LIFE)
        if before is not None:
            move, safe = ahead - before[0], before[2]
            bound = _SLACK * (move * metric) @ move / length
            if not move @ (gradient - before[1]) <= bound:  # or is NaN
                kept[:] = ahead = safe
                length, age, before = length / 2, 0, None
                continue
        metric = metric if diagonal is None else diagonal
        assert metric is not None
        new = ahead - length * gradient / metric
        project(new, metric)
        before, pull = (ahead, gradient, kept.copy()), (ahead - new) * metric
        squares, progress = pull @ (ahead - new) / length**2, new - kept
        enough = tol**2 * squares if enough is None else enough
        kept[:], n_steps = new, n_steps + 1
        if squares <= enough:
            return Outcome(n_steps, "converged")
        age = 0 if pull @ progress > 0 else age + 1  # the momentum has led uphill
        ahead = new + max(age - 1, 0) / (age + 2) * progress
    return Outcome(n_steps, "stopped at its budget")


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
