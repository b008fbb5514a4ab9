"""A float per cell that needs no fitted encoder, by which rows are sampled and recognised.

A number or a time is its value. A word is a hash of itself, far beyond any number in a table.
"""

import numpy as np
import pandas as pd
import pyarrow as pa

from daskelm._data.columns.columns import LARGEST
from daskelm._data.columns.encoders import typed_meaning, typed_values
from daskelm._data.rows.hashing import hash_rows, mix
from daskelm._data.text.cells import Cells, Meaning, fold_case, long_integers
from daskelm._data.text.packed import Texts
from daskelm._math.arrays import Floats, Ints, Matrix


def hash_words(words: list[str] | pa.Array) -> Ints:
    return mix(Texts.of(words).hashes(), seed=-1)


def cell_fingerprints(cells: Cells) -> Floats:
    values = cells.values.copy()
    words = (cells.meanings == Meaning.WORD) | (np.abs(values) >= LARGEST)
    hashes = hash_words(fold_case(cells.spellings.filter(words)))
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


def lost_digits(X: pd.DataFrame, columns: list[int]) -> Ints:
    """A hash of each row's long identifiers, which fingerprints round; or zero."""
    keys = np.zeros(len(X), np.uint64)
    for index in columns:
        own = Cells.of(X.iloc[:, index])
        hashes = mix(hash_words(own.spellings), index)
        keys += (hashes * long_integers(own.spellings))[own.rows]
    return keys


def example_keys(X_keys: Ints, y: np.ndarray, seed: int) -> Ints:
    """Hash rows with their targets."""
    return mix(X_keys + target_keys(y, seed), seed)


def target_keys(y: np.ndarray, seed: int) -> Ints:
    """A label counts by its text, whatever type it has."""
    if y.ndim == 1:
        y = cell_fingerprints(Cells.of(y))[:, None]
    return hash_rows(y, seed + 1)
