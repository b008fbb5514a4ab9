"""The compiled loops of a factorisation machine: a small ridge regression for each level.

Each level of a column, such as each user, has ``width`` coefficients for each output: an effect and
then a vector. With the other columns' vectors held fixed, those coefficients are a ridge regression
on the level's rows. A row's *inputs* to it are a 1, and then the sum of the vectors with which the
level's is multiplied. Those vectors are estimates, so each input also has a variance.

One regression's sums over its rows lie in a flat array, in this order:

- the right-hand side, ``sum(weight * target * inputs)``, of length ``width``;
- the lower triangle of the Gram matrix ``sum(weight * outer(inputs, inputs))``, row by row, whose
  first entry is the total weight;
- ``sum(weight * input variances)``, of length ``width``.

Throughout, ``i`` counts rows, ``k`` outputs, and ``a``, ``b`` and ``c`` coefficients.
"""

import numpy as np
from numba import float64, uint32

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import inlined, kernel, readonly

_IN_2D = readonly(float64, 2)
_IN_3D = readonly(float64, 3)
_OUT_3D = float64[:, :, ::1]


def n_sums(width: int) -> int:
    """Return the length of one regression's sums."""
    return 2 * width + width * (width + 1) // 2


@kernel((readonly(uint32), _IN_3D, _IN_3D, _IN_2D, _IN_2D, _OUT_3D))
def accumulate(
    levels: Ints,
    inputs: Floats,
    input_variances: Floats,
    weighted_targets: Floats,
    weights: Floats,
    sums: Floats,
) -> None:
    """Add each row to the ``sums`` of its level, which have shape (n_levels, n_outputs, n_sums).

    The inputs and their variances have shape (n_rows, n_outputs, width), and the targets and
    weights (n_rows, n_outputs).
    """
    width = inputs.shape[2]
    for i in range(len(levels)):
        for k in range(inputs.shape[1]):
            level_sums = sums[levels[i], k]
            row_inputs = inputs[i, k]
            gram_row_start = width
            for a in range(width):
                level_sums[a] += weighted_targets[i, k] * row_inputs[a]
                weighted_input = weights[i, k] * row_inputs[a]
                gram_row = level_sums[gram_row_start:]
                for b in range(a + 1):
                    gram_row[b] += weighted_input * row_inputs[b]
                level_sums[len(level_sums) - width + a] += weights[i, k] * input_variances[i, k, a]
                gram_row_start += a + 1


@inlined
def _inverse_cholesky(
    level_sums: Floats, penalties: Floats, lower: Floats, inverse: Floats
) -> None:
    """Write to ``inverse`` that of L, where ``L @ L.T`` is the Gram matrix plus the penalties.

    Both are made a row at a time. ``lower`` is a workspace for the part of L below its diagonal.
    """
    gram_row_start = len(penalties)
    for a in range(len(penalties)):
        for b in range(a + 1):
            remainder = level_sums[gram_row_start + b]
            for c in range(b):
                remainder -= lower[a, c] * lower[b, c]
            if b < a:
                lower[a, b] = remainder * inverse[b, b]
            else:  # Rounding may have made the remainder negative.
                inverse[a, a] = 1 / np.sqrt(max(remainder, 0.0) + penalties[a])
        gram_row_start += a + 1
        for b in range(a):
            remainder = 0.0
            for c in range(b, a):
                remainder -= lower[a, c] * inverse[c, b]
            inverse[a, b] = remainder * inverse[a, a]


@kernel((_IN_3D, _IN_3D, _IN_3D, readonly(float64), float64, _OUT_3D, _OUT_3D))
def solve(
    sums: Floats,
    prior_precisions: Floats,
    prior_means: Floats,
    max_changes: Floats,
    step_size: float,
    coefficients: Floats,
    variances: Floats,
) -> None:
    """Move the ``coefficients`` in place by ``step_size`` of the way to their ridge solutions.

    They have shape (n_levels, n_outputs, width), and so has the prior, unless it has one entry for
    all levels. The inputs' variances add to the penalty. A step is shortened if it would change its
    rows' scores by more than the output's ``max_changes``, as a root mean square.

    ``variances`` receives the coefficients' posterior variances for a noise of 1. The inputs'
    variances are no evidence about the coefficients, and so do not lower those.
    """
    width = coefficients.shape[2]
    lower = np.zeros((width, width))
    inverse = np.zeros((width, width))
    step = np.empty(width)
    penalties = np.empty(width)
    for level in range(len(sums)):
        for k in range(sums.shape[1]):
            level_sums = sums[level, k]
            current = coefficients[level, k]
            precision = prior_precisions[level % len(prior_precisions), k]
            mean = prior_means[level % len(prior_means), k]

            # The variances are the diagonal of ``inverse.T @ inverse``.
            _inverse_cholesky(level_sums, precision, lower, inverse)
            for a in range(width):
                step[a] = -current[a]
                penalties[a] = precision[a] + level_sums[len(level_sums) - width + a]
                variances[level, k, a] = 0.0
                for b in range(a + 1):
                    variances[level, k, b] += inverse[a, b] ** 2

            # The solution is ``inverse.T @ inverse @ (right-hand side + precision * mean)``.
            _inverse_cholesky(level_sums, penalties, lower, inverse)
            for a in range(width):
                half_solved = 0.0
                for b in range(a + 1):
                    half_solved += inverse[a, b] * (level_sums[b] + precision[b] * mean[b])
                for b in range(a + 1):
                    step[b] += inverse[a, b] * half_solved

            # The rows' weighted sum of squared changes is ``step @ gram @ step``.
            squared_changes = 0.0
            gram_row_start = width
            for a in range(width):
                for b in range(a + 1):
                    n_copies = 1 if a == b else 2
                    squared_changes += n_copies * level_sums[gram_row_start + b] * step[a] * step[b]
                gram_row_start += a + 1
            total_weight = level_sums[width]
            share = step_size
            if step_size**2 * squared_changes > max_changes[k] ** 2 * total_weight:
                share = max_changes[k] * np.sqrt(total_weight / squared_changes)
            for a in range(width):
                current[a] += share * step[a]
