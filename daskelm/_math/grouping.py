"""Sums by group."""

import numpy as np

from daskelm._math.arrays import Floats, Ints


def sums_by_group(index: Ints, count: int, values: Floats) -> Floats:
    """The sum of the rows of ``values`` for each index."""
    return np.column_stack([np.bincount(index, own, count) for own in values.T])
