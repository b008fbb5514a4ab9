"""What tiles keep of their rows, so that new rows can be added without the old ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from daskelm._arrays import Floats, Ints
from daskelm._codes.precision import packed, unpacked
from daskelm._tiles.solve import TileSums
from daskelm._tiles.tilings import Tilings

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
