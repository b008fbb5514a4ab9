"""Reading zarr stores."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import zarr
from dask.task_spec import Task

from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import digest
from daskelm._data.rows.inputs.blocking import spread
from daskelm._data.rows.inputs.grid import Region
from daskelm._data.rows.inputs.variables import (
    as_frame,
    grid_rows,
    require_all_dims,
    values_in,
    with_real_time,
)
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.zarr import stores
from daskelm._data.rows.zarr.chunks import dimensions
from daskelm._data.rows.zarr.stores import Snapshot
from daskelm._errors import UserError, require
from daskelm._io.files.column_types import as_times, converting
from daskelm._io.files.columns.datasets import Arrays, Dataset
from daskelm._io.files.output.stores import STORE_FORMAT
from daskelm._io.files.tables import Selection, Table
from daskelm._math.arrays import Floats


def is_grid(arrays: dict[str, zarr.Array], matrix: str | None, target: str | None) -> bool:
    """Whether the dimensions have names, and ``matrix`` is not a matrix of rows by inputs."""
    named = {name: dimensions(array) for name, array in arrays.items() if array.ndim}
    if not (named and all(named.values())):
        return False
    inputs = named.get(matrix or "") or ()
    return len(inputs) != 2 or set(inputs) == set(named.get(target or "") or ())


@dataclass(frozen=True)
class GridTable(Table):
    """A column per variable. Coordinates are inputs only if they are named."""

    dataset: Any = None
    arrays: dict[str, zarr.Array] = field(default_factory=dict)
    _snapshots: dict[str, Snapshot] = field(default_factory=dict)

    @classmethod
    def of(cls, path: str, arrays: dict[str, zarr.Array]) -> "GridTable":
        require("xarray", f"{path} is a grid, and reading it")
        import xarray

        try:
            dataset = xarray.open_zarr(
                path, chunks=None, consolidated=path.startswith("http"), decode_coords="all"
            )
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            raise UserError(f"xarray cannot open {path}: {error}") from error
        # By name, since a store lists its arrays in any order. A dimension may have no array.
        columns = tuple(sorted({*map(str, dataset.variables), *map(str, dataset.dims)}))
        inputs = {name for name, variable in dataset.data_vars.items() if variable.ndim}
        index = frozenset(columns) - inputs
        return cls(path, columns, [], str, index=index, dataset=dataset, arrays=arrays)

    def resolve(self, selection: Selection) -> Selection:
        chosen = super().resolve(selection)
        if selection.features or not chosen.targets:
            return chosen
        dims = set(self.dataset[chosen.targets[0]].dims)
        fitting = tuple(name for name in chosen.features if set(self.dataset[name].dims) <= dims)
        if fitting and (rest := [name for name in chosen.features if name not in fitting]):
            warnings.warn(
                f"Left out, for a dimension that the target lacks: {', '.join(rest)}.", stacklevel=1
            )
        return replace(chosen, features=fitting or chosen.features)

    def dims(self, selection: Selection) -> tuple[str, ...]:
        """Those that the inputs span."""
        inputs = sorted((self.dataset[name].dims for name in selection.features), key=len)
        return tuple(dict.fromkeys(dim for own in reversed(inputs) for dim in own))

    def rows(self, selection: Selection, output_bytes: int = 0) -> Rows:
        chosen = self.resolve(selection)
        names = [*chosen.features, *chosen.targets]
        for target in chosen.targets:
            require_all_dims(self.dataset[target], [self.dataset[name] for name in names])
        n_spanning = len(names)
        names += [*filter(None, [chosen.weight]), *chosen.metadata.values(), *chosen.keep]
        for name in (set(names) & self.arrays.keys()) - self._snapshots.keys():
            self._snapshots[name] = Snapshot.of(self.arrays[name])
        rows = grid_rows(
            [self.dataset[name] for name in names],
            partial(_assemble, names, chosen),
            chosen.features,
            n_spanning=n_spanning,
            reader=self._reader,
            output_bytes=output_bytes,
        )
        loaded = rows.identity
        stamps = [self._snapshots[name] for name in names if name in self._snapshots]
        return replace(
            rows,
            target_shape={0: None, 1: ()}.get(len(chosen.targets), (len(chosen.targets),)),
            identity=lambda: digest(
                self.name, loaded(), repr(chosen), [(s.metadata, s.checksums) for s in stamps]
            ),
            metadata=tuple(chosen.metadata),
        )

    def column(self, name: str) -> Iterator[pd.Series]:
        rows = self.rows(Selection(features=(name,)))
        # Here, like any table's, and with each cell read once.
        cells: dict[Any, Any] = {}
        for part in (rows.parts[index] for index in spread(rows.sizes or ())):
            cells = {key: cells.get(key) or rows.graph[key]() for key in part.dependencies}
            yield part(cells).X[name]

    def _reader(self, variable: Any, region: Region) -> Task:
        read = self._snapshots[variable.name].read
        return Task(None, read, region, values_in, variable.variable, region)


def _assemble(names: Sequence[str], chosen: Selection, columns: list[np.ndarray]) -> Block:
    values = dict(zip(names, columns, strict=True))
    X, y = (as_frame(own, [values[n] for n in own]) for own in (chosen.features, chosen.targets))
    X = X.astype(dict.fromkeys(set(chosen.categorical) & set(chosen.features), "category"))
    metadata = with_real_time({key: values[name] for key, name in chosen.metadata.items()})
    weights = values[chosen.weight] if chosen.weight else None
    if chosen.keep:
        kept = pa.table({name: _as_arrow(name, values[name]) for name in chosen.keep})
        return Block(X, kept, weights, **metadata)
    return Block(X, y if chosen.targets else None, weights, **metadata)


def _as_arrow(name: str, values: np.ndarray) -> pa.Array:
    """Dates of a model's calendar, which Arrow has no type for, become text."""
    if values.dtype.kind in "OTU":
        return pa.array(pd.Series(values.astype(object)).astype("string"), pa.string())
    with converting(name, "kept"):
        return pa.array(values, from_pandas=True)


def open_store(path: str, matrix: str | None, target: str | None) -> Dataset:
    """Any zarr group. A grid is a table, and so is a store of ours that has column names.

    ``matrix`` and ``target`` name the arrays that would be used if it were neither.
    """
    group = stores.open_group(path)
    arrays = dict(group.arrays())
    about: Any = group.attrs.get(stores.MARK)
    if about is None:
        if any(stores.MARK in array.attrs for array in arrays.values()):
            raise UserError(f"{path} was not written to the end. Convert it again.")
        return (
            GridTable.of(path, arrays) if is_grid(arrays, matrix, target) else Arrays(path, arrays)
        )
    if about["format"] > STORE_FORMAT:
        raise UserError(f"{path} is in store format {about['format']}. Upgrade daskelm to read it.")
    if lost := set(about["arrays"]) - arrays.keys():
        raise UserError(f"{path} has lost its array {lost.pop()!r}. Copy or convert it again.")
    if about.get("columns") is None:
        return Arrays(path, arrays)
    arrays = {name: stores.checked(arrays[name]) for name in about["arrays"]}
    n_rows, chunk_rows = arrays["X"].shape[0], arrays["X"].chunks[0]
    names, levels = about["columns"], about["levels"]
    # Format 1 had no kinds: its times and truth values are bare numbers.
    kinds = about.get("kinds", dict.fromkeys(levels, "category"))
    # Before stores had zones, all their times were in UTC.
    zones = about.get("zones", dict.fromkeys(kinds, "UTC"))
    levels = {name: _levels(own) for name, own in levels.items()}
    layout = _Layout(arrays, names, kinds, levels, zones)
    edges = [*range(0, n_rows, chunk_rows), n_rows]
    return Table(
        path,
        tuple(name for own in names.values() for name in own),
        [[_Span(layout, start, stop - start)] for start, stop in pairwise(edges)],
        lambda: str([stores.identity(array) for array in arrays.values()]),
        Selection(tuple(names.get("y", ())), next(iter(names.get("weight", ())), None)),
        bare_times="kinds" not in about,
    )


def exact_array(column: int) -> str:
    """The array that holds a column of X whose whole numbers are too long for a float."""
    return f"exact_{column}"


def _levels(values: list[Any]) -> pa.Array:
    unsigned = any(type(value) is int and value >= 2**63 for value in values)
    return pa.array(values, pa.uint64() if unsigned else None if values else pa.string())


@dataclass(frozen=True)
class _Layout:
    arrays: dict[str, zarr.Array]
    columns: dict[str, list[str]]  # the names of each array's columns
    kinds: dict[str, str]
    levels: dict[str, pa.Array]  # for columns that hold positions in these
    zones: dict[str, str]


@dataclass(frozen=True)
class _Span:
    layout: _Layout
    start: int
    n_rows: int

    def read(self, columns: Sequence[str]) -> pa.Table:
        content: dict[str, Floats] = {}
        for key, names in self.layout.columns.items():
            if not set(names).isdisjoint(columns):
                content |= dict(zip(names, self._rows(key).reshape(self.n_rows, -1).T, strict=True))
        return pa.table({name: self._typed(name, content[name]) for name in columns})

    def _rows(self, key: str) -> np.ndarray:
        return stores.read_rows(self.layout.arrays[key], self.start, self.start + self.n_rows)

    def _typed(self, name: str, values: Floats) -> pa.Array:
        kind, gaps = self.layout.kinds.get(name), np.isnan(values)
        match kind:
            case None:
                return pa.array(values)
            case "timestamp":
                return as_times(values).cast(pa.timestamp("us", self.layout.zones[name] or None))
            case "duration":
                return as_times(values).cast(pa.int64()).cast(pa.duration("us"))
            case "boolean":
                return pa.array(values == 1, mask=gaps)
            case "int64" | "uint64":
                key = exact_array(self.layout.columns["X"].index(name))
                return pa.array(self._rows(key), mask=gaps)
        whole = pa.array(np.nan_to_num(values).astype(np.int64), mask=gaps)
        if kind == "integer":
            return whole
        levels = self.layout.levels[name]
        return (
            levels.take(whole) if kind == "text" else pa.DictionaryArray.from_arrays(whole, levels)
        )
