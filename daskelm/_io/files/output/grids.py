"""Writing results on their grid, as a store that xarray opens."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import zarr

from daskelm._data.rows.inputs.grid import Region, extent
from daskelm._data.rows.rows import Rows
from daskelm._data.storage.locations import Location
from daskelm._io.files.output.stores import Content, NewStore
from daskelm._io.files.output.writing import Make, first_content, write_blocks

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
