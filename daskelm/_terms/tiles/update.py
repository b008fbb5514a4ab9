"""Moving the tiles' weights towards new rows, as far as the earlier rows allow."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.codes.coded import Coded, Offset
from daskelm._data.codes.precision import packed, unpacked
from daskelm._data.rows.block import Parts
from daskelm._data.rows.spool import Spool
from daskelm._math.arrays import Floats, Ints
from daskelm._math.losses.base import Loss
from daskelm._math.optimise.first_order import Measured, conjugate_gradients, projected_gradients
from daskelm._terms.tiles.order import SLOWER, Order
from daskelm._terms.tiles.solve import Problem, TileSums
from daskelm._terms.tiles.term import Tiles, Tilings

Measure = Callable[[Floats, bool], TileSums]

# A row holds a tile in every tiling, and they can all move together. So a tile's curvature counts
# this power of their number: at 0.5 sorted updates undo earlier ones, and at 1 tiles are too stiff.
_OVERLAP = 0.75
_MOST_GROWTH, _SPARE_TILES = 2, 2**21  # a factor on the tiles of the fit; small models get more


@dataclass(frozen=True)
class TileMemory:
    """Each weight's precision, `packed`, over its ``ridge``, which is by output and tiling.

    ``overlap`` is each tiling's factor on curvature. Axes after the first ``n_axes`` were added
    by updates, each with one tiling, and those come last.
    """

    ridge: Floats
    overlap: Floats
    precision: Ints
    n_axes: int
    most_tiles: int

    @classmethod
    def of(cls, tilings: Tilings, n_axes: int, ridge: Floats, curvature: Floats) -> "TileMemory":
        overlap = np.full(len(tilings), len(tilings) ** _OVERLAP)
        ratios = 1 + curvature * per_tile(overlap / ridge, tilings)
        most = max(_MOST_GROWTH * tilings.n_tiles, _SPARE_TILES // len(curvature))
        return cls(np.tile(ridge, (len(curvature), 1)), overlap, packed(ratios), n_axes, most)

    def prior(self, tilings: Tilings, fading: float) -> Floats:
        """The precisions, if the rows so far count for ``fading`` times as much as they did."""
        prior = unpacked(self.precision)
        prior = prior if fading == 1 else 1 + fading * (prior - 1)
        return np.multiply(prior, per_tile(self.ridge, tilings), out=prior)

    def added(self, tilings: Tilings, prior: Floats, curvature: Floats, seed: int) -> "TileMemory":
        precision = prior + curvature * per_tile(self.overlap, tilings)
        return replace(self, precision=packed(precision / per_tile(self.ridge, tilings), seed))


def noting_curvature(measure: Measure, last: list[Floats]) -> Measure:
    """Have the list hold the latest curvature that a solver has asked for."""

    def noting(weights: Floats, curvature: bool) -> TileSums:
        if (sums := measure(weights, curvature)).curvature is not None:
            last[:] = [sums.curvature]
        return sums

    return noting


def per_tile(values: Floats, tilings: Tilings) -> Floats:
    return np.repeat(values, np.diff(tilings.starts), axis=-1)


# Moving the tiles' weights towards new rows, as far as the earlier rows allow.
#
# It minimises ``sum(weight * loss) + sum(precision * (w - the old w)**2) / 2`` over the new rows.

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
