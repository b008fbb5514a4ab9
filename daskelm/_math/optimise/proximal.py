"""The elastic-net penalty, and the accelerated proximal gradient (APG) method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from daskelm._math.arrays import Floats, Ints

_OVERSHOOT = 1e-3  # a relative rise of the objective that no rounding explains
_FIRST_MOMENTUM = 0.3  # about Nesterov's, for the step after a restart
# The curvature along a step over the metric's, of which 1 is ideal and 2 diverges. Above the first
# the step is redone shorter; below the second later ones lengthen, and below the third at once.
_TOO_LONG, _SHORT, _FAR_TOO_SHORT = 1.3, 0.5, 0.04


@dataclass(frozen=True)
class Penalty:
    """``sum(l1 * |b| + l2 / 2 * b**2)``, with a strength per coefficient."""

    l1: Floats
    l2: Floats

    def __call__(self, coef: Floats) -> float:
        return float(np.sum(self.l1 * np.abs(coef) + self.l2 / 2 * coef**2))

    def __getitem__(self, index: Ints | int) -> "Penalty":
        return Penalty(self.l1[index], self.l2[index])

    def violation(self, coef: Floats, gradient: Floats) -> Floats:
        """The objective's smallest subgradient, given the loss's gradient; zero at the optimum."""
        moving = gradient + self.l2 * coef + self.l1 * np.sign(coef)
        return np.where(coef != 0, moving, _soft_threshold(gradient, self.l1))


def _soft_threshold(values: Floats, threshold: Floats) -> Floats:
    return values - values.clip(-threshold, threshold)


@dataclass(frozen=True)
class Point:
    """Coefficients, with the loss and its gradient there."""

    coef: Floats
    loss: float
    gradient: Floats

    def objective(self, penalty: Penalty) -> float:
        return self.loss + penalty(self.coef)

    def violation(self, penalty: Penalty) -> float:
        return float(np.abs(penalty.violation(self.coef, self.gradient)).max())


P = TypeVar("P", bound=Point)


class Metric(Protocol):
    """A stand-in for the loss's curvature: the preconditioner."""

    def step(self, point: Point, penalty: Penalty, lipschitz: float) -> tuple[Floats, float]:
        """Minimise linearised smooth terms, the L1 term and ``lipschitz / 2`` squared distances.

        Returns the minimiser and its squared distance from ``point``. The ridge term counts as
        smooth and adds to the metric, so steps shorten even where the loss seemed flat.
        """


@dataclass(frozen=True)
class Diagonal:
    """The metric in which a step is plain soft thresholding."""

    curvature: Floats

    def step(self, point: Point, penalty: Penalty, lipschitz: float) -> tuple[Floats, float]:
        curvature = self.curvature + penalty.l2
        size, slope = 1 / (lipschitz * curvature), point.gradient + penalty.l2 * point.coef
        coef = _soft_threshold(point.coef - size * slope, size * penalty.l1)
        return coef, float(np.sum(curvature * (coef - point.coef) ** 2))


def apg(
    evaluate: Callable[[Sequence[Floats]], Sequence[P]],
    metric: Metric,
    penalty: Penalty,
    start: P,
    *,
    tolerance: float,
    max_iter: int,
) -> P:
    """Minimise loss plus penalty until the optimality violation is at most ``tolerance``.

    Each iteration calls ``evaluate`` once, with the proximal step and with the point that momentum
    would carry it to. So one pass over the data judges a step and prepares the next.

    Momentum is full from the second step after a restart on (Liang, Luo and Schönlieb's "greedy
    FISTA"), and steps lengthen while the loss bends less than the metric. Together these save about
    a third of the passes of Nesterov's schedule with plain backtracking.
    """
    best = ahead = start
    lipschitz, restarted = 1.0, True
    for _ in range(max_iter):
        if best.violation(penalty) <= tolerance:
            break
        coef, distance = metric.step(ahead, penalty, lipschitz)
        momentum = _FIRST_MOMENTUM if restarted else 1.0
        new, beyond = evaluate([coef, coef + momentum * (coef - best.coef)])
        # The smooth terms' curvature along the step, from gradients: differences of the loss
        # itself drown in rounding long before the tolerance is met.
        move = coef - ahead.coef
        curvature = np.vdot(new.gradient - ahead.gradient + penalty.l2 * move, move)
        # A step far into the straight part of log loss bends little, however high it lands.
        before = ahead.objective(penalty)
        overshot = new.objective(penalty) > before + _OVERSHOOT * abs(before)
        if overshot or curvature > _TOO_LONG * lipschitz * distance:
            lipschitz *= 2
            continue
        if curvature < _FAR_TOO_SHORT * lipschitz * distance and restarted:
            lipschitz /= 4
        elif curvature < _SHORT * lipschitz * distance:
            lipschitz *= 0.9
        restarted = bool(np.vdot(penalty.violation(coef, new.gradient), coef - best.coef) > 0)
        best, ahead = new, new if restarted else beyond
    return best
