"""Seeded hashes of rows and positions: randomness that no chunking can change."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils import check_random_state

from daskelm._arrays import Floats, Ints, Matrix, spans


def draw_seed(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31))


def mix(keys: Ints, seed: int) -> Ints:
    """Scramble 64-bit keys with the SplitMix64 finaliser."""
    keys = keys + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> 31)


def uniform(positions: Ints, seed: int) -> Floats:
    """A number from 0 to 1 for each position."""
    return mix(positions.astype(np.uint64), seed) / 2.0**64


def hash_rows(X: Matrix, seed: int) -> Ints:
    """Hash each row's values, alike for dense and sparse storage."""
    factors = mix(np.arange(X.shape[1], dtype=np.uint64), seed) | np.uint64(1)
    if sp.issparse(X):
        sums = sp.csr_array((_bits(X.data), X.indices, X.indptr), shape=X.shape) @ factors
    else:
        sums = np.empty(len(X), np.uint64)
        for span in spans(len(X), 2**16 // X.shape[1]):
            sums[span] = _bits(X[span]) @ factors
    return mix(sums, seed)


def _bits(values: Floats) -> Ints:
    # Adding zero turns -0.0 into 0.0, and fmin gives every NaN one pattern.
    bits = np.fmin(np.add(values, 0.0, dtype=np.float64), np.inf).view(np.uint64)
    # Keep eleven digits: CSV parsers disagree about the last ones.
    bits += np.uint64(1 << 15)
    bits >>= np.uint64(16)
    bits ^= bits >> np.uint64(32)
    return bits
