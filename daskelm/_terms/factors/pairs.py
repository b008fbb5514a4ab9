"""Which pairs of axes are worth a trial, by how thinly the rows cover their combinations."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import entr

from daskelm._data.codes.axes import Axis
from daskelm._math.arrays import Ints

_BINS = 64  # of a number or a time; a vector each follows any smooth curve
_FEWEST_LEVELS = 10  # with fewer, a tile for each is as cheap as a vector
_ROWS_PER_PAIR = 20  # in the sample; with more, tiles learn each pair by itself
_FEWEST_ROWS = 4  # per level, among all rows; fewer cannot tell a vector from an effect
_TELLING_ROWS = 20  # per level, from which a sample shows what all rows would
_MANY_LEVELS = 200  # whole numbers with fewer are seldom identifiers
_MOST_TRIED = 6  # pairs, each of which costs under 1% of the tiles' time


@dataclass(frozen=True, eq=False)
class Side:
    """The axis at ``index`` among the tiles', with ``step`` of its codes in each bin.

    ``levels`` is the number of equally common ones that would spread the sampled rows as thinly.
    """

    index: int
    axis: Axis
    step: int
    discrete: bool
    levels: float
    rows: float  # per level, in the sample

    @classmethod
    def of(cls, index: int, axis: Axis, codes: Ints, whole: bool) -> "Side":
        if axis.edges is None:
            step, codes = 1, codes[codes > 0]  # the rare levels' shared code is no level
        elif (step := 1 if whole else -(-axis.n_codes // _BINS)) > 1:
            edges = np.ascontiguousarray(axis.edges[step - 1 :: step])
            axis = Axis(axis.column, axis.part, len(edges) + 1, axis.gap // step, edges)
        levels = spread(np.bincount(codes // step))
        return cls(index, axis, step, whole or axis.edges is None, levels, len(codes) / levels)

    @property
    def names_things(self) -> bool:
        return self.axis.edges is None or self.levels > _MANY_LEVELS


def spread(counts: Ints) -> float:
    return float(np.exp(entr(counts / counts.sum()).sum())) if counts.any() else 1.0


def is_sparse(first: float, second: float, n_sampled: float) -> bool:
    """Whether so many levels make more pairs than tiles can learn."""
    return min(first, second) >= _FEWEST_LEVELS and n_sampled < _ROWS_PER_PAIR * first * second


def candidates(sides: Sequence[Side], n_sampled: int, share: float) -> list[tuple[Side, Side]]:
    """The likeliest first. The sample is a ``share`` of the rows."""
    pairs = [
        (a, b)
        for a, b in combinations([own for own in sides if own.rows >= _FEWEST_ROWS * share], 2)
        if a.axis.column != b.axis.column
        and (a.discrete or b.discrete)
        and is_sparse(a.levels, b.levels, n_sampled)
    ]

    def promise(pair: tuple[Side, Side]) -> tuple[int, float]:
        return sum(own.names_things + own.discrete for own in pair), pair[0].levels * pair[1].levels

    return sorted(pairs, key=promise, reverse=True)[:_MOST_TRIED]


def needs_more_rows(pair: tuple[Side, Side]) -> bool:
    """Return whether the sample has too few rows per level to be sure that a pair shows nothing."""
    are_identifiers = all(side.names_things for side in pair)
    return are_identifiers and min(side.rows for side in pair) < _TELLING_ROWS
