"""Writing zarr stores in which a missing or damaged chunk will be noticed.

zarr reads a missing chunk as fill values, so here every chunk is written and has a checksum. A
store's arrays have either an entry for each row, or the shape of a *grid*: the named dimensions,
such as time and latitude, of an xarray data set whose points were the rows.

A *block* is the run of rows that one Dask task reads, and need not line up with zarr's chunks. The
values come from a function ``compute(block)``. It returns the block's *content*, which maps the
arrays' names to their values, and a summary, such as a count of rows, that is added up over all
blocks. A *draft* is the temporary folder that a store is written into.
"""

import math
import posixpath
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import FsspecStore

from daskelm._data.rows.inputs.grid import Region, region_shape
from daskelm._data.rows.inputs.zarr_arrays import DASKELM_ATTRIBUTE
from daskelm._data.rows.rows import Rows
from daskelm._data.storage.locations import Location
from daskelm._data.storage.staging import staged_folder
from daskelm._errors import UserError
from daskelm._io.files.output.writing import ComputeContent, write_blocks
from daskelm._math.arrays import FLOAT_BYTES

STORE_FORMAT = 3  # This is the version of daskelm's layout of a store, and not zarr's version.
# A reader holds whole chunks in memory, so they are limited in both bytes and rows.
_MAX_CHUNK_BYTES = 2**23
_MAX_CHUNK_ROWS = 2**16
# These keys of an xarray encoding say how values are coded. The others, such as the compression,
# belong to the store that a variable came from.
_VALUE_ENCODING_KEYS = (
    "units",
    "calendar",
    "dtype",
    "scale_factor",
    "add_offset",
    "_FillValue",
    "missing_value",
)
_COMPRESSORS = BloscCodec(cname="lz4"), Crc32cCodec()

_ValuesByArray = Mapping[str, np.ndarray]  # These are the same rows of each array, by its name.
# These are rows within single chunks, by the name of the array and the first row of the chunk.
_ValuesByChunk = dict[tuple[str, int], np.ndarray]


@contextmanager
def new_store(output: Location, kind: str, description: dict[str, Any]) -> Iterator["DraftStore"]:
    """Yield an empty store, which takes the place of ``output`` if no error occurs.

    ``kind`` is "data" or "predictions". It goes into the group's attributes with the entries of
    ``description``. The attributes are written last, and so mark the store as complete.
    """
    with staged_folder(output) as draft:
        if isinstance(draft, Path):
            group = zarr.open_group(draft, mode="w")
        else:
            # Object stores have asynchronous file systems, and no real folders.
            store_class = FsspecStore if draft.fs.async_impl else _FolderMakingStore
            group = zarr.create_group(store_class.from_url(str(draft), dict(draft.storage_options)))
        yield DraftStore(draft, group)
        group = zarr.open_group(group.store, mode="r+")  # This sees what xarray has added.
        group.attrs[DASKELM_ATTRIBUTE] = {
            "format": STORE_FORMAT,
            "kind": kind,
            **description,
            "arrays": sorted(group.array_keys()),
        }


class _FolderMakingStore(FsspecStore):
    """A store on a remote file system that has real folders, which zarr would not make."""

    async def set(self, key: str, value: Any, *arguments: Any) -> None:
        folder = posixpath.dirname(f"{self.path}/{key}")
        # In fsspec, the underscore marks the asynchronous method.
        await self.fs._makedirs(folder, exist_ok=True)  # noqa: SLF001
        await super().set(key, value, *arguments)


@dataclass(frozen=True)
class DraftStore:
    """A zarr group that is being written, in the temporary folder ``draft``."""

    draft: Location
    group: zarr.Group

    def write_rows(self, rows: Rows, label: str, compute: ComputeContent) -> Any:
        """Write arrays with an entry for each row, and return the sum of the blocks' summaries.

        The progress display calls this pass over the rows ``label``.
        """
        templates = _empty_content(rows, compute)
        widest = max(math.prod(values.shape[1:]) for values in templates.values())
        chunk_rows = int(np.clip(_MAX_CHUNK_BYTES // (FLOAT_BYTES * widest), 1, _MAX_CHUNK_ROWS))
        arrays = {
            name: self._create_array(name, values, (rows.n_rows,), (chunk_rows,))
            for name, values in templates.items()
        }
        write = partial(_write_rows, arrays)
        unwritten, summary = write_blocks(self.draft, rows, label, compute, write)
        assert not unwritten.values
        return summary

    def write_grid(
        self,
        rows: Rows,
        copied_variables: Mapping[str, Any],
        extra_dim: str,
        extra_labels: Any,
        compute: ComputeContent,
    ) -> Any:
        """Write arrays on the rows' grid for xarray to open, and return the summed summaries.

        The grid's coordinates and ``copied_variables`` are stored beside them. An array with
        several values for each point, such as probabilities, gets the further dimension
        ``extra_dim`` with the coordinates ``extra_labels``.
        """
        grid = rows.grid
        assert grid is not None
        extra_dim = grid.unused_dim(extra_dim)  # This changes the name if the grid already uses it.
        templates = _empty_content(rows, compute)
        coords = dict(grid.coords)
        if any(values.ndim > 1 for values in templates.values()):
            coords[extra_dim] = list(extra_labels)
        _copy_variables(copied_variables, coords, self.group)
        arrays = {}
        for name, values in templates.items():
            dims = (*grid.dims, extra_dim) if values.ndim > 1 else grid.dims
            arrays[name] = self._create_array(name, values, grid.shape, grid.block_shape, dims)
        write = partial(_write_region, arrays, [region for _, region in grid.blocks])
        _, summary = write_blocks(self.draft, rows, "predict", compute, write)
        # xarray expects consolidated metadata, and zarr warns that it is not in its standard.
        with warnings.catch_warnings(action="ignore"):
            zarr.consolidate_metadata(self.group.store)
        return summary

    def _create_array(
        self,
        name: str,
        template: np.ndarray,
        shape: tuple[Any, ...],
        chunks: tuple[int, ...],
        dims: Sequence[str] | None = None,
    ) -> zarr.Array:
        """Create an array of shape ``shape + template.shape[1:]``, in the template's dtype."""
        entry_shape = template.shape[1:]
        return self.group.create_array(
            name,
            shape=shape + entry_shape,
            chunks=chunks + entry_shape,
            dimension_names=dims,
            # Text of a fixed width would be cut off.
            dtype=str if template.dtype.kind in "OUT" else template.dtype,
            compressors=_COMPRESSORS,
            attributes={DASKELM_ATTRIBUTE: STORE_FORMAT},
            config={"write_empty_chunks": True},  # A missing chunk is then always a fault.
        )


def _empty_content(rows: Rows, compute: ComputeContent) -> _ValuesByArray:
    """Return each array without rows, in the type and the width that the first block gives it."""
    # A stream computes several blocks at once, so all rows are streamed only if the first block is
    # empty, as it may be after the filter of ``--where``.
    first_block = rows.some_blocks(1).stream("preview", compute)
    content, _ = next(first_block, None) or next(rows.stream("preview", compute))
    return {name: values[:0].copy() for name, values in content.items()}


def _write_rows(
    arrays: Mapping[str, zarr.Array], index: int, start: int, content: _ValuesByArray
) -> "_UnfilledChunks":
    """Write the chunks that a block fills, and return its rows in other chunks.

    ``index`` is the block's number, and ``start`` the number of its first row.
    """
    values_by_chunk = {}
    for name, values in content.items():
        array = arrays[name]  # The first block decided its type.
        if array.dtype.kind in "biuf" and not np.can_cast(values.dtype, array.dtype):
            raise UserError(f"zarr cannot hold the gaps in the whole numbers of {name!r}.")
        chunk_rows = array.chunks[0]
        for first in range(start - start % chunk_rows, start + len(values), chunk_rows):
            offset = first - start
            values_by_chunk[name, first] = values[max(offset, 0) : offset + chunk_rows]
    return _write_full_chunks(arrays, values_by_chunk)


def _write_full_chunks(
    arrays: Mapping[str, zarr.Array], values_by_chunk: _ValuesByChunk
) -> "_UnfilledChunks":
    """Write the chunks that have all their rows, and return the others."""
    unfilled = {}
    for (name, first), values in values_by_chunk.items():
        array = arrays[name]
        if len(values) == min(array.chunks[0], array.shape[0] - first):
            array[first : first + len(values)] = values
        else:
            unfilled[name, first] = values.copy()  # A view would keep its whole block in memory.
    return _UnfilledChunks(arrays, unfilled)


@dataclass(frozen=True)
class _UnfilledChunks:
    """The rows of consecutive blocks that lie in chunks which other blocks share.

    If two tasks wrote to one chunk, one's rows would be lost. So the blocks return such rows, and
    these objects are added in the blocks' order. Each ``+`` writes the chunks that it completes.
    """

    arrays: Mapping[str, zarr.Array]
    values: _ValuesByChunk

    def __add__(self, following: "_UnfilledChunks") -> "_UnfilledChunks":
        joined = self.values | following.values
        for chunk in self.values.keys() & following.values:
            joined[chunk] = np.concatenate([self.values[chunk], following.values[chunk]])
        return _write_full_chunks(self.arrays, joined)


def _write_region(
    arrays: Mapping[str, zarr.Array],
    regions: Sequence[Region],
    index: int,
    start: int,
    content: _ValuesByArray,
) -> None:
    """Write block number ``index`` into its region, a tuple of slices that is exactly one chunk."""
    region = regions[index]
    for name, values in content.items():
        arrays[name][region] = values.reshape(region_shape(region) + values.shape[1:])


def _copy_variables(
    data_arrays: Mapping[str, Any], coords: Mapping[Any, Any], group: zarr.Group
) -> None:
    """Write xarray variables and coordinates into the group."""
    import xarray

    dataset = xarray.Dataset(
        {
            name: _prepare_copy(array.variable)
            for name, array in data_arrays.items()
            if name not in coords
        },
        {name: _prepare_copy(xarray.as_variable(values, name)) for name, values in coords.items()},
    )
    # This runs on local threads, since a cluster's workers may not see the folder. zarr would warn
    # that its string types are not standard.
    with dask.config.set(scheduler="threads"), warnings.catch_warnings(action="ignore"):
        dataset.to_zarr(
            group.store, mode="a", zarr_format=3, consolidated=False, write_empty_chunks=True
        )


def _prepare_copy(variable: Any) -> Any:
    """Return the variable with only its values' encoding, and chunked if it may be large."""
    copy = variable.copy(deep=False)
    copy.encoding = {
        key: value for key, value in variable.encoding.items() if key in _VALUE_ENCODING_KEYS
    } | {"compressors": _COMPRESSORS}
    chunks = variable.encoding.get("preferred_chunks")
    return copy.chunk(chunks) if chunks and copy.ndim > 1 and copy.dtype != object else copy
