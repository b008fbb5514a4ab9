"""Whole numbers that may be identifiers, each of which gets a code of its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskelm._data.codes.axes import Axis, Identifiers, column_of
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Time
from daskelm._data.rows.block import Block, Parts
from daskelm._data.scan import tally
from daskelm._math.arrays import Floats

MOST_RANKED = 4096  # whole numbers with more values than a tiling has bins need codes
_FEWEST_ROWS = 2  # those seen once share a code, which so learns what a new one should get
_FEWEST_TWINS = 0.1  # other rows with a row's value, on average; row numbers and times have none


@dataclass(frozen=True)
class Counts:
    """Sorted distinct values with their rows. Too many to be identifiers are not ``complete``."""

    values: Floats
    rows: Floats
    complete: bool = True

    @classmethod
    def of(cls, values: Floats) -> "Counts":
        distinct, rows = np.unique(values[~np.isnan(values)], return_counts=True)
        return cls(distinct, rows.astype(float))

    def __add__(self, other: "Counts") -> "Counts":
        values, index = np.unique(np.r_[self.values, other.values], return_inverse=True)
        if not (self.complete and other.complete and len(values) <= tally.MAX_LEVELS):
            return Counts(np.empty(0), np.empty(0), complete=False)
        return Counts(values, np.bincount(index, np.r_[self.rows, other.rows], len(values)))


def with_identifiers(
    axes: tuple[Axis, ...], columns: Columns, examples: Block, rows: Any, n_rows: int
) -> tuple[Axis, ...]:
    """The axes, and those of identifiers: after a pass, if a part of the rows suggests any."""
    sampled = dict(_suspects(axes, columns, examples, n_rows))
    counts = tuple(sampled.values())
    if sampled and len(examples) < n_rows:
        counts = rows.reduce("identifiers", _count, tuple(sampled)).items
    for column, own in zip(sampled, counts, strict=True):
        if (kept := own.rows >= _FEWEST_ROWS).any():
            order = np.argsort(-own.rows[kept], kind="stable")
            codes = np.empty(len(order), np.uint32)
            codes[order] = np.arange(1, len(order) + 1)
            axes += (
                Identifiers(column, "level", len(order) + 1, values=own.values[kept], codes=codes),
            )
    return axes


def _suspects(
    axes: tuple[Axis, ...], columns: Columns, examples: Block, n_rows: int
) -> Iterator[tuple[int, Counts]]:
    for axis in axes:
        many = axis.part == "value" and axis.n_codes > MOST_RANKED and not axis.direction
        if many and is_whole(axis.column, columns, examples):
            counts, n_examples = Counts.of(column_of(examples.X, axis.column)), len(examples)
            twins = counts.rows @ (counts.rows - 1) / n_examples * n_rows / n_examples
            if twins >= _FEWEST_TWINS:
                yield axis.column, counts


def is_whole(column: int, columns: Columns, rows: Block) -> bool:
    return not (isinstance(columns[column], Time) or np.nansum(column_of(rows.X, column) % 1))


def _count(block: Block, columns: tuple[int, ...]) -> Parts:
    X = block.weighted().X
    return Parts(tuple(Counts.of(column_of(X, column)) for column in columns))
