"""Two compiled active-set methods: for the elastic net, and for isotonic regression.

Both minimise a quadratic by finding out which of its coefficients are free to move, and solving
exactly for those.

For the elastic net, the active coefficients are the ones that may be non-zero. They are listed in
``active[:size]``, and ``R[:size, :size]`` is the upper triangular Cholesky factor of their Hessian.
When a coefficient enters or leaves the set, R is updated in ``size**2`` operations, where factoring
anew would take ``size**3``. A *round* admits some coefficients, and then minimises over the active
ones.
"""

from functools import partial

import numpy as np
from numba import float64, int64

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import inlined, kernel, readonly

# A round admits this share of the active set's size, or this number if that is more. If more
# coefficients enter at once, most of them leave again.
_ENTERING_SHARE = 0.15
MIN_ENTERING = 8

_inlined_reordering = partial(inlined, reorder=True)


@_inlined_reordering
def _forward_substitute(R: Floats, vector: Floats) -> None:
    """Replace the vector by the solution x of ``R.T @ x = vector``, within R's leading corner."""
    for i in range(len(vector)):
        solved = vector[i] = vector[i] / R[i, i]
        row, later = R[i, i + 1 :], vector[i + 1 :]
        for j in range(len(later)):
            later[j] -= solved * row[j]


@_inlined_reordering
def _back_substitute(R: Floats, vector: Floats) -> None:
    """Replace the vector by the solution x of ``R @ x = vector``, within R's leading corner."""
    for i in range(len(vector) - 1, -1, -1):
        row, later = R[i, i + 1 :], vector[i + 1 :]
        total = 0.0
        for j in range(len(later)):
            total += row[j] * later[j]
        vector[i] = (vector[i] - total) / R[i, i]


@_inlined_reordering
def _append_to_factor(R: Floats, column: Floats, diagonal: float, damping: float) -> None:
    """Extend R by one coefficient, given its Hessian entries with the active ones and itself."""
    size = len(column)
    _forward_substitute(R, column)
    for i in range(size):
        R[i, size] = column[i]
        diagonal -= column[i] ** 2
    R[size, size] = np.sqrt(max(diagonal, 0.0) + damping)


@_inlined_reordering
def _remove_from_factor(R: Floats, size: int, position: int) -> None:
    """Delete one column of R, and make it triangular again by Givens rotations."""
    for i in range(size):
        row = R[i, max(position, i - 1) : size]
        for j in range(len(row) - 1):
            row[j] = row[j + 1]
    for i in range(position, size - 1):
        upper, lower = R[i, i : size - 1], R[i + 1, i : size - 1]
        length = np.sqrt(upper[0] ** 2 + lower[0] ** 2)
        cos, sin = upper[0] / length, lower[0] / length
        for j in range(len(upper)):
            upper[j], lower[j] = cos * upper[j] + sin * lower[j], cos * lower[j] - sin * upper[j]


@_inlined_reordering
def _minimise_over_active(
    R: Floats, active: Ints, size: int, signs: Floats, gradient: Floats, coef: Floats
) -> int:
    """Move ``coef`` to the minimum that keeps the given signs, and return the set's new size.

    With fixed signs the objective is quadratic, so one Newton step reaches its minimum. If a
    coefficient would cross zero on the way, the step stops there, that coefficient leaves the
    active set, and another step follows. A sign of zero lets a coefficient cross.

    ``signs``, ``gradient`` and ``coef`` have an entry for every coefficient, active or not. The
    gradient is that of the objective with those signs, and is overwritten.
    """
    while size:
        step = -gradient[active[:size]]
        _forward_substitute(R, step)
        _back_substitute(R, step)

        length_to_zero = np.full(size, np.inf)  # Lengths are shares of the whole step.
        length = 1.0
        for i, j in enumerate(active[:size]):
            if signs[j] * (coef[j] + step[i]) < 0:
                length_to_zero[i] = abs(coef[j] / step[i])
                length = min(length, length_to_zero[i])
        for i, j in enumerate(active[:size]):
            coef[j] += length * step[i]
            gradient[j] *= 1 - length
        if length == 1:
            break

        for i in range(size - 1, -1, -1):
            if length_to_zero[i] <= length:
                coef[active[i]] = 0
                _remove_from_factor(R, size, i)
                size -= 1
                for j in range(i, size):
                    active[j] = active[j + 1]
    return size


_VECTOR = readonly(float64)
_PROBLEM = readonly(float64, 2), _VECTOR, _VECTOR, _VECTOR  # hessian, linear, l1 and l2
_STATE = float64[::1], float64[:, ::1], int64[::1], int64  # coef, R, active and size


@kernel((*_PROBLEM, *_STATE, float64, float64, int64), reorder=True)
def solve_elastic_net(
    hessian: Floats,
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
    """Minimise ``b @ hessian @ b / 2 - linear @ b + l1 @ abs(b) + l2 @ b**2 / 2`` over b.

    ``coef`` is the start, and is improved in place. ``active`` and ``R`` have room for all
    coefficients, and must begin with the ``size`` coefficients that are non-zero or have no L1
    penalty. R includes ``l2`` and ``damping`` on the Hessian's diagonal; the damping keeps it
    invertible.

    Return the number of rounds, and the violation that remains: the largest entry of the smallest
    subgradient. That is zero at the optimum, and the search stops once it is within ``tolerance``.
    """
    for n_rounds in range(max_iter + 1):
        gradient = l2 * coef - linear
        for i in active[:size]:
            row, value = hessian[i], coef[i]
            for j in range(len(row)):
                gradient[j] += value * row[j]
        # A coefficient at zero gets the sign with which it would go downhill.
        signs = np.sign(np.where(coef, coef, -gradient)) * np.sign(l1)
        violations = np.where(coef, np.abs(gradient + l1 * signs), np.abs(gradient) - l1)
        gradient += l1 * signs
        violation = max(violations.max(), 0)
        if violation <= tolerance or n_rounds == max_iter:
            break

        # Coefficients enter only at a minimum over the active ones, which every round ends at.
        # From there, at least one of them is sure to stay.
        if n_rounds > 0 or (violations[active[:size]] <= tolerance).all():
            violations[active[:size]] = 0
            for _ in range(max(int(_ENTERING_SHARE * size), MIN_ENTERING)):
                entering = np.argmax(violations)
                if violations[entering] <= tolerance:
                    break
                violations[entering] = 0
                column = hessian[entering][active[:size]]
                _append_to_factor(R, column, hessian[entering, entering] + l2[entering], damping)
                active[size] = entering
                size += 1
        size = _minimise_over_active(R, active, size, signs, gradient, coef)
    return n_rounds, violation


@kernel((float64[::1], _VECTOR, readonly(int64, 2)))
def pool_adjacent_violators(values: Floats, weights: Floats, layouts: Ints) -> None:
    """Replace many sequences within a flat array by their weighted isotonic regressions.

    Each row of ``layouts`` is (start, stop, stride, period, count, direction). With
    ``grid = values[start:stop].reshape(-1, period, stride)``, its sequences are all the
    ``grid[i, :count, j]``. They are made to rise if the direction is 1, and to fall if it is -1.
    ``weights`` has an entry for each of the values.

    Neighbours that are out of order are joined in a pool, in which they all take their weighted
    mean. SciPy's version would need a call from Python for each of the many short sequences.
    """
    for start, stop, stride, period, count, direction in layouts:
        pool_means, pool_weights = np.empty((2, count))
        pool_ends = np.empty(count, np.int64)  # the last position in each pool
        for slab_start in range(start, stop, stride * period):
            for first in range(slab_start, slab_start + stride):
                n_pools = 0
                for k in range(count):
                    mean = direction * values[first + k * stride]
                    weight = weights[first + k * stride]
                    while n_pools and pool_means[n_pools - 1] > mean:
                        n_pools -= 1
                        weight += pool_weights[n_pools]
                        mean += (pool_means[n_pools] - mean) * pool_weights[n_pools] / weight
                    pool_means[n_pools] = mean
                    pool_weights[n_pools] = weight
                    pool_ends[n_pools] = k
                    n_pools += 1
                pool = 0
                for k in range(count):
                    if k > pool_ends[pool]:
                        pool += 1
                    values[first + k * stride] = direction * pool_means[pool]
