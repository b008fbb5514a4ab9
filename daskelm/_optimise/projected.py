"""Accelerated gradient steps within a convex set, at one evaluation a step."""

from collections.abc import Callable

from daskelm._arrays import Floats
from daskelm._optimise.objective import Objective, Outcome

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
