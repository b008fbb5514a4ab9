"""A float per cell that needs no fitted encoder, by which rows are sampled and recognised.

A number or a time is its value. A word is a hash of itself, far beyond any number in a table.
"""

import numpy as np
import pandas as pd
from siphash24 import siphash24

from daskelm._arrays import Floats, Ints, Matrix
from daskelm._columns.columns import LARGEST
from daskelm._columns.encoders import typed_meaning, typed_values
from daskelm._columns.text import Cells, Meaning, fold_case
from daskelm._rows.hashing import hash_rows, mix

# With the mixing below, this gives the hashes by which format 1 knew a layer's shaping rows.
_KEY = b"0123456789123456"


def hash_words(words: list[str]) -> Ints:
    digests = b"".join(siphash24(word.encode(), key=_KEY).digest() for word in words)
    return mix(np.frombuffer(digests, "<u8"), seed=-1)


def cell_fingerprints(cells: Cells) -> Floats:
    values = cells.values.copy()
    words = (cells.meanings == Meaning.WORD) | (np.abs(values) >= LARGEST)
    hashes = hash_words(fold_case(cells.spellings.filter(words)).to_pylist())
    values[words] = np.ldexp((hashes >> 12) + 2.0**52, 200)
    return values[cells.rows]


def fingerprints(X: Matrix | pd.DataFrame) -> Matrix:
    if not isinstance(X, pd.DataFrame):
        return X
    columns = [
        typed_values(column) if typed_meaning(column) else cell_fingerprints(Cells.of(column))
        for _, column in X.items()
    ]
    return np.array(columns).T


def example_keys(X_keys: Ints, y: np.ndarray, seed: int) -> Ints:
    """Hash rows with their targets."""
    return mix(X_keys + target_keys(y, seed), seed)


def target_keys(y: np.ndarray, seed: int) -> Ints:
    """A label counts by its text, whatever type it has."""
    if y.ndim == 1:
        y = cell_fingerprints(Cells.of(y))[:, None]
    return hash_rows(y, seed + 1)
