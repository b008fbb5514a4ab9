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
from daskelm._kernels import vectors
from daskelm._losses.base import Loss
from daskelm._tiles import kernels
from daskelm._tiles.sums import TileSums
from daskelm._tiles.tilings import Tilings

# The preconditioner is a tile's curvature plus this many ridges: tilings overlap, so a tile's own
# curvature overstates how freely it can move. One is quicker for 12 steps, and four for 16.
_DAMPING = 2
_NEARLY_QUADRATIC = 0.1  # the misfit of a parabola, over the curvature, up to which it is trusted
_LONGEST_GROWTH = 4
_SHARES = 8  # into which threads divide the work on rows in memory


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
) -> None:
    """Improve ``weights`` in place, in at most ``n_passes`` calls of ``measure``.

    A pass measures the objective and its gradient one step ahead. Where the objective is quadratic,
    that gives the best length and the gradient there, so squared loss takes exact conjugate steps.
    It stops early once the preconditioned gradient has shrunk by ``tol``.
    """

    def objective(point: Floats, curvature: bool = False) -> tuple[float, Floats, Floats | None]:
        sums = measure(point, curvature)
        gradient = np.require(sums.gradient, requirements=["W", "C"])
        value = sums.loss + kernels.penalise(gradient, point, ridge, tilings.starts)
        return value, gradient.ravel(), sums.curvature

    value, gradient, diagonal = objective(weights, curvature=True)
    assert diagonal is not None
    diagonal = (diagonal + np.repeat(_DAMPING * ridge, np.diff(tilings.starts))).ravel()
    step, trial = np.zeros_like(gradient), np.empty_like(weights)
    state = weights.ravel(), gradient, step
    # If every tiling corrected the whole residual, each row would be corrected that many times.
    keep, length, enough = 0.0, 1 / len(tilings), None
    while (n_passes := n_passes - 1) > 0:
        if not (descent := -vectors.turn(*state, trial.ravel(), diagonal, keep, length)) > 0:
            break
        enough = tol**2 * descent / length if enough is None else enough
        tried, ahead, _ = objective(trial)
        curvature = ahead @ step + descent
        best = descent / curvature if curvature > 0 else 1.0
        misfit = max(best, 1) * abs(tried - (value - descent + curvature / 2))
        if misfit <= _NEARLY_QUADRATIC * curvature + 1e-12 * abs(value):
            taken, value = best, value - best * descent / 2
        elif tried < value:
            taken, best, value = 1.0, min(best, _LONGEST_GROWTH), tried
        else:  # too far: try again with a shorter step
            keep, length = 0.0, length * min(best if np.isfinite(tried) else 0.1, 0.5)
            continue
        squares, change, slope = vectors.advance(*state, ahead, diagonal, taken)
        del ahead
        if squares <= enough:
            break
        # Hestenes and Stiefel's momentum, unless it would lead uphill.
        momentum = max(change / curvature, 0) if curvature > 0 else 0.0
        length *= best
        keep = length * momentum if momentum * slope < squares else 0.0
