"""Seeded hashes of rows and positions: randomness that no chunking can change."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from daskelm._arrays import Floats, Ints, Matrix
from daskelm._kernels.columns import as_reals, weighted_bits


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
