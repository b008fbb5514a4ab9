"""Opening a zarr group as a data set. There are three kinds of group.

- A *converted store* is one that ``daskelm convert`` wrote. Its arrays ``X``, ``y`` and ``weight``
  hold floats, and its attributes say how to turn each of their columns back into the original
  values. It is read as a table.
- A *grid* is a store that xarray wrote, whose variables lie along named dimensions such as time,
  latitude and longitude. It is read as a table with a row for each point.
- Any other group is read as plain arrays, of which one is the matrix of inputs.

A `Table` gives lazy `Rows` in *blocks*, each of which one Dask task reads. It cuts them from its
*pieces*, which are runs of rows that can be read by themselves. A `Selection` names the columns in
each role. Its ``keep`` are copied beside the predictions, and its ``metadata`` are further values
for each row, such as a group or a time.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import zarr
from dask.task_spec import Task

from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import digest
from daskelm._data.rows.inputs import zarr_arrays
from daskelm._data.rows.inputs.blocking import sampled_blocks
from daskelm._data.rows.inputs.grid import Region
from daskelm._data.rows.inputs.variables import (
    as_frame,
    grid_rows,
    read_region,
    require_all_dims,
    with_gregorian_time,
)
from daskelm._data.rows.inputs.zarr_arrays import Snapshot
from daskelm._data.rows.inputs.zarr_chunks import dimension_names
from daskelm._data.rows.rows import Rows
from daskelm._data.text.cells import MAX_EXACT_INTEGER
from daskelm._errors import UserError, require
from daskelm._io.files.column_types import MAX_INT64, in_microseconds, kept_as_arrow
from daskelm._io.files.datasets import Arrays, Dataset
from daskelm._io.files.file import as_user_error
from daskelm._io.files.output.converting import exact_array_name
from daskelm._io.files.output.stores import STORE_FORMAT
from daskelm._io.files.tables import Piece, Selection, Table
from daskelm._math.arrays import Floats

_LONG_INTEGERS = np.int64, np.uint64


def open_zarr_store(path: str, inputs_array: str | None, target_array: str | None) -> Dataset:
    """Return the data set in a zarr group, and refuse a converted store that is incomplete.

    ``inputs_array`` and ``target_array`` name the arrays that would be used as plain arrays. Their
    dimensions help to tell a grid from a matrix that xarray wrote.
    """
    group = zarr_arrays.open_group(path)
    arrays = dict(group.arrays())
    # daskelm marks each array that it creates, and marks the group once all of them are written.
    description: Any = group.attrs.get(zarr_arrays.DASKELM_ATTRIBUTE)
    if description is None:
        if any(zarr_arrays.DASKELM_ATTRIBUTE in array.attrs for array in arrays.values()):
            raise UserError(f"{path} was not written to the end. Convert it again.")
        if _is_grid(arrays, inputs_array, target_array):
            return GridTable.of(path, arrays)
        return Arrays(path, arrays)
    if description["format"] > STORE_FORMAT:
        raise UserError(
            f"{path} is in store format {description['format']}. Upgrade daskelm to read it."
        )
    if lost := set(description["arrays"]) - arrays.keys():
        raise UserError(f"{path} has lost its array {lost.pop()!r}. Copy or convert it again.")
    if description.get("columns") is None:
        return Arrays(path, arrays)
    return _open_converted_store(path, arrays, description)


def _open_converted_store(
    path: str, arrays: dict[str, zarr.Array], description: dict[str, Any]
) -> Table:
    """Return a converted store as a table, whose pieces are the chunks of ``X``."""
    store = _ConvertedStore(arrays, description)
    X, names = store.arrays["X"], store.column_names
    (weight,) = names.get("weight", [None])
    all_rows, chunk_rows = range(X.shape[0]), X.chunks[0]
    return Table(
        path,
        columns=tuple(name for array_columns in names.values() for name in array_columns),
        pieces=[
            Piece(store, all_rows[start : start + chunk_rows]) for start in all_rows[::chunk_rows]
        ],
        identity=lambda: str([zarr_arrays.identity(array) for array in store.arrays.values()]),
        defaults=Selection(targets=tuple(names.get("y", ())), weight=weight),
        times_are_seconds="kinds" not in description,
    )


def _levels_as_arrow(levels: list[Any]) -> pa.Array:
    if any(isinstance(level, int) and level > MAX_INT64 for level in levels):
        return pa.array(levels, pa.uint64())
    return pa.array(levels, None if levels else pa.string())


class _ConvertedStore:
    """The arrays of a converted store, and how to read each of their columns.

    Attributes
    ----------
    column_names
        The names of each array's columns.
    kinds
        By column, the original type to restore, such as "timestamp", "integer" or "text". A column
        that has no entry holds plain floats.
    levels
        The distinct values of each column of text or categories. The store holds indices into them.
    zones
        The time zone of each column of times, or "" for none.
    """

    def __init__(self, arrays: dict[str, zarr.Array], description: dict[str, Any]) -> None:
        self.arrays = {name: zarr_arrays.checked(arrays[name]) for name in description["arrays"]}
        self.column_names = description["columns"]
        self.levels = {
            name: _levels_as_arrow(levels) for name, levels in description["levels"].items()
        }
        # Store format 1 has no kinds, so its times and booleans are bare numbers.
        self.kinds = description.get("kinds", dict.fromkeys(self.levels, "category"))
        self.zones = description.get("zones", {})  # A store without them has its times in UTC.

    def read(self, columns: Sequence[str], rows: range) -> pa.Table:
        """Return these rows of these columns, in their original types."""
        floats: dict[str, Floats] = {}
        for array_name, names in self.column_names.items():
            if not set(names).isdisjoint(columns):
                matrix = self._read_array(array_name, rows).reshape(len(rows), -1)
                floats.update(zip(names, matrix.T, strict=True))
        return pa.table({name: self._decode(name, floats[name], rows) for name in columns})

    def _read_array(self, name: str, rows: range) -> np.ndarray:
        return zarr_arrays.read_rows(self.arrays[name], rows.start, rows.stop)

    def _decode(self, name: str, values: Floats, rows: range) -> pa.Array:
        """Return a column's floats as the values that they stand for, with null in place of NaN."""
        kind = self.kinds.get(name)
        match kind:
            case None:
                return pa.array(values)
            case "timestamp":
                zone = self.zones.get(name, "UTC") or None
                return in_microseconds(values, pa.timestamp("us", zone))
            case "duration":
                return in_microseconds(values, pa.duration("us"))
            case "int64" | "uint64":  # Floats round these, so they have an array to themselves.
                array_name = exact_array_name(self.column_names["X"].index(name))
                return pa.array(self._read_array(array_name, rows), mask=np.isnan(values))
        integers = pa.array(values, from_pandas=True).cast(pa.int64())
        match kind:
            case "integer":
                return integers
            case "boolean":
                return integers.cast(pa.bool_())
            case "text":
                return self.levels[name].take(integers)
        return pa.DictionaryArray.from_arrays(integers, self.levels[name])


def _is_grid(
    arrays: dict[str, zarr.Array], inputs_array: str | None, target_array: str | None
) -> bool:
    """Return whether all dimensions have names, and there is no matrix of rows by inputs."""
    dims: dict[str | None, Any] = {
        name: dimension_names(array) for name, array in arrays.items() if array.ndim
    }
    if not (dims and all(dims.values())):
        return False
    input_dims = dims.get(inputs_array, ())
    # A 2-D array with the same dimensions as the target is one variable on a 2-D grid.
    return len(input_dims) != 2 or set(input_dims) == set(dims.get(target_array, ()))


@dataclass(frozen=True, kw_only=True)
class GridTable(Table):
    """A grid as a table, with a column for each variable and each coordinate.

    Coordinates are ``index_columns``, which are inputs only if the user names them. Blocks are
    rectangular regions of the grid, so the ``pieces`` of a `Table` are not used. Nor is its
    ``identity``, the hash by which changed data is noticed, since `rows` computes one.

    Attributes
    ----------
    dataset
        The lazy `xarray.Dataset`.
    snapshot
        Returns the versions that a variable's files had when it was first used, by which a change
        to them is noticed.
    """

    dataset: Any
    snapshot: Callable[[str], Snapshot]

    @classmethod
    def of(cls, path: str, arrays: dict[str, zarr.Array]) -> "GridTable":
        """Open the store with xarray, which decodes its times, packing and missing values."""
        require("xarray", f"{path} is a grid, and reading it")
        import xarray

        problem = f"xarray cannot open {path}"
        with as_user_error(problem, KeyError, OverflowError, TypeError, ValueError):
            dataset = xarray.open_zarr(
                path, chunks=None, consolidated=path.startswith("http"), decode_coords="all"
            )
        # The names are sorted, since a store lists its arrays in any order. Dimensions are added,
        # since one without coordinates has no array.
        columns = tuple(sorted({*map(str, dataset.variables), *map(str, dataset.dims)}))
        default_inputs = {name for name, variable in dataset.data_vars.items() if variable.ndim}
        return cls(
            path,
            columns,
            pieces=[],
            identity=str,
            index_columns=frozenset(columns) - default_inputs,
            dataset=dataset,
            snapshot=cache(lambda name: Snapshot.of(arrays[name])),
        )

    def resolve(self, selection: Selection) -> Selection:
        """Return the selection with its inputs listed, as a table does.

        Unless the user has named the inputs, any with a dimension that the target lacks is omitted.
        """
        resolved = super().resolve(selection)
        if selection.features or not resolved.targets:
            return resolved
        target_dims = set(self.dataset[resolved.targets[0]].dims)
        features = tuple(
            name for name in resolved.features if set(self.dataset[name].dims) <= target_dims
        )
        if not features:
            return resolved  # `rows` then says which dimension the target lacks.
        if left_out := [name for name in resolved.features if name not in features]:
            warnings.warn(
                f"Left out, for a dimension that the target lacks: {', '.join(left_out)}.",
                stacklevel=1,
            )
        return replace(resolved, features=features)

    def dims(self, selection: Selection) -> tuple[str, ...]:
        """Return the dimensions that the inputs span, in the order of the input that has most."""
        input_dims = sorted((self.dataset[name].dims for name in selection.features), key=len)
        return tuple(dict.fromkeys(dim for dims in reversed(input_dims) for dim in dims))

    def rows(self, selection: Selection, output_bytes: int = 0) -> Rows:
        """Return the grid's points as lazy blocks, with the variables broadcast to all points.

        Blocks leave memory for ``output_bytes``, the size of what is computed for each row.
        """
        spanning = [*selection.features, *selection.targets]  # These give the grid its dimensions.
        for target in selection.targets:
            require_all_dims(self.dataset[target], [self.dataset[name] for name in spanning])
        weight = [selection.weight] if selection.weight else []
        names = [*spanning, *weight, *selection.metadata.values(), *selection.keep]
        # A dimension without coordinates has no files.
        snapshots = [self.snapshot(name) for name in names if name in self.dataset.variables]
        roles = *selection.keep, *selection.categorical, selection.group
        exact = [name for name in names if name in roles]  # These values must not be rounded.
        integers = [
            name for name in exact if self.dataset[name].encoding.get("dtype") in _LONG_INTEGERS
        ]
        rows = grid_rows(
            [self.dataset[name] for name in names],
            partial(_assemble_block, names, selection, integers),
            selection.features,
            n_spanning=len(spanning),
            reader=self._read_task,
            output_bytes=output_bytes,
        )
        versions = [(snapshot.metadata, snapshot.checksums) for snapshot in snapshots]
        return replace(
            rows,
            target_shape=selection.target_shape,
            identity=lambda: digest(self.name, rows.identity(), repr(selection), versions),
            metadata=tuple(selection.metadata),
        )

    def column(self, name: str) -> Iterator[pd.Series]:
        """Yield a target variable in blocks; of a very long one, evenly spaced blocks only."""
        rows = self.rows(Selection(features=(name,)))
        # The tasks run in this process, as for any table. Neighbouring blocks may share a read of
        # the same chunks, so the reads of the last block are kept.
        reads: dict[Any, Any] = {}
        for index in sampled_blocks(rows.sizes or ()):
            task = rows.parts[index]
            reads = {key: reads.get(key) or rows.graph[key]() for key in task.dependencies}
            yield task(reads).X[name]

    def _read_task(self, variable: Any, region: Region) -> Task:
        """Return a task that reads a region of a variable, and fails if its files have changed."""
        checked_read = self.snapshot(variable.name).read
        return Task(None, checked_read, region, read_region, variable.variable, region)


def _assemble_block(
    names: Sequence[str], selection: Selection, integers: Sequence[str], columns: list[np.ndarray]
) -> Block:
    """Return the block that the flattened values of the named variables make.

    ``columns`` has an array of shape (n_rows,) for each of the ``names``. ``integers`` names the
    kept, categorical or group variables that are stored as 64-bit integers, which floats may round.
    """
    values = dict(zip(names, columns, strict=True))
    for name in integers:
        if values[name].dtype.kind == "f" and (np.abs(values[name]) >= MAX_EXACT_INTEGER).any():
            raise UserError(
                f"{name!r} has a fill value, and so xarray rounds its long integers to floats.",
                "Write it without one, or as text.",
            )
    X = as_frame(selection.features, [values[name] for name in selection.features])
    X = X.astype(dict.fromkeys(set(selection.categorical) & set(selection.features), "category"))
    y = None
    if selection.keep:
        kept = [kept_as_arrow(name, values[name], values[name].dtype) for name in selection.keep]
        y = pa.table(kept, selection.keep)
    elif selection.targets:
        y = as_frame(selection.targets, [values[name] for name in selection.targets])
    weights = values[selection.weight] if selection.weight else None
    # Dates in a climate model's calendar, such as one of 360 days, are converted to real time.
    metadata = with_gregorian_time(
        {role: values[name] for role, name in selection.metadata.items()}
    )
    return Block(X, y, weights, **metadata)
