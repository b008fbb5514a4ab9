"""Preconditioned L-BFGS, for penalties without an L1 term."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from daskelm._math.arrays import Floats
from daskelm._math.optimise.proximal import P, Penalty, Point

_MEMORY = 30
_LENGTHS = np.array([1, 1 / 3, 1 / 9])


def lbfgs(
    evaluate: Callable[[Sequence[Floats]], Sequence[P]],
    precondition: Callable[[Floats, Floats], Floats],
    penalty: Penalty,
    start: P,
    *,
    tolerance: float,
    max_iter: int,
    memory: int = _MEMORY,
) -> P:
    """Minimise loss plus ridge penalty. ``precondition(coef, gradient)`` gives a Newton-like step.

    Where a metric is wrong in a few directions, APG must shorten its steps in all of them. This
    learns those directions from past steps. Each call of ``evaluate`` tries three step lengths.
    SciPy's L-BFGS takes no preconditioner, and would spend a pass on each length.
    """

    def slope(point: Point) -> Floats:
        return point.gradient + penalty.l2 * point.coef

    history: deque[tuple[Floats, Floats]] = deque(maxlen=memory)
    best, lengths = start, _LENGTHS
    for _ in range(max_iter):
        if best.violation(penalty) <= tolerance:
            break
        direction = _direction(slope(best), history, partial(precondition, best.coef))
        # By convexity a point that still slopes down is lower, even where rounding hides that.
        lower = [
            point
            for point in evaluate([best.coef + length * direction for length in lengths])
            if np.vdot(slope(point), direction) <= 0
            or point.objective(penalty) < best.objective(penalty)
        ]
        if not lower:
            lengths = lengths[-1] / 3 * _LENGTHS
            continue
        new = min(lower, key=lambda point: abs(np.vdot(slope(point), direction)))
        move, change = new.coef - best.coef, slope(new) - slope(best)
        if np.vdot(move, change) > 0:
            history.append((move, change))
        best, lengths = new, _LENGTHS
    return best


def _direction(
    gradient: Floats,
    history: Sequence[tuple[Floats, Floats]],
    precondition: Callable[[Floats], Floats],
) -> Floats:
    """The two-loop recursion. ``precondition`` turns a gradient into the metric's own step."""
    shares = []
    for move, change in reversed(history):
        shares.append(np.vdot(move, gradient) / np.vdot(move, change))
        gradient = gradient - shares[-1] * change
    direction = precondition(gradient)
    for (move, change), share in zip(history, reversed(shares), strict=True):
        direction -= (share + np.vdot(change, direction) / np.vdot(move, change)) * move
    return direction
