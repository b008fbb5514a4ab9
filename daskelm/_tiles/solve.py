"""The tiles' read-out, by preconditioned conjugate gradients at one pass a step.

It minimises ``sum(weight * loss(offset + the weights of a row's tiles)) + sum(ridge * w**2) / 2``,
where each tiling has its own ridge.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from daskelm._arrays import Bools, Floats
from daskelm._codes.coded import Coded, Offset
from daskelm._kernels.packing import Packed, Travelling
from daskelm._losses.base import Loss
from daskelm._optimise.conjugate import conjugate_gradients
from daskelm._optimise.objective import Measured, Outcome
from daskelm._optimise.projected import projected_gradients
from daskelm._rows.block import Sums
from daskelm._rows.spool import Spool
from daskelm._tiles import kernels
from daskelm._tiles.order import MOST_STEPS, SLOWER
from daskelm._tiles.tilings import Tilings

# The preconditioner is a tile's curvature plus this many ridges: tilings overlap, so a tile's own
# curvature overstates how freely it can move. One is quicker for 12 steps, and four for 16.
_DAMPING = 2


@dataclass(frozen=True)
class TileSums(Sums):
    """The weighted loss, and its first and perhaps second derivative in each tile's weight."""

    loss: float
    gradient: Floats
    curvature: Floats | None

    def __reduce__(self) -> tuple:
        # Curvatures differ widely within a run, and their roots less so.
        roots = None if self.curvature is None else Packed.of(np.sqrt(self.curvature))
        return _arrived, (self.loss, Packed.of(self.gradient), roots)


def _arrived(loss: float, gradient: Packed, roots: Packed | None) -> TileSums:
    return TileSums(loss, gradient.values, roots.values**2 if roots else None)


@dataclass(frozen=True)
class Problem:
    """The loss's part of the objective. ``train`` says which segments it sums over."""

    tilings: Tilings
    loss: Loss
    offset: Offset
    train: Bools

    def scores(self, rows: Coded, weights: Floats) -> Floats:
        self.tilings.look_up(rows.codes, weights, scores := self.offset(rows))
        return scores

    def sums(self, pieces: Iterable[Coded], weights: Floats, curvature: bool) -> TileSums:
        """Over any number of pieces, in one array."""
        gradient, value = np.zeros_like(weights), 0.0
        second = np.zeros_like(weights) if curvature else None
        for rows in pieces:
            scores, own = self.scores(rows, weights), rows.weights * self.train[rows.segments]
            losses, slopes = self.loss(scores.T, rows.Y.T)
            value += own @ losses
            values = np.multiply(slopes.T, own, out=np.empty_like(scores))
            self.tilings.scatter(rows.codes, values, gradient)
            if second is not None:
                np.multiply(self.loss.curvature(scores.T, rows.Y.T).T, own, out=values)
                self.tilings.scatter(rows.codes, values, second)
        return TileSums(value, gradient, second)

    def over(self, spool: Spool) -> Callable[[Floats, bool], TileSums]:
        """`sums` as a pass."""
        return lambda weights, curvature: spool.reduce(
            "tiles", _sums, self, Travelling(weights), curvature
        )


def _sums(
    pieces: Iterable[Coded], problem: Problem, weights: Travelling | Packed, curvature: bool
) -> TileSums:
    return problem.sums(pieces, weights.values, curvature)


def solve(
    measure: Callable[[Floats, bool], TileSums],
    tilings: Tilings,
    ridge: Floats,
    weights: Floats,
    n_passes: int,
    tol: float = 0.0,
    least_gain: float = 0.0,
) -> Outcome:
    """Improve ``weights`` in place, in at most ``n_passes`` calls of ``measure``."""

    def objective(point: Floats, curvature: bool) -> Measured:
        sums, diagonal = measure(point, curvature), None
        gradient = np.require(sums.gradient, requirements=["W", "C"])
        value = sums.loss + kernels.penalise(gradient, point, ridge, tilings.starts)
        if sums.curvature is not None:
            damping = np.repeat(_DAMPING * ridge, np.diff(tilings.starts))
            overlap = len(tilings) if tilings.order else 1  # projected steps need a bound
            diagonal = (overlap * sums.curvature + damping).ravel()
        return Measured(value, gradient.ravel(), diagonal)

    if tilings.order:
        n_passes = min(SLOWER * n_passes, MOST_STEPS)
        return projected_gradients(objective, tilings.order.project, weights, n_passes, tol)
    # If every tiling corrected the whole residual, each row would be corrected that many times.
    return conjugate_gradients(objective, weights, 1 / len(tilings), n_passes, tol, least_gain)
