"""Cutting a grid, such as time by latitude by longitude, into blocks, and putting results on it.

Each point of the grid is one row of a table. A *region* is a box of points, given by a slice for
each axis. A *block* is the region that one Dask task works on, with its points in C order. A *cell*
is the region that is read at once, and consists of whole chunks of the stored data. A cell is one
block, unless a chunk is too large for that. Then it is cut into several consecutive blocks.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from dask.core import flatten
from dask.task_spec import TaskRef

from daskelm._data.rows.graphs import lazy_array
from daskelm._math.arrays import Ints

Region = tuple[slice, ...]


@dataclass(frozen=True)
class Grid:
    """A grid's dimensions and xarray coordinates, and the shapes of its cells and blocks.

    ``dims`` has the dimensions' names. All three shapes count points along those dimensions.
    """

    dims: tuple[Any, ...]
    shape: tuple[int, ...]
    cell_shape: tuple[int, ...]
    block_shape: tuple[int, ...]
    coords: Mapping[Any, Any]

    @classmethod
    def of(
        cls,
        sizes: Mapping[Any, int],
        chunk_shape: Sequence[int],
        max_block_points: int,
        coords: Mapping[Any, Any],
    ) -> "Grid":
        """Return the grid whose dimensions have these ``sizes``, for data in such chunks."""
        shape = tuple(sizes.values())
        cell_shape = list(chunk_shape)
        if math.prod(chunk_shape) > max_block_points:
            block_shape = _split_chunk(chunk_shape, shape, max_block_points)
        else:  # Gather chunks into a cell, first along the last axis, which is contiguous.
            for axis in reversed(range(len(shape))):
                n_gathered = max_block_points // math.prod(cell_shape)
                cell_shape[axis] = min(cell_shape[axis] * n_gathered, shape[axis])
            block_shape = tuple(cell_shape)
        return cls(tuple(sizes), shape, tuple(cell_shape), block_shape, coords)

    @cached_property
    def blocks(self) -> list[tuple[Region, Region]]:
        """For each block in order, the region of its cell and the region of the block."""
        whole = tuple(slice(0, size) for size in self.shape)
        return [
            (cell, block)
            for cell in _subregions(whole, self.cell_shape)
            for block in _subregions(cell, self.block_shape)
        ]

    def to_data_array(self, values: Any, name: str, *axes: tuple[str, Any]) -> Any:
        """Return a ``DataArray`` on this grid, from values that have a row for each point.

        The rows come block by block, in a NumPy array or in a Dask array with a chunk for each
        block. ``axes`` has the name and the labels of each further axis of ``values``.
        """
        import xarray

        if isinstance(values, np.ndarray):
            positions = [flat_positions(region, self.shape) for _, region in self.blocks]
            data = np.empty_like(values, order="C")
            data[np.concatenate(positions)] = values
            data = data.reshape(self.shape + values.shape[1:])
        else:
            data = self._reshape_lazily(values)
        coords = {self.unused_dim(dim): labels for dim, labels in axes}
        return xarray.DataArray(data, {**self.coords, **coords}, (*self.dims, *coords), name)

    def unused_dim(self, dim: str) -> str:
        """Return this name for a further dimension, with underscores added while it is taken."""
        return self.unused_dim(f"{dim}_") if dim in self.dims or dim in self.coords else dim

    def _reshape_lazily(self, values: Any) -> Any:
        """Return a Dask array in which each chunk of rows has the shape and place of its block."""
        import dask.array

        row_shape = values.shape[1:]
        reshapes = {
            box_index(region, self.block_shape): (TaskRef(key), region_shape(region) + row_shape)
            for key, (_, region) in zip(flatten(values.__dask_keys__()), self.blocks, strict=True)
        }
        in_c_order = [reshapes[index] for index in sorted(reshapes)]
        chunks = dask.array.core.normalize_chunks(
            self.block_shape + row_shape, self.shape + row_shape
        )
        like = np.empty((0,) * len(chunks), values.dtype)
        return lazy_array(dict(values.dask), "fold", np.reshape, in_c_order, chunks, like)


def region_shape(region: Region) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in region)


def box_index(region: Region, box_shape: Sequence[int]) -> tuple[int, ...]:
    """Return the index along each axis of the box of ``box_shape`` in which the region starts."""
    return tuple(side.start // size for side, size in zip(region, box_shape, strict=True))


def flat_positions(region: Region, grid_shape: Sequence[int]) -> Ints:
    """Return the positions of the region's points in the flattened grid, whatever its chunks."""
    if not region:  # A grid without dimensions is a single point.
        return np.zeros(1, np.int64)
    return np.ravel(np.ravel_multi_index(np.ogrid[region], grid_shape))


def _subregions(region: Region, box_shape: Sequence[int]) -> Iterator[Region]:
    """Cut the region into boxes of ``box_shape``, or smaller ones at its ends, in C order."""

    def cut(side: slice, size: int) -> list[slice]:
        starts = range(side.start, side.stop, size)
        return [slice(start, min(start + size, side.stop)) for start in starts]

    return product(*map(cut, region, box_shape))


def _split_chunk(
    chunk_shape: Sequence[int], grid_shape: Sequence[int], max_points: int
) -> tuple[int, ...]:
    """Return the shape of large blocks that fit into a chunk and have up to ``max_points``.

    Each length divides the chunk's, so that no block reaches into two chunks.
    """

    def possible_lengths(axis: int) -> set[int]:
        size = chunk_shape[axis]
        short = set(range(1, math.isqrt(size) + 1))
        if size < grid_shape[axis]:  # Otherwise there is no next chunk, and any length will do.
            short = {length for length in short if size % length == 0}
        return short | {math.ceil(size / length) for length in short}

    # Each axis in turn gets the greatest length that still fits. Axes with at most two possible
    # lengths, one point or the whole chunk, go first. Otherwise later axes go before earlier ones,
    # since the last is contiguous.
    lengths = [possible_lengths(axis) for axis in range(len(chunk_shape))]
    block_shape = [1] * len(lengths)
    for axis in sorted(range(len(lengths)), key=lambda axis: (len(lengths[axis]) > 2, -axis)):
        max_length = max_points // math.prod(block_shape)
        block_shape[axis] = max(length for length in lengths[axis] if length <= max_length)
    return tuple(block_shape)
