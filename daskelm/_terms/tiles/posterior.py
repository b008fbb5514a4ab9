"""What tiles keep of their training rows: the precision of each weight, for use as a prior.

A *tiling* is a grid over a few *axes*, each of which is one way to bin a column. Its cells are the
*tiles*, which have a weight each. A tile's *curvature* is the second derivative of the summed loss
in its weight. `Tilings.per_tile` repeats a value of each tiling for all its tiles.
"""

from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.codes.precision import packed, unpacked
from daskelm._math.arrays import Floats, Ints
from daskelm._terms.tiles.tilings import Tilings

# A row lies in one tile of every tiling, and their weights can all move together. So a tile's
# curvature is multiplied by this power of the number of tilings. At 0.5, an update with rows of
# another kind undoes what earlier rows taught. At 1, the weights hardly learn from new rows.
_OVERLAP_POWER = 0.75
# Updates may multiply the number of tiles by this factor, or go up to so many weights.
_MAX_GROWTH = 2
_SMALL_MODEL_WEIGHTS = 2**21


@dataclass(frozen=True)
class TilePosterior:
    """A diagonal approximation of the posterior of the tiles' weights.

    Attributes
    ----------
    penalties : array of shape (n_outputs, n_tilings)
        The ridge penalty on the summed loss, which is the precision of a tile without rows.
    overlap : array of shape (n_tilings,)
        The factor by which a tile's curvature counts towards its precision.
    precision : uint8 array of shape (n_outputs, n_tiles)
        Each weight's precision divided by its penalty, `packed` into a byte on a logarithmic scale.
        The rounding is random, so that small gains add up over many updates.
    n_fitted_axes
        Updates have added the axes after these, each with one tiling. Those tilings come last.
    max_tiles
        Beyond this number, updates add no tiles to the fit's tilings.
    crowded_columns
        The columns whose new values got no tiles, because ``max_tiles`` was reached.
    """

    penalties: Floats
    overlap: Floats
    precision: Ints
    n_fitted_axes: int
    max_tiles: int
    crowded_columns: tuple[int, ...] = ()

    @classmethod
    def of(
        cls, tilings: Tilings, n_axes: int, penalties: Floats, curvature: Floats
    ) -> "TilePosterior":
        """Return the posterior after a fit, in which the tiles' loss had this ``curvature``.

        ``penalties`` has shape (n_tilings,), since all outputs share them in a fit.
        """
        n_outputs = len(curvature)
        overlap = np.full(len(tilings), len(tilings) ** _OVERLAP_POWER)
        precision = packed(1 + curvature * tilings.per_tile(overlap / penalties))
        max_tiles = max(_MAX_GROWTH * tilings.n_tiles, _SMALL_MODEL_WEIGHTS // n_outputs)
        return cls(np.tile(penalties, (n_outputs, 1)), overlap, precision, n_axes, max_tiles)

    def updated(self, tilings: Tilings, curvature: Floats, seed: int) -> "TilePosterior":
        """Return the posterior after further rows whose loss had this ``curvature``."""
        gained = curvature * tilings.per_tile(self.overlap / self.penalties)
        return replace(self, precision=packed(unpacked(self.precision) + gained, seed))
