"""Sums by group."""

import numpy as np

from daskelm._math.arrays import Floats, Ints


def sums_by_group(groups: Ints, min_groups: int, values: Floats) -> Floats:
    """Return the sum of each group's rows of ``values``, of shape (n_groups, n_columns).

    ``groups`` has each row's group number. The result has at least ``min_groups`` rows.
    """
    return np.column_stack([np.bincount(groups, column, min_groups) for column in values.T])
