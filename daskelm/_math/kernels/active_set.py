"""An elastic net with a quadratic loss, by an active set whose Cholesky factor is kept up to date.

The factor ``R`` is upper triangular, and belongs to the first ``size`` entries of ``active``. A
coefficient enters or leaves at the cost of ``size**2``, where factoring anew takes ``size**3``.
"""

from functools import partial

import numpy as np
from numba import types

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import given, inlined, on_demand

_FEWEST_ENTRANTS, _ENTRANTS_PER_ACTIVE = 8, 0.15  # per round; most of a larger crowd leaves again
_D, _N = types.float64, types.int64
_part = partial(inlined, reorder=True)


@_part
def _forward(R: Floats, x: Floats) -> None:
    for i in range(len(x)):
        x[i] = factor = x[i] / R[i, i]
        row, rest = R[i, i + 1 :], x[i + 1 :]
        for j in range(len(rest)):
            rest[j] -= factor * row[j]


@_part
def _backward(R: Floats, x: Floats) -> None:
    for i in range(len(x) - 1, -1, -1):
        row, rest, total = R[i, i + 1 :], x[i + 1 :], 0.0
        for j in range(len(rest)):
            total += row[j] * rest[j]
        x[i] = (x[i] - total) / R[i, i]


@_part
def _enter(R: Floats, column: Floats, diagonal: float, damping: float) -> None:
    _forward(R, column)
    for i in range(len(column)):
        R[i, len(column)] = column[i]
        diagonal -= column[i] ** 2
    R[len(column), len(column)] = np.sqrt(max(diagonal, 0.0) + damping)


@_part
def _leave(R: Floats, size: int, place: int) -> None:
    """Close the gap, and rotate away what that puts below the diagonal."""
    for i in range(size):
        row = R[i, max(place, i - 1) : size]
        for j in range(len(row) - 1):
            row[j] = row[j + 1]
    for i in range(place, size - 1):
        upper, lower = R[i, i : size - 1], R[i + 1, i : size - 1]
        length = np.sqrt(upper[0] ** 2 + lower[0] ** 2)
        cos, sin = upper[0] / length, lower[0] / length
        for j in range(len(upper)):
            upper[j], lower[j] = cos * upper[j] + sin * lower[j], cos * lower[j] - sin * upper[j]


@_part
def _settle(R: Floats, active: Ints, size: int, signs: Floats, slope: Floats, coef: Floats) -> int:
    """Descend to the minimum for these signs, stopping at each zero to let its coefficient go."""
    while size:
        step, reach = np.empty(size), np.full(size, np.inf)
        for i in range(size):
            step[i] = -slope[active[i]]
        _forward(R, step)
        _backward(R, step)
        length = 1.0
        for i in range(size):
            if signs[active[i]] * (coef[active[i]] + step[i]) < 0:
                reach[i] = abs(coef[active[i]] / step[i])
                length = min(length, reach[i])
        for i in range(size):
            coef[active[i]] += length * step[i]
            slope[active[i]] *= 1 - length
        if length == 1:
            break
        for i in range(size - 1, -1, -1):
            if reach[i] <= length:
                coef[active[i]] = 0
                _leave(R, size, i)
                size -= 1
                for j in range(i, size):
                    active[j] = active[j + 1]
    return size


@on_demand(
    (given(_D, 2), *[given(_D)] * 3, _D[::1], _D[:, ::1], _N[::1], _N, _D, _D, _N), reorder=True
)
def descend(
    curvature: Floats,
    linear: Floats,
    l1: Floats,
    l2: Floats,
    coef: Floats,
    R: Floats,
    active: Ints,
    size: int,
    damping: float,
    tolerance: float,
    max_iter: int,
) -> tuple[int, float]:
    """Improve ``coef``. Returns the number of rounds, and the optimality violation that is left."""
    width = len(coef)
    slope, signs, waiting = np.empty(width), np.empty(width), np.empty(width)
    for n_rounds in range(max_iter + 1):
        for j in range(width):
            slope[j], waiting[j] = l2[j] * coef[j] - linear[j], 1
        for i in active[:size]:
            row, factor, waiting[i] = curvature[i], coef[i], 0
            for j in range(width):
                slope[j] += factor * row[j]
        inside = outside = 0.0
        for j in range(width):
            signs[j] = np.sign(coef[j] if coef[j] else -slope[j]) * (l1[j] > 0)
            excess = max(abs(slope[j]) - l1[j], 0.0)
            slope[j] += l1[j] * signs[j]
            if waiting[j]:
                waiting[j], outside = excess, max(outside, excess)
            else:
                inside = max(inside, abs(slope[j]) if coef[j] else excess)
        if max(inside, outside) <= tolerance or n_rounds == max_iter:
            break
        # From a minimum over the active ones, at least one entrant is sure to stay.
        if n_rounds or inside <= tolerance:
            for _ in range(max(int(_ENTRANTS_PER_ACTIVE * size), _FEWEST_ENTRANTS)):
                j = int(np.argmax(waiting))
                if waiting[j] <= tolerance:
                    break
                column = np.empty(size)
                for i in range(size):
                    column[i] = curvature[j, active[i]]
                _enter(R, column, curvature[j, j] + l2[j], damping)
                active[size], waiting[j] = j, 0
                size += 1
        size = _settle(R, active, size, signs, slope, coef)
    return n_rounds, max(inside, outside)
