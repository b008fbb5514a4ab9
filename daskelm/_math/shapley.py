"""Shapley values, which share out among the columns how a row's score differs from a reference's.

A *coalition* is a set of columns that keep the row's values, while all other columns take those of
the reference row. Let the columns join the coalition one at a time. A column's Shapley value is the
change of the score when it joins, averaged over all orders of joining.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import comb

from daskelm._math.arrays import Bools, Floats

MAX_EXACT_COLUMNS = 8  # This many columns have 256 coalitions, and each is scored for every row.


def shapley(score: Callable[[Bools], Floats], n_columns: int) -> Floats:
    """Return Shapley values of shape (n_columns, n_rows, n_outputs).

    ``score`` takes coalitions as masks of shape (n_coalitions, n_columns), and returns scores of
    shape (n_coalitions, n_rows, n_outputs). With more than `MAX_EXACT_COLUMNS` columns, only one
    order and its reverse are used. That is still exact for a sum of functions of two columns each.
    """
    if n_columns > MAX_EXACT_COLUMNS:
        prefixes = np.tri(n_columns + 1, n_columns, -1, dtype=bool)  # Row k has k columns.
        as_they_join, as_they_leave = np.split(score(np.vstack([prefixes, ~prefixes])), 2)
        return (np.diff(as_they_join, axis=0) - np.diff(as_they_leave, axis=0)) / 2

    # The bits of a coalition's index say which columns it holds.
    coalitions = (np.arange(2**n_columns)[:, None] >> np.arange(n_columns)) % 2 == 1
    scores = score(coalitions)
    # In a random order, a column joins exactly this coalition with the probability 1 / rarity.
    rarities = n_columns * comb(n_columns - 1, coalitions.sum(axis=1))
    values = []
    for has_column in coalitions.T:
        # Subtracting before weighting gives exactly zero to a column that changes no score.
        changes = scores[has_column] - scores[~has_column]
        values.append(np.tensordot(1 / rarities[~has_column], changes, axes=1))
    return np.array(values)
