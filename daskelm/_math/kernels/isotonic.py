"""Putting lines of a flat array in order.

A row of ``lines`` has (start, stop, stride, period, count, direction). It stands for an array of
shape (-1, period, stride) between start and stop, whose lines are the first ``count`` entries
along its middle axis.
"""

import numpy as np
from numba import types

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import given, on_demand


@on_demand((types.float64[::1], given(types.float64), given(types.int64, 2)))
def pool(values: Floats, weights: Floats, lines: Ints) -> None:
    """Replace each line by its weighted isotonic regression, by pooling adjacent violators."""
    for start, stop, stride, period, count, direction in lines:
        means, masses, ends = np.empty(count), np.empty(count), np.empty(count, np.int64)
        for slab in range(start, stop, stride * period):
            for first in range(slab, slab + stride):
                n_pools = 0
                for k in range(count):
                    mean, mass = direction * values[first + k * stride], weights[first + k * stride]
                    while n_pools and means[n_pools - 1] > mean:
                        n_pools -= 1
                        mass += masses[n_pools]
                        mean += (means[n_pools] - mean) * masses[n_pools] / mass
                    means[n_pools], masses[n_pools], ends[n_pools] = mean, mass, k
                    n_pools += 1
                own = 0
                for k in range(count):
                    own += k > ends[own]
                    values[first + k * stride] = direction * means[own]
