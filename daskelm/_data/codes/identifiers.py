"""Finding the columns of whole numbers that may be identifiers, such as customer numbers.

The model's *tiles* (look-up tables on grids) and *factors* (embeddings) read a column through
*axes*, which turn its values into small whole numbers called *codes*.

A numeric column is usually coded by rank, so that neighbouring values are treated alike.
Neighbouring identifiers have nothing in common. So a column of many whole numbers that recur gets a
second axis, `Identifiers`, on which each value has a code to itself.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from daskelm._data.codes.axes import Axis, Identifiers, column_of
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Time
from daskelm._data.rows.block import Block, Parts
from daskelm._data.scan import tally
from daskelm._math.arrays import Floats, Ints

# Tiles cut an axis of ranks into at most this many bins, so rank cannot tell more values apart.
MAX_RANKED_INTEGERS = 4096
# Values with fewer rows share the code of unknown values, and so train the weight that those get.
_MIN_ROWS_PER_IDENTIFIER = 2
# A row's *matches* are the other rows with its value. Identifiers must have this many on average,
# which rules out row numbers and timestamps.
_MIN_MATCHES_PER_ROW = 0.1


@dataclass(frozen=True)
class Counts:
    """A column's sorted distinct ``values``, and the number of ``rows`` that have each.

    The counts of blocks of rows add up. If there are too many values to keep, both arrays are empty
    and ``complete`` is false.
    """

    values: Floats
    rows: Floats
    complete: bool = True

    @classmethod
    def of(cls, values: Floats) -> "Counts":
        """Count the values that are not missing."""
        distinct, n_rows = np.unique(values[~np.isnan(values)], return_counts=True)
        return cls(distinct, n_rows.astype(float))

    def __add__(self, other: "Counts") -> "Counts":
        values, inverse = np.unique(np.r_[self.values, other.values], return_inverse=True)
        if not (self.complete and other.complete and len(values) <= tally.MAX_LEVELS):
            return Counts(np.empty(0), np.empty(0), complete=False)
        return Counts(values, np.bincount(inverse, np.r_[self.rows, other.rows], len(values)))

    def recurring(self) -> Floats:
        """Return the values that have enough rows for a code of their own, the commonest first."""
        n_recurring = np.count_nonzero(self.rows >= _MIN_ROWS_PER_IDENTIFIER)
        return self.values[np.argsort(-self.rows, kind="stable")[:n_recurring]]


def with_identifiers(
    axes: tuple[Axis, ...], columns: Columns, sample: Block, rows: Any, n_rows: int
) -> tuple[Axis, ...]:
    """Return the axes, followed by an `Identifiers` axis for each column that may need one.

    ``rows`` is the whole table of ``n_rows`` rows, as a lazy `Rows` whose X is numeric. ``sample``
    is a random part of it in memory. If the sample suggests any such columns and is not the whole
    table, their values are counted in one pass over ``rows``. ``columns`` has the encoders.
    """
    counts = {}
    for axis in axes:
        has_many_values = axis.part == "value" and axis.n_codes > MAX_RANKED_INTEGERS
        # An axis with a direction has a monotone constraint, so its values must stay in order.
        if has_many_values and not axis.direction and is_whole(axis.column, columns, sample):
            sampled = Counts.of(column_of(sample.X, axis.column))
            matches_in_sample = sampled.rows @ (sampled.rows - 1) / len(sample)
            # A row's number of matches grows in proportion to the number of rows.
            if matches_in_sample * n_rows / len(sample) >= _MIN_MATCHES_PER_ROW:
                counts[axis.column] = sampled
    if counts and len(sample) < n_rows:
        counted = rows.reduce("identifiers", _count_block, tuple(counts))
        counts = dict(zip(counts, counted.items, strict=True))
    for column, column_counts in counts.items():
        if len(values := column_counts.recurring()):
            axes += (Identifiers.of(column, values),)
    return axes


def as_new_identifiers(validation: Block, training: Any, axes: tuple[Axis, ...]) -> Block:
    """Return the validation rows, with each identifier unknown unless a training row precedes it.

    The code of unknown values is trained on values of a single row. Where rows end because of their
    target, as a loan's months do at default, those are unlike new values, and validation must show
    that. ``training`` is a lazy `Rows`, which is read once. Without a time, any row of it counts.
    """
    columns = [axis.column for axis in axes if isinstance(axis, Identifiers)]
    if not columns or sp.issparse(validation.X):
        return validation
    X = validation.X.astype(float)
    times = np.full(len(X), np.inf) if validation.time is None else validation.time
    is_new = training.reduce("first rows", _has_earlier_row, columns, X[:, columns], times) == 0
    X[:, columns] += is_new.T / 2  # Such a number is no identifier any more, but keeps its size.
    return replace(validation, X=X)


def _has_earlier_row(block: Block, columns: list[int], values: Floats, times: Floats) -> Ints:
    """Return 1 for each value that the block has before its time, in shape (n_columns, n_rows)."""
    block_times = pd.Series(np.zeros(len(block)) if block.time is None else block.time)
    firsts = [
        block_times.groupby(block.X[:, column]).min().reindex(wanted).to_numpy()
        for column, wanted in zip(columns, values.T, strict=True)
    ]
    return np.less(firsts, times).astype(int)


def is_whole(column: int, columns: Columns, rows: Block) -> bool:
    """Return whether a column holds no times, and only whole numbers or levels in these rows."""
    return not (isinstance(columns[column], Time) or np.nansum(column_of(rows.X, column) % 1))


def _count_block(block: Block, columns: tuple[int, ...]) -> Parts:
    """Return the `Counts` of each of these columns, without the rows of zero weight."""
    X = block.weighted().X
    return Parts(tuple(Counts.of(column_of(X, column)) for column in columns))
