"""Reading a row or a few, cell by cell, for serving.

A column's general reading costs a millisecond however short it is. Whatever is not plainly one of
the usual cases is left to that, which also words the errors.
"""

import math
import re
from collections.abc import Sequence
from datetime import date, datetime
from typing import Any

import numpy as np
import pandas as pd

from daskelm._data.columns.calendar import offsets_at
from daskelm._data.columns.columns import Columns, checked
from daskelm._data.columns.encoders import Boolean, Category, Numeric, Time
from daskelm._data.rows.block import Block
from daskelm._math.arrays import Floats

_MOST_CELLS, _MOST_MATRIX_ROWS = 500, 256
_MOST_REMEMBERED = 10_000  # spellings per column
_NUMBERS = float, int, np.floating, np.integer, np.bool_
_PLAIN_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:\d\d)?)?")


class _UnusualError(Exception):
    pass


class FewRows:
    """Reads by a model's columns, and remembers the spellings of levels that it has met."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._codes: dict[int, dict[Any, float]] = {index: {} for index in columns.categories}
        self._encoders = [columns[index] for index in range(min(columns.count, _MOST_CELLS))]

    def __call__(self, X: Any) -> Floats | None:
        """What `Columns.read` would make of X, or ``None``."""
        columns = self._columns
        if type(X) is np.ndarray:
            fits = X.ndim == 2 and X.shape[1] == columns.count and 0 < len(X) <= _MOST_MATRIX_ROWS
            if not (fits and X.dtype.kind in "fiu") or columns.names or columns.categories:
                return None
            if columns.converted_times:
                return None
        else:
            X = [X] if type(X) is dict else X
            try:
                X = np.array([[self._read(*own) for own in enumerate(r)] for r in self._cells(X)])
            except (_UnusualError, KeyError, OverflowError, TypeError, ValueError):
                return None
        return checked(X, Block(X, start=0), columns)

    def _cells(self, X: Any) -> Sequence[Sequence[Any]]:
        names = self._columns.names
        if not (
            names and type(X) in (list, pd.DataFrame) and 0 < len(X) * len(names) <= _MOST_CELLS
        ):
            raise _UnusualError
        if isinstance(X, list):
            if any(type(record) is not dict for record in X):
                raise _UnusualError
            return [[record[name] for name in names] for record in X]
        places = {label: index for index, label in enumerate(X.columns.tolist())}
        if len(places) < X.shape[1]:
            raise _UnusualError
        return X.to_numpy(object)[:, [places[name] for name in names]].tolist()

    def _read(self, index: int, cell: Any) -> float:
        encoder = self._encoders[index]
        if not isinstance(encoder, Category):
            return _number(cell, encoder)
        known, cell = self._codes[index], None if _is_gap(cell) else cell
        if (code := known.get(key := (type(cell), cell))) is None:
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            code = known[key] = encoder.code_of(cell)
        return code


def _is_gap(cell: Any) -> bool:
    return cell is None or cell is pd.NA or cell is pd.NaT or (type(cell) is float and cell != cell)


def _number(cell: Any, encoder: Numeric) -> float:
    if _is_gap(cell):
        return math.nan
    if isinstance(encoder, Time):
        return _seconds(cell, encoder)
    if not isinstance(cell, _NUMBERS) or isinstance(cell, np.timedelta64):
        raise _UnusualError
    if isinstance(encoder, Boolean) and cell not in (0, 1):
        raise _UnusualError
    return float(cell)


def _seconds(cell: Any, encoder: Time) -> float:
    if type(cell) is date or (isinstance(cell, str) and _PLAIN_TIME.fullmatch(cell)):
        cell = datetime.fromisoformat(str(cell))
    if type(cell) not in (datetime, pd.Timestamp):
        raise _UnusualError
    seconds = float(pd.Timestamp(cell).to_datetime64().astype("M8[us]").astype(np.int64) / 1e6)
    if (offset := cell.utcoffset()) is None:
        return seconds
    if encoder.doubt(offset.total_seconds()):
        raise _UnusualError
    return seconds + float(offsets_at(seconds, encoder.zone)) if encoder.is_shifted else seconds
