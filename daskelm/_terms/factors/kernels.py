"""The compiled loops of factors: a small ridge regression for each level and output.

Its inputs are a one and then a vector. Its sums are the right side, the lower triangle of the Gram
matrix row by row, and the inputs' variances.
"""

import numpy as np
from numba import types

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import inlined, on_demand, readonly

_D = types.float64


def n_sums(width: int) -> int:
    return width * (width + 5) // 2


@on_demand((readonly(types.uint32), *[readonly(_D, 3)] * 2, *[readonly(_D, 2)] * 2, _D[:, :, ::1]))
def accumulate(
    codes: Ints, inputs: Floats, doubts: Floats, pulls: Floats, weights: Floats, sums: Floats
) -> None:
    """Add rows to their levels. ``pulls`` are weighted targets, and ``doubts`` variances."""
    width = inputs.shape[2]
    for i in range(len(codes)):
        for k in range(inputs.shape[1]):
            own, x, at = sums[codes[i], k], inputs[i, k], width
            for a in range(width):
                own[a] += pulls[i, k] * x[a]
                weighted, row = weights[i, k] * x[a], own[at:]
                for b in range(a + 1):
                    row[b] += weighted * x[b]
                own[len(own) - width + a] += weights[i, k] * doubts[i, k, a]
                at += a + 1


@inlined
def _invert(own: Floats, ridge: Floats, lower: Floats, out: Floats) -> None:
    """The inverse of Cholesky's factor of a level's Gram matrix plus ``ridge``, a row at a time."""
    at = len(ridge)
    for a in range(len(ridge)):
        for b in range(a + 1):
            rest = own[at + b]
            for c in range(b):
                rest -= lower[a, c] * lower[b, c]
            if b < a:
                lower[a, b] = rest * out[b, b]
            else:
                out[a, a] = 1 / np.sqrt(max(rest, 0.0) + ridge[a])
        at += a + 1
        for b in range(a):
            rest = 0.0
            for c in range(b, a):
                rest -= lower[a, c] * out[c, b]
            out[a, b] = rest * out[a, a]


@on_demand((*[readonly(_D, 3)] * 3, readonly(_D), _D, _D[:, :, ::1], _D[:, :, ::1]))
def solve(
    sums: Floats,
    ridges: Floats,
    means: Floats,
    longest: Floats,
    rate: float,
    table: Floats,
    doubts: Floats,
) -> None:
    """Move ``table`` towards the solutions, for which the inputs' variances add to the penalty.

    ``ridges`` and ``means`` are the precision and the mean of the prior, for each level or for all.

    A step is ``rate`` of the way, and changes its rows' scores by ``longest`` at most, as an RMS.
    ``doubts`` get the diagonal of the inverse without those variances, which are no evidence.
    """
    width = table.shape[2]
    lower, inverse = np.zeros((width, width)), np.zeros((width, width))
    step, penalties = np.empty(width), np.empty(width)
    for level in range(len(sums)):
        for k in range(sums.shape[1]):
            own, now = sums[level, k], table[level, k]
            ridge, mean = ridges[level % len(ridges), k], means[level % len(means), k]
            _invert(own, ridge, lower, inverse)
            for a in range(width):
                step[a], penalties[a] = -now[a], ridge[a] + own[len(own) - width + a]
                doubts[level, k, a] = 0.0
                for b in range(a + 1):
                    doubts[level, k, b] += inverse[a, b] ** 2
            _invert(own, penalties, lower, inverse)
            for a in range(width):
                half = 0.0
                for b in range(a + 1):
                    half += inverse[a, b] * (own[b] + ridge[b] * mean[b])
                for b in range(a + 1):
                    step[b] += inverse[a, b] * half
            squares, at = 0.0, width
            for a in range(width):
                for b in range(a + 1):
                    squares += (2 - (a == b)) * own[at + b] * step[a] * step[b]
                at += a + 1
            too_far = rate**2 * squares > longest[k] ** 2 * own[width]
            share = longest[k] * np.sqrt(own[width] / squares) if too_far else rate
            for a in range(width):
                now[a] += share * step[a]
