"""The tiles' read-out, for rows beyond memory, at one pass a step.

It minimises ``sum(weight * loss(offset + the weights of a row's tiles)) + sum(ridge * w**2) / 2``,
where each tiling has its own ridge.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from daskelm._data.codes.coded import Coded, Offset
from daskelm._data.rows.block import Sums
from daskelm._data.rows.spool import Spool
from daskelm._math.arrays import Bools, Floats
from daskelm._math.kernels.packing import Packed, Travelling
from daskelm._math.losses.base import Loss
from daskelm._math.optimise.first_order import (
    Measured,
    Outcome,
    chebyshev_steps,
    projected_gradients,
)
from daskelm._terms.tiles import kernels
from daskelm._terms.tiles.order import MOST_STEPS, SLOWER
from daskelm._terms.tiles.slopes import REACH
from daskelm._terms.tiles.term import Tilings

# Times the ridge, in the bound on the curvature. Rare tiles then move last, and overfit least.
_DAMPING = 4
_EVEN_SHARE = 0.1  # of a step, which all tilings divide evenly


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
                bends = self.loss.curvature(scores.T, rows.Y.T)
                bends = bends if self.loss.plain else np.maximum(bends, np.abs(slopes) / REACH)
                np.multiply(bends.T, own, out=values)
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
    loss: Loss,
    ridge: Floats,
    weights: Floats,
    n_passes: int,
    tol: float = 0.0,
    gains: Callable[[Floats], bool] = lambda _: True,
) -> Outcome:
    """Improve ``weights`` in place by ``n_passes`` calls of ``measure``, or while a step ``gains``.

    Tilings that keep an order take more calls, and all of them.
    """

    def objective(point: Floats, curvature: bool) -> Measured:
        sums, bound = measure(point, curvature), None
        gradient = np.require(sums.gradient, requirements=["W", "C"])
        value = sums.loss + kernels.penalise(gradient, point, ridge, tilings.starts)
        if sums.curvature is not None:
            bound = _bound(gradient, sums.curvature, tilings, ridge).ravel()
            # Outputs that compete bend up to twice as much together as each does alone.
            bound *= 2 if loss.is_softmax(len(point)) else 1
        return Measured(value, gradient.ravel(), bound)

    if tilings.order:
        n_passes = min(SLOWER * n_passes, MOST_STEPS)
        return projected_gradients(objective, tilings.order.project, weights, n_passes, tol)
    return chebyshev_steps(objective, weights, n_passes, tol, gains)


def _bound(gradient: Floats, curvature: Floats, tilings: Tilings, ridge: Floats) -> Floats:
    """A diagonal above the Hessian: each tiling's own curvature, over its share of a step.

    Any shares that add up to one will do. Giving most to those with most to gain spares passes.
    """
    owns = [np.s_[:, start:stop] for start, stop in pairwise(tilings.starts)]
    shares = np.sqrt(
        [
            np.sum(gradient[own] ** 2 / (curvature[own] + strength))
            for own, strength in zip(owns, ridge, strict=True)
        ]
    )
    if tilings.order or not shares.any():  # there a gradient may only press against the order
        shares[:] = 1
    shares = (1 - _EVEN_SHARE) * shares / shares.sum() + _EVEN_SHARE / len(shares)
    bound = np.empty_like(gradient)
    for own, share, strength in zip(owns, shares, ridge, strict=True):
        bound[own] = curvature[own] / share + _DAMPING * strength
    return bound
