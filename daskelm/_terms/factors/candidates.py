"""Which columns, and which pairs of them, are candidates for a factorisation machine.

That machine gives each *level* of a column an effect, and the levels of a pair of columns vectors,
whose dot product adds to the score. It serves where there are too many levels or combinations for
*tiles*, which have a weight for each cell of a grid.

An *axis* is one way to code a column as whole numbers, each of which counts as a level here. It has
bin ``edges`` unless it codes a category or *identifiers*, such as customer numbers. The *sample* is
the random part of the training rows that the client holds, and a table's ``examples`` are an
earlier sample, from its first pass.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from math import ceil

import numpy as np
from scipy.special import entr

from daskelm._data.codes.axes import MAX_CODED_COLUMNS, MAX_TILE_CODES, Axis, column_of, encode
from daskelm._data.codes.identifiers import is_whole
from daskelm._data.rows.block import Block
from daskelm._data.table import VALIDATION_ROWS
from daskelm._math.arrays import Ints
from daskelm._terms.stage import StageData, TableFacts

# A time, or a number with fractions, gets at most this many bins. A vector for each of them is
# enough to follow a smooth curve.
_MAX_BINS = 64
MIN_LEVELS = 10  # With fewer, a tile for each level is as cheap as a vector.
# With more sampled rows for each combination of two levels, tiles can learn each combination.
_MAX_ROWS_PER_COMBINATION = 20
_MIN_ROWS_PER_LEVEL = 4  # Fewer, among all rows, cannot tell a vector from an effect.
_CONCLUSIVE_ROWS_PER_LEVEL = 20  # With this many, the sample shows what all rows would.
# If one axis of a pair has this many sampled rows per level, its vectors show in the sample however
# few rows per level the other axis has.
_AMPLE_ROWS_PER_LEVEL = 500
MIN_IDENTIFIERS = 200  # Whole numbers with fewer values are seldom identifiers.
# A pair is *tested* for an interaction by a quick fit on the sample.
_MAX_TESTED_PAIRS = 6
_MAX_TESTED_SCORES = 2_000_000  # A test's time goes by the rows times the outputs.


@dataclass(frozen=True, eq=False)
class CandidateAxis:
    """An axis that may get vectors, with what the sample shows of its levels.

    Attributes
    ----------
    axis
        One of `StageData.axes`, or a coarser one if the column holds times or fractions.
    is_discrete
        Whether it codes a category or whole numbers.
    n_levels
        The `_effective_n_levels` in the sample.
    rows_per_level
        The number of sampled rows, divided by ``n_levels``.
    """

    axis: Axis
    is_discrete: bool
    n_levels: float
    rows_per_level: float

    @classmethod
    def of(cls, axis: Axis, codes: Ints, has_integers: bool) -> "CandidateAxis":
        """Describe an axis by the sample's ``codes`` on it."""
        if axis.edges is None:
            codes = codes[codes > 0]  # The code that rare and unknown levels share is no level.
        elif not has_integers and axis.n_codes > _MAX_BINS:
            step = ceil(axis.n_codes / _MAX_BINS)
            edges = np.ascontiguousarray(axis.edges[step - 1 :: step])
            axis = Axis(axis.column, axis.part, len(edges) + 1, axis.missing_code // step, edges)
            codes = codes // step
        n_levels = _effective_n_levels(np.bincount(codes))
        is_discrete = has_integers or axis.edges is None
        return cls(axis, is_discrete, n_levels, rows_per_level=len(codes) / n_levels)

    @property
    def is_large(self) -> bool:
        """Whether it has more levels than tiles can tell apart."""
        return self.axis.edges is None and self.axis.n_codes > MAX_TILE_CODES

    @property
    def is_nominal(self) -> bool:
        """Whether its levels are probably names of things, without an order."""
        return self.axis.edges is None or self.n_levels > MIN_IDENTIFIERS


Pair = tuple[CandidateAxis, CandidateAxis]


def candidate_axes(data: StageData) -> Iterator[CandidateAxis]:
    """Yield the axes that may get vectors: one for a column's values, and a time's parts."""
    level_columns = {axis.column for axis in data.axes if axis.edges is None}
    for axis in data.axes:
        has_better_axis = axis.edges is not None and axis.column in level_columns
        # A ``direction`` is a monotone constraint, to which vectors cannot be held.
        if not (has_better_axis or axis.direction):
            (codes,) = encode([axis.limited_to(MAX_TILE_CODES)], data.sample_X)
            has_integers = is_whole(axis.column, data.table.columns, data.validation)
            yield CandidateAxis.of(axis, codes, has_integers)


def candidate_pairs(candidates: list[CandidateAxis], data: StageData) -> list[Pair]:
    """Return the pairs of axes that are worth a test, the most promising first."""
    n_sampled = data.sample_X.shape[0]
    min_rows = _MIN_ROWS_PER_LEVEL * data.training.sample_share
    axes = [axis for axis in candidates if axis.rows_per_level >= min_rows]
    pairs = [
        (a, b)
        for a, b in combinations(axes, 2)
        if a.axis.column != b.axis.column
        and (a.is_discrete or b.is_discrete)
        and _is_beyond_tiles(a.n_levels, b.n_levels, n_sampled)
    ]

    def promise(pair: Pair) -> tuple[int, float]:
        a, b = pair
        signs_of_identifiers = [a.is_nominal, a.is_discrete, b.is_nominal, b.is_discrete]
        return signs_of_identifiers.count(True), a.n_levels * b.n_levels

    n_affordable = _MAX_TESTED_SCORES // (n_sampled * data.table.n_outputs)
    return sorted(pairs, key=promise, reverse=True)[: np.clip(n_affordable, 1, _MAX_TESTED_PAIRS)]


def _effective_n_levels(counts: Ints) -> float:
    """Return the number of equally common levels that has the same entropy as these counts."""
    return float(np.exp(entr(counts / counts.sum()).sum())) if counts.any() else 1.0


def _is_beyond_tiles(n_first: float, n_second: float, n_sampled: float) -> bool:
    """Return whether two axes with so many levels have more combinations than tiles can learn."""
    has_few_rows = n_sampled < _MAX_ROWS_PER_COMBINATION * n_first * n_second
    return min(n_first, n_second) >= MIN_LEVELS and has_few_rows


def needs_more_rows(pair: Pair) -> bool:
    """Return whether the sample has too few rows per level to rule out that a pair interacts."""
    a, b = pair
    fewer, more = sorted([a.rows_per_level, b.rows_per_level])
    is_thin = fewer < _CONCLUSIVE_ROWS_PER_LEVEL and more < _AMPLE_ROWS_PER_LEVEL
    return a.is_nominal and b.is_nominal and is_thin


def likeliest_pair(table: TableFacts, examples: Block) -> dict[int, int]:
    """Return the two columns of most levels, each with its estimated number of levels.

    The result is empty unless there are two such columns and they may get vectors.
    """
    columns, rows = table.columns, examples[:VALIDATION_ROWS]
    counts = {}
    for column in {*columns.categories, *range(min(columns.count, MAX_CODED_COLUMNS))}:
        if is_whole(column, columns, rows):
            _, level_counts = np.unique(column_of(rows.X, column), return_counts=True)
            if level_counts.max() > 1:
                counts[column] = level_counts
    n_levels = {column: _effective_n_levels(counts[column]) for column in counts}
    pair = sorted(counts, key=n_levels.__getitem__)[-2:]
    n_sampled = table.shares.training * table.n_rows
    if len(pair) < 2 or not _is_beyond_tiles(n_levels[pair[0]], n_levels[pair[1]], n_sampled):
        return {}
    return {column: _estimated_n_levels(counts[column]) for column in pair}


def _estimated_n_levels(counts: np.ndarray) -> int:
    """Return Chao's estimate of the distinct values in all rows, from their counts in a sample."""
    once, twice = np.sum(counts == 1), np.sum(counts == 2)
    return int(len(counts) + once * (once - 1) / (2 * twice + 2))
