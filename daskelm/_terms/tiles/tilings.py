"""The grids of the tile neurons, and the two products with their sparse matrix."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskelm._data.codes.axes import Axis
from daskelm._data.records import require
from daskelm._math.arrays import Floats, Ints
from daskelm._terms.tiles import kernels
from daskelm._terms.tiles.order import Order


@dataclass(frozen=True)
class Tilings:
    """Grids over a few axes each.

    In each grid a row falls into one cell, its tile::

        tile = sum(((code[axis] * scale + offset) >> SHIFT) * stride) & mask

    Attributes
    ----------
    cuts : uint32 array of shape (n_tilings, max_axes, 4)
        For each axis of a tiling: the axis, scale, offset and stride. Unused ones have scale zero.
    masks : uint32 array of shape (n_tilings,)
        A tiling with too many cells has random strides, and its mask then hashes them to fewer.
    starts : int64 array of shape (n_tilings + 1,)
        Where each tiling's weights begin, and at the end the number of all tiles.
    order
        While weights are solved, the monotone constraints on them. It is not stored.
    """

    cuts: Ints
    masks: Ints
    starts: Ints
    order: Order | None = None

    def __len__(self) -> int:
        return len(self.cuts)

    @property
    def n_tiles(self) -> int:
        return int(self.starts[-1])

    def only(self, index: int) -> "Tilings":
        """Return one tiling, whose weights begin at position zero."""
        tiling, starts = slice(index, index + 1), self.starts[index : index + 2]
        order = self.order.starting_at(starts[0]) if self.order else None
        return Tilings(self.cuts[tiling], self.masks[tiling], starts - starts[0], order)

    def scores(self, codes: Ints, weights: Floats) -> Floats:
        """Return the sum of the weights of each row's tiles, of shape (n_outputs, n_rows)."""
        scores = np.zeros((len(weights), codes.shape[1]))
        kernels.look_up(codes, self.cuts, self.masks, self.starts, weights, scores)
        return scores

    def scatter(self, codes: Ints, values: Floats, sums: Floats) -> None:
        """Add each row's ``values`` to the ``sums`` of its tiles, in place."""
        kernels.scatter(codes, self.cuts, self.masks, self.starts, values, sums)

    def per_tile(self, values: Floats) -> Floats:
        """Repeat values whose last axis runs over the tilings for each of their tiles."""
        return np.repeat(values, np.diff(self.starts), axis=-1)

    def check(self, axes: Sequence[Axis]) -> None:
        """Raise a ValueError if any code of these axes could lead outside a tiling's weights."""
        cuts, masks, starts = self.cuts, self.masks, self.starts
        require(cuts.dtype == masks.dtype == np.uint32 and starts.dtype == np.int64)
        require(cuts.ndim == 3 and masks.shape == (len(cuts),) and starts.shape == (len(cuts) + 1,))
        axis, scale, offset, stride = np.moveaxis(cuts.astype(float), -1, 0)  # Floats do not wrap.
        top_codes = np.array([axis.top for axis in axes], float)[axis.astype(int)]
        top_bins = (top_codes * scale + offset) // 2**kernels.SHIFT
        last_tiles = np.minimum((top_bins * stride).sum(axis=1), masks)
        require(starts[0] == 0 and (last_tiles < np.diff(starts)).all())
