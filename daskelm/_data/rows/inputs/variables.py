"""Turning xarray variables on a grid into `Rows`: a row per point, and a column per variable.

A variable is a ``DataArray``. One that lacks some of the grid's dimensions is repeated along them.
`Rows` is a data set that is read block by block, and each of its ``parts`` is one block's task.
As in `Grid`, a *region* is a box of points, a *cell* is the region that is read at once, and
a *block* is the region within a cell that one task works on.
"""

import math
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from dask.core import flatten
from dask.task_spec import List, Task, TaskRef

from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import digest
from daskelm._data.rows.inputs.blocking import block_rows
from daskelm._data.rows.inputs.grid import Grid, Region, box_index, flat_positions, region_shape
from daskelm._data.rows.inputs.operands import is_a, is_loaded, optimised_graph
from daskelm._data.rows.rows import Rows
from daskelm._errors import UserError
from daskelm._math.arrays import FLOAT_BYTES

# These attributes of the CF (Climate and Forecast) conventions say that stored numbers are scaled
# or mark missing values.
_CF_ATTRIBUTES = {"scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"}

# This takes a variable and a region on that variable's axes, and returns a task that reads it.
MakeReadTask = Callable[[Any, Region], Task]


def grid_rows(
    variables: Sequence[Any],
    assemble: Callable[[list[np.ndarray]], Block],
    names: Sequence[str],
    *,
    n_spanning: int,
    reader: MakeReadTask | None = None,
    output_bytes: int = 0,
) -> Rows:
    """Return the points of the variables' common grid as rows.

    Parameters
    ----------
    variables
        The inputs, followed by any targets, weights and so on.
    assemble
        Makes a `Block` of a list that has each variable's values in that block, flattened.
    names
        The names of the inputs.
    n_spanning
        How many of the first variables give the grid its dimensions. The remaining variables must
        have no further dimension.
    reader
        Reads the variables that are neither in memory nor Dask arrays, and must refuse files that
        have changed. Without it, xarray reads those variables.
    output_bytes
        The size of the caller's results for one row, for which a block must leave room.
    """
    grid = _common_grid(variables, n_spanning, FLOAT_BYTES * len(variables) + output_bytes)
    sources = [_GridVariable(variable, grid, reader) for variable in variables]
    graph = optimised_graph(source.dask_array for source in sources)
    axes = [source.axes for source in sources]
    name = f"elm-read-{uuid.uuid4().hex}"
    parts, shared_reads = [], set()
    cell_values: Any = None
    for index, (cell, region) in enumerate(grid.blocks):
        if index > 0 and cell == grid.blocks[index - 1][0]:
            shared_reads.add(index)  # This block lies in the cell that was read for the one before.
        else:
            cell_values = List(*(source.read(cell) for source in sources))
            if grid.cell_shape != grid.block_shape:  # The cell's blocks share a task that reads it.
                graph[name, index] = Task((name, index), list, cell_values)
                cell_values = TaskRef((name, index))
        parts.append(Task(None, _make_block, assemble, cell_values, axes, cell, region, grid.shape))
    loaded = [source.variable for source in sources if source.is_loaded]
    lazy = len(loaded) < len(variables)
    return Rows(
        parts,
        sizes=[math.prod(region_shape(region)) for _, region in grid.blocks],
        n_columns=len(names),
        names=tuple(names),
        target_shape=None,
        identity=lambda: digest(grid.dims, [variable.values for variable in loaded]),
        lazy=lazy,
        # Without a reader that checks the files, only reading the values can reveal a change.
        unstamped=lazy and reader is None,
        shared_reads=frozenset(shared_reads),
        graph=graph,
        grid=grid,
    )


def cf_decoded(value: Any) -> Any:
    """Return a ``DataArray`` with its scale and fill values applied, and anything else as it is.

    The result is in memory only if the value was.
    """
    if not (is_a(value, "xarray", "DataArray") and value.attrs.keys() & _CF_ATTRIBUTES):
        return value
    import xarray

    dataset = xarray.Dataset({"stored": value.variable.to_base_variable()})
    decoded = xarray.decode_cf(dataset, decode_times=False, decode_timedelta=False)["stored"]
    if is_loaded(value):
        decoded.load()
    return decoded.assign_coords(value.coords).rename(value.name)


def require_all_dims(target: Any, others: Sequence[Any]) -> None:
    """Refuse a target that lacks a dimension of the ``others``, since its values would repeat."""
    for other in others:
        if lacking := [dim for dim in other.dims if dim not in target.dims]:
            raise UserError(
                f"{_describe(other)} has the dimension {lacking[0]!r}, which the target lacks. "
                "Leave it out, or make a variable of each of its slices."
            )


def read_region(variable: Any, region: Region) -> np.ndarray:
    return np.asarray(variable[region].values)


def as_frame(names: Sequence[str], columns: Sequence[np.ndarray]) -> pd.DataFrame:
    """Return a frame of these columns, with their text and dates in types that pandas supports."""
    converted = (
        column.astype(object) if column.dtype.kind in "TS" else _gregorian_dates(column)
        for column in columns
    )
    return pd.DataFrame(dict(zip(names, converted, strict=True)), copy=False)


def with_gregorian_time(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a `Block`, with a ``time`` in a climate model's calendar converted.

    Dates that serve as groups are not converted, since that could merge two days into one group.
    """
    if "time" not in metadata:
        return metadata
    return metadata | {"time": _gregorian_dates(metadata["time"])}


def _gregorian_dates(values: Any) -> Any:
    """Return cftime dates in memory as ``datetime64``, and anything else as it is.

    Such dates follow a climate model's calendar, which may have twelve months of 30 days.
    """
    if getattr(values, "dtype", None) != np.dtype(object) or hasattr(values, "npartitions"):
        return values
    if not any(is_a(first, "cftime", "datetime") for first in np.asarray(values[:1]).flat):
        return values
    codes, dates = pd.factorize(np.asarray(values))
    # A missing date has the code -1, which picks the NaT at the end.
    return np.array([*map(_gregorian_date, dates), "NaT"], "datetime64[us]")[codes]


def _gregorian_date(date: Any) -> np.datetime64:
    """Return the same day and time in our calendar, or the month's last day for February 30."""
    month = np.datetime64(f"{date.year:04d}-{date.month:02d}")
    day = min(month + np.timedelta64(date.day - 1, "D"), month + 1 - np.timedelta64(1, "D"))
    time_of_day = date - date.replace(hour=0, minute=0, second=0, microsecond=0)
    return day + np.timedelta64(time_of_day)


def _common_grid(variables: Sequence[Any], n_spanning: int, row_bytes: int) -> Grid:
    """Return the grid that the first variables span, and refuse any variable that is not on it."""
    import xarray

    spanning = sorted(variables[:n_spanning], key=lambda variable: -variable.ndim)
    sizes = {dim: size for variable in spanning for dim, size in variable.sizes.items()}
    for variable in variables:
        if foreign := [dim for dim in variable.dims if dim not in sizes]:
            raise UserError(
                f"{_describe(variable)} has the dimension {foreign[0]!r}, which X lacks."
            )
    try:
        xarray.align(*variables, join="exact", copy=False)
    except ValueError as error:
        raise UserError(
            f"The variables are not on one grid ({error}). Bring them there, as with reindex_like."
        ) from error
    n_points = math.prod(sizes.values())
    if not n_points:
        raise UserError("X has no rows.")
    # The blocks follow the chunks that have the most dimensions, and among those the largest.
    chunk_sizes = max(
        map(_chunk_sizes, variables), key=lambda chunk: (len(chunk), math.prod(chunk.values()))
    )
    chunk_shape = [min(chunk_sizes.get(dim, 1), size) for dim, size in sizes.items()]
    coords = {
        name: coordinate.variable
        for variable in reversed(spanning)
        for name, coordinate in variable.coords.items()
    }
    return Grid.of(sizes, chunk_shape, block_rows(n_points, row_bytes), coords)


def _chunk_sizes(variable: Any) -> dict[Any, int]:
    """Return the longest chunk along each dimension, in Dask or in the variable's file.

    The result is empty for a variable in memory.
    """
    if variable.chunks is not None:
        return {dim: max(sizes) for dim, sizes in variable.variable.chunksizes.items()}
    in_file = {} if is_loaded(variable) else variable.encoding.get("preferred_chunks", {})
    return {dim: int(np.max(sizes)) for dim, sizes in in_file.items() if dim in variable.dims}


def _describe(variable: Any) -> str:
    return "A variable" if variable.name is None else f"The variable {variable.name!r}"


class _GridVariable:
    """A variable from which the cells of a grid are read.

    Attributes
    ----------
    axes
        For each of the variable's dimensions, its axis in the grid.
    dask_array
        The variable's Dask array with a chunk for each cell, or ``None`` if it has none.
    """

    def __init__(self, variable: Any, grid: Grid, reader: MakeReadTask | None) -> None:
        self.variable = variable
        self.is_loaded = is_loaded(variable)
        self.axes = tuple(map(grid.dims.index, variable.dims))
        self.dask_array = None
        self._cell_shape = tuple(grid.cell_shape[axis] for axis in self.axes)
        self._reader = reader
        if variable.chunks is not None:
            self.dask_array = variable.data.rechunk(self._cell_shape, method="tasks")
            # With Dask's setting array.query-planning, the tasks have another name than the array.
            self._task_name = next(flatten(self.dask_array.__dask_keys__()))[0]

    def read(self, cell: Region) -> Any:
        """Return the variable's values in this cell of the grid, or a task that returns them."""
        region = tuple(cell[axis] for axis in self.axes)
        if self.dask_array is not None:
            return TaskRef((self._task_name, *box_index(region, self._cell_shape)))
        if self.is_loaded:
            return np.asarray(self.variable.values[region])
        if self._reader is None:
            return Task(None, read_region, self.variable.variable, region)
        return self._reader(self.variable, region)


def _make_block(
    assemble: Callable[[list[np.ndarray]], Block],
    cell_values: Sequence[np.ndarray],
    variable_axes: Sequence[tuple[int, ...]],
    cell: Region,
    region: Region,
    grid_shape: tuple[int, ...],
) -> Block:
    """Return the block for one region of a cell, from each variable's values in that cell.

    ``variable_axes`` has, for each variable, the grid's axis for each of its dimensions.
    """
    within_cell = tuple(
        slice(side.start - cell_side.start, side.stop - cell_side.start)
        for side, cell_side in zip(region, cell, strict=True)
    )
    columns = []
    for values, axes in zip(cell_values, variable_axes, strict=True):
        # Leading axes of length 1 stand for the dimensions that the variable lacks.
        padded = np.array(values, ndmin=len(cell), copy=None)
        on_cell = np.broadcast_to(
            np.moveaxis(padded, range(-len(axes), 0), axes), region_shape(cell)
        )
        column = np.asarray(on_cell[within_cell], padded.dtype).flatten()
        if not column.dtype.isnative:
            column = column.astype(column.dtype.newbyteorder("="))
        columns.append(column)
    return replace(assemble(columns), position=flat_positions(region, grid_shape))
