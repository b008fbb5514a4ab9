"""Making room in the tiles for an update's new levels, dates and other values.

Axes gain codes at their upper ends, and grids gain the tiles for those, with weights of zero.
Every old tile keeps its weight. A column with new levels also gets a *level tiling*, with one tile
for each level, since the dense layer has no input for a new level and the other tilings may have
left that column to it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from daskelm._data.codes.axes import MAX_TILE_CODES, Axis, Identifiers, encode
from daskelm._data.codes.precision import MAX_PACKED, packed
from daskelm._data.scan.tally import MAX_LEVELS
from daskelm._math.arrays import Floats, Ints, sums_by_group
from daskelm._terms.base import NewValues
from daskelm._terms.tiles.kernels import AXIS, CUT_LENGTH, OFFSET, SCALE, SHIFT, STRIDE
from daskelm._terms.tiles.posterior import TilePosterior
from daskelm._terms.tiles.tilings import Tilings

NO_HASH = np.iinfo(np.uint32).max  # the mask of a tiling that has a tile for every cell
_MAX_PRIOR_ROWS = 100  # New levels that show no effect so far may yet have one.
_TINY = np.finfo(float).tiny


@dataclass(frozen=True)
class GrowingTiles:
    """The fields of `Tiles` that growth changes."""

    axes: tuple[Axis, ...]
    tilings: Tilings
    weights: Floats
    posterior: TilePosterior

    @classmethod
    def empty(cls, n_outputs: int) -> "GrowingTiles":
        no_cuts = np.zeros((0, 1, CUT_LENGTH), np.uint32)
        tilings = Tilings(no_cuts, np.zeros(0, np.uint32), np.zeros(1, np.int64))
        nothing = np.zeros((n_outputs, 0))
        posterior = TilePosterior(nothing, np.zeros(0), nothing.astype(np.uint8), 0, 0)
        return cls((), tilings, nothing.astype(np.float32), posterior)

    def grown(self, new: NewValues, skipped_columns: Collection[int] = ()) -> "GrowingTiles":
        """Return the tiles with room for the new values, as far as their size allows."""
        sample, n_fitted = new.sample, self.posterior.n_fitted_axes
        gradients = sample.weights[:, None] * new.loss(sample.base, sample.y)[1]
        curvatures = np.broadcast_to(new.loss.curvature(sample.base, sample.y), gradients.shape)
        curvatures = sample.weights[:, None] * curvatures

        tiles = self
        skipped = {*skipped_columns, *new.series, *(axis.column for axis in self.axes[n_fitted:])}
        for axis in _axes_with_new_levels(new):
            if axis.column not in skipped:
                tiles = tiles.with_level_tiling(axis, curvatures.mean(axis=0) + _TINY)
        old_axes = tiles.axes
        axes = tuple(new.growth.grown(axis, MAX_TILE_CODES) for axis in old_axes)
        sizes = tiles.grid_shapes((*axes[:n_fitted], *old_axes[n_fitted:]))
        if sum(prod(after) for _, after in sizes) > tiles.posterior.max_tiles:
            axes = (*old_axes[:n_fitted], *axes[n_fitted:])

        if any(axis.max_code > old.max_code for axis, old in zip(axes, old_axes, strict=True)):
            tiles = tiles.with_axes(axes)
            # The level tilings come last, and their new tiles come last in each.
            stops = tiles.tilings.starts[len(tiles.tilings) + 1 - len(axes[n_fitted:]) :]
            for old, axis, stop in zip(old_axes[n_fitted:], axes[n_fitted:], stops, strict=True):
                new_codes = encode([axis], sample.X)[0].astype(int) - old.n_codes
                prior_rows = _prior_rows(new_codes, gradients, curvatures)
                first = stop - (axis.n_codes - old.n_codes)
                tiles.posterior.precision[:, first:stop] = packed(prior_rows[:, None])

        crowded = {
            axis.column
            for axis, old in zip(axes, old_axes, strict=True)
            if axis.n_codes < new.growth.grown(old, MAX_LEVELS).n_codes
        }
        # The factors take the new levels of a column that has too many for tiles.
        crowded -= {axis.column for axis in new.axes if axis.n_codes > MAX_TILE_CODES}
        crowded |= set(self.posterior.crowded_columns)
        posterior = replace(tiles.posterior, crowded_columns=tuple(sorted(crowded)))
        return replace(tiles, axes=axes, posterior=posterior)

    def with_level_tiling(self, axis: Axis, penalty: Floats) -> "GrowingTiles":
        """Add a tile for each of an axis's old levels, so firmly held at zero that none moves."""
        old, posterior = self.tilings, self.posterior
        cuts = np.zeros((1, *old.cuts.shape[1:]), np.uint32)
        cuts[0, 0] = len(self.axes), 2**SHIFT, 0, 1
        tilings = Tilings(
            cuts=np.concatenate([old.cuts, cuts]),
            masks=np.r_[old.masks, np.uint32(NO_HASH)],
            starts=np.r_[old.starts, old.n_tiles + axis.n_codes],
        )
        shape = len(penalty), axis.n_codes
        posterior = replace(
            posterior,
            penalties=np.column_stack([posterior.penalties, penalty]),
            overlap=np.r_[posterior.overlap, 1.0],
            precision=np.hstack([posterior.precision, np.full(shape, MAX_PACKED, np.uint8)]),
            max_tiles=posterior.max_tiles + axis.n_codes,
        )
        weights = np.hstack([self.weights, np.zeros(shape, np.float32)])
        return GrowingTiles((*self.axes, axis), tilings, weights, posterior)

    def with_axes(self, axes: tuple[Axis, ...]) -> "GrowingTiles":
        """Enlarge the grids for axes with more codes. A hashed tiling has room for them already."""
        old, shapes = self.tilings, self.grid_shapes(axes)
        cuts, masks = old.cuts.copy(), old.masks.copy()
        for index, (before, after) in enumerate(shapes):
            if before != after:
                cuts[index, cuts[index, :, SCALE] > 0, STRIDE] = np.cumprod([1, *after[:-1]])
                masks[index] = NO_HASH
        starts = np.cumsum([0, *(prod(after) for _, after in shapes)])

        def padded(values: np.ndarray) -> np.ndarray:
            result = np.zeros((len(values), starts[-1]), values.dtype)
            for source, target in zip(values, result, strict=True):
                for index, (before, after) in enumerate(shapes):
                    grid = target[starts[index] : starts[index + 1]].reshape(after[::-1])
                    old_grid = source[old.starts[index] : old.starts[index + 1]]
                    grid[tuple(map(slice, before[::-1]))] = old_grid.reshape(before[::-1])
            return result

        posterior = replace(self.posterior, precision=padded(self.posterior.precision))
        return GrowingTiles(axes, Tilings(cuts, masks, starts), padded(self.weights), posterior)

    def grid_shapes(self, axes: Sequence[Axis]) -> list[tuple[list[int], list[int]]]:
        """Return each tiling's bins along its axes, now and with these ``axes``.

        A hashed tiling has just its size in both.
        """
        shapes = []
        sizes = np.diff(self.tilings.starts).tolist()
        for cuts, size in zip(self.tilings.cuts, sizes, strict=True):
            cuts = cuts[cuts[:, SCALE] > 0].astype(np.int64)
            # The strides tell the shape, since a monotone axis has room for more bins than it uses.
            strides = np.r_[cuts[:, STRIDE], size]
            before = strides[1:] // strides[:-1].clip(1)
            is_grid = (np.cumprod(np.r_[1, before]) == strides).all()
            if is_grid and (before >= _n_bins(cuts, self.axes)).all():
                shapes.append((before.tolist(), np.maximum(before, _n_bins(cuts, axes)).tolist()))
            else:
                shapes.append(([size], [size]))
        return shapes


def _n_bins(cuts: Ints, axes: Sequence[Axis]) -> Ints:
    max_codes = np.array([axes[index].max_code for index in cuts[:, AXIS]], np.int64)
    return ((max_codes * cuts[:, SCALE] + cuts[:, OFFSET]) >> SHIFT) + 1


def _axes_with_new_levels(new: NewValues) -> list[Axis]:
    """Return the axes, as they were, of the categories and identifiers that have gained levels."""
    axes = {
        column: Axis(column, "level", len(category.levels) + 1)
        for column, category in new.old_columns.categories.items()
    }
    axes |= {axis.column: axis for axis in new.axes if isinstance(axis, Identifiers)}
    return [a for a in axes.values() if new.growth.grown(a, MAX_TILE_CODES).n_codes > a.n_codes]


def _prior_rows(codes: Ints, gradients: Floats, curvatures: Floats) -> Floats:
    """Return for each output how many rows the prior of a new level is worth.

    That is the variance of the rows' noise over the variance between the new levels, by the method
    of moments. ``codes`` count the new levels from zero, and are negative for old ones.
    """
    is_new = codes >= 0
    noise = (gradients**2).sum(axis=0) / (curvatures.sum(axis=0) + _TINY)
    level_gradients = sums_by_group(codes[is_new], 1, gradients[is_new])
    level_curvatures = sums_by_group(codes[is_new], 1, curvatures[is_new])
    explained = level_gradients**2 / (level_curvatures + _TINY)
    excess = np.where(level_curvatures > 0, explained - noise, 0).sum(axis=0)
    n_rows = level_curvatures.sum(axis=0) / (curvatures.mean(axis=0) + _TINY)
    ratio = np.divide(noise * n_rows, excess, out=np.full(len(noise), np.inf), where=excess > 0)
    return ratio.clip(1, _MAX_PRIOR_ROWS)
