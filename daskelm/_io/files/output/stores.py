"""Writing zarr stores in which a missing or damaged chunk is noticed."""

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

from daskelm._data.rows.inputs.grid import Region, extent
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.zarr.stores import MARK
from daskelm._data.storage.locations import Location
from daskelm._data.storage.staging import staged_folder
from daskelm._errors import UserError
from daskelm._io.files.output.writing import Make, first_content, write_blocks

STORE_FORMAT = 3
_CHUNK_BYTES, _CHUNK_ROWS = 2**23, 2**16
Content = Mapping[str, np.ndarray]  # some rows of each array


@dataclass(frozen=True)
class NewStore:
    draft: Location
    group: zarr.Group

    def create(self, name: str, dtype: np.dtype, **layout: Any) -> zarr.Array:
        return self.group.create_array(
            name,
            dtype=str if dtype.kind in "OUT" else dtype,
            compressors=[BloscCodec(cname="lz4"), Crc32cCodec()],
            attributes={MARK: STORE_FORMAT},
            config={"write_empty_chunks": True},  # so that a missing chunk is a fault
            **layout,
        )

    def write_rows(self, rows: Rows, label: str, make: Make, *shared: Any) -> Any:
        """Store the arrays that ``make`` gives for each block. Returns the sum of its results."""
        first: Content = first_content(rows, make, *shared)
        widest = max(8 * np.prod(values.shape[1:], dtype=int) for values in first.values())
        height = int(np.clip(_CHUNK_BYTES // widest, 1, _CHUNK_ROWS))
        arrays = {
            name: self.create(
                name,
                own.dtype,
                shape=(rows.n_rows, *own.shape[1:]),
                chunks=(height, *own.shape[1:]),
            )
            for name, own in first.items()
        }
        del first
        sink = _RowSink(self.draft, arrays, height, rows.n_rows or 0)
        rest, result = write_blocks(sink, rows, label, make, *shared)
        assert not rest.runs
        return result


class _StoreWithFolders(FsspecStore):
    """On a file system that has real folders, which zarr would not make."""

    async def set(self, key: str, value: Any, *arguments: Any) -> None:
        folder = posixpath.dirname(f"{self.path}/{key}")
        await self.fs._makedirs(folder, exist_ok=True)  # noqa: SLF001  (fsspec's name for async)
        await super().set(key, value, *arguments)


@contextmanager
def new_store(place: Location, kind: str, about: dict[str, Any]) -> Iterator[NewStore]:
    """``about`` is written last, and marks the store as whole."""
    with staged_folder(place) as draft:
        if isinstance(draft, Path):
            group = zarr.open_group(draft, mode="w")
        else:
            kind_of_store = FsspecStore if draft.fs.async_impl else _StoreWithFolders
            store = kind_of_store.from_url(str(draft), dict(draft.storage_options))
            group = zarr.create_group(store)
        yield NewStore(draft, group)
        group = zarr.open_group(group.store, mode="r+")  # with what others have added
        arrays = sorted(group.array_keys())
        group.attrs[MARK] = {"format": STORE_FORMAT, "kind": kind, **about, "arrays": arrays}


@dataclass(frozen=True)
class _Run:
    start: int
    stop: int
    content: Content

    def part(self, start: int, stop: int) -> "_Run":
        own = slice(start - self.start, stop - self.start)
        return _Run(start, stop, {name: rows[own].copy() for name, rows in self.content.items()})

    def __add__(self, other: "_Run") -> "_Run":
        both = {k: np.concatenate([own, other.content[k]]) for k, own in self.content.items()}
        return _Run(self.start, other.stop, both)


@dataclass(frozen=True)
class _RowSink:
    """One task must own each chunk, so a block writes only the chunks that it fills."""

    draft: Location
    arrays: Mapping[str, zarr.Array]
    height: int
    n_rows: int

    def write(self, index: int, start: int, content: Content) -> "_Unwritten":
        for name, values in content.items():
            dtype = self.arrays[name].dtype
            if dtype.kind in "biuf" and not np.can_cast(values.dtype, dtype):
                raise UserError(f"zarr cannot hold the gaps in the whole numbers of {name!r}.")
        return self.flush([_Run(start, start + len(values), content)])

    def flush(self, runs: Sequence[_Run]) -> "_Unwritten":
        joined: list[_Run] = []
        for run in runs:
            joined.append(joined.pop() + run if joined and joined[-1].stop == run.start else run)
        return _Unwritten(self, tuple(rest for run in joined for rest in self._whole_chunks(run)))

    def _whole_chunks(self, run: _Run) -> list[_Run]:
        """Write those, and return the rows before and after them."""
        start = run.start + -run.start % self.height
        stop = run.stop if run.stop == self.n_rows else run.stop - run.stop % self.height
        if start >= stop:
            return [run]
        for name, values in run.content.items():
            self.arrays[name][start:stop] = values[start - run.start : stop - run.start]
        ends = (run.start, start), (stop, run.stop)
        return [run.part(*end) for end in ends if end[0] < end[1]]


@dataclass(frozen=True)
class _Unwritten:
    """Rows that fill no chunk. Adding their neighbours writes the chunks that are then full."""

    sink: _RowSink
    runs: tuple[_Run, ...]

    def __add__(self, other: "_Unwritten") -> "_Unwritten":
        return self.sink.flush([*self.runs, *other.runs])


# How values are coded, which is kept. The rest of an encoding belongs to the store that it was in.
_CODING = "units", "calendar", "dtype", "scale_factor", "add_offset", "_FillValue", "missing_value"


def write_grid(
    store: NewStore,
    rows: Rows,
    kept: Mapping[str, Any],
    axis: tuple[str, Any],
    make: Make,
    *shared: Any,
) -> Any:
    """Store the arrays that ``make`` gives, beside the coordinates and the ``kept`` variables.

    ``axis`` names and labels the further axis that some have. Returns the sum of the results.
    """
    grid, first = rows.grid, first_content(rows, make, *shared)
    assert grid is not None
    dim = grid.free(axis[0])
    labels = {dim: list(axis[1])} if any(own.ndim > 1 for own in first.values()) else {}
    _copy(kept, {**grid.coords, **labels}, store.group)
    arrays = {
        name: store.create(
            name,
            own.dtype,
            shape=grid.shape + own.shape[1:],
            chunks=grid.block + own.shape[1:],
            dimension_names=grid.dims + (dim,) * (own.ndim - 1),
        )
        for name, own in first.items()
    }
    sink = _RegionSink(store.draft, arrays, [region for _, region in grid.blocks])
    _, result = write_blocks(sink, rows, "predict", make, *shared)
    with warnings.catch_warnings(action="ignore"):  # no part of zarr's standard, but xarray's habit
        zarr.consolidate_metadata(store.group.store)
    return result


def _copy(kept: Mapping[str, Any], coords: Mapping[Any, Any], group: zarr.Group) -> None:
    import xarray

    data = {name: _to_copy(own.variable) for name, own in kept.items() if name not in coords}
    coords = {name: _to_copy(xarray.as_variable(own, name)) for name, own in coords.items()}
    dataset = xarray.Dataset(data, coords)
    # Here, since the workers may not see the folder. zarr warns of the types that text has.
    with dask.config.set(scheduler="threads"), warnings.catch_warnings(action="ignore"):
        dataset.to_zarr(
            group.store, mode="a", zarr_format=3, consolidated=False, write_empty_chunks=True
        )


def _to_copy(variable: Any) -> Any:
    """With its coding, and in chunks if it is large enough to have had them."""
    copy, chunks = variable.copy(deep=False), variable.encoding.get("preferred_chunks")
    copy.encoding = {key: own for key, own in variable.encoding.items() if key in _CODING}
    return copy.chunk(chunks) if chunks and copy.ndim > 1 and copy.dtype.kind != "O" else copy


@dataclass(frozen=True)
class _RegionSink:
    """Each block is one chunk."""

    draft: Location
    arrays: Mapping[str, zarr.Array]
    regions: Sequence[Region]

    def write(self, index: int, start: int, content: Content) -> None:
        region = self.regions[index]
        for name, values in content.items():
            self.arrays[name][region] = values.reshape(extent(region) + values.shape[1:])
