"""One sweep over a matrix of any layout: its moments, its rows' hashes, or its standard form."""

import math

import numpy as np
from numba import types

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import REALS, given, kernel, on_demand

_RUN = 128  # rows, whose cache lines serve the next columns too
_D = types.float64


def as_reals(X: np.ndarray) -> Floats:
    return X if X.dtype in (np.float64, np.float32) else X.astype(float)


@kernel(*((given(T, 2, "A"), given(_D)) for T in REALS), reorder=True)
def moments(X: Floats, weights: Floats) -> Floats:
    """Rows of each column's weight, weight of gaps, mean, centred squares, least and greatest."""
    result, values, counted = np.zeros((6, X.shape[1])), np.empty(_RUN), np.empty(_RUN)
    result[4:] = np.nan
    for first in range(0, len(X), _RUN):
        own = weights[first : first + _RUN]
        for j in range(X.shape[1]):
            column, low, high = X[first:, j], result[4, j], result[5, j]
            for i in range(len(own)):
                value = values[i] = column[i]
                if not low <= value <= high:  # seldom
                    low, high = np.fmin(low, value), np.fmax(high, value)
            count = gaps = total = squares = 0.0
            for i in range(len(own)):
                present = values[i] == values[i]
                counted[i] = weight = own[i] * present
                values[i] = value = values[i] if present else 0.0
                count, gaps, total = (
                    count + weight,
                    gaps + own[i] * (not present),
                    total + weight * value,
                )
            result[1, j] += gaps
            result[4, j], result[5, j] = low, high
            if count > 0:
                mean = min(max(total / count, low), high)
                for i in range(len(own)):
                    squares += counted[i] * (values[i] - mean) ** 2
                step, share = mean - result[2, j], count / (result[0, j] + count)
                result[3, j] += squares + result[0, j] * share * step * step
                result[2, j] += share * step
                result[0, j] += count
    return result


@kernel(*((given(T), _D) for T in REALS))
def all_within(values: Floats, limit: float) -> bool:
    """Whether every size is below the limit, which that of NaN is not."""
    n_within = 0
    for i in range(len(values)):
        n_within += abs(values[i]) < limit
    return n_within == len(values)


@kernel(*((given(T, 2, "A"), given(types.uint64)) for T in REALS))
def weighted_bits(X: Floats, factors: Ints) -> Ints:
    """Each row's sum of ``factors`` times its values' leading bits, modulo 2**64."""
    sums, values = np.zeros(len(X), np.uint64), np.empty(_RUN)
    patterns = values.view(np.uint64)
    for first in range(0, len(X), _RUN):
        own = sums[first : first + _RUN]
        for j, factor in enumerate(factors):
            column = X[first:, j]
            for i in range(len(own)):
                # Adding zero turns -0.0 into 0.0, and every NaN gets the pattern of infinity.
                values[i] = column[i] + 0.0 if column[i] < np.inf else np.inf
            for i in range(len(own)):
                # Keep eleven digits: CSV parsers disagree about the last ones.
                bits = (patterns[i] + np.uint64(1 << 15)) >> np.uint64(16)
                own[i] += (bits ^ bits >> np.uint64(32)) * factor
    return sums


@kernel(*((given(T, 2, "A"), given(_D, 2), _D[:, ::1]) for T in REALS))
def standardise(X: Floats, table: Floats, out: Floats) -> None:
    """Write the transpose. ``table`` has each column's centre, gain, filling and two limits."""
    for first in range(0, len(X), _RUN):
        for j in range(len(table)):
            column, own = X[first:, j], out[j, first : first + _RUN]
            centre, gain, filling = table[j, 0], table[j, 1], table[j, 2]
            low, high = table[j, 3], table[j, 4]
            for i in range(len(own)):
                own[i] = column[i]
            for i in range(len(own)):
                value = (own[i] - centre) * gain
                own[i] = min(max(value if value == value else filling, low), high)


@on_demand((given(_D, 2), given(types.int64), given(_D, 2), _D[:, ::1]))
def warp(Z: Floats, inputs: Ints, table: Floats, out: Floats) -> None:
    """Arrays have a row per input. ``table`` has each one's median, gain, mean and deviation."""
    for j, source in enumerate(inputs):
        median, gain, mean, deviation = table[j]
        column, own, usual = Z[source], out[j], -mean / deviation
        last, bent = 0.0, usual
        for i in range(len(own)):  # an indicator is at its median, or at its one other value
            value = column[i] - median
            if value and value != last:
                last, bent = value, (math.asinh(value * gain) - mean) / deviation
            own[i] = bent if value else usual
