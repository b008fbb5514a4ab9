"""Cutting the points of a grid into blocks, and putting results back on it."""

import math
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef

from daskelm._data.rows.lazy import lazy_array
from daskelm._math.arrays import Ints

Region = tuple[slice, ...]


@dataclass(frozen=True)
class Grid:
    """Boxes of the shape ``cell`` are read at once, and boxes of the shape ``block`` are worked on.

    A cell is made of whole chunks. It is one block, or is cut into several that follow each other.
    """

    dims: tuple[Any, ...]
    shape: tuple[int, ...]
    cell: tuple[int, ...]
    block: tuple[int, ...]
    coords: Mapping[Any, Any]

    @classmethod
    def of(
        cls,
        sizes: Mapping[Any, int],
        chunk: Sequence[int],
        n_points: int,
        coords: Mapping[Any, Any],
    ) -> "Grid":
        """With blocks of up to ``n_points``."""
        shape = tuple(sizes.values())
        if math.prod(chunk) > n_points:
            return cls(tuple(sizes), shape, tuple(chunk), _split(chunk, shape, n_points), coords)
        cell = list(chunk)
        for axis in reversed(range(len(cell))):
            cell[axis] = min(cell[axis] * (n_points // math.prod(cell)), shape[axis])
        return cls(tuple(sizes), shape, tuple(cell), tuple(cell), coords)

    @cached_property
    def blocks(self) -> list[tuple[Region, Region]]:
        """Each block's cell, and its own region."""
        whole = tuple(slice(0, size) for size in self.shape)
        return [(cell, own) for cell in _tile(whole, self.cell) for own in _tile(cell, self.block)]

    def fold(self, values: Any, name: str, *axes: tuple[str, Any]) -> Any:
        """A `DataArray` of one result per point. ``axes`` name and label the further axes."""
        import xarray

        rest, regions = values.shape[1:], [region for _, region in self.blocks]
        if isinstance(values, np.ndarray):
            data: Any = np.empty(self.shape + rest, values.dtype)
            ends = np.cumsum([math.prod(extent(region)) for region in regions])
            for region, own in zip(regions, np.split(values, ends[:-1]), strict=True):
                data[region] = own.reshape(extent(region) + rest)
        else:
            data = self._fold_lazily(values, regions)
        labels = {self.free(dim): own for dim, own in axes}
        return xarray.DataArray(data, {**self.coords, **labels}, (*self.dims, *labels), name)

    def free(self, dim: str) -> str:
        """The name for a further dimension."""
        return self.free(f"{dim}_") if dim in self.dims or dim in self.coords else dim

    def _fold_lazily(self, values: Any, regions: Sequence[Region]) -> Any:
        import dask.array

        name, rest = f"elm-fold-{uuid.uuid4().hex}", values.shape[1:]
        graph, zeros = dict(values.dask), (0,) * len(rest)
        keys = [(name, *place(region, self.block), *zeros) for region in regions]
        for index, (key, region) in enumerate(zip(keys, regions, strict=True)):
            own = TaskRef((values.name, index, *zeros))
            graph[key] = Task(key, np.reshape, own, extent(region) + rest)
        chunks = dask.array.core.normalize_chunks(self.block + rest, self.shape + rest)
        return lazy_array(graph, keys, chunks, np.empty((0,) * len(chunks), values.dtype))


def extent(region: Region) -> tuple[int, ...]:
    return tuple(own.stop - own.start for own in region)


def place(region: Region, box: Sequence[int]) -> tuple[int, ...]:
    """Its index along each axis, among boxes of that shape."""
    return tuple(own.start // size for own, size in zip(region, box, strict=True))


def positions(region: Region, shape: Sequence[int]) -> Ints:
    """Of its points in the flattened grid, which no chunking changes."""
    if not region:  # a single point
        return np.zeros(1, np.int64)
    return np.ravel(np.ravel_multi_index(np.ogrid[region], shape))


def _tile(region: Region, box: Sequence[int]) -> Iterator[Region]:
    def pieces(own: slice, size: int) -> list[slice]:
        return [slice(i, min(i + size, own.stop)) for i in range(own.start, own.stop, size)]

    return product(*map(pieces, region, box))


def _split(chunk: Sequence[int], shape: Sequence[int], n_points: int) -> tuple[int, ...]:
    """Lengths that divide the chunk's, so that no block needs two and all have one shape."""

    def lengths(axis: int) -> list[int]:
        size = chunk[axis]
        small = range(1, math.isqrt(size) + 1)
        if size == shape[axis]:  # there is no next chunk to reach into
            return [*small, *(-(-size // count) for count in small)]
        return [own for count in small if not size % count for own in (count, size // count)]

    block = [1] * len(chunk)
    # The axes with the least choice go first, and of the others the last, which is contiguous.
    for axis in sorted(range(len(chunk)), key=lambda i: (len(set(lengths(i))) > 2, -i)):
        block[axis] = max(own for own in lengths(axis) if own * math.prod(block) <= n_points)
    return tuple(block)
