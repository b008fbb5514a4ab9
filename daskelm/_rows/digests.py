"""Digests of values, for what is stored. Dask's tokens vary with the packages installed."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from daskelm._arrays import spans

_PIECE_CELLS = 2**18  # of an array that is copied at once


def digest(*values: Any) -> str:
    """32 hexadecimal digits that depend on the values alone, and not on their layout in memory."""
    state = hashlib.sha256()
    for piece in _pieces(values):
        state.update(piece)
    return state.hexdigest()[:32]


def _pieces(value: Any) -> Iterator[bytes]:
    """Bytes in which each value says where it ends, so that no two give the same."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | bytes | int | float):
        yield ascii(value).encode() + b";"
    elif isinstance(value, list | tuple):
        yield b"["
        for item in value:
            yield from _pieces(item)
        yield b"]"
    elif isinstance(value, np.ndarray):
        yield from _pieces((value.dtype.str, value.shape))
        value = np.atleast_1d(value)
        for rows in spans(len(value), max(_PIECE_CELLS // max(value[:1].size, 1), 1)):
            part = value[rows]
            yield ascii(part.tolist()).encode() if part.dtype.hasobject else part.tobytes()
    else:
        yield from _pieces(_parts(value))


def _parts(value: Any) -> Any:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, pd.DataFrame):
        return [column for _, column in value.items()]
    if isinstance(value, pd.Series):
        is_plain = isinstance(value.dtype, np.dtype)
        return str(value.name), value.to_numpy() if is_plain else value.array
    if isinstance(value, pd.arrays.DatetimeArray):
        return str(value.tz), value.to_numpy(f"datetime64[{value.unit}]")
    if isinstance(value, pd.Categorical):
        return value.categories, value.codes
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return value.to_numpy(object, na_value=None)
    if sp.issparse(value):
        value = value.tocsr()
        return value.shape, value.indptr, value.indices, value.data
    return np.asarray(value)
