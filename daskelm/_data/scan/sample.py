"""Hashes that identify rows, and the bounded random sample that they choose."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from daskelm._data.columns.calendar import zone_of
from daskelm._data.columns.columns import LARGEST
from daskelm._data.columns.encoders import holds_long_integers, typed_meaning, typed_values
from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import hash_rows, mix
from daskelm._data.text.cells import Cells, Meaning, fold_case, long_integers
from daskelm._data.text.packed import Texts
from daskelm._math.arrays import Bools, Floats, Ints, Matrix, stack_rows

# A float per cell that needs no fitted encoder, by which rows are sampled and recognised.
#
# A number or a time is its value. A word is a hash of itself, far beyond any number in a table.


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


@dataclass(frozen=True)
class Sample:
    """The distinct rows with the smallest hashes, in the order of their hashes.

    Neither chunking nor row order changes it, and one repeated row cannot fill it.
    ``repeats`` counts each row's copies, and the weights in ``block`` are the sums over those.
    Its other fields are those of the first copy. ``X`` holds the cells as they came, since what a
    column is cannot be known before all rows are seen.
    """

    size: int
    keys: Ints
    block: Block
    repeats: Floats

    @classmethod
    def of(cls, size: int, keys: Ints, block: Block) -> "Sample":
        """Keep the at most ``size`` rows of ``block`` that have the smallest distinct ``keys``."""
        block = replace(block, sample_weight=block.weights)
        sample = cls(size, keys, Block(**block.per_row()), np.ones(len(keys))).trimmed()
        return sample.with_fields(X=_plain(sample.X))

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
        keys, size = self.keys, self.size
        # Sorting is the cost here, and the smallest keys nearly always hold enough rows.
        top = int(keys.max())
        for count in size + size // 8, len(keys):
            # Hashes are spread evenly, so about this many lie below that share of the greatest.
            likely = np.flatnonzero(keys <= np.uint64(min(top * count // len(keys), top)))
            likely = likely[np.argsort(keys[likely])]
            starts = np.flatnonzero(np.r_[True, keys[likely[1:]] != keys[likely[:-1]]])
            if min(len(starts), len(likely)) >= size or len(likely) == len(keys):
                break
        kept = np.minimum.reduceat(likely, starts)[:size]
        weights, repeats = (
            np.add.reduceat(part[likely], starts)[:size] for part in (self.weights, self.repeats)
        )
        return replace(self[kept], repeats=repeats).with_fields(sample_weight=weights)

    def __add__(self, other: "Sample") -> "Sample":
        first, second = self.block.per_row(), other.block.per_row()
        X = _stack(first.pop("X"), second.pop("X"))
        names = first.keys() & second.keys()
        joined: dict[str, Any] = {
            name: np.concatenate([first[name], second[name]]) for name in names
        }
        block = Block(X, **joined)
        keys = np.concatenate([self.keys, other.keys])
        repeats = np.concatenate([self.repeats, other.repeats])
        return Sample(self.size, keys, block, repeats).trimmed()

    def without_a_fifth(self) -> "Sample":
        """The fifth is spread evenly over the target, so as to be typical."""
        order = np.argsort(self.y if self.y.ndim == 1 else self.y[:, 0], kind="stable")
        kept = np.ones(len(self), bool)
        kept[order[2::5]] = False
        return self[kept]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice | Bools | Ints) -> "Sample":
        return Sample(self.size, self.keys[rows], self.block[rows], self.repeats[rows])


def _stack(first: Matrix, second: Matrix) -> Matrix:
    if not isinstance(first, pd.DataFrame):
        return stack_rows([first, second])
    both = pd.concat([first, second], ignore_index=True)
    return both if first.dtypes.equals(second.dtypes) else _plain(both)


def _plain(X: Matrix) -> Matrix:
    """A frame with floats, times and text alone, which can be joined to any other and stored."""
    if not isinstance(X, pd.DataFrame):
        return X
    return pd.DataFrame({str(i): _plain_column(column) for i, (_, column) in enumerate(X.items())})


def _plain_column(column: pd.Series) -> Matrix:
    meaning = typed_meaning(column)
    if meaning is None or holds_long_integers(column):
        cells = Cells.of(column, compose=False)
        return pd.array(cells.spellings.take(cells.rows), "string[pyarrow]")
    if meaning == Meaning.TIMESTAMP:
        times = pd.array(pd.to_datetime(column, utc=True).to_numpy("M8[us]"))
        return times.tz_localize("UTC") if zone_of(column) else times
    return typed_values(column)
