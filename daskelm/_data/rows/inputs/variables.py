"""The rows of xarray's variables, one per point, including dates in climate models' calendars."""

import math
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from dask.core import flatten
from dask.task_spec import List, Task, TaskRef

from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import digest
from daskelm._data.rows.inputs.blocking import block_rows
from daskelm._data.rows.inputs.grid import Grid, Region, extent, place, positions
from daskelm._data.rows.inputs.operands import is_a, is_loaded, optimised
from daskelm._data.rows.rows import Rows
from daskelm._errors import UserError


def real_dates(values: Any) -> Any:
    """The same days and hours in our calendar, where February 30 becomes that month's last day.

    Anything that is no such dates in memory is left as it is.
    """
    if getattr(values, "dtype", None) != np.dtype(object) or hasattr(values, "npartitions"):
        return values
    if not any(is_a(own, "cftime", "datetime") for own in np.asarray(values[:1]).flat):
        return values
    rows, dates = pd.factorize(np.asarray(values))
    return np.array([*map(_real_date, dates), "NaT"], "datetime64[us]")[rows]


def with_real_time(metadata: dict[str, Any]) -> dict[str, Any]:
    """Groups stay as they are, since each of their days is another group."""
    return {key: real_dates(own) if key == "time" else own for key, own in metadata.items()}


def _real_date(date: Any) -> np.datetime64:
    month = np.datetime64(12 * (date.year - 1970) + date.month - 1, "M")
    day = min(month + np.timedelta64(date.day - 1, "D"), month + 1 - np.timedelta64(1, "D"))
    seconds = 3600 * date.hour + 60 * date.minute + date.second
    return day + np.timedelta64(10**6 * seconds + date.microsecond, "us")


_PACKING = {"scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"}
# Gives the task that reads a region of a variable, which is on its own axes.
Reader = Callable[[Any, Region], Task]


def grid_rows(
    variables: Sequence[Any],
    assemble: Callable[[list[np.ndarray]], Block],
    names: Sequence[str],
    *,
    n_spanning: int,
    reader: Reader | None = None,
    output_bytes: int = 0,
) -> Rows:
    """Blocks that ``assemble`` makes of each `DataArray`'s flat values. The first are the inputs.

    The first ``n_spanning`` give the grid its dimensions, and the others must do with those.
    """
    grid = _grid_of(variables, n_spanning, 8 * len(variables) + output_bytes)
    name, graph = f"elm-read-{uuid.uuid4().hex}", {}
    sources = [_Source.of(variable, grid, reader) for variable in variables]
    if arrays := [source.array for source in sources if source.array is not None]:
        graph = optimised(arrays)
    parts, shared_reads = [], set()
    shared: Any = None
    for index, (cell, region) in enumerate(grid.blocks):
        if index and cell == grid.blocks[index - 1][0]:
            shared_reads.add(index)
        elif grid.cell == grid.block:
            shared = List(*(source.task(cell) for source in sources))
        else:
            graph[name, index] = Task((name, index), list, List(*(s.task(cell) for s in sources)))
            shared = TaskRef((name, index))
        axes = [source.axes for source in sources]
        parts.append(Task(None, _block, assemble, shared, axes, cell, region, grid.shape))
    lazy = not all(map(is_loaded, variables))
    return Rows(
        parts,
        [math.prod(extent(region)) for _, region in grid.blocks],
        n_columns=len(names),
        names=tuple(names),
        target_shape=None,
        identity=lambda: digest(grid.dims, [v.values for v in variables if is_loaded(v)]),
        lazy=lazy,
        unstamped=lazy and reader is None,
        shared_reads=frozenset(shared_reads),
        graph=graph,
        grid=grid,
    )


def unpacked(value: Any) -> Any:
    """Decode a `DataArray` that still has its packing or its marks for gaps, as lazily as it is."""
    if not (is_a(value, "xarray", "DataArray") and value.attrs.keys() & _PACKING):
        return value
    import xarray

    dataset = xarray.Dataset({"stored": value.variable.to_base_variable()})
    decoded = xarray.decode_cf(dataset, decode_times=False, decode_timedelta=False)["stored"]
    decoded = decoded.load() if is_loaded(value) else decoded
    return decoded.assign_coords(value.coords).rename(value.name)


def require_all_dims(target: Any, others: Sequence[Any]) -> None:
    """Repeating a target along a dimension would count each of its values many times."""
    for other in others:
        if lacking := [dim for dim in other.dims if dim not in target.dims]:
            raise UserError(
                f"{_name(other)} has the dimension {lacking[0]!r}, which the target lacks. Leave "
                "it out, or make a variable of each of its slices."
            )


def _grid_of(variables: Sequence[Any], n_spanning: int, row_bytes: int) -> Grid:
    import xarray

    spanning = sorted(variables[:n_spanning], key=lambda variable: -variable.ndim)
    dims = list(dict.fromkeys(dim for variable in spanning for dim in variable.dims))
    for variable in variables:
        if foreign := [dim for dim in variable.dims if dim not in dims]:
            raise UserError(f"{_name(variable)} has the dimension {foreign[0]!r}, which X lacks.")
    try:
        xarray.align(*variables, join="exact", copy=False)
    except ValueError as error:
        raise UserError(
            f"The variables are not on one grid ({error}). Bring them there, as with reindex_like."
        ) from error
    sizes = {dim: next(v.sizes[dim] for v in spanning if dim in v.dims) for dim in dims}
    if not (n_points := math.prod(sizes.values())):
        raise UserError("X has no rows.")
    stored = [own for variable in variables if (own := _chunks(variable))]
    lead = max(stored, key=lambda own: (len(own), math.prod(own.values())), default={})
    chunk = [min(lead.get(dim, 1), size) for dim, size in sizes.items()]
    coords = {k: v.variable for own in reversed(spanning) for k, v in own.coords.items()}
    return Grid.of(sizes, chunk, block_rows(n_points, row_bytes), coords)


def _chunks(variable: Any) -> dict[Any, int]:
    if variable.chunks is not None:
        return {dim: max(own) for dim, own in variable.variable.chunksizes.items()}
    stored = {} if is_loaded(variable) else variable.encoding.get("preferred_chunks", {})
    return {dim: int(np.max(size)) for dim, size in stored.items() if dim in variable.dims}


def _name(variable: Any) -> str:
    return "A variable" if variable.name is None else f"The variable {variable.name!r}"


@dataclass(frozen=True)
class _Source:
    """``axes`` are the places of a variable's dimensions among the grid's."""

    variable: Any
    axes: tuple[int, ...]
    cell: tuple[int, ...]
    array: Any  # its Dask array, if it has one, with a chunk per cell
    reader: Reader | None

    @classmethod
    def of(cls, variable: Any, grid: Grid, reader: Reader | None) -> "_Source":
        axes = tuple(map(grid.dims.index, variable.dims))
        cell = tuple(grid.cell[axis] for axis in axes)
        array = None if variable.chunks is None else variable.data.rechunk(cell, method="tasks")
        return cls(variable, axes, cell, array, reader)

    @cached_property
    def _name(self) -> str:
        """Of the array's tasks, which under query planning is not the array's own."""
        return next(flatten(self.array.__dask_keys__()))[0]

    def task(self, cell: Region) -> Any:
        own = tuple(cell[axis] for axis in self.axes)
        if self.array is not None:
            return TaskRef((self._name, *place(own, self.cell)))
        if is_loaded(self.variable):
            return np.asarray(self.variable.values[own])
        if self.reader is None:
            return Task(None, values_in, self.variable.variable, own)
        return self.reader(self.variable, own)


def values_in(variable: Any, region: Region) -> np.ndarray:
    return np.asarray(variable[region].values)


def _block(
    assemble: Callable[[list[np.ndarray]], Block],
    arrays: Sequence[np.ndarray],
    axes: Sequence[tuple[int, ...]],
    cell: Region,
    region: Region,
    shape: tuple[int, ...],
) -> Block:
    inner = [slice(r.start - c.start, r.stop - c.start) for r, c in zip(region, cell, strict=True)]
    columns = []
    for array, own in zip(arrays, axes, strict=True):
        index: Any = *(inner[axis] for axis in own), ...  # an array, even without axes
        part = np.asarray(array)[index].transpose(np.argsort(own))
        part = np.expand_dims(part, [axis for axis in range(len(shape)) if axis not in own])
        if not part.dtype.isnative:
            part = part.astype(part.dtype.newbyteorder("="))
        columns.append(np.broadcast_to(part, extent(region)).flatten())
    return replace(assemble(columns), position=positions(region, shape))


def as_frame(names: Sequence[str], columns: Sequence[np.ndarray]) -> pd.DataFrame:
    plain = (own.astype(object) if own.dtype.kind in "TS" else real_dates(own) for own in columns)
    return pd.DataFrame(dict(zip(names, plain, strict=True)), copy=False)
