"""Reading the zarr store that ``daskelm convert`` writes: a matrix with names and levels."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import zarr

from daskelm._data.rows.zarr import stores
from daskelm._errors import UserError
from daskelm._io.files.columns.casting import as_times
from daskelm._io.files.columns.datasets import Arrays, Dataset
from daskelm._io.files.columns.selection import Selection
from daskelm._io.files.columns.tables import Table
from daskelm._io.files.output.stores import STORE_FORMAT
from daskelm._io.files.zarr.gridded import GridTable, is_grid
from daskelm._math.arrays import Floats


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
