"""The tiles' read-out, by preconditioned conjugate gradients at one pass a step.

It minimises ``sum(weight * loss(offset + the weights of a row's tiles)) + sum(ridge * w**2) / 2``,
where each tiling has its own ridge.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from daskelm._arrays import Bools, Floats, spans
from daskelm._codes.coded import Coded, Offset
from daskelm._losses.base import Loss
from daskelm._optimise.conjugate import Measured, Outcome, conjugate_gradients
from daskelm._optimise.projected import projected_gradients
from daskelm._rows.block import Sums
from daskelm._tiles import kernels
from daskelm._tiles.order import MOST_STEPS, SLOWER
from daskelm._tiles.tilings import Tilings

# The preconditioner is a tile's curvature plus this many ridges: tilings overlap, so a tile's own
# curvature overstates how freely it can move. One is quicker for 12 steps, and four for 16.
_DAMPING = 2
_SHARES = 8  # into which threads divide the work on rows in memory


@dataclass(frozen=True)
class TileSums(Sums):
    """The weighted loss, and its first and perhaps second derivative in each tile's weight."""

    loss: float
    gradient: Floats
    curvature: Floats | None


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

    def sums(
        self,
        pieces: Iterable[Coded],
        weights: Floats,
        curvature: bool,
        pool: Executor | None = None,
    ) -> TileSums:
        """Over any number of pieces, in one array. The threads of a ``pool`` change no digit."""
        gradient, value = np.zeros_like(weights), 0.0
        second = np.zeros_like(weights) if curvature else None
        for rows in pieces:
            scores, own = self.offset(rows), rows.weights * self.train[rows.segments]
            _share(pool, len(rows), self.tilings.look_up, rows.codes, weights, scores)
            losses, slopes = self.loss(scores.T, rows.Y.T)
            value += own @ losses
            for sums in (gradient, second) if curvature else (gradient,):
                per_row = slopes if sums is gradient else self.loss.curvature(scores.T, rows.Y.T)
                values = np.multiply(per_row.T, own, out=np.empty_like(scores))
                _share(pool, len(self.tilings), self.tilings.scatter, rows.codes, values, sums)
        return TileSums(value, gradient, second)


def _share(
    pool: Executor | None, count: int, kernel: Callable[..., None], *arrays: Floats | None
) -> None:
    if pool is None:
        kernel(*arrays, slice(count))
    else:
        list(pool.map(lambda own: kernel(*arrays, own), spans(count, -(-count // _SHARES))))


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
