"""Seeded hashes of rows and digests of values, which no chunking or library version changes."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from daskelm._math.arrays import Floats, Ints, Matrix, spans
from daskelm._math.kernels.columns import as_reals, weighted_bits


def draw_seed(random_state: Any) -> int:
    if isinstance(random_state, int):  # as in the commands, which need not import scikit-learn
        return int(np.random.RandomState(random_state).randint(2**31))
    from sklearn.utils import check_random_state

    return int(check_random_state(random_state).randint(2**31))


def mix(keys: Ints, seed: int) -> Ints:
    """Scramble 64-bit keys with the SplitMix64 finaliser."""
    keys = keys + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    keys ^= keys >> 30
    keys *= np.uint64(0xBF58476D1CE4E5B9)
    keys ^= keys >> 27
    keys *= np.uint64(0x94D049BB133111EB)
    keys ^= keys >> 31
    return keys


def uniform(positions: Ints, seed: int) -> Floats:
    """A number from 0 to 1 for each position."""
    return mix(positions.astype(np.uint64), seed) / 2.0**64


def hash_rows(X: Matrix, seed: int) -> Ints:
    """Hash each row's values, alike for dense and sparse storage."""
    factors = mix(np.arange(X.shape[1], dtype=np.uint64), seed) | np.uint64(1)
    if sp.issparse(X):
        bits = weighted_bits(as_reals(X.data)[:, None], np.ones(1, np.uint64))
        return mix(sp.csr_array((bits, X.indices, X.indptr), shape=X.shape) @ factors, seed)
    return mix(weighted_bits(as_reals(X), factors), seed)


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
