"""Compiled loops over the columns of a table: their moments, the rows' hashes, and rescaling.

Each reads the table once, where NumPy would make several temporary copies. The table may be in C
or Fortran order. So the loops take a short run of rows at a time, column after column, and copy
each column's values into a contiguous buffer that the compiler can vectorise over. NaN stands for
a missing value.
"""

import math

import numpy as np
from numba import float64, int64, uint64

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import FLOAT_TYPES, kernel, readonly

# The rows in a run are so few that their cache lines are still there for the next columns.
_RUN_ROWS = 128
# Hashes ignore the last bits of a float64, which leaves eleven decimal digits. CSV parsers disagree
# about the further digits.
_IGNORED_BITS = np.uint64(16)
_HALF_OF_IGNORED = np.uint64(2 ** (_IGNORED_BITS - 1))


def as_floats(X: np.ndarray) -> Floats:
    """Return the array itself if it is float32 or float64, and otherwise a copy in float64."""
    return X if X.dtype in (np.float64, np.float32) else X.astype(float)


@kernel(*((readonly(dtype, 2, "A"), readonly(float64)) for dtype in FLOAT_TYPES), reorder=True)
def moments(X: Floats, weights: Floats) -> Floats:
    """Return six weighted statistics of each column, with shape (6, n_columns).

    They are the total weight of the values that are present, that of the missing ones, the mean,
    the sum of squared deviations from it, the minimum and the maximum. The last two are NaN for a
    column without values.
    """
    statistics = np.zeros((6, X.shape[1]))
    present_weight, missing_weight, mean, squares, minimum, maximum = statistics
    minimum[:] = maximum[:] = np.nan
    values = np.empty(_RUN_ROWS)
    value_weights = np.empty(_RUN_ROWS)
    for start in range(0, len(X), _RUN_ROWS):
        row_weights = weights[start : start + _RUN_ROWS]
        for j in range(X.shape[1]):
            column = X[start:, j]
            low, high = minimum[j], maximum[j]
            for i in range(len(row_weights)):
                value = values[i] = column[i]
                if not low <= value <= high:  # This is seldom true, so the test saves time.
                    low, high = np.fmin(low, value), np.fmax(high, value)
            minimum[j], maximum[j] = low, high

            run_weight = run_missing = run_sum = run_squares = 0.0
            for i in range(len(row_weights)):
                is_missing = np.isnan(values[i])
                weight = value_weights[i] = 0.0 if is_missing else row_weights[i]
                value = values[i] = 0.0 if is_missing else values[i]
                run_weight += weight
                run_missing += row_weights[i] if is_missing else 0.0
                run_sum += weight * value
            missing_weight[j] += run_missing

            if run_weight > 0:
                # Clipping undoes rounding, so that a constant column has no variance at all.
                run_mean = min(max(run_sum / run_weight, low), high)
                for i in range(len(row_weights)):
                    run_squares += value_weights[i] * (values[i] - run_mean) ** 2
                # Chan's formula pools the run's mean and squares with those of the earlier rows.
                difference = run_mean - mean[j]
                share = run_weight / (present_weight[j] + run_weight)
                squares[j] += run_squares + present_weight[j] * share * difference * difference
                mean[j] += share * difference
                present_weight[j] += run_weight
    return statistics


def all_within(values: Floats, limit: float) -> bool:
    """Return whether every absolute value is below the limit. NaN is not below it."""
    return -limit < float(values.min(initial=0)) and float(values.max(initial=0)) < limit


@kernel(*((readonly(dtype, 2, "A"), readonly(uint64)) for dtype in FLOAT_TYPES))
def sum_bit_patterns(X: Floats, factors: Ints) -> Ints:
    """Return a linear hash of each row: the sum of its values' bit patterns times ``factors``.

    There is one factor per column, and the sums wrap around at 2**64. A zero adds nothing, so a
    sparse matrix can be given the same hashes. Saved models hold these hashes, so the formula must
    not change.
    """
    sums = np.zeros(len(X), np.uint64)
    values = np.empty(_RUN_ROWS)
    patterns = values.view(np.uint64)
    for start in range(0, len(X), _RUN_ROWS):
        run_sums = sums[start : start + _RUN_ROWS]
        for j, factor in enumerate(factors):
            column = X[start:, j]
            for i in range(len(run_sums)):
                # Adding zero turns -0.0 into 0.0, and every NaN gets the pattern of infinity.
                values[i] = column[i] + 0.0 if column[i] < np.inf else np.inf
            for i in range(len(run_sums)):
                rounded = (patterns[i] + _HALF_OF_IGNORED) >> _IGNORED_BITS
                # Round numbers end in many zero bits, so the high bits are mixed into the low.
                run_sums[i] += (rounded ^ (rounded >> np.uint64(32))) * factor
    return sums


@kernel(
    *(
        (readonly(dtype, 2, "A"), readonly(int64), readonly(float64, 2), float64[:, ::1])
        for dtype in FLOAT_TYPES
    )
)
def standardise(X: Floats, selected: Ints, parameters: Floats, out: Floats) -> None:
    """Write the selected columns, standardised and transposed, to the first rows of ``out``.

    ``parameters`` has the row (centre, gain, fill_value, low, high) for each of them. A value
    becomes ``(value - centre) * gain``, or the fill value if it is missing, and is then clipped.
    """
    for start in range(0, len(X), _RUN_ROWS):
        for j, position in enumerate(selected):
            centre, gain, fill_value, low, high = parameters[j]
            column = X[start:, position]
            run = out[j, start : start + _RUN_ROWS]
            for i in range(len(run)):
                run[i] = column[i]
            for i in range(len(run)):
                value = (run[i] - centre) * gain
                run[i] = min(max(fill_value if np.isnan(value) else value, low), high)


@kernel((readonly(float64, 2), readonly(int64), readonly(float64, 2), float64[:, ::1]))
def warp(columns: Floats, selected: Ints, parameters: Floats, out: Floats) -> None:
    """Compress the tails of the selected columns of a table with asinh, and standardise them.

    ``columns`` and ``out`` are transposed, with a row per column of the table. ``parameters`` has
    the row (median, gain, mean, deviation) for each selected column, and a value becomes
    ``(asinh((value - median) * gain) - mean) / deviation``.
    """
    for j, position in enumerate(selected):
        median, gain, mean, deviation = parameters[j]
        column, warped = columns[position], out[j]
        # asinh(x) = sign(x) * log(|x| + sqrt(x**2 + 1)), which is far quicker to compute. The
        # logarithm cannot be vectorised, so it gets a loop of its own, which skips x = 0.
        for i in range(len(warped)):
            size = abs((column[i] - median) * gain)
            warped[i] = size + math.sqrt(size * size + 1)
        for i in range(len(warped)):
            warped[i] = math.log(warped[i]) if warped[i] != 1 else 0
        for i in range(len(warped)):
            warped[i] = (math.copysign(warped[i], column[i] - median) - mean) / deviation
