"""Writing zarr stores in which a missing or damaged chunk will be noticed.

zarr reads a missing chunk as fill values, so here every chunk is written and has a checksum. A
store's arrays have either an entry for each row, or the shape of a *grid*: the named dimensions,
such as time and latitude, of an xarray data set whose points were the rows.

The values come from a function ``compute(block, *arguments)``. For a block of rows it returns a
mapping from the arrays' names to their values, and statistics, such as a count of rows, that are
added up over all blocks. A *draft* is the temporary folder that a store is written into.
"""

import math
import posixpath
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask
import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import FsspecStore

from daskelm._data.rows.inputs.grid import Region, region_shape
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.zarr.stores import DASKELM_ATTRIBUTE
from daskelm._data.storage.locations import Location
from daskelm._data.storage.staging import staged_folder
from daskelm._errors import UserError
from daskelm._io.files.output.writing import ComputeContent, first_content, write_blocks
from daskelm._io.files.tables import BYTES_PER_VALUE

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


@contextmanager
def new_store(output: Location, kind: str, description: dict[str, Any]) -> Iterator["DraftStore"]:
    """Yield an empty store, which takes the place of ``output`` if no error occurs.

    ``kind`` is "data" or "predictions". It goes into the group's attributes with ``description``.
    They are written last, and so mark the store as complete.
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
        arrays = sorted(group.array_keys())
        group.attrs[DASKELM_ATTRIBUTE] = {
            "format": STORE_FORMAT,
            "kind": kind,
            **description,
            "arrays": arrays,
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

    def write_rows(self, rows: Rows, label: str, compute: ComputeContent, *arguments: Any) -> Any:
        """Write arrays with an entry for each row, and return the sum of the blocks' statistics.

        The progress display calls this pass over the rows ``label``.
        """
        first_block = first_content(rows, compute, *arguments)
        widest = max(math.prod(values.shape[1:]) for values in first_block.values())
        chunk_rows = int(
            np.clip(_MAX_CHUNK_BYTES // (BYTES_PER_VALUE * widest), 1, _MAX_CHUNK_ROWS)
        )
        arrays = {
            name: self._create_array(
                name,
                values.dtype,
                shape=(rows.n_rows, *values.shape[1:]),
                chunks=(chunk_rows, *values.shape[1:]),
            )
            for name, values in first_block.items()
        }
        del first_block  # It would take memory throughout the pass.
        writer = _RowWriter(self.draft, arrays, chunk_rows, n_rows=rows.n_rows or 0)
        unwritten, statistics = write_blocks(writer, rows, label, compute, *arguments)
        assert not unwritten.runs
        return statistics

    def write_grid(
        self,
        rows: Rows,
        copied_variables: Mapping[str, Any],
        extra_dim: str,
        extra_labels: Any,
        compute: ComputeContent,
        *arguments: Any,
    ) -> Any:
        """Write arrays on the rows' grid for xarray to open, and return the summed statistics.

        The grid's coordinates and ``copied_variables`` are stored beside them. An array with
        several values for each point, such as probabilities, gets the further dimension
        ``extra_dim`` with the coordinates ``extra_labels``.
        """
        grid = rows.grid
        assert grid is not None
        first_block = first_content(rows, compute, *arguments)
        extra_dim = grid.unused_dim(extra_dim)  # This changes the name if the grid already uses it.
        coords = dict(grid.coords)
        if any(values.ndim > 1 for values in first_block.values()):
            coords[extra_dim] = list(extra_labels)
        _copy_variables(copied_variables, coords, self.group)
        arrays = {
            name: self._create_array(
                name,
                values.dtype,
                shape=grid.shape + values.shape[1:],
                chunks=grid.block_shape + values.shape[1:],
                dimension_names=grid.dims + (extra_dim,) * (values.ndim - 1),
            )
            for name, values in first_block.items()
        }
        writer = _RegionWriter(self.draft, arrays, [region for _, region in grid.blocks])
        _, statistics = write_blocks(writer, rows, "predict", compute, *arguments)
        # xarray expects consolidated metadata, and zarr warns that it is not in its standard.
        with warnings.catch_warnings(action="ignore"):
            zarr.consolidate_metadata(self.group.store)
        return statistics

    def _create_array(self, name: str, dtype: np.dtype, **layout: Any) -> zarr.Array:
        return self.group.create_array(
            name,
            dtype=str if dtype.kind in "OUT" else dtype,  # Text of a fixed width would be cut off.
            compressors=_COMPRESSORS,
            attributes={DASKELM_ATTRIBUTE: STORE_FORMAT},
            config={"write_empty_chunks": True},  # A missing chunk is then always a fault.
            **layout,
        )


@dataclass(frozen=True)
class _RowRun:
    """The values of the consecutive rows from ``start`` to ``stop``, for every array."""

    start: int
    stop: int
    values: _ValuesByArray

    def copy_rows(self, start: int, stop: int) -> "_RowRun":
        """Return some of the rows as a copy, which does not keep the others in memory."""
        rows = slice(start - self.start, stop - self.start)
        return _RowRun(start, stop, {name: self.values[name][rows].copy() for name in self.values})

    def __add__(self, following: "_RowRun") -> "_RowRun":
        joined = {
            name: np.concatenate([values, following.values[name]])
            for name, values in self.values.items()
        }
        return _RowRun(self.start, following.stop, joined)


@dataclass(frozen=True)
class _RowWriter:
    """Writes blocks of rows into arrays whose chunks do not line up with the blocks.

    If two tasks wrote to one chunk, one's rows would be lost. So a block writes only the chunks
    that it fills, and returns its other rows. They are written when the blocks' results are added
    up, as soon as they meet the rest of their chunk.
    """

    draft: Location
    arrays: Mapping[str, zarr.Array]
    chunk_rows: int
    n_rows: int

    def write(self, index: int, start: int, content: _ValuesByArray) -> "_UnwrittenRows":
        for name, values in content.items():
            dtype = self.arrays[name].dtype  # The first block decided this.
            if dtype.kind in "biuf" and not np.can_cast(values.dtype, dtype):
                raise UserError(f"zarr cannot hold the gaps in the whole numbers of {name!r}.")
        return self.write_runs([_RowRun(start, start + len(values), content)])

    def write_runs(self, runs: Sequence[_RowRun]) -> "_UnwrittenRows":
        """Join the runs that touch, write the chunks that they fill, and return the other rows."""
        joined: list[_RowRun] = []
        for run in runs:
            if joined and joined[-1].stop == run.start:
                joined[-1] += run
            else:
                joined.append(run)
        return _UnwrittenRows(
            self, [rest for run in joined for rest in self._write_whole_chunks(run)]
        )

    def _write_whole_chunks(self, run: _RowRun) -> list[_RowRun]:
        """Write the chunks that the run fills, and return its rows before and after them."""
        start = run.start + -run.start % self.chunk_rows  # This rounds up to a chunk's start.
        stop = run.stop if run.stop == self.n_rows else run.stop - run.stop % self.chunk_rows
        if start >= stop:
            return [run]
        for name, values in run.values.items():
            self.arrays[name][start:stop] = values[start - run.start : stop - run.start]
        ends = (run.start, start), (stop, run.stop)
        return [run.copy_rows(first, last) for first, last in ends if first < last]


@dataclass(frozen=True)
class _UnwrittenRows:
    """Rows that fill no chunk. Adding those of later blocks writes the chunks that become full."""

    writer: _RowWriter
    runs: list[_RowRun]

    def __add__(self, later: "_UnwrittenRows") -> "_UnwrittenRows":
        return self.writer.write_runs(self.runs + later.runs)


@dataclass(frozen=True)
class _RegionWriter:
    """Writes each block into its box of the grid, which is exactly one chunk."""

    draft: Location
    arrays: Mapping[str, zarr.Array]
    regions: Sequence[Region]

    def write(self, index: int, start: int, content: _ValuesByArray) -> None:
        region = self.regions[index]
        for name, values in content.items():
            self.arrays[name][region] = values.reshape(region_shape(region) + values.shape[1:])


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
