"""Tiles for axes that have gained codes. Every old tile keeps its weight."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from daskelm._data.codes.axes import Axis
from daskelm._data.codes.precision import FIRMEST
from daskelm._math.arrays import Floats, Ints
from daskelm._terms.tiles.kernels import SHIFT
from daskelm._terms.tiles.term import Tiles, Tilings
from daskelm._terms.tiles.update import TileMemory

_NO_HASH = 2**32 - 1


def no_tiles(n_outputs: int, n_cuts: int = 1) -> tuple[Tiles, TileMemory]:
    """For `with_own_tiling` to add to."""
    cuts, starts = np.zeros((0, n_cuts, 4), np.uint32), np.zeros(1, np.int64)
    nothing = np.zeros((n_outputs, 0))
    tiles = Tiles(
        (), Tilings(cuts, np.zeros(0, np.uint32), starts), nothing.astype(np.float32), 1.0
    )
    return tiles, TileMemory(nothing, np.zeros(0), nothing.astype(np.uint8), 0, 0)


def with_own_tiling(
    tiles: Tiles, memory: TileMemory, axis: Axis, ridge: Floats
) -> tuple[Tiles, TileMemory]:
    """With a tile for each level of an axis, which only the levels that it gains can use.

    The dense layer has no input for those, and the tilings may have left the column to it.
    """
    old, size = tiles.tilings, (len(ridge), axis.n_codes)
    cuts = np.zeros((1, *old.cuts.shape[1:]), np.uint32)
    cuts[0, 0] = len(tiles.axes), 2**SHIFT, 0, 1
    masks, starts = np.r_[old.masks, np.uint32(_NO_HASH)], np.r_[old.starts, old.n_tiles + size[1]]
    tilings = Tilings(np.concatenate([old.cuts, cuts]), masks, starts)
    weights = np.hstack([tiles.weights, np.zeros(size, np.float32)])
    return Tiles((*tiles.axes, axis), tilings, weights, tiles.unit), replace(
        memory,
        ridge=np.column_stack([memory.ridge, ridge]),
        overlap=np.r_[memory.overlap, 1.0],
        precision=np.hstack([memory.precision, np.full(size, FIRMEST, np.uint8)]),
        most_tiles=memory.most_tiles + size[1],
    )


def n_tiles_for(tiles: Tiles, axes: Sequence[Axis]) -> int:
    return sum(prod(after) for _, after in _shapes(tiles, axes))


def regrown(tiles: Tiles, memory: TileMemory, axes: tuple[Axis, ...]) -> tuple[Tiles, TileMemory]:
    """New tiles start from nothing. A hashed tiling has a place for them already."""
    old, shapes = tiles.tilings, _shapes(tiles, axes)
    cuts, masks = old.cuts.copy(), old.masks.copy()
    for index, (before, after) in enumerate(shapes):
        if before != after:
            cuts[index, cuts[index, :, 1] > 0, 3] = np.cumprod([1, *after[:-1]])
            masks[index] = _NO_HASH
    starts = np.cumsum([0, *(prod(after) for _, after in shapes)])

    def padded(values: np.ndarray) -> np.ndarray:
        result = np.zeros((len(values), starts[-1]), values.dtype)
        for source, target in zip(values, result, strict=True):
            for index, (before, after) in enumerate(shapes):
                grid = target[starts[index] : starts[index + 1]].reshape(after[::-1])
                own = source[old.starts[index] : old.starts[index + 1]].reshape(before[::-1])
                grid[tuple(map(slice, own.shape))] = own
        return result

    grown = Tiles(axes, Tilings(cuts, masks, starts), padded(tiles.weights), tiles.unit)
    return grown, replace(memory, precision=padded(memory.precision))


def _shapes(tiles: Tiles, axes: Sequence[Axis]) -> list[tuple[list[int], list[int]]]:
    """Each tiling's bins along its cuts, before and after; or if it is hashed, just its size."""
    shapes = []
    for cuts, size in zip(tiles.tilings.cuts, np.diff(tiles.tilings.starts).tolist(), strict=True):
        cuts = cuts[cuts[:, 1] > 0].astype(np.int64)
        # By the strides, since a monotone axis has room for more bins than it uses.
        before = np.r_[cuts[1:, 3], size] // cuts[:, 3].clip(1)
        is_grid = (np.cumprod(np.r_[1, before]) == np.r_[cuts[:, 3], size]).all()
        if is_grid and (before >= _bins(cuts, tiles.axes)).all():
            shapes.append((before.tolist(), np.maximum(before, _bins(cuts, axes)).tolist()))
        else:
            shapes.append(([size], [size]))
    return shapes


def _bins(cuts: Ints, axes: Sequence[Axis]) -> Ints:
    tops = np.array([axes[index].top for index in cuts[:, 0]], np.int64)
    return ((tops * cuts[:, 1] + cuts[:, 2]) >> SHIFT) + 1
