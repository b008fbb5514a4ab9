"""Shapley values of a function of a few columns, against one reference row."""

from collections.abc import Callable
from functools import cache
from math import comb

import numpy as np

from daskelm._math.arrays import Bools, Floats

MOST_EXACT = 8  # columns, which take 256 evaluations a row


def shapley(score: Callable[[Bools], Floats], n_columns: int) -> Floats:
    """Each column's mean gain over the orders in which the columns can leave the reference.

    ``score`` is told, for each of several blends, which columns are a row's own. Its result has the
    blends on its first axis, where this one has the columns. Of more than `MOST_EXACT` columns only
    two opposite orders are taken, which is still exact for a sum of functions of pairs.
    """
    blends, factors = _blends(n_columns)
    scores = score(blends)
    # A column that changes no score gets exactly zero, since equal scores cancel first.
    return np.array([weights @ (scores[a] - scores[b]).swapaxes(0, 1) for a, b, weights in factors])


@cache
def _blends(count: int) -> tuple[Bools, list[tuple[np.ndarray, np.ndarray, Floats]]]:
    """The blends; and per column those with it, the same ones without it, and their weights."""
    if count > MOST_EXACT:
        first = np.tri(count + 1, count, -1, dtype=bool)
        steps = (np.array([[i + 1, count + 1 + i], [i, count + 2 + i]]) for i in range(count))
        return np.vstack([first, ~first]), [(a, b, np.full(2, 0.5)) for a, b in steps]
    blends = (np.arange(2**count)[:, None] >> np.arange(count)) % 2 == 1
    chances = np.array([1 / (count * comb(count - 1, size)) for size in range(count)])
    without = (np.flatnonzero(~own) for own in blends.T)
    return blends, [(b + 2**i, b, chances[blends[b].sum(axis=1)]) for i, b in enumerate(without)]
