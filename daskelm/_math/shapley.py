"""Shapley values, which share out among the columns how a row's score differs from a reference's.

A *coalition* is a set of columns that keep the row's values, while all other columns take those of
the reference row. Let the columns join the coalition one at a time. A column's Shapley value is the
change of the score when it joins, averaged over all orders of joining.
"""

from collections.abc import Callable
from functools import cache
from math import comb

import numpy as np

from daskelm._math.arrays import Bools, Floats, Ints

MAX_EXACT_COLUMNS = 8  # So many columns have 256 coalitions, each of which is scored for every row.


def shapley(score: Callable[[Bools], Floats], n_columns: int) -> Floats:
    """Return Shapley values of shape (n_columns, n_rows, n_outputs).

    ``score`` takes coalitions as masks of shape (n_coalitions, n_columns), and returns scores of
    shape (n_coalitions, n_rows, n_outputs). With more than `MAX_EXACT_COLUMNS` columns, only one
    order and its reverse are used. That is still exact for a sum of functions of two columns each.
    """
    coalitions, differences = _coalitions(n_columns)
    scores = score(coalitions)
    # Subtracting before weighting gives exactly zero to a column that changes no score.
    return np.array(
        [
            weights @ (scores[with_column] - scores[without_column]).swapaxes(0, 1)
            for with_column, without_column, weights in differences
        ]
    )


@cache
def _coalitions(n_columns: int) -> tuple[Bools, list[tuple[Ints, Ints, Floats]]]:
    """Return the coalitions to score, and for each column the differences to average.

    Those are given as the indices of coalitions with the column, the indices of the same coalitions
    without it, and the weight of each such pair.
    """
    differences = []
    if n_columns > MAX_EXACT_COLUMNS:
        # Row k holds the first k columns. Its complement follows ``n_columns + 1`` rows later.
        prefixes = np.tri(n_columns + 1, n_columns, -1, dtype=bool)
        for column in range(n_columns):
            with_column = np.array([column + 1, n_columns + 1 + column])
            without_column = np.array([column, n_columns + 2 + column])
            differences.append((with_column, without_column, np.full(2, 0.5)))
        return np.vstack([prefixes, ~prefixes]), differences

    # The bits of a coalition's index say which columns it holds.
    coalitions = (np.arange(2**n_columns)[:, None] >> np.arange(n_columns)) % 2 == 1
    by_size = np.array([1 / (n_columns * comb(n_columns - 1, size)) for size in range(n_columns)])
    for column in range(n_columns):
        without_column = np.flatnonzero(~coalitions[:, column])
        weights = by_size[coalitions[without_column].sum(axis=1)]
        differences.append((without_column + 2**column, without_column, weights))
    return coalitions, differences
