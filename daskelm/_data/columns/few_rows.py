"""A fast path that reads one row or a few, cell by cell, for serving predictions with low latency.

The general path, `Columns.read`, costs about a millisecond a column however few rows there are.
This one gives the same matrix for the usual kinds of cell. It declines anything else, which the
caller then hands to the general path, so that errors and warnings are worded in one place. The
methods here decline by raising an error, as Python's conversions do. `require` raises a ValueError
unless its condition holds.

`Columns` has an *encoder* for each column, which reads its cells as numbers. A cell of a category
becomes a *code*, the position of its value (its *level*) in the model's list. A *record* is one row
as a dictionary from names to cells, and a *gap* is a missing value.
"""

import re
from datetime import date, datetime
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from daskelm._data.columns.calendar import utc_offsets_at
from daskelm._data.columns.columns import Columns, check_matrix
from daskelm._data.columns.encoders import Boolean, Category, Text, Time
from daskelm._data.records import require
from daskelm._data.rows.block import Block
from daskelm._math.arrays import Floats

# Larger inputs are left to the general path, whose fixed cost then matters less.
_MAX_CELLS = 500
_MAX_MATRIX_ROWS = 256
_MAX_CACHED_CELLS = 10_000  # This bounds each column's cache in a long-running server.
_NUMBER_TYPES = float, int, np.floating, np.integer, np.bool_
_TIME_TYPES = date, datetime, pd.Timestamp
# These are the ISO 8601 forms that are read alike one by one and in a column.
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:\d\d)?)?")


class FewRowsReader:
    """Reads small inputs by a model's columns, and caches the codes of the levels that it meets."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._encoders = [columns[column] for column in range(min(columns.count, _MAX_CELLS))]
        # The caches are typed because Python finds True equal to 1, which may be another level.
        self._code_of = {
            column: lru_cache(_MAX_CACHED_CELLS, typed=True)(category.code_of)
            for column, category in columns.categories.items()
        }

    def __reduce__(self) -> tuple:
        """Pickle without the caches."""
        return FewRowsReader, (self._columns,)

    def __call__(self, X: Any) -> Floats | None:
        """Return the matrix that `Columns.read` would make of X, or ``None`` to decline.

        X may be a NumPy matrix, a pandas data frame, a dictionary or a list of dictionaries.
        """
        # Only the general path can compute the columns that a model appends to the given ones.
        if self._columns.count > self._columns.n_given:
            return None
        try:
            matrix = self._read_records(X) if self._columns.names else self._unchanged(X)
        except (KeyError, OverflowError, TypeError, ValueError):
            return None
        return check_matrix(matrix, Block(matrix, start=0), self._columns)

    def _unchanged(self, X: Any) -> Floats:
        """Return X if it is a small matrix of numbers that the model takes as it is."""
        columns = self._columns
        require(type(X) is np.ndarray and X.dtype.kind in "fiu")
        require(X.shape[1:] == (columns.count,) and 0 < len(X) <= _MAX_MATRIX_ROWS)
        require(not (columns.has_text or columns.converted_times))
        return X

    def _read_records(self, X: Any) -> Floats:
        """Return the matrix of a frame or of records. A missing column raises a KeyError."""
        records = [X] if type(X) is dict else X
        require(type(records) in (list, pd.DataFrame))
        require(0 < len(records) * self._columns.count <= _MAX_CELLS)
        if isinstance(X, pd.DataFrame):
            require(X.columns.is_unique)
            labels = X.columns.tolist()
            records = [dict(zip(labels, row, strict=True)) for row in X.to_numpy(object)]
        return np.array(list(map(self._read_record, records)), float)

    def _read_record(self, record: Any) -> list[float]:
        require(type(record) is dict)
        names = self._columns.names or ()
        return [self._read(column, record[name]) for column, name in enumerate(names)]

    def _read(self, column: int, cell: Any) -> float:
        """Return one cell as a number, a time in seconds, or the code of its level."""
        encoder = self._encoders[column]
        is_gap = pd.isna(cell) is True  # For a list, it would be an array.
        if isinstance(encoder, Category):
            return self._code_of[column]("" if is_gap else cell)
        if isinstance(encoder, Text):  # The model leaves this column of free text out.
            return 0.0
        if is_gap:
            return np.nan
        if isinstance(encoder, Time):
            return _read_time(cell, encoder)
        # NumPy counts a timedelta64 among its integers.
        require(isinstance(cell, _NUMBER_TYPES) and not isinstance(cell, np.timedelta64))
        require(not isinstance(encoder, Boolean) or cell in (0, 1))
        return float(cell)


def _read_time(cell: Any, encoder: Time) -> float:
    """Return a date, a datetime or ISO text as seconds since 1970 on the column's local clock."""
    require(type(cell) in _TIME_TYPES or (isinstance(cell, str) and _ISO_TIME.fullmatch(cell)))
    time = pd.Timestamp(cell)
    seconds = time.timestamp()
    if time.tz is None:  # A time without a zone is local already.
        return seconds
    # A time that calls for a warning is declined. But requests often mark every time as UTC, and
    # declining those would make them slow, so they pass if the column has no zone.
    offset = time.utcoffset().total_seconds()
    if offset or encoder.zone:
        require(not encoder.zone_warning(offset))
    return seconds + float(utc_offsets_at(seconds, encoder.zone or "UTC"))
