"""Making room in the tiles for an update's new levels, dates and other values.

An *update* trains a fitted model further on new rows. An *axis* turns a column into small whole
numbers, called *codes*: bins, or the *levels* of a category. A *tiling* is a grid over a few axes,
and its cells are its *tiles*, which have a weight for each output. The tiles' ``posterior`` has a
ridge penalty for each tiling, and each weight's ``precision`` as a multiple of that, `packed` into
a byte. A *curvature* is the second derivative of a row's loss.

Axes gain codes at their upper ends, and grids gain the tiles for those, with weights of zero.
Every old tile keeps its weight. A column also gets a *level tiling*, with one tile for each level,
if it has new levels, or if its old levels differ in the new rows' errors. The other tilings may
have left that column to the model's hidden layer, which an update does not change, and which has no
input for a new level.

A tiling has a *cut* for each of its axes, which is (axis, scale, offset, stride). The cut adds
``((code * scale + offset) >> SHIFT) * stride`` to the number of a row's tile. A tiling's *shape* is
the number of bins along each cut. A tiling with too many cells is *hashed* to fewer tiles by random
strides and a mask.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from daskelm._data.codes.axes import MAX_TILE_CODES, Axis, Identifiers, encode
from daskelm._data.codes.precision import MAX_PACKED, packed, unpacked
from daskelm._data.scan.tally import MAX_LEVELS
from daskelm._math.arrays import Bools, Floats, Ints, sums_by_group
from daskelm._terms.base import NewValues, weighted_derivatives
from daskelm._terms.stage import SURE_GAIN_AMONG_MANY
from daskelm._terms.tiles.kernels import SCALE, SHIFT, STRIDE
from daskelm._terms.tiles.tilings import NO_HASH, Tilings

if TYPE_CHECKING:
    from daskelm._terms.tiles.term import Tiles

# The prior of a new level is worth at most this many rows, since levels that show no effect so far
# may yet have one.
_MAX_PRIOR_ROWS = 100
_TINY = np.finfo(float).tiny


def grown(tiles: "Tiles", new: NewValues, skipped_columns: Collection[int] = ()) -> "Tiles":
    """Return the tiles with room for the new values, as far as their size allows.

    ``new.sample`` is a sample of the update's rows, whose ``base`` is the old model's score. The
    ``skipped_columns`` get no level tiling, and nor do the columns that name a forecast's
    ``series``. Columns whose new values find no room are recorded as ``crowded_columns``.
    """
    assert tiles.posterior
    sample, n_fitted = new.sample, tiles.posterior.n_fitted_axes
    gradients, curvatures = weighted_derivatives(new.loss, sample.base, sample.y, sample.weights)
    # Without tilings from the fit, the hidden layer itself goes on learning the old levels.
    freed = _old_levels_to_free(new, gradients, curvatures) if n_fitted else {}
    penalty = _total_curvature(tiles) / new.n_old_rows if n_fitted else curvatures.mean(axis=0)
    skipped = {*skipped_columns, *new.series, *(axis.column for axis in tiles.axes[n_fitted:])}
    for axis in _level_axes(new):
        has_new_levels = new.growth.grown(axis, MAX_TILE_CODES).n_codes > axis.n_codes
        if axis.column not in skipped and (has_new_levels or axis.column in freed):
            tiles = _with_level_tiling(tiles, axis, penalty + _TINY)
    assert tiles.posterior
    old_axes, old_tilings, posterior = tiles.axes, tiles.tilings, tiles.posterior

    # Level tilings may always grow. The fit's tilings grow all together or not at all.
    axes = tuple(new.growth.grown(axis, MAX_TILE_CODES) for axis in old_axes)
    with_fitted_grown = _enlarged(old_tilings, old_axes, axes[:n_fitted] + old_axes[n_fitted:])
    if with_fitted_grown.n_tiles > posterior.max_tiles:
        axes = old_axes[:n_fitted] + axes[n_fitted:]
    tilings = _enlarged(old_tilings, old_axes, axes)
    is_old = _old_tiles(old_tilings, tilings)
    weights, precision = _spread(tiles.weights, is_old), _spread(posterior.precision, is_old)

    # Level tilings and their axes both come last, so a negative index serves for both.
    for index in range(n_fitted - len(axes), 0):
        n_old = old_axes[index].n_codes
        new_codes = encode([axes[index]], sample.X)[0].astype(int) - n_old
        prior_rows, _ = _prior_rows(new_codes, gradients, curvatures)
        of_levels = precision[:, tilings.slices[index]]
        of_levels[:, n_old:] = packed(prior_rows[:, None])
        if (rows := freed.get(axes[index].column)) is not None:
            of_old = of_levels[:, 1:n_old]  # The code 0 stands for unseen levels.
            np.copyto(of_old, packed(rows), where=of_old == MAX_PACKED)

    crowded = {
        axis.column
        for axis, old in zip(axes, old_axes, strict=True)
        if axis.n_codes < new.growth.grown(old, MAX_LEVELS).n_codes
    }
    # If a column has too many levels for tiles, the model's factorisation machine learns its new
    # ones.
    crowded -= {axis.column for axis in new.axes if axis.n_codes > MAX_TILE_CODES}
    crowded.update(posterior.crowded_columns)
    posterior = replace(posterior, precision=precision, crowded_columns=tuple(sorted(crowded)))
    return replace(tiles, axes=axes, tilings=tilings, weights=weights, posterior=posterior)


def _old_levels_to_free(new: NewValues, gradients: Floats, curvatures: Floats) -> dict[int, Floats]:
    """Return the categories whose old levels surely differ in the new rows' errors, by column.

    Each comes with its levels' prior precisions, of shape (n_outputs, n_levels). Those are counted
    in rows: a level's earlier rows, plus the number of rows that its prior is worth.
    """
    # What all rows share is for the other tilings to learn.
    gradients = gradients - curvatures * gradients.sum(axis=0) / (curvatures.sum(axis=0) + _TINY)
    freed = {}
    for column, category in new.old_columns.categories.items():
        if len(category.levels) < MAX_TILE_CODES:
            levels = np.nan_to_num(new.sample.X[:, column], nan=-1).astype(int)
            levels[levels >= len(category.levels)] = -1
            prior_rows, is_sure = _prior_rows(levels, gradients, curvatures)
            if is_sure:
                freed[column] = prior_rows[:, None] + new.n_old_rows * category.level_shares
    return freed


def _total_curvature(tiles: "Tiles") -> Floats:
    """Return for each output the summed curvature of the rows that the tiles have learned."""
    posterior = tiles.posterior
    assert posterior
    # Each row lies in one tile of the first tiling.
    ratios = unpacked(posterior.precision[:, tiles.tilings.slices[0]])
    return (ratios - 1).sum(axis=1) * posterior.penalties[:, 0] / posterior.overlap[0]


def _with_level_tiling(tiles: "Tiles", axis: Axis, penalty: Floats) -> "Tiles":
    """Add a tile for each of an axis's old levels, so firmly held at zero that none moves.

    `grown` then loosens those that may move. ``penalty``, of shape (n_outputs,), is the curvature
    of an average row. So a precision in this tiling counts rows.
    """
    old, posterior = tiles.tilings, tiles.posterior
    assert posterior
    cuts = np.zeros(old.cuts.shape[1:])
    cuts[0] = len(tiles.axes), 2**SHIFT, 0, 1
    tilings = Tilings.of([*old.cuts, cuts], [*old.masks, NO_HASH], [*old.sizes, axis.n_codes])
    padding = (0, 0), (0, axis.n_codes)
    posterior = replace(
        posterior,
        penalties=np.column_stack([posterior.penalties, penalty]),
        overlap=np.r_[posterior.overlap, 1.0],
        precision=np.pad(posterior.precision, padding, constant_values=MAX_PACKED),
        max_tiles=posterior.max_tiles + axis.n_codes,
    )
    weights = np.pad(tiles.weights, padding)
    return replace(
        tiles, axes=(*tiles.axes, axis), tilings=tilings, weights=weights, posterior=posterior
    )


def _shapes(tilings: Tilings) -> Ints:
    """Return for each cut the bins for which it has room, if its tiling is not hashed.

    The result has shape (n_tilings, max_axes). It is read from the strides, since an axis under a
    monotone constraint has room for more bins than it uses.
    """
    sizes = tilings.sizes[:, None]
    strides = np.where(tilings.cuts[..., SCALE] > 0, tilings.cuts[..., STRIDE], sizes)
    return np.hstack([strides[:, 1:], sizes]) // strides.clip(1)


def _enlarged(old: Tilings, old_axes: Sequence[Axis], axes: Sequence[Axis]) -> Tilings:
    """Enlarge the grids for axes with more codes. A hashed tiling has room for them already."""
    before = _shapes(old)
    # Random strides give a shape whose product falls short of the size, or that lacks room.
    has_room = (before >= old.n_bins([axis.max_code for axis in old_axes])).all(axis=1)
    is_grid = has_room & (before.prod(axis=1) == old.sizes)
    after = np.maximum(before, old.n_bins([axis.max_code for axis in axes]))
    grows = is_grid & (after > before).any(axis=1)
    cuts = old.cuts.copy()
    cuts[grows, :, STRIDE] = after[grows].cumprod(axis=1) // after[grows]
    masks = np.where(grows, NO_HASH, old.masks)
    n_cells = after.prod(axis=1, dtype=float).clip(max=NO_HASH)  # Integers might overflow.
    return Tilings.of(cuts, masks, np.where(grows, n_cells, old.sizes))


def _old_tiles(old: Tilings, enlarged: Tilings) -> Bools:
    """Return which tiles of the enlarged tilings are the old ones. They have kept their order."""
    is_new = np.zeros(enlarged.n_tiles, bool)
    before, after = _shapes(old), _shapes(enlarged)
    for index in np.flatnonzero(enlarged.sizes > old.sizes):
        grid = is_new[enlarged.slices[index]].reshape(after[index], order="F")
        grid[:] = True
        grid[tuple(map(slice, before[index]))] = False
    return ~is_new


def _spread(values: np.ndarray, is_old: Bools) -> np.ndarray:
    """Return the old tiles' values at their new places, and zeros for the new tiles."""
    spread = np.zeros((len(values), len(is_old)), values.dtype)
    spread[np.broadcast_to(is_old, spread.shape)] = values.ravel()  # A whole mask is quickest.
    return spread


def _level_axes(new: NewValues) -> list[Axis]:
    """Return the axes, as they were, of the categories and identifiers."""
    axes = {
        column: Axis(column, "level", len(category.levels) + 1)
        for column, category in new.old_columns.categories.items()
    }
    axes |= {axis.column: axis for axis in new.axes if isinstance(axis, Identifiers)}
    return list(axes.values())


def _prior_rows(codes: Ints, gradients: Floats, curvatures: Floats) -> tuple[Floats, bool]:
    """Return for each output how many rows a level's prior is worth, and if levels surely differ.

    That worth is the variance of the rows' noise over the variance between the levels, by the
    method of moments. ``codes``, of shape (n_rows,), count the levels in question from zero, and
    are negative for others. The derivatives have shape (n_rows, n_outputs).
    """
    is_used = codes >= 0
    noise = (gradients**2).sum(axis=0) / (curvatures.sum(axis=0) + _TINY)
    level_gradients = sums_by_group(codes[is_used], 1, gradients[is_used])
    level_curvatures = sums_by_group(codes[is_used], 1, curvatures[is_used])
    explained = level_gradients**2 / (level_curvatures + _TINY)
    excess = np.where(level_curvatures > 0, explained - noise, 0).sum(axis=0)
    n_rows = level_curvatures.sum(axis=0) / (curvatures.mean(axis=0) + _TINY)
    ratio = np.divide(noise * n_rows, excess, out=np.full(len(noise), np.inf), where=excess > 0)
    # Without an effect, each level's excess would be about the noise times a chi-square less one.
    deviation = np.sqrt(2 * np.sum((level_curvatures > 0) * noise**2))
    return ratio.clip(1, _MAX_PRIOR_ROWS), bool(excess.sum() > SURE_GAIN_AMONG_MANY * deviation)
