"""Identify rows by hashes of their content, and keep a bounded random sample chosen by them.

A row's *key* is a seeded 64-bit hash. The rows with the smallest keys are a uniform sample of the
distinct rows (a bottom-k sample). A table is read one `Block` of rows at a time, and the samples of
two blocks merge into the sample of all their rows.

Keys are needed before anything is known about the columns. So they are computed from each cell's
*fingerprint*, a float that needs no fitted encoder. The fingerprint of a number or a time is its
value. Any other text is a *word*, whose fingerprint is its hash, scaled to lie far beyond any
ordinary number. `Cells` holds a column's distinct texts as ``spellings``, and has in ``rows`` each
row's index into them. A *typed* column has a dtype of numbers, booleans or times.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from daskelm._data.columns.calendar import zone_of
from daskelm._data.columns.columns import MAX_MAGNITUDE
from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import hash_rows, mix
from daskelm._data.text.cells import (
    MAX_EXACT_INTEGER,
    Cells,
    Meaning,
    fold_case,
    holds_long_integers,
    is_long_integer,
    plain_number_columns,
    typed_meaning,
    typed_values,
)
from daskelm._data.text.packed import Texts
from daskelm._math.arrays import Bools, Floats, Ints, Matrix, stack_rows


def hash_words(words: list[str] | pa.Array) -> Ints:
    """Return a 64-bit hash of each text. Saved models depend on these values."""
    return mix(Texts.of(words).hashes(), seed=-1)


def cell_fingerprints(cells: Cells) -> Floats:
    """Return the fingerprint of each row of one column, with NaN for a missing value."""
    values = cells.values.copy()
    # Text such as "inf" or "1e999" may be a category's level, so it is hashed and not yet refused.
    is_hashed = (cells.meanings == Meaning.WORD) | (np.abs(values) >= MAX_MAGNITUDE)
    # Saved models hold these hashes, so every short text must keep its letter case, even "No".
    hashes = hash_words(fold_case(cells.spellings.filter(is_hashed), short_words=()))
    # The hash's leading 52 bits become the mantissa of a float of about 1e76.
    values[is_hashed] = np.ldexp((hashes >> 12) + 2.0**52, 200)
    return values[cells.rows]


def fingerprints(X: Matrix | pd.DataFrame) -> Matrix:
    """Return the fingerprint of each cell of a data frame. A matrix is its own fingerprints."""
    if not isinstance(X, pd.DataFrame):
        return X
    columns = [
        typed_values(column) if typed_meaning(column) else cell_fingerprints(Cells.of(column))
        for _, column in X.items()
    ]
    return np.array(columns).T


def long_integer_keys(X: pd.DataFrame, columns: list[int]) -> Ints:
    """Return a hash of the long integers that each row has in these columns, or zero if none.

    A *long* integer is one that a float64 may round. Fingerprints are floats, so without this hash,
    rows that differ only in such integers could get the same key.
    """
    keys = np.zeros(len(X), np.uint64)
    for column in columns:
        cells = Cells.of(X.iloc[:, column])
        hashes = mix(hash_words(cells.spellings), column)
        hashes[~is_long_integer(cells.spellings, cells.values)] = 0
        keys += hashes[cells.rows]
    return keys


def example_keys(input_keys: Ints, y: np.ndarray, seed: int) -> Ints:
    """Return a key for each row's inputs and target together, given the keys of its inputs."""
    return mix(input_keys + target_keys(y, seed), seed)


def target_keys(y: np.ndarray, seed: int) -> Ints:
    """Return a key for each row's target.

    ``y`` is a matrix of numbers, or a flat array of class labels. A label's key does not depend on
    its type, so 1, 1.0 and "1" have the same one.
    """
    if y.ndim == 1:
        y = cell_fingerprints(Cells.of(y))[:, None]
    return hash_rows(y, seed + 1)


@dataclass(frozen=True)
class Sample:
    """The distinct rows with the smallest keys, in the order of their keys.

    Neither the order of the rows nor the way they are cut into blocks changes the sample, and one
    repeated row cannot fill it.

    Attributes
    ----------
    size
        The most rows that are kept.
    keys : array of shape (n_rows,)
        The sorted keys.
    block
        The rows. A row's weight is the sum over its copies, and its other fields are those of the
        first copy. ``X`` is not yet encoded, since that has to wait until all rows are seen.
    repeats : array of shape (n_rows,)
        The number of copies of each row.
    """

    size: int
    keys: Ints
    block: Block
    repeats: Floats

    @classmethod
    def of(cls, size: int, keys: Ints, block: Block) -> "Sample":
        """Keep the at most ``size`` rows of ``block`` that have the smallest distinct ``keys``."""
        rows = Block(**block.per_row())  # This drops the block's number and start.
        sample = cls(size, keys, rows, np.ones(len(keys))).trimmed()
        return sample.with_fields(X=_with_simple_dtypes(sample.X))

    @property
    def X(self) -> Matrix:
        return self.block.X

    @property
    def y(self) -> Floats:
        return self.block.y

    @property
    def weights(self) -> Floats:
        return self.block.weights

    def with_fields(self, **fields: Any) -> "Sample":
        """Return the sample with some fields of its block replaced."""
        return replace(self, block=replace(self.block, **fields))

    def trimmed(self) -> "Sample":
        """Merge the rows that have equal keys, and keep those with the ``size`` smallest keys."""
        # Sorting the keys alone is far quicker than finding their order, so that is found only for
        # the rows that stay. In that order the copies of a row are adjacent, and form a *run*.
        sorted_keys = np.sort(self.keys)
        run_starts = np.flatnonzero(np.r_[True, np.diff(sorted_keys)])[: self.size]
        rows = np.flatnonzero(self.keys <= sorted_keys[run_starts[-1]])
        rows = rows[np.argsort(self.keys[rows])]
        first_copies = np.minimum.reduceat(rows, run_starts)
        weights = np.add.reduceat(self.weights[rows], run_starts)
        repeats = np.add.reduceat(self.repeats[rows], run_starts)
        return replace(self[first_copies], repeats=repeats).with_fields(sample_weight=weights)

    def __add__(self, other: "Sample") -> "Sample":
        """Return the sample of both samples' rows, with the fields that both have."""
        first = self.block.per_row()
        second = other.block.per_row()
        fields = {name: _stack(first[name], second[name]) for name in first.keys() & second}
        return Sample(
            size=self.size,
            keys=np.concatenate([self.keys, other.keys]),
            block=Block(**fields),
            repeats=np.concatenate([self.repeats, other.repeats]),
        ).trimmed()

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice | Bools | Ints) -> "Sample":
        return Sample(self.size, self.keys[rows], self.block[rows], self.repeats[rows])


def _stack(first: Matrix, second: Matrix) -> Matrix:
    """Stack the rows of two arrays, or of two data frames whose dtypes may differ."""
    if not isinstance(first, pd.DataFrame):
        return stack_rows([first, second])
    stacked = pd.concat([first, second], ignore_index=True)
    return stacked if first.dtypes.equals(second.dtypes) else _with_simple_dtypes(stacked)


def _with_simple_dtypes(X: Matrix) -> Matrix:
    """Return a data frame with only floats, times and text, which can be stacked and stored."""
    if not isinstance(X, pd.DataFrame):
        return X
    plain = plain_number_columns(X)
    numbers = pd.DataFrame(X.iloc[:, plain].to_numpy(float), columns=plain)
    numbers = numbers.loc[:, numbers.abs().max() < MAX_EXACT_INTEGER]
    others = {i: _simplify(X.iloc[:, i]) for i in range(X.shape[1]) if i not in numbers}
    simple = pd.concat([numbers, pd.DataFrame(others)], axis=1)
    return simple.sort_index(axis=1).rename(columns=str)


def _simplify(column: pd.Series) -> Matrix:
    """Return a column as floats, as times, or as text if floats would not hold it exactly."""
    meaning = typed_meaning(column)
    if meaning is None or holds_long_integers(column):
        cells = Cells.of(column, to_nfc=False)
        return pd.array(cells.spellings.take(cells.rows), "string[pyarrow]")
    if meaning == Meaning.TIMESTAMP:
        times = pd.array(pd.to_datetime(column, utc=True).to_numpy("M8[us]"))
        return times.tz_localize("UTC") if zone_of(column) else times
    return typed_values(column)
