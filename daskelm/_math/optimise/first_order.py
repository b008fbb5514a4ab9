"""Minimisers that evaluate the objective and its gradient once a step.

An evaluation is a pass over all training rows, so these methods do without line searches. Each
changes its ``weights`` in place, and is preconditioned by a *diagonal*: an estimate of the
objective's second derivative in each weight, by which the gradient is divided. There may be
millions of weights, so the code avoids temporary arrays of that size where it can.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from daskelm._math.arrays import Floats


class Outcome(NamedTuple):
    """How many steps a minimiser took, and why it ended."""

    n_steps: int
    status: Literal["converged", "stopped at its budget"]


class PointEvaluation(NamedTuple):
    """The objective at a point. The arrays are flat, and the minimiser may overwrite them."""

    value: float
    gradient: Floats
    diagonal: Floats | None


# An objective takes the weights, and whether the diagonal is wanted, which costs more to compute.
Objective = Callable[[Floats, bool], PointEvaluation]

_CHEBYSHEV_CYCLE = 24  # Restarting after so many steps makes the convergence linear.
_ROUNDING_SHARE = 1e-9  # An objective's value may be off by this share of itself.


def chebyshev_steps(
    objective: Objective,
    weights: Floats,
    max_evaluations: int,
    tol: float = 0.0,
    is_improving: Callable[[Floats], bool] = lambda _: True,
) -> Outcome:
    """Minimise by Chebyshev iteration of the fourth kind.

    It needs only an upper bound on the curvature, and k steps go about as far as 2k(k + 1)/3
    gradient steps (Lottes, 2023). Its coefficients are fixed, so unlike conjugate gradients it does
    not magnify rounding, which differs with the order in which workers add their sums.

    The objective's diagonal should be that upper bound. Then no step leads above the value at which
    its cycle of steps began. If one does, the cycle is undone and later steps are half as long.

    It has converged once the preconditioned gradient has shrunk by the factor ``tol``, or
    ``is_improving(weights)`` says that the latest step was of no use.
    """
    flat_weights = weights.reshape(-1)
    step = np.zeros(weights.size)
    step_size = 1.0
    k = n_steps = 0  # k counts the steps of the current cycle.
    threshold = None
    for _ in range(max_evaluations):
        value, gradient, diagonal = objective(weights, k == 0)
        if diagonal is not None:
            bound = diagonal
            cycle_start = flat_weights.copy()
            max_value = value + _ROUNDING_SHARE * abs(value)
        elif not value <= max_value:  # This form also catches NaN.
            flat_weights[:] = cycle_start
            step_size /= 2
            k = 0
            continue
        preconditioned = gradient / bound
        squared_norm = gradient @ preconditioned
        if threshold is None:
            threshold = tol**2 * squared_norm
        if squared_norm <= threshold:
            return Outcome(n_steps, "converged")
        denominator = 2 * k + 3
        preconditioned *= step_size * 4 * (2 * k + 1) / denominator
        step *= max(2 * k - 1, 0) / denominator
        step -= preconditioned
        flat_weights += step
        del gradient, preconditioned  # This frees their memory before the next evaluation.
        k = (k + 1) % _CHEBYSHEV_CYCLE
        n_steps += 1
        if not is_improving(weights):
            return Outcome(n_steps, "converged")
    return Outcome(n_steps, "stopped at its budget")


_STEPS_PER_DIAGONAL = 8  # Computing the diagonal adds half to the cost of a step.
# The curvature may exceed its bound by this factor. With momentum, steps diverge from 4/3 on.
_MAX_CURVATURE_RATIO = 1.2


def projected_gradients(
    objective: Objective,
    project: Callable[[Floats, Floats], None],
    weights: Floats,
    max_evaluations: int,
    tol: float = 0.0,
) -> Outcome:
    """Minimise within a convex set, by projected gradient steps with Nesterov's momentum.

    ``project(point, metric)`` moves a flat point in place to the nearest one of the set, with each
    squared difference weighted by ``metric``. The weights are within the set whenever this stops.

    The metric is the objective's diagonal, which should bound the curvature. If the curvature
    proves larger, the step is undone and later steps are half as long. It has converged once the
    projected gradient has shrunk by the factor ``tol``.
    """
    flat_weights = weights.reshape(-1)
    point = flat_weights.copy()  # The gradient is taken here, ahead of the weights by the momentum.
    step_size = 1.0
    k = n_steps = 0  # k counts the steps since the momentum was last reset.
    metric = previous = threshold = None
    for _ in range(max_evaluations):
        wants_diagonal = k % _STEPS_PER_DIAGONAL == 0
        _, gradient, diagonal = objective(point.reshape(weights.shape), wants_diagonal)
        if previous is not None:
            previous_point, previous_gradient, previous_weights = previous
            move = point - previous_point
            max_curvature = _MAX_CURVATURE_RATIO * (move * metric) @ move / step_size
            if not move @ (gradient - previous_gradient) <= max_curvature:  # This catches NaN too.
                flat_weights[:] = point = previous_weights
                step_size /= 2
                k = 0
                previous = None
                continue
        if diagonal is not None:
            metric = diagonal
        assert metric is not None
        new_weights = point - step_size * gradient / metric
        project(new_weights, metric)
        previous = point, gradient, flat_weights.copy()
        projected_gradient = (point - new_weights) * metric  # It is scaled by the step size.
        squared_norm = projected_gradient @ (point - new_weights) / step_size**2
        change = new_weights - flat_weights
        flat_weights[:] = new_weights
        n_steps += 1
        if threshold is None:
            threshold = tol**2 * squared_norm
        if squared_norm <= threshold:
            return Outcome(n_steps, "converged")
        k = 0 if projected_gradient @ change > 0 else k + 1  # Momentum that leads uphill is reset.
        point = new_weights + max(k - 1, 0) / (k + 2) * change
    return Outcome(n_steps, "stopped at its budget")


# `conjugate_gradients` fits a parabola along each step, whose end is the trial point. The parabola
# is trusted if it misses the trial point's value by at most this share of its second derivative
# along the step. Beyond the trial point the limit is stricter, since a loss with an exponential in
# it, such as Poisson's, soon departs from any parabola.
_MAX_MISFIT_TO_INTERPOLATE = 0.1
_MAX_MISFIT_TO_EXTRAPOLATE = 1e-6
# The objective's fall is averaged over this many steps before it can end a search, since the first
# steps mostly shift all weights alike, and gain little.
_PATIENCE = 3
_MAX_STEP_GROWTH = 4  # This limits the next step where no parabola says how far to go.
_SHRINK_AFTER_OVERFLOW = 0.1


def conjugate_gradients(
    objective: Objective,
    weights: Floats,
    step_size: float,
    max_evaluations: int,
    min_gain: float = 0.0,
) -> None:
    """Minimise by nonlinear conjugate gradients, from a first step of this ``step_size``.

    Each evaluation is at a trial point one step ahead. The slopes at both ends define a parabola
    along the step. If it fits, it gives the best multiple of the step, and the value and gradient
    there without another evaluation. On a quadratic, this is the linear conjugate gradient method.

    It stops early once no direction descends, or the last few steps have on average gained less
    than the share ``min_gain`` of the objective's value.
    """
    value, gradient, diagonal = objective(weights, True)
    assert diagonal is not None
    step = np.zeros_like(gradient)
    # There may be millions of weights, so the loop works in place, and in this one spare array.
    spare = np.empty_like(gradient)
    momentum = 0.0
    values = [value]
    # These say whether ``value`` and ``gradient`` are only a parabola's estimates, and whether they
    # must be replaced by true ones.
    is_from_parabola = must_evaluate_again = False
    for _ in range(max_evaluations - 1):
        if must_evaluate_again:  # Against too low a value, every step would look too long.
            value, gradient[:], _ = objective(weights, False)
            is_from_parabola = must_evaluate_again = False
            continue
        step *= momentum
        np.divide(gradient, diagonal, out=spare)
        spare *= step_size
        step -= spare
        descent = -(gradient @ step)
        if not descent > 0:
            return

        trial_point = np.add(weights, step.reshape(weights.shape), out=spare.reshape(weights.shape))
        trial_value, trial_gradient, _ = objective(trial_point, False)
        curvature = trial_gradient @ step + descent
        best_multiple = descent / curvature if curvature > 0 else 1.0
        misfit = max(best_multiple, 1) * abs(trial_value - (value - descent + curvature / 2))
        limit = _MAX_MISFIT_TO_INTERPOLATE if best_multiple <= 1 else _MAX_MISFIT_TO_EXTRAPOLATE
        if misfit <= limit * curvature + _ROUNDING_SHARE * abs(value):
            multiple = best_multiple
            value = value - best_multiple * descent / 2
            is_from_parabola = True
        elif trial_value < value:
            multiple = 1.0
            best_multiple = min(best_multiple, _MAX_STEP_GROWTH)
            value = trial_value
            is_from_parabola = False
        else:  # The step was too long, so a shorter one is tried.
            momentum = 0.0
            step_size *= min(
                best_multiple if np.isfinite(trial_value) else _SHRINK_AFTER_OVERFLOW, 0.5
            )
            must_evaluate_again = is_from_parabola
            continue

        weights += np.multiply(multiple, step, out=spare).reshape(weights.shape)
        gradient_change = np.subtract(trial_gradient, gradient, out=trial_gradient)
        gradient += np.multiply(multiple, gradient_change, out=spare)
        preconditioned = np.divide(gradient, diagonal, out=spare)
        squared_norm, beta_numerator = preconditioned @ gradient, preconditioned @ gradient_change
        del trial_gradient, gradient_change  # This frees their memory before the next evaluation.
        values.append(value)
        if min_gain and len(values) > _PATIENCE:
            mean_gain = (values[-1 - _PATIENCE] - value) / _PATIENCE
            if mean_gain < min_gain * abs(value):
                return
        # This is Hestenes and Stiefel's coefficient, which is dropped if it would lead uphill.
        beta = max(beta_numerator / curvature, 0) if curvature > 0 else 0.0
        step_size *= best_multiple
        momentum = step_size * beta if beta * (gradient @ step) < squared_norm else 0.0
