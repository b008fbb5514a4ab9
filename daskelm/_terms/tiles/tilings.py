"""The grids of the tile neurons, and the layout that lets their weights be kept monotone.

A *tiling* is a grid over a few axes, and its cells are its *tiles*, each of which has a weight. An
*axis* is a column whose values have been turned into small whole numbers, called *codes*. A tiling
divides an axis's codes into *bins* as its *cut* for that axis says. An axis's codes lie below its
``n_codes``, except that missing values may have a later one, up to its ``max_code``.

The user may demand that predictions only rise, or only fall, with a column. Its axis then has a
*direction*. Such an axis comes first in a tiling and is never hashed. So for any values of the
other axes, the tiling's weights form a step function along it. If all those step functions rise,
then so does their sum.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from daskelm._data.codes.axes import Axis
from daskelm._data.records import require
from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.active_set import pool_adjacent_violators
from daskelm._terms.tiles import kernels
from daskelm._terms.tiles.kernels import AXIS, CUT_LENGTH, OFFSET, SCALE, SHIFT, STRIDE

NO_HASH = np.iinfo(np.uint32).max  # This is the mask of a tiling with a tile for every cell.


@dataclass(frozen=True)
class Tilings:
    """Grids over a few axes each.

    In each grid a row falls into one cell, its tile::

        tile = sum(((code[axis] * scale + offset) >> SHIFT) * stride) & mask

    Attributes
    ----------
    cuts : uint32 array of shape (n_tilings, max_axes, 4)
        For each axis of a tiling: the axis, scale, offset and stride. The scale and offset are
        fixed-point numbers with `SHIFT` fractional bits. Unused cuts have a scale of zero.
    masks : uint32 array of shape (n_tilings,)
        A tiling with too many cells has random strides, and its mask then hashes them to fewer.
    starts : int64 array of shape (n_tilings + 1,)
        Where each tiling's weights begin, and at the end the number of all tiles.
    monotone_layouts : int64 arrays of shape (n_monotone_cuts, 6)
        By the index of a tiling, which sequences of its weights must rise or fall. There is a row
        for each of its monotone axes, which is (0, size, stride, padded_n_bins, n_bins, direction).
        If ``grid`` is the tiling's weights in the shape (-1, padded_n_bins, stride), each sequence
        ``grid[i, :n_bins, j]`` must rise if the direction is 1, and fall if it is -1.
        ``padded_n_bins`` is a power of two, with room for any later bin of missing values. Layouts
        serve only to fit and check the weights of a model with one output, and are not stored.
    """

    cuts: Ints
    masks: Ints
    starts: Ints
    monotone_layouts: Mapping[int, Ints] = field(default_factory=dict)

    @classmethod
    def of(cls, cuts: ArrayLike, masks: ArrayLike, sizes: ArrayLike) -> "Tilings":
        """Return tilings with these numbers of tiles, in the types that the kernels take."""
        starts = np.r_[0, sizes].cumsum().astype(np.int64)
        return cls(np.array(cuts, np.uint32), np.array(masks, np.uint32), starts)

    def __len__(self) -> int:
        return len(self.cuts)

    @property
    def n_tiles(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def sizes(self) -> Ints:
        """Each tiling's number of tiles."""
        return np.diff(self.starts)

    @cached_property
    def slices(self) -> list[slice]:
        """Where each tiling's tiles lie among all tiles."""
        return [slice(*ends) for ends in pairwise(self.starts)]

    def one(self, index: int) -> tuple[Ints, int, int]:
        """Return the cuts, mask and size of one tiling."""
        return self.cuts[index], self.masks[index], self.sizes[index]

    def scores(self, codes: Ints, weights: Floats) -> Floats:
        """Return the sum of the weights of each row's tiles, of shape (n_outputs, n_rows).

        ``codes`` has shape (n_axes, n_rows), and ``weights`` has shape (n_outputs, n_tiles).
        """
        scores = np.zeros((len(weights), codes.shape[1]))
        kernels.look_up(codes, self.cuts, self.masks, self.starts, weights, scores)
        return scores

    def scatter(self, codes: Ints, values: Floats, sums: Floats) -> None:
        """Add ``values``, of shape (n_outputs, n_rows), to the ``sums`` of the rows' tiles."""
        values = np.ascontiguousarray(values)
        kernels.scatter(codes, self.cuts, self.masks, self.starts, values, sums)

    def per_tile(self, values: Floats) -> Floats:
        """Repeat each tiling's value for its tiles, from (..., n_tilings) to (..., n_tiles)."""
        return np.repeat(values, self.sizes, axis=-1)

    def n_bins(self, max_codes: Sequence[int]) -> Ints:
        """Return how many bins each cut makes, given the greatest code of each axis."""
        axis, scale, offset = self.cuts[..., AXIS], self.cuts[..., SCALE], self.cuts[..., OFFSET]
        last_bins = (np.take(max_codes, axis).astype(np.uint64) * scale + offset) >> SHIFT
        return last_bins.astype(np.int64) + 1

    def check(self, axes: Sequence[Axis]) -> None:
        """Raise a ValueError if any code of these axes could lead outside a tiling's weights."""
        cuts, masks, starts = self.cuts, self.masks, self.starts
        require(cuts.dtype == masks.dtype == np.uint32 and starts.dtype == np.int64)
        require(cuts.shape[2:] == (CUT_LENGTH,))
        require(masks.shape == (len(cuts),) and starts.shape == (len(cuts) + 1,))
        last_bins = self.n_bins([axis.max_code for axis in axes]) - 1.0  # Floats do not wrap.
        last_tiles = np.minimum(np.vecdot(last_bins, cuts[..., STRIDE]), masks)
        require(starts[0] == 0 and (last_tiles < self.sizes).all())

    def constrained(self, axes: Sequence[Axis], directions: Mapping[int, int]) -> "Tilings":
        """Return the tilings with the `monotone_layouts` for these ``directions``.

        ``directions`` maps a column to 1 if predictions must rise with it, and -1 if they must
        fall.
        """
        direction = np.take([directions.get(axis.column, 0) for axis in axes], self.cuts[..., AXIS])
        n_bins = self.n_bins([axis.n_codes - 1 for axis in axes])
        padded_n_bins = next_power_of_two(self.n_bins([axis.max_code for axis in axes]))
        fields = 0, self.sizes[:, None], self.cuts[..., STRIDE], padded_n_bins, n_bins, direction
        layouts = np.dstack(np.broadcast_arrays(*fields))
        is_monotone = (self.cuts[..., SCALE] > 0) & (direction != 0)
        indices = np.flatnonzero(is_monotone.any(axis=1)).tolist()
        return replace(self, monotone_layouts={t: layouts[t, is_monotone[t]] for t in indices})

    def project(self, weights: Floats, metric: Floats) -> None:
        """Apply `project_one` to the flat weights of all tilings."""
        for index, tiles in enumerate(self.slices):
            self.project_one(index, weights[tiles], metric[tiles])

    def project_one(self, index: int, weights: Floats, metric: Floats) -> None:
        """Move one tiling's weights in place to the nearest monotone ones, by isotonic regression.

        ``metric`` weights the squared differences. With several monotone axes, the result is
        monotone and near, but not the nearest.
        """
        layouts = self.monotone_layouts.get(index)
        if layouts is None:
            return
        projected = weights.astype(float)
        pool_adjacent_violators(projected, metric.astype(float), layouts)
        # Isotonic regression along one axis may upset another. A running maximum never does.
        if len(layouts) > 1:
            for grid in _rising_views(projected, layouts):
                np.maximum.accumulate(grid, axis=1, out=grid)
        weights[:] = projected

    def is_monotone(self, weights: Floats) -> bool:
        """Return whether the flat weights of all tilings keep to the `monotone_layouts`."""
        return all(
            (np.diff(grid, axis=1) >= 0).all()
            for index, layouts in self.monotone_layouts.items()
            for grid in _rising_views(weights[self.slices[index]], layouts)
        )


def next_power_of_two(counts: Ints) -> Ints:
    """Return the smallest powers of two that are at least these counts."""
    return 2 ** np.ceil(np.log2(counts)).astype(np.int64)


def _rising_views(weights: Floats, layouts: Ints) -> Iterator[Floats]:
    """Yield 3-D views of a tiling's weights, each of which should rise along its middle axis."""
    for *_, stride, padded_n_bins, n_bins, direction in layouts:
        yield weights.reshape(-1, padded_n_bins, stride)[:, :n_bins][:, ::direction]
