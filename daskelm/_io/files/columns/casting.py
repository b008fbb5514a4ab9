"""Changing an Arrow column's type, or making it pandas', without changing its values."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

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
