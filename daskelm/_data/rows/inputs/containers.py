"""Converting data in memory to NumPy, SciPy or pandas, without losing names, masks or digits.

The data may be a list, a dictionary of columns, records, a masked or structured array, or a table
of Arrow, polars or any other library that narwhals supports. A *record* is a mapping from column
names to one row's values. In each function, ``name`` is the user's argument, such as "X" or "y".
"""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse as sp

from daskelm._data.text.cells import MAX_EXACT_INTEGER
from daskelm._errors import UserError


def in_memory(value: Any, name: str) -> Any:
    """Return the value as a NumPy array, a CSR matrix (X only), or a pandas frame or series."""
    if not isinstance(value, np.ndarray | pd.DataFrame | pd.Series):
        value = _to_pandas_if_table(value, name)
    if isinstance(value, pd.DataFrame | pd.Series):
        return value
    if isinstance(value, np.ndarray) and value.dtype.names:
        return pd.DataFrame({field: fill_masked(value[field]) for field in value.dtype.names})
    value = fill_masked(value)
    is_matrix = type(value) is np.ndarray and value.ndim == 2 and value.size > 0
    if name == "X" and not (is_matrix and value.dtype.kind in "biuf"):
        from sklearn.utils import check_array  # This is slow to import, and seldom needed.

        return check_array(value, accept_sparse="csr", ensure_all_finite=False, input_name="X")
    if sp.issparse(value):
        raise UserError(f"{name} is sparse. Pass a dense array: {name}.toarray().")
    return np.asarray(value)


def fill_masked(values: Any) -> Any:
    """Return a masked array with NaN or ``None`` where it is masked, and anything else as it is.

    Most of NumPy's functions would silently drop the mask, and use the values beneath it.
    """
    if not isinstance(values, np.ma.MaskedArray):
        return values
    if not np.ma.is_masked(values):
        return values.data
    if values.dtype.kind in "biuf":
        return np.where(values.mask, np.nan, values.data)
    return np.where(values.mask, np.array(None), values.data.astype(object))


def as_records(value: Any) -> Sequence[Mapping] | None:
    """Return the records if the value is one record or a list of them, and otherwise ``None``."""
    if type(value) is dict and not all(map(pd.api.types.is_list_like, value.values())):
        return [value]
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        return value
    return None


def _to_pandas_if_table(value: Any, name: str) -> Any:
    """Return records, columns or another library's table in pandas, and anything else as it is."""
    if records := as_records(value):
        # Without the object dtype, one missing value would round large integers to floats.
        return pd.DataFrame(list(records), dtype=object)
    if type(value) is dict:
        return pd.DataFrame({key: _with_all_digits(cells) for key, cells in value.items()})
    if isinstance(value, pa.RecordBatch):
        value = pa.table(value)
    elif isinstance(value, pa.Array):
        value = pa.chunked_array([value])
    wrapped = nw.from_native(value, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.DataFrame):
        return pd.concat([_series_from_narwhals(wrapped[key]) for key in wrapped.columns], axis=1)
    if isinstance(wrapped, nw.Series):
        return _series_from_narwhals(wrapped).rename(wrapped.name or None)
    is_stream = hasattr(value, "__arrow_c_stream__") and not hasattr(value, "__array__")
    if isinstance(wrapped, nw.LazyFrame) or is_stream:
        raise UserError(
            f"{name} is a {type(value).__name__}, which could only be read by computing it whole.",
            "Collect it if it fits in memory; otherwise write Parquet, and read that with Dask.",
        )
    return value


def _series_from_narwhals(column: nw.Series) -> pd.Series:
    """Return a series that keeps Arrow's type, so that integers with nulls stay integers."""
    # Arrow lacks these types. For objects it would get their addresses in place of their values.
    if column.dtype in (nw.Object, nw.Int128, nw.UInt128):
        return pd.Series(column.to_list(), dtype=object, name=column.name)
    values = column.to_arrow()
    is_category = pa.types.is_dictionary(values.type)
    if is_category:
        values = values.cast(values.type.value_type)
    if pa.types.is_string_view(values.type):
        values = values.cast(pa.large_string())
    series = pd.Series(pd.arrays.ArrowExtensionArray(values), name=column.name)
    return series.astype("category") if is_category else series


def _with_all_digits(cells: Any) -> Any:
    """Return a list that has long integers as objects, which a gap cannot turn into floats."""
    is_list = isinstance(cells, list | tuple)
    if is_list and any(
        isinstance(cell, Integral) and abs(int(cell)) > MAX_EXACT_INTEGER for cell in cells
    ):
        return np.array(cells, object)
    return cells
