"""Summing leave-one-out errors."""

import numpy as np
from numba import types

from daskelm._math.arrays import Floats
from daskelm._math.kernels.compiling import REALS, given, kernel

_D = types.float64


@kernel(
    *((given(T, 3), given(S, 2), given(_D), given(_D), _D) for T in REALS for S in REALS),
    reorder=True,
)
def left_out_squares(
    residuals: Floats, distances: Floats, shares: Floats, weights: Floats, least: float
) -> Floats:
    """Each candidate's weighted sum of ``(residual / (1 - share * (1 + distance))) ** 2``.

    The arrays have axes of candidates, outputs and rows. A divisor below ``least`` gives infinity.
    """
    sums = np.zeros(len(residuals))
    for c in range(len(residuals)):
        distance = distances[c]
        for own in residuals[c]:
            total, n_interpolated = 0.0, 0
            for i in range(len(own)):
                slack = 1 - shares[i] * (1 + distance[i])
                total += weights[i] * (own[i] / max(slack, least)) ** 2
                n_interpolated += slack < least
            sums[c] += np.inf if n_interpolated else total
    return sums
