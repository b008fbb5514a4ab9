"""Hashes that no chunking, memory layout or library version changes.

The 64-bit hashes stand in for random numbers, as when rows are sampled or put into folds, so that
a row fares the same however the data is chunked. `digest` identifies data and settings in saved
models and checkpoints, so its values must never change.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from daskelm._math.arrays import Floats, Ints, Matrix, spans
from daskelm._math.kernels.columns import as_floats, sum_bit_patterns

# This many elements of an array are copied at once. Digests of object arrays depend on it.
_MAX_COPIED_ELEMENTS = 2**18


def draw_seed(random_state: Any) -> int:
    """Return an integer seed, drawn from any ``random_state`` that scikit-learn accepts."""
    if isinstance(random_state, int):  # This spares the command line the import of scikit-learn.
        generator = np.random.RandomState(random_state)
    else:
        from sklearn.utils import check_random_state

        generator = check_random_state(random_state)
    return int(generator.randint(2**31))


def mix(keys: Ints, seed: int) -> Ints:
    """Return a seeded hash of each unsigned 64-bit key, by the finaliser of SplitMix64."""
    keys = keys + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    keys ^= keys >> 30
    keys *= np.uint64(0xBF58476D1CE4E5B9)
    keys ^= keys >> 27
    keys *= np.uint64(0x94D049BB133111EB)
    keys ^= keys >> 31
    return keys


def uniform(positions: Ints, seed: int) -> Floats:
    """Return for each integer a pseudo-random number from 0 to 1, fixed by it and the seed."""
    return mix(positions.astype(np.uint64), seed) / 2.0**64


def hash_rows(X: Matrix, seed: int) -> Ints:
    """Return a 64-bit hash of each row's values, the same for dense and for sparse storage."""
    # Each value's bits are multiplied by an odd factor for its column, and the products are added.
    factors = mix(np.arange(X.shape[1], dtype=np.uint64), seed) | np.uint64(1)
    if sp.issparse(X):
        # With one column and a factor of 1, each sum is the bit pattern of one stored value.
        bits = sum_bit_patterns(as_floats(X.data)[:, None], np.ones(1, np.uint64))
        return mix(sp.csr_array((bits, X.indices, X.indptr), shape=X.shape) @ factors, seed)
    return mix(sum_bit_patterns(as_floats(X), factors), seed)


def digest(*values: Any) -> str:
    """Return 32 hexadecimal digits that identify scalars, arrays, frames and containers of them."""
    sha256 = hashlib.sha256()
    for encoded in _encode(values):
        sha256.update(encoded)
    return sha256.hexdigest()[:32]


def _encode(value: Any) -> Iterator[bytes]:
    """Yield the value as bytes that mark their own end, so that no two sequences encode alike."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | bytes | int | float):
        yield ascii(value).encode() + b";"
    elif isinstance(value, list | tuple):
        yield b"["
        for element in value:
            yield from _encode(element)
        yield b"]"
    elif isinstance(value, np.ndarray):
        yield from _encode((value.dtype.str, value.shape))
        value = np.atleast_1d(value)
        row_size = max(value[:1].size, 1)
        for rows in spans(len(value), max(_MAX_COPIED_ELEMENTS // row_size, 1)):
            part = value[rows]
            yield ascii(part.tolist()).encode() if part.dtype.hasobject else part.tobytes()
    else:
        yield from _encode(_simplify(value))


def _simplify(value: Any) -> Any:
    """Return the content of a dictionary, pandas object or sparse matrix in simpler types."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, pd.DataFrame):
        return [column for _, column in value.items()]
    if isinstance(value, pd.Series):
        has_numpy_dtype = isinstance(value.dtype, np.dtype)
        return str(value.name), value.to_numpy() if has_numpy_dtype else value.array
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
