"""Giving many files one set of columns with one Arrow type each, without changing any value.

Files that were written apart may spell a column's name differently, or store it as integers here
and floats there. The first half of this module chooses the common names and types, and the second
half converts to them. Arrow's dictionary type stands for a column that is declared as categorical.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from daskelm._data.columns.columns import normalise_name
from daskelm._data.text.cells import MAX_EXACT_INTEGER
from daskelm._errors import UserError
from daskelm._io.files.file import as_user_error

# What a column is read for: as an ordinary input, as a categorical input, as a target, or to be
# copied to the output ("kept"). Only an ordinary input may be rounded on the way.
Role = Literal["input", "category", "target", "kept"]
Use = tuple[str, Role]  # This is a column's name, and what it is read for.

MAX_INT64 = np.iinfo(np.int64).max
_CONVERSION_ERRORS = pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError

_PERIOD_EXTENSION = "pandas.period"
# Arrow knows that type only once pandas has used it, and would read periods as bare integers.
pa.array(pd.array([], "period[D]"))


def match_column_names(
    headers: Sequence[Sequence[str]],
) -> tuple[tuple[str, ...], list[dict[str, str]]]:
    """Return the columns of all files together, and how each file spells those that it has.

    ``headers`` holds each file's column names. Names that differ only in letter case or outer
    spaces are one column, unless a file has both. The first spelling becomes the column's name.
    """
    columns: dict[str, None] = {}
    spellings_by_header: dict[tuple[str, ...], dict[str, str]] = {}
    for header in dict.fromkeys(map(tuple, headers)):
        in_header = set(header)
        unmatched = {
            normalise_name(column): column for column in columns if column not in in_header
        }
        spellings = {
            (name if name in columns else unmatched.pop(normalise_name(name), name)): name
            for name in header
        }
        columns |= dict.fromkeys(spellings)
        spellings_by_header[header] = spellings
    return tuple(columns), [spellings_by_header[tuple(header)] for header in headers]


@dataclass(frozen=True)
class ColumnInFile:
    """A column's type in one file, with bounds on its values there if they are integers."""

    path: str
    type: pa.DataType
    min_integer: int = 0
    max_integer: int = 0


def common_type(name: str, role: Role, files: Sequence[ColumnInFile]) -> pa.DataType:
    """Return the type that holds the column's values in all these files."""
    if not files:
        return pa.null()
    stored_types = {file.type for file in files}
    if not any(map(types.is_dictionary, stored_types)):
        if role == "kept" and len(stored_types) == 1:
            return files[0].type
        return _common_value_type(name, role, files)
    # A column that is categorical in any file is categorical in all.
    value_type = _common_value_type(name, "category" if role == "input" else role, files)
    return value_type if types.is_null(value_type) else pa.dictionary(pa.int32(), value_type)


def _common_value_type(name: str, role: Role, files: Sequence[ColumnInFile]) -> pa.DataType:
    """Return the common type of the values themselves, even if some are dictionary-encoded."""
    file_by_type = {_simplified_type(file.type, role): file for file in files}
    dtypes = list(file_by_type)
    if len(dtypes) == 1:
        return dtypes[0]
    if all(map(_is_number, dtypes)) and not all(map(types.is_decimal, dtypes)):
        return _common_number_type(role, dtypes, files)
    if all(types.is_timestamp(dtype) or types.is_date(dtype) for dtype in dtypes):
        return _common_time_type(role, dtypes)
    if pa.string() in dtypes and not any(map(types.is_nested, dtypes)):
        return pa.string()
    try:  # Arrow widens what is left, such as decimals and lists.
        schemas = [pa.schema({name: dtype}) for dtype in dtypes]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _CONVERSION_ERRORS as error:
        conflict = " and ".join(f"{file.type} in {file.path}" for file in file_by_type.values())
        raise UserError(f"Column {name!r} is {conflict}. Give it one type.") from error


def _simplified_type(dtype: pa.DataType, role: Role) -> pa.DataType:
    """Return the type to read a column as if every file stores it as ``dtype``."""
    dtype = plain_values(pa.chunked_array([], dtype)).type
    if is_text(dtype):
        return pa.string()
    if types.is_float16(dtype):
        return pa.float32()
    if types.is_decimal(dtype) and role != "kept":
        # Categories and whole-number targets may be long IDs, which only text keeps exact.
        is_quantity = role == "input" or (role == "target" and dtype.scale > 0)
        return pa.float64() if is_quantity else pa.string()
    return dtype


def is_text(dtype: pa.DataType) -> bool:
    """Return whether the type is text or bytes. Older writers do not mark their strings as text."""
    strings = pa.string(), pa.large_string(), pa.string_view()
    binaries = pa.binary(), pa.large_binary(), pa.binary_view()
    return dtype in strings or dtype in binaries or types.is_fixed_size_binary(dtype)


def _is_number(dtype: pa.DataType) -> bool:
    tests = types.is_boolean, types.is_integer, types.is_floating, types.is_decimal
    return any(test(dtype) for test in tests)


def _common_number_type(
    role: Role, dtypes: list[pa.DataType], files: Sequence[ColumnInFile]
) -> pa.DataType:
    """Return a numeric type that holds every value exactly, or text if there is none."""
    if any(map(types.is_decimal, dtypes)):
        return pa.string()
    low = min(file.min_integer for file in files)
    high = max(file.max_integer for file in files)
    if not any(map(types.is_floating, dtypes)):
        if high <= MAX_INT64:
            return pa.int64()
        if low >= 0:
            return pa.uint64()
    rounds_integers = max(-low, high) > MAX_EXACT_INTEGER and role != "input"
    # Widened to float64, the category 0.1 of a float32 would no longer be the category 0.1.
    changes_categories = role == "category" and pa.float32() in dtypes
    return pa.string() if rounds_integers or changes_categories else pa.float64()


def _common_time_type(role: Role, dtypes: list[pa.DataType]) -> pa.DataType:
    """Return the type for a column of dates and timestamps in various units and time zones."""
    zones = [getattr(dtype, "tz", None) for dtype in dtypes]  # Dates have no zone.
    if None in zones and any(zones):
        return pa.string()  # As text, each time says for itself whether it has a zone.
    # Programs often store in UTC, so any other zone is the one that tells the local clock.
    zone = next((name for name in zones if name != "UTC"), "UTC")
    # Timestamps in nanoseconds end in the year 2262, so only a kept column is given that unit.
    needs_nanoseconds = role == "kept" and any(
        types.is_timestamp(dtype) and dtype.unit == "ns" for dtype in dtypes
    )
    return pa.timestamp("ns" if needs_nanoseconds else "us", zone)


def reporting_conversion_errors(name: str, action: str) -> AbstractContextManager[None]:
    """Turn Arrow's errors into the message "Column ``name`` cannot be ``action``"."""
    return as_user_error(f"Column {name!r} cannot be {action}", *_CONVERSION_ERRORS, UnicodeError)


def cast_column(column: pa.ChunkedArray, dtype: pa.DataType) -> pa.ChunkedArray:
    """Return one file's column in the type that `common_type` chose for all files."""
    if column.type == dtype:
        return column
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), dtype)])
    if types.is_dictionary(dtype):
        if types.is_dictionary(column.type) and column.type.value_type == dtype.value_type:
            return column.cast(dtype)
        return cast_column(column, dtype.value_type).dictionary_encode()
    column = plain_values(column)
    if dtype == pa.string():
        return _as_text(column)
    if types.is_decimal(column.type) and types.is_floating(dtype):
        column = column.cast(pa.string())  # From text, Arrow rounds to the nearest float.
    options = pc.CastOptions(
        dtype, allow_float_truncate=types.is_floating(dtype), allow_time_truncate=True
    )
    return column.cast(options=options)


def plain_values(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the values behind a dictionary or an extension type, UUIDs and periods as text."""
    dtype = column.type
    if types.is_dictionary(dtype):
        return column.cast(dtype.value_type)
    if not isinstance(dtype, pa.BaseExtensionType):
        return column
    if dtype.extension_name == _PERIOD_EXTENSION:
        texts = to_series(column).astype("string").to_numpy(object, na_value=None)
    elif dtype.extension_name == "arrow.uuid":
        texts = [value and str(value) for value in column.to_pylist()]
    else:
        return column.cast(dtype.storage_type)
    return pa.chunked_array([texts], pa.string())


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the values as text. The float 7.0 is spelled like the integer 7, and NaN is null."""
    if not types.is_floating(column.type):
        return column.cast(pa.string())
    if types.is_float16(column.type):
        column = column.cast(pa.float32())
    values = column.to_numpy()
    is_integer = (np.floor(values) == values) & (np.abs(values) < MAX_INT64)
    integers = pc.if_else(is_integer, column, None).cast(pa.int64())
    floats = pa.array(values, from_pandas=True)
    return pc.coalesce(integers.cast(pa.string()), floats.cast(pa.string()))


def in_microseconds(seconds: np.ndarray, dtype: pa.DataType) -> pa.Array:
    """Return seconds as timestamps or durations of this type, with null in place of NaN."""
    return pa.array(np.round(1e6 * seconds), from_pandas=True).cast(pa.int64()).cast(dtype)


def kept_as_arrow(name: str, values: np.ndarray, dtype: np.dtype) -> pa.Array:
    """Return an array's values to be copied to the output, with null for a missing one.

    ``values`` are some rows of the array ``name``, and ``dtype`` is the type to give all its rows.
    Rows with missing values may arrive in another type. Objects, such as dates in a climate model's
    calendar, become text.
    """
    with reporting_conversion_errors(name, "kept"):
        if dtype.kind in "OTU":
            return pa.array(pd.array(values.astype(object), "string"), pa.string())
        native = dtype.newbyteorder("=")
        if values.dtype != object:
            values = values.astype(native)
        return pa.array(values, pa.from_numpy_dtype(native), from_pandas=True)


def to_frame(names: Sequence[str], columns: Sequence[pa.ChunkedArray]) -> pd.DataFrame:
    """Return Arrow columns as a pandas frame.

    Integers and booleans with nulls get pandas' nullable types. Left alone, Arrow would turn such
    integers into floats, which round long ones, and such booleans into objects.
    """
    nullable_types = {
        dtype: pd.array(np.empty(0, dtype.to_pandas_dtype())).dtype
        for dtype in {column.type for column in columns if column.null_count}
        if types.is_integer(dtype) or types.is_boolean(dtype)
    }
    return pa.table(columns, names).to_pandas(
        split_blocks=True, use_threads=False, date_as_object=False, types_mapper=nullable_types.get
    )


def to_series(column: pa.ChunkedArray, name: str = "") -> pd.Series:
    """Return one Arrow column as `to_frame` would."""
    return to_frame([name], [column])[name]
