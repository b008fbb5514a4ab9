"""APG and L-BFGS, two minimisers of a smooth convex loss plus an elastic-net penalty.

That objective is equation 6 of paper 2 (Guo, "Extreme Learning Machine with Elastic Net
Regularization"), in which the L2 term is the squared norm. The accelerated proximal gradient method
(APG) is that paper's solver. L-BFGS serves where there is no L1 term.

Computing the loss may take a pass over data that do not fit in memory, and one pass can serve
several sets of coefficients at little extra cost. So both minimisers are given a function,
``evaluate``, that takes a list of coefficient arrays and returns a `Point` for each, and they call
it once per iteration. Both stop when the violation is small: the largest entry of the objective's
smallest subgradient, which is zero at the optimum.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np

from daskelm._math.arrays import Floats

_MAX_ROUNDING_RISE = 1e-3  # Rounding cannot explain a larger relative rise of the objective.
_MOMENTUM_AFTER_RESTART = 0.3  # This is about what Nesterov's schedule begins with.
# APG compares the curvature that a step met with the one that it assumed. A ratio of 1 is ideal,
# and from 2 on the steps would diverge.
_MAX_CURVATURE_RATIO = 1.3  # Above this, the step is redone at half the length.
_LOW_CURVATURE_RATIO = 0.5  # Below this, the next step is a little longer.
BACKTRACKING_DIVISOR = 3  # A line search shortens a step by this factor.
# L-BFGS tries these multiples of its step together.
_TRIAL_LENGTHS = 1 / BACKTRACKING_DIVISOR ** np.arange(3)


@dataclass(frozen=True)
class Penalty:
    """The elastic net ``sum(l1 * abs(coef) + l2 / 2 * coef**2)``, with vectors l1 and l2."""

    l1: Floats
    l2: Floats

    def __call__(self, coef: Floats) -> float:
        return float(np.sum(self.l1 * np.abs(coef) + self.l2 / 2 * coef**2))

    def violation(self, coef: Floats, gradient: Floats) -> Floats:
        """Return the smallest subgradient of loss plus penalty, given the gradient of the loss."""
        away_from_zero = gradient + self.l2 * coef + self.l1 * np.sign(coef)
        at_zero = gradient - gradient.clip(-self.l1, self.l1)  # This is soft thresholding.
        return np.where(coef != 0, away_from_zero, at_zero)


@dataclass(frozen=True)
class Point:
    """Coefficients, with the loss and its gradient there. Neither includes the penalty."""

    coef: Floats
    loss: float
    gradient: Floats

    def objective(self, penalty: Penalty) -> float:
        """Return the loss plus the penalty."""
        return self.loss + penalty(self.coef)

    def smooth_gradient(self, penalty: Penalty) -> Floats:
        """Return the gradient of the loss plus the L2 term."""
        return self.gradient + penalty.l2 * self.coef

    def violation(self, penalty: Penalty) -> float:
        """Return the largest absolute entry of the objective's smallest subgradient."""
        return float(np.abs(penalty.violation(self.coef, self.gradient)).max())


# A caller may keep more in a subclass of `Point`, and gets that subclass back.
PointT = TypeVar("PointT", bound=Point)


# APG's preconditioner is a *metric*: an approximation of the loss's Hessian, to measure distances.
# A proximal step takes a point, the penalty and a factor ``lipschitz``. It minimises the linearised
# smooth terms, plus the L1 term, plus ``lipschitz / 2`` times the squared distance from the point,
# and returns the new coefficients and that squared distance. The L2 term counts as smooth and adds
# to the metric, so that a larger ``lipschitz`` shortens the step even where the loss seemed flat.
ProximalStep: TypeAlias = Callable[[Point, Penalty, float], tuple[Floats, float]]


def apg(
    evaluate: Callable[[Sequence[Floats]], Sequence[PointT]],
    proximal_step: ProximalStep,
    penalty: Penalty,
    start: PointT,
    *,
    tolerance: float,
    max_iter: int,
) -> PointT:
    """Return the minimum of loss plus penalty, by the accelerated proximal gradient method.

    An iteration takes a step from the extrapolated point (paper 2, equation 7), and extrapolates
    along the progress that this made (equation 8). It evaluates both together, so one pass over
    the data checks a step and prepares the next. There are two differences from the paper.

    - The L1 term is handled by a proximal step. The paper adds ``sign(coef)`` to the gradient,
      which gives no exact zeros.
    - After the first step since a restart, the momentum is 1 (the "greedy FISTA" of Liang, Luo
      and Schönlieb), and steps grow while the loss curves less than the metric says. Together
      these save about a third of the passes of Nesterov's schedule with plain backtracking.
    """
    current = extrapolated = start
    lipschitz = 1.0  # the assumed curvature, as a multiple of the metric's
    restarted = True
    for _ in range(max_iter):
        if current.violation(penalty) <= tolerance:
            break
        coef, squared_distance = proximal_step(extrapolated, penalty, lipschitz)
        progress = coef - current.coef
        momentum = _MOMENTUM_AFTER_RESTART if restarted else 1.0
        stepped, next_extrapolated = evaluate([coef, coef + momentum * progress])

        # The curvature along the step is found from gradients, since differences of the loss
        # itself drown in rounding long before the tolerance is met.
        step = coef - extrapolated.coef
        curvature = np.vdot(stepped.gradient - extrapolated.gradient + penalty.l2 * step, step)
        assumed_curvature = lipschitz * squared_distance
        # A step far into the straight part of log loss meets little curvature, however high it
        # lands, so the objective is checked too.
        previous = extrapolated.objective(penalty)
        has_risen = stepped.objective(penalty) > previous + _MAX_ROUNDING_RISE * abs(previous)
        if has_risen or curvature > _MAX_CURVATURE_RATIO * assumed_curvature:
            lipschitz *= 2
            continue
        if curvature < _LOW_CURVATURE_RATIO * assumed_curvature:
            lipschitz *= 0.9

        # Restart, which drops the momentum, if going on in this direction would lead uphill.
        restarted = bool(np.vdot(penalty.violation(coef, stepped.gradient), progress) > 0)
        current = stepped
        extrapolated = stepped if restarted else next_extrapolated
    return current


def lbfgs(
    evaluate: Callable[[Sequence[Floats]], Sequence[PointT]],
    precondition: Callable[[Floats, Floats], Floats],
    penalty: Penalty,
    start: PointT,
    *,
    tolerance: float,
    max_iter: int,
    memory: int = 30,
) -> PointT:
    """Return the minimum of the loss plus a penalty without an L1 term, by preconditioned L-BFGS.

    ``precondition(coef, gradient)`` returns an approximate Newton step, which points downhill.
    Where such an approximation is wrong in a few directions, APG must shorten its steps in all of
    them, whereas L-BFGS learns those directions from its last ``memory`` steps.

    Each call of ``evaluate`` tries several step lengths. SciPy's L-BFGS would spend a pass on each
    length, and takes no preconditioner.
    """
    gradient_at = partial(Point.smooth_gradient, penalty=penalty)
    history: deque[tuple[Floats, Floats]] = deque(maxlen=memory)
    current = start
    lengths = _TRIAL_LENGTHS
    for _ in range(max_iter):
        if current.violation(penalty) <= tolerance:
            break
        gradient = gradient_at(current)
        direction = _lbfgs_direction(gradient, history, partial(precondition, current.coef))
        # By convexity, a point that still slopes downwards is lower, even if rounding hides that.
        improved = [
            trial
            for trial in evaluate([current.coef + length * direction for length in lengths])
            if np.vdot(gradient_at(trial), direction) <= 0
            or trial.objective(penalty) < current.objective(penalty)
        ]
        if not improved:
            lengths = lengths[-1] / BACKTRACKING_DIVISOR * _TRIAL_LENGTHS
            continue
        # The flattest point is the nearest to the minimum along the line.
        best = min(improved, key=lambda trial: abs(np.vdot(gradient_at(trial), direction)))
        step = best.coef - current.coef
        gradient_change = gradient_at(best) - gradient
        if np.vdot(step, gradient_change) > 0:
            history.append((step, gradient_change))
        current = best
        lengths = _TRIAL_LENGTHS
    return current


def _lbfgs_direction(
    gradient: Floats,
    history: Sequence[tuple[Floats, Floats]],
    precondition: Callable[[Floats], Floats],
) -> Floats:
    """Return the descent direction, by the two-loop recursion of L-BFGS.

    ``history`` holds the past steps with the changes of the gradient along them, the oldest first.
    """
    multiples = []
    for step, change in reversed(history):
        multiples.append(np.vdot(step, gradient) / np.vdot(step, change))
        gradient = gradient - multiples[-1] * change
    direction = precondition(gradient)
    for (step, change), multiple in zip(history, reversed(multiples), strict=True):
        direction -= (multiple + np.vdot(change, direction) / np.vdot(step, change)) * step
    return direction
