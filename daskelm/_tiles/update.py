"""Moving the tiles' weights towards new rows, as far as the earlier rows allow.

It minimises ``sum(weight * loss) + sum(precision * (w - the old w)**2) / 2`` over the new rows.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from daskelm._arrays import Floats
from daskelm._codes.coded import Coded, Offset
from daskelm._losses.base import Loss
from daskelm._optimise.conjugate import conjugate_gradients
from daskelm._optimise.objective import Measured
from daskelm._optimise.projected import projected_gradients
from daskelm._rows.block import Parts
from daskelm._rows.spool import Spool
from daskelm._tiles.memory import TileMemory
from daskelm._tiles.order import SLOWER, Order
from daskelm._tiles.solve import Problem, TileSums
from daskelm._tiles.tilings import Tiles

# Rows like the old ones take a few passes, and new levels and dates gain from more. A pass costs
# by the weights, however few the rows, so large models get the fewest.
_PASSES, _WEIGHT_PASSES = (6, 30), 4e7
_LEAST_GAIN = 2e-3  # a relative fall of the new rows' objective that is worth a pass


def most_passes(tiles: Tiles) -> int:
    return int(np.clip(_WEIGHT_PASSES / tiles.weights.size, *_PASSES))


def updated_tiles(
    tiles: Tiles,
    memory: TileMemory,
    spool: Spool,
    loss: Loss,
    *,
    monotone: Mapping[int, int],
    fading: float,
    seed: int,
) -> tuple[Tiles, TileMemory]:
    """The spool has the rows' codes, and as their dense scores those of all other terms."""
    tilings = tiles.tilings
    tilings = replace(tilings, order=Order.of(tilings.cuts, tilings.starts, tiles.axes, monotone))
    before = np.multiply(tiles.weights, tiles.unit, dtype=float)
    problem = Problem(tilings, loss, Offset(1.0, np.zeros(len(before))), np.ones(1, bool))
    prior = memory.prior(tilings, fading)
    curvatures: list[Floats] = []

    def objective(weights: Floats, curvature: bool) -> Measured:
        sums = TileSums(*spool.reduce("tiles", _sums, problem, weights, curvature).items)
        move = weights - before
        pull = prior * move
        value = sums.loss + np.vdot(pull, move) / 2
        pull += sums.gradient
        if sums.curvature is None:
            return Measured(value, pull.ravel(), None)
        curvatures[:] = [sums.curvature]
        overlap = len(tilings) if tilings.order else 1  # projected steps need a bound
        return Measured(value, pull.ravel(), (overlap * sums.curvature + prior).ravel())

    weights, n_passes = before.copy(), most_passes(tiles)
    if tilings.order:
        projected_gradients(objective, tilings.order.project, weights, SLOWER * n_passes)
    else:  # the prior leaves the problem so well conditioned that these beat a fit's steps
        conjugate_gradients(objective, weights, 1 / len(tilings), n_passes, least_gain=_LEAST_GAIN)
    memory = memory.added(tilings, prior, curvatures[0], seed)
    return Tiles.of(tiles.axes, tiles.tilings, weights), memory


def _sums(pieces: Iterable[Coded], problem: Problem, weights: Floats, curvature: bool) -> Parts:
    """In full precision: beside so uneven a prior, the steps would magnify a fit's packing."""
    sums = problem.sums(pieces, weights, curvature)
    return Parts((sums.loss, sums.gradient, sums.curvature))
