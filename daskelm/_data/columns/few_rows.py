"""A fast path that reads one row or a few, cell by cell, for serving predictions with low latency.

The general path, `Columns.read`, costs about a millisecond a column however few rows there are.
This one gives the same matrix for the usual kinds of cell. It declines anything else, which the
caller then hands to the general path, so that errors and warnings are worded in one place.
"""

import math
import re
from collections.abc import Sequence
from datetime import date, datetime
from typing import Any

import numpy as np
import pandas as pd

from daskelm._data.columns.calendar import utc_offsets_at
from daskelm._data.columns.columns import Columns, check_matrix
from daskelm._data.columns.encoders import Boolean, Category, Numeric, Text, Time
from daskelm._data.rows.block import Block
from daskelm._math.arrays import Floats

# Larger inputs are left to the general path, whose fixed cost then matters less.
_MAX_CELLS = 500
_MAX_MATRIX_ROWS = 256
_MAX_CACHED_CELLS = 10_000  # This bounds each column's cache in a long-running server.
_NUMBER_TYPES = float, int, np.floating, np.integer, np.bool_
# These are the ISO 8601 forms that the standard library reads exactly as pandas does.
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:\d\d)?)?")


class _DeclinedError(Exception):
    """The input is not one of the usual cases, and must take the general path."""


class FewRowsReader:
    """Reads small inputs by a model's columns, and caches the codes of the levels that it meets."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._encoders = [columns[column] for column in range(min(columns.count, _MAX_CELLS))]
        self._cached_codes: dict[int, dict[Any, float]] = {
            column: {} for column in columns.categories
        }

    def __call__(self, X: Any) -> Floats | None:
        """Return the matrix that `Columns.read` would make of X, or ``None`` to decline.

        X may be a NumPy matrix, a pandas data frame, a dictionary or a list of dictionaries.
        """
        if self._columns.count > self._columns.n_given:
            return None
        if type(X) is np.ndarray:
            if not self._needs_no_conversion(X):
                return None
        else:
            try:
                rows = self._rows_of_cells([X] if type(X) is dict else X)
                X = np.array(
                    [[self._read(column, cell) for column, cell in enumerate(row)] for row in rows]
                )
            except (_DeclinedError, KeyError, OverflowError, TypeError, ValueError):
                return None
        return check_matrix(X, Block(X, start=0), self._columns)

    def _needs_no_conversion(self, X: np.ndarray) -> bool:
        """Return whether X is a small matrix of numbers, for a model that takes it as it is."""
        columns = self._columns
        return (
            X.shape[1:] == (columns.count,)
            and 0 < len(X) <= _MAX_MATRIX_ROWS
            and X.dtype.kind in "fiu"
            and not (columns.names or columns.has_text or columns.converted_times)
        )

    def _rows_of_cells(self, X: Any) -> Sequence[Sequence[Any]]:
        """Return each row's cells in the model's order. A missing column raises a KeyError."""
        names = self._columns.names
        if not (
            names and type(X) in (list, pd.DataFrame) and 0 < len(X) * len(names) <= _MAX_CELLS
        ):
            raise _DeclinedError
        if isinstance(X, list):
            if any(type(record) is not dict for record in X):
                raise _DeclinedError
            return [[record[name] for name in names] for record in X]
        positions = {label: position for position, label in enumerate(X.columns.tolist())}
        if len(positions) < X.shape[1]:  # A label is repeated.
            raise _DeclinedError
        return X.to_numpy(object)[:, [positions[name] for name in names]].tolist()

    def _read(self, column: int, cell: Any) -> float:
        """Return one cell as a number, a time in seconds, or the code of its level."""
        encoder = self._encoders[column]
        if isinstance(encoder, Text):
            return 0.0
        if not isinstance(encoder, Category):
            return _read_number(cell, encoder)
        if _is_missing(cell):
            cell = None
        cache = self._cached_codes[column]
        key = type(cell), cell  # Python finds True equal to 1, but they may be different levels.
        code = cache.get(key)
        if code is None:
            if len(cache) >= _MAX_CACHED_CELLS:
                cache.clear()
            code = cache[key] = encoder.code_of(cell)
        return code


def _is_missing(cell: Any) -> bool:
    return cell is None or cell is pd.NA or cell is pd.NaT or (type(cell) is float and cell != cell)


def _read_number(cell: Any, encoder: Numeric) -> float:
    """Return a cell of a column of numbers, booleans or times as a float."""
    if _is_missing(cell):
        return math.nan
    if isinstance(encoder, Time):
        return _read_time(cell, encoder)
    # NumPy counts a timedelta64 among its integers.
    if not isinstance(cell, _NUMBER_TYPES) or isinstance(cell, np.timedelta64):
        raise _DeclinedError
    if isinstance(encoder, Boolean) and cell not in (0, 1):
        raise _DeclinedError
    return float(cell)


def _read_time(cell: Any, encoder: Time) -> float:
    """Return a date, a datetime or ISO text as seconds since 1970 on the column's local clock."""
    if type(cell) is date or (isinstance(cell, str) and _ISO_TIME.fullmatch(cell)):
        cell = datetime.fromisoformat(str(cell))
    if type(cell) not in (datetime, pd.Timestamp):
        raise _DeclinedError
    seconds = float(pd.Timestamp(cell).to_datetime64().astype("M8[us]").astype(np.int64) / 1e6)
    offset = cell.utcoffset()
    if offset is None:  # A time without a zone is local already.
        return seconds
    if encoder.zone_warning(offset.total_seconds()):
        raise _DeclinedError
    if encoder.differs_from_utc:
        seconds += float(utc_offsets_at(seconds, encoder.zone))
    return seconds
