"""Which pairs of axes are worth a trial, by how thinly the rows cover their combinations."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import entr

from daskelm._data.codes.axes import Axis
from daskelm._math.arrays import Bools, Ints
from daskelm._terms.tiles.budget import MOST_CODES

_BINS = 64  # of a number or a time; a vector each follows any smooth curve
_FEWEST_LEVELS = 10  # with fewer, a tile for each is as cheap as a vector
_ROWS_PER_PAIR = 20  # in the sample; with more, tiles learn each pair by itself
_FEWEST_ROWS = 4  # per level, among all rows; fewer cannot tell a vector from an effect
_TELLING_ROWS = 20  # per level, from which a sample shows what all rows would
_MANY_LEVELS = 200  # whole numbers with fewer are seldom identifiers
_MOST_TRIED = 6  # pairs, each of which costs under 1% of the tiles' time


@dataclass(frozen=True)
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

    def commonest(self, codes: Ints, share: float) -> Bools:
        """For each code, whether it is among the commonest that make up a share of the rows.

        All rows of few levels show a pattern far sooner than as many rows from all levels.
        """
        counts = np.bincount(codes[self.index], minlength=MOST_CODES + 1)
        if self.axis.edges is None:
            counts[0] = 0  # the rare levels' shared code
        order, chosen = np.argsort(-counts, kind="stable"), np.zeros(len(counts), bool)
        chosen[order] = np.cumsum(counts[order]) - counts[order] < share * codes.shape[1]
        return chosen & (counts > 0)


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


def growth_to_tell(pair: tuple[Side, Side]) -> float:
    """How many times the sample's rows it takes to be sure that a pair shows nothing."""
    if not all(own.names_things for own in pair):
        return 1.0
    return _TELLING_ROWS / thinner(pair).rows


def thinner(pair: tuple[Side, Side]) -> Side:
    return min(pair, key=lambda side: side.rows)
