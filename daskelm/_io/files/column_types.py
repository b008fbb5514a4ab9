"""One type for each column over many files, and converting to it."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from daskelm._data.columns.columns import loosely
from daskelm._errors import UserError

Column: TypeAlias = pa.ChunkedArray
PERIOD = "pandas.period"
# Arrow knows that type only once pandas has used it, and would read periods as bare integers.
pa.array(pd.array([], "period[D]"))


@contextmanager
def converting(name: str, purpose: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise UserError(f"Column {name!r} cannot be {purpose}: {error}") from error


def conform(column: Column, kind: pa.DataType) -> Column:
    """Give one file's column the type that was settled for all files."""
    if column.type == kind:
        return column
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), kind)])
    if types.is_dictionary(kind):
        if types.is_dictionary(column.type) and column.type.value_type == kind.value_type:
            return column.cast(kind)
        return conform(column, kind.value_type).dictionary_encode()
    if kind == pa.string():
        return as_text(column)
    column = unwrapped(column)
    if types.is_decimal(column.type) and types.is_floating(kind):
        column = column.cast(pa.string())  # from which Arrow rounds correctly
    loose = {"allow_float_truncate": types.is_floating(kind), "allow_time_truncate": True}
    return column.cast(options=pc.CastOptions(kind, **loose))


def unwrapped(column: Column) -> Column:
    """The values behind a dictionary or an extension type; a UUID or a period as it is written."""
    kind = column.type
    if types.is_dictionary(kind):
        return column.cast(kind.value_type)
    if not isinstance(kind, pa.BaseExtensionType):
        return column
    if kind.extension_name == PERIOD:
        periods = pa.table([column], ["periods"]).to_pandas()["periods"]
        texts = periods.astype(str).to_numpy(object)
        return pa.chunked_array([pa.array(texts, pa.string(), periods.isna().to_numpy())])
    stored = pa.chunked_array([chunk.storage for chunk in column.chunks], kind.storage_type)
    if kind.extension_name != "arrow.uuid":
        return stored
    texts = [value and str(uuid.UUID(bytes=value)) for value in stored.to_pylist()]
    return pa.chunked_array([texts], pa.string())


def as_text(column: Column) -> Column:
    """Spell the values, a whole float as the integer is spelled. NaN is a gap."""
    column = unwrapped(column)
    if not types.is_floating(column.type):
        return column.cast(pa.string())
    column = column.cast(pa.float32()) if types.is_float16(column.type) else column
    wide = column.cast(pa.float64())
    is_whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less(pc.abs(wide), 2.0**63))
    whole = pc.if_else(is_whole, wide, None).cast(pa.int64())
    rest = pc.if_else(pc.is_nan(column), None, column)
    return pc.coalesce(whole.cast(pa.string()), rest.cast(pa.string()))


def as_times(seconds: np.ndarray) -> pa.Array:
    gaps = np.isnan(seconds)
    microseconds = np.round(1e6 * np.where(gaps, 0, seconds)).astype(np.int64)
    return pa.array(microseconds, pa.timestamp("us"), mask=gaps)


def to_frame(names: Sequence[str], columns: Sequence[Column]) -> pd.DataFrame:
    """Left alone, Arrow would turn whole numbers with gaps into floats."""
    gapped = {column.type for column in columns if column.null_count}
    nullable = {pa.bool_(): pd.BooleanDtype()} if pa.bool_() in gapped else {}
    for kind in filter(types.is_integer, gapped):
        sign = "" if types.is_signed_integer(kind) else "U"
        nullable[kind] = pd.api.types.pandas_dtype(f"{sign}Int{kind.bit_width}")
    return pa.table(list(columns), list(names)).to_pandas(
        split_blocks=True, use_threads=False, date_as_object=False, types_mapper=nullable.get
    )


# What a column is read for. Only a plain input may be rounded on the way.
Role = Literal["input", "category", "target", "kept"]

_EXACT_IN_FLOAT = 2**53


def join_names(names: Sequence[Sequence[str]]) -> tuple[tuple[str, ...], list[dict[str, str]]]:
    """All files' columns, and each file's own spelling of those that it has.

    As everywhere, letter case and outer spaces count only in a tie.
    """
    columns: dict[str, None] = {}
    spellings: dict[tuple[str, ...], dict[str, str]] = {}
    for own in dict.fromkeys(map(tuple, names)):
        present, spelling = set(own), {}
        spare = {loosely(name): name for name in columns if name not in present}
        for name in own:
            alike = name if name in columns else spare.pop(loosely(name), name)
            spelling[alike] = name
        columns |= dict.fromkeys(spelling)
        spellings[own] = spelling
    return tuple(columns), [spellings[tuple(own)] for own in names]


@dataclass(frozen=True)
class Stored:
    """How one file holds a column. ``low`` and ``high`` bound its whole numbers."""

    path: str
    type: pa.DataType
    low: int = 0
    high: int = 0


def settle(name: str, role: Role, files: Sequence[Stored]) -> pa.DataType:
    """The type that holds the values of all the files. A dictionary is a declared category."""
    if not files:
        return pa.null()
    distinct = {file.type for file in files}
    declared = any(map(types.is_dictionary, distinct))
    if role == "kept" and len(distinct) == 1 and not declared:
        return files[0].type
    role = "category" if declared and role == "input" else role
    kind = _common(name, role, files)
    return pa.dictionary(pa.int32(), kind) if declared and not types.is_null(kind) else kind


def _common(name: str, role: Role, files: Sequence[Stored]) -> pa.DataType:
    kinds = {_plain(file.type, role): file for file in files}
    if len(kinds) == 1:
        return next(iter(kinds))
    if all(_is_number(kind) for kind in kinds):
        return _common_number(role, list(kinds), files)
    if all(types.is_timestamp(kind) or types.is_date(kind) for kind in kinds):
        return _common_time(role, list(kinds))
    if pa.string() in kinds and not any(map(types.is_nested, kinds)):
        return pa.string()
    try:
        schemas = [pa.schema({name: kind}) for kind in kinds]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        places = " and ".join(f"{file.type} in {file.path}" for file in kinds.values())
        raise UserError(f"Column {name!r} is {places}. Give it one type.") from error


def _plain(kind: pa.DataType, role: Role) -> pa.DataType:
    """The type as which to read a column that every file holds as ``kind``."""
    if types.is_dictionary(kind):
        return _plain(kind.value_type, role)
    if isinstance(kind, pa.BaseExtensionType):
        return pa.string() if kind.extension_name == PERIOD else _plain(kind.storage_type, role)
    if is_text(kind):
        return pa.string()
    if types.is_float16(kind):
        return pa.float32()
    if types.is_decimal(kind) and role != "kept":
        is_quantity = role == "input" or (role == "target" and kind.scale > 0)
        return pa.float64() if is_quantity else pa.string()
    return kind


def is_text(kind: pa.DataType) -> bool:
    """Bytes count, since older writers do not mark their strings."""
    strings = pa.string(), pa.large_string(), pa.string_view()
    binaries = pa.binary(), pa.large_binary(), pa.binary_view()
    return kind in strings or kind in binaries or types.is_fixed_size_binary(kind)


def _is_number(kind: pa.DataType) -> bool:
    tests = types.is_boolean, types.is_integer, types.is_floating, types.is_decimal
    return any(test(kind) for test in tests)


def _common_number(role: Role, kinds: list[pa.DataType], files: Sequence[Stored]) -> pa.DataType:
    """Text stands in where no numeric type would hold every value exactly."""
    low, high = min(file.low for file in files), max(file.high for file in files)
    if any(map(types.is_decimal, kinds)):
        alike = all(map(types.is_decimal, kinds))
        scale = max(kind.scale for kind in kinds) if alike else 0
        digits = scale + max(kind.precision - kind.scale for kind in kinds) if alike else 0
        return pa.decimal128(digits, scale) if alike and digits <= 38 else pa.string()
    if not any(map(types.is_floating, kinds)):
        if high < 2**63:
            return pa.int64()
        if low >= 0:
            return pa.uint64()
    # Widened, the level 0.1 of a float32 would no longer be the level 0.1.
    exact = max(-low, high) <= _EXACT_IN_FLOAT and (role != "category" or pa.float32() not in kinds)
    return pa.float64() if exact or role == "input" else pa.string()


def _common_time(role: Role, kinds: list[pa.DataType]) -> pa.DataType:
    stamps = [kind for kind in kinds if types.is_timestamp(kind)]
    zones = [getattr(kind, "tz", None) for kind in kinds]
    if role == "input" and None in zones and any(zones):
        return pa.string()  # in which each time says for itself whether it has a zone
    # Programs often store in UTC, so any other zone is the one that tells the local clock.
    local = [zone for zone in zones if zone not in (None, "UTC") and role == "input"]
    distinct = {kind.tz for kind in stamps} or {None}
    zone = local[0] if local else distinct.pop() if len(distinct) == 1 else "UTC"
    # Nanoseconds end in the year 2262, so they are used only where they must come back.
    is_fine = role == "kept" and any(kind.unit == "ns" for kind in stamps)
    return pa.timestamp("ns" if is_fine else "us", zone)
