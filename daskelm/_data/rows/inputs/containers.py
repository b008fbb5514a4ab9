"""Bringing data in memory to NumPy, SciPy or pandas, without losing names, masks or digits."""

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse as sp

from daskelm._errors import UserError


def in_memory(value: Any, name: str) -> Any:
    """An array, a sparse matrix, a frame or a series, which can be sliced."""
    if not isinstance(value, np.ndarray | pd.DataFrame | pd.Series):
        value = _from_other_library(value, name)
    if isinstance(value, pd.DataFrame | pd.Series):
        return value
    if isinstance(value, np.ndarray) and value.dtype.names:
        return pd.DataFrame({field: unmasked(value[field]) for field in value.dtype.names})
    value = unmasked(value)
    is_matrix = type(value) is np.ndarray and value.ndim == 2 and value.size
    if name == "X" and not (is_matrix and value.dtype.kind in "biuf"):
        from sklearn.utils import check_array  # slow to import, and most commands never need it

        return check_array(value, accept_sparse="csr", ensure_all_finite=False, input_name="X")
    if sp.issparse(value):
        raise UserError(f"{name} is sparse. Pass a dense array: {name}.toarray().")
    return np.asarray(value)


def unmasked(values: Any) -> Any:
    """With gaps where a masked array has its mask, which NumPy's functions silently drop."""
    if not isinstance(values, np.ma.MaskedArray):
        return values
    if not np.ma.is_masked(values):
        return values.data
    if values.dtype.kind in "biuf":
        return np.where(values.mask, np.nan, values.data)
    return np.where(values.mask, np.array(None), values.data.astype(object))


def as_records(value: Any) -> Sequence[Mapping] | None:
    """A list of records, or one alone; ``None`` for anything else."""
    if type(value) is dict and value and not all(map(pd.api.types.is_list_like, value.values())):
        return [value]
    is_list = isinstance(value, list | tuple) and value and isinstance(value[0], Mapping)
    return value if is_list else None


def _from_other_library(value: Any, name: str) -> Any:
    if records := as_records(value):
        # As objects, or a gap would turn a column of long whole numbers into floats.
        return pd.DataFrame(list(records), dtype=object)
    if type(value) is dict:  # of columns
        return pd.DataFrame(value)
    if isinstance(value, pa.RecordBatch):
        value = pa.Table.from_batches([value])
    elif isinstance(value, pa.Array):
        value = pa.chunked_array([value])
    wrapped = nw.from_native(value, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.DataFrame):
        return pd.concat([_from_narwhals(wrapped[own]) for own in wrapped.columns], axis=1)
    if isinstance(wrapped, nw.Series):
        return _from_narwhals(wrapped).rename(wrapped.name or None)
    streams = hasattr(value, "__arrow_c_stream__") and not hasattr(value, "__array__")
    if isinstance(wrapped, nw.LazyFrame) or streams:
        raise UserError(
            f"{name} is a {type(value).__name__}, which could only be read by computing it whole.",
            "Collect it if it fits in memory; otherwise write Parquet, and read that with Dask.",
        )
    return value


def _from_narwhals(column: nw.Series) -> pd.Series:
    # Arrow has no such types, and would get the addresses of objects.
    if column.dtype in (nw.Object, nw.Int128, nw.UInt128):
        return pd.Series(column.to_list(), dtype=object, name=column.name)
    return _series(column.to_arrow(), column.name)


def _series(column: pa.Array | pa.ChunkedArray, name: str | None) -> pd.Series:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _series(column.cast(kind.value_type), name).astype("category")
    if pa.types.is_string_view(kind):
        column = column.cast(pa.large_string())
    return pd.Series(pd.arrays.ArrowExtensionArray(column), name=name)
