"""The grids of the tile neurons, and the layout that lets their weights be kept monotone.

A *tiling* is a grid over a few axes, and its cells are its *tiles*, each of which has a weight. An
*axis* is a column whose values have been turned into small whole numbers, called *codes*. A tiling
divides an axis's codes into *bins* as its *cut* for that axis says.

The user may demand that predictions only rise, or only fall, with a column. Its axis then has a
*direction*. Such an axis comes first in a tiling and is never hashed. So for any values of the
other axes, the tiling's weights form a step function along it. If all those step functions rise,
then so does their sum.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from daskelm._data.codes.axes import Axis
from daskelm._data.records import require
from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.active_set import pool_adjacent_violators
from daskelm._terms.tiles import kernels
from daskelm._terms.tiles.kernels import AXIS, CUT_LENGTH, OFFSET, SCALE, SHIFT, STRIDE

_MAX_MONOTONE_AXES = 3  # A tiling drops further ones, since they all share the following limit.
# This limits the product of those axes' bins. The tilings' offsets make finer steps in their sum.
_MAX_MONOTONE_BINS = 512
_MIN_STEP_FUNCTIONS = 16  # The other axes are never hashed to fewer combinations.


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
    constraint
        While weights are solved, the monotone constraint on them. It is not stored.
    """

    cuts: Ints
    masks: Ints
    starts: Ints
    constraint: "MonotoneConstraint | None" = None

    def __len__(self) -> int:
        return len(self.cuts)

    @property
    def n_tiles(self) -> int:
        return int(self.starts[-1])

    def only(self, index: int) -> "Tilings":
        """Return one tiling, whose weights begin at position zero."""
        tiling, starts = slice(index, index + 1), self.starts[index : index + 2]
        constraint = self.constraint.of_tiling(starts[0]) if self.constraint else None
        return Tilings(self.cuts[tiling], self.masks[tiling], starts - starts[0], constraint)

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
        require(cuts.shape[2:] == (CUT_LENGTH,))
        require(masks.shape == (len(cuts),) and starts.shape == (len(cuts) + 1,))
        axis, scale, offset, stride = np.moveaxis(cuts.astype(float), -1, 0)  # Floats do not wrap.
        max_codes = np.array([axis.max_code for axis in axes], float)[axis.astype(int)]
        max_bins = (max_codes * scale + offset) // 2**SHIFT
        last_tiles = np.minimum((max_bins * stride).sum(axis=1), masks)
        require(starts[0] == 0 and (last_tiles < np.diff(starts)).all())


def with_monotone_layout(
    cuts: Ints, mask: int, axes: Sequence[Axis], rng: np.random.Generator
) -> tuple[Ints, int, int]:
    """Return the cuts, mask and number of tiles of a tiling, with its monotone axes put first.

    It must have at least one such axis.
    """
    used_cuts = [cut for cut in cuts.tolist() if cut[SCALE]]
    monotone_cuts = [cut for cut in used_cuts if axes[cut[AXIS]].direction][:_MAX_MONOTONE_AXES]
    free_cuts = [cut for cut in used_cuts if not axes[cut[AXIS]].direction]

    max_bins = _MAX_MONOTONE_BINS ** (1 / len(monotone_cuts))
    n_monotone_cells = 1
    for cut in monotone_cuts:
        max_scale = int(2**SHIFT * max_bins / axes[cut[AXIS]].n_codes)
        cut[SCALE] = max(min(cut[SCALE], max_scale), 1)
        cut[STRIDE] = n_monotone_cells
        n_monotone_cells *= _padded_n_bins(cut, axes)

    n_cells = n_monotone_cells
    for cut in free_cuts:
        cut[STRIDE] = n_cells
        n_cells *= _bin(axes[cut[AXIS]].max_code, cut) + 1
    max_tiles = max(mask + 1, _MIN_STEP_FUNCTIONS * n_monotone_cells)
    if n_cells > max_tiles:
        # These strides hash the free axes, and leave the low bits to the monotone ones.
        for cut in free_cuts:
            random_odd = 2 * int(rng.integers(max_tiles // n_monotone_cells // 2)) + 1
            cut[STRIDE] = n_monotone_cells * random_odd

    new_cuts = np.zeros_like(cuts)
    new_cuts[: len(monotone_cuts + free_cuts)] = monotone_cuts + free_cuts
    return new_cuts, max_tiles - 1, min(n_cells, max_tiles)


@dataclass(frozen=True)
class MonotoneConstraint:
    """The sequences of weights that must rise or fall, for a model with one output.

    Attributes
    ----------
    layouts : int64 array of shape (n_monotone_cuts, 6)
        Each row is (start, stop, stride, padded_n_bins, n_bins, direction). With ``grid =
        weights[start:stop].reshape(-1, padded_n_bins, stride)``, all ``grid[i, :n_bins, j]`` must
        rise if the direction is 1, and fall if it is -1. Missing values may have a later bin.
    """

    layouts: Ints

    @classmethod
    def of(
        cls, cuts: Ints, starts: Ints, axes: Sequence[Axis], directions: Mapping[int, int]
    ) -> "MonotoneConstraint | None":
        """Return the constraint for ``directions`` by column, or ``None`` if no cut has one."""
        layouts = []
        for tiling, start, stop in zip(cuts.tolist(), starts[:-1], starts[1:], strict=True):
            for cut in tiling:
                axis = axes[cut[AXIS]]
                direction = directions.get(axis.column)
                if cut[SCALE] and direction:
                    n_bins = _bin(axis.n_codes - 1, cut) + 1
                    padded_n_bins = _padded_n_bins(cut, axes)
                    layouts.append((start, stop, cut[STRIDE], padded_n_bins, n_bins, direction))
        return cls(np.array(layouts, np.int64)) if layouts else None

    def of_tiling(self, start: int) -> "MonotoneConstraint | None":
        """Return the constraint of the tiling whose weights begin at ``start``, for those alone."""
        layouts = self.layouts[self.layouts[:, 0] == start]
        layouts[:, :2] -= start
        return MonotoneConstraint(layouts) if len(layouts) else None

    def project(self, weights: Floats, metric: Floats) -> None:
        """Move flat weights in place to the nearest monotone ones, by isotonic regression.

        ``metric`` weights the squared differences. In a tiling with several monotone axes, the
        result is monotone and near, but not the nearest.
        """
        pool_adjacent_violators(weights, metric, self.layouts)
        # Isotonic regression along one axis may upset another. A running maximum never does.
        starts, n_axes = np.unique(self.layouts[:, 0], return_counts=True)
        has_several_axes = np.isin(self.layouts[:, 0], starts[n_axes > 1])
        for grid in _rising_views(weights, self.layouts[has_several_axes]):
            np.maximum.accumulate(grid, axis=1, out=grid)

    def is_met_by(self, weights: Floats) -> bool:
        grids = _rising_views(weights, self.layouts)
        return all((np.diff(grid, axis=1) >= 0).all() for grid in grids)


def _rising_views(weights: Floats, layouts: Ints) -> Iterator[Floats]:
    """Yield 3-D views of flat weights, each of which should rise along its middle axis."""
    for start, stop, stride, padded_n_bins, n_bins, direction in layouts.tolist():
        yield weights[start:stop].reshape(-1, padded_n_bins, stride)[:, :n_bins][:, ::direction]


def _bin(code: int, cut: list[int]) -> int:
    return (code * cut[SCALE] + cut[OFFSET]) >> SHIFT


def _padded_n_bins(cut: list[int], axes: Sequence[Axis]) -> int:
    """Return the cut's bins rounded up to a power of two, so that no mask splits them."""
    return 1 << _bin(axes[cut[AXIS]].max_code, cut).bit_length()
