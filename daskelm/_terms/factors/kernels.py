"""The compiled loops of a factorisation machine: a small ridge regression for each level.

Each level of a column, such as each user, has ``width`` coefficients for each output: an effect and
then a vector. With the other columns' vectors held fixed, those coefficients are a ridge regression
on the level's rows. A row's *inputs* to it are a 1, and then the sum of the vectors with which the
level's is multiplied. Those vectors are estimates, so each input also has a variance.

One regression's sums over its rows lie in a flat array, in this order:

- the right-hand side, ``sum(weight * residual * inputs)``, of length ``width``;
- the lower triangle of the Gram matrix ``sum(weight * outer(inputs, inputs))``, row by row, whose
  first entry is the total weight;
- ``sum(weight * input variances)``, of length ``width``.

A row's weight is the *curvature* (second derivative) of its loss, and its weighted residual is
minus the gradient. A *table* has one column's coefficients, with shape (n_levels, n_outputs,
width). ``levels``, of shape (n_rows,), has each row's index into a table.

Throughout, ``i`` counts rows, ``k`` outputs, and ``a``, ``b`` and ``c`` coefficients. ``j`` counts
*lanes*, which are the regressions that are solved side by side.
"""

import numpy as np
from numba import boolean, float32, float64, uint32

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import PREFETCH_DISTANCE, inlined, kernel, prefetch, readonly

_LANES = 32  # So many regressions are solved side by side, which the compiler can vectorise.
_FLOATS_PER_CACHE_LINE = 8
# These are the types of the compiled functions' arguments. `_ENTRIES` is that of a table.
_IN_2D = readonly(float64, 2)
_IN_3D = readonly(float64, 3)
_ENTRIES = readonly(float32, 3)
_LEVELS = readonly(uint32)
_OUT_2D = float64[:, ::1]
_OUT_3D = float64[:, :, ::1]


def n_sums(width: int) -> int:
    """Return the length of one regression's sums."""
    return 2 * width + width * (width + 1) // 2


@inlined
def _prefetch_level(table: Floats, levels: Ints, i: int) -> None:
    """Start to fetch what a later row will need. Waiting for a large table would take longest."""
    level_size = table.shape[1] * table.shape[2]
    start = levels[min(i + PREFETCH_DISTANCE, len(levels) - 1)] * level_size
    for at in range(0, level_size, _FLOATS_PER_CACHE_LINE):
        prefetch(table, start + at)


@kernel((_ENTRIES, _LEVELS, _OUT_2D))
def add_effects(table: Floats, levels: Ints, scores: Floats) -> None:
    """Add the effect of each row's level to ``scores``, of shape (n_rows, n_outputs)."""
    for i, level in enumerate(levels):
        for k in range(scores.shape[1]):
            scores[i, k] += table[level, k, 0]


@kernel((_ENTRIES, _LEVELS, _ENTRIES, _LEVELS, _OUT_2D))
def add_products(
    table: Floats, levels: Ints, other_table: Floats, other_levels: Ints, scores: Floats
) -> None:
    """Add the dot product of each row's two vectors to ``scores``."""
    for i in range(len(levels)):
        _prefetch_level(table, levels, i)
        _prefetch_level(other_table, other_levels, i)
        for k in range(scores.shape[1]):
            product = 0.0
            for a in range(1, table.shape[2]):
                product += float64(table[levels[i], k, a]) * other_table[other_levels[i], k, a]
            scores[i, k] += product


@kernel((_LEVELS, _ENTRIES, _ENTRIES, _LEVELS, boolean, _IN_2D, _IN_2D, _OUT_3D))
def accumulate(
    levels: Ints,
    input_table: Floats,
    input_variances: Floats,
    input_levels: Ints,
    with_variances: bool,
    gradients: Floats,
    curvatures: Floats,
    sums: Floats,
) -> None:
    """Add each row to the ``sums`` of its level, which have shape (n_levels, n_outputs, n_sums).

    Row ``i`` has the vector of ``input_table[input_levels[i]]`` as its inputs. ``input_variances``
    has the shape of that table, and is read only ``with_variances``. The derivatives have shape
    (n_rows, n_outputs).
    """
    width = input_table.shape[2]
    inputs = np.ones(width)
    for i, input_level in enumerate(input_levels):
        _prefetch_level(sums, levels, i)
        _prefetch_level(input_table, input_levels, i)
        if with_variances:
            _prefetch_level(input_variances, input_levels, i)
        for k in range(sums.shape[1]):
            level_sums, weight = sums[levels[i], k], curvatures[i, k]
            for a in range(1, width):
                inputs[a] = input_table[input_level, k, a]
            at = np.uint32(width)  # An unsigned index spares a test for a negative one.
            for a in range(np.uint32(width)):
                level_sums[a] -= gradients[i, k] * inputs[a]
                weighted_input = weight * inputs[a]
                for b in range(a + np.uint32(1)):
                    level_sums[at + b] += weighted_input * inputs[b]
                at += a + np.uint32(1)
            for a in range(1, width if with_variances else 0):
                level_sums[at + a] += weight * input_variances[input_level, k, a]


@inlined
def _inverse_cholesky(gram: Floats, penalties: Floats, lower: Floats, inverse: Floats) -> None:
    """Set ``inverse`` to L's inverse, where ``L @ L.T`` is the Gram matrix plus the penalties.

    L and its inverse are made a row at a time. ``lower`` is a workspace for L. Every array has a
    last axis over `_LANES` regressions, and ``gram`` has the flat lower triangles of their Gram
    matrices.
    """
    for a in range(len(penalties)):
        for b in range(a + 1):
            for j in range(_LANES):
                lower[a, b, j] = gram[a * (a + 1) // 2 + b, j]
            for c in range(b):
                for j in range(_LANES):
                    lower[a, b, j] -= lower[a, c, j] * lower[b, c, j]
            for j in range(_LANES):
                if b < a:
                    lower[a, b, j] *= inverse[b, b, j]
                else:  # Rounding may have made the remainder negative.
                    inverse[a, a, j] = 1 / np.sqrt(max(lower[a, a, j], 0.0) + penalties[a, j])
        for b in range(a):
            for j in range(_LANES):
                inverse[a, b, j] = 0.0
            for c in range(b, a):
                for j in range(_LANES):
                    inverse[a, b, j] -= lower[a, c, j] * inverse[c, b, j] * inverse[a, a, j]


@kernel((_IN_3D, _IN_3D, _ENTRIES, readonly(float64), float64, _OUT_3D, _OUT_3D))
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

    They have shape (n_levels, n_outputs, width), and so has the prior. The inputs' variances add to
    the penalty. A step is shortened if it would change its rows' scores by more than the output's
    ``max_changes``, as a root mean square.

    ``variances`` receives the coefficients' posterior variances for a noise of 1. The inputs'
    variances are no evidence about the coefficients, and so do not lower the posterior variances.
    """
    n_levels, n_outputs, width = coefficients.shape
    lanes = np.zeros((sums.shape[2], _LANES))
    right_side, gram, input_variances = lanes[:width], lanes[width:-width], lanes[-width:]
    lower, inverse = np.zeros((width, width, _LANES)), np.zeros((width, width, _LANES))
    precisions, steps = np.ones((width, _LANES)), np.zeros((width, _LANES))
    half_solved, squared_changes = np.empty(_LANES), np.empty(_LANES)

    for first_level in range(0, n_levels, _LANES):
        for k in range(n_outputs):
            levels = range(first_level, min(first_level + _LANES, n_levels))
            for j, level in enumerate(levels):
                for at in range(len(lanes)):
                    lanes[at, j] = sums[level, k, at]
                for a in range(width):
                    precisions[a, j] = prior_precisions[level, k, a]
                    coefficient = coefficients[level, k, a]
                    right_side[a, j] += precisions[a, j] * (prior_means[level, k, a] - coefficient)
                    right_side[a, j] -= input_variances[a, j] * coefficient
                    steps[a, j] = 0.0

            # The variances are the diagonal of ``inverse.T @ inverse``.
            _inverse_cholesky(gram, precisions, lower, inverse)
            for j, level in enumerate(levels):
                for b in range(width):
                    variance = 0.0
                    for a in range(b, width):
                        variance += inverse[a, b, j] ** 2
                    variances[level, k, b] = variance

            # The step is ``inverse.T @ inverse @ right_side``.
            _inverse_cholesky(gram, precisions + input_variances, lower, inverse)
            for a in range(width):
                half_solved[:] = 0.0
                for b in range(a + 1):
                    for j in range(_LANES):
                        half_solved[j] += inverse[a, b, j] * right_side[b, j]
                for b in range(a + 1):
                    for j in range(_LANES):
                        steps[b, j] += inverse[a, b, j] * half_solved[j]

            # The rows' weighted sum of squared changes is ``step @ gram @ step``.
            squared_changes[:] = 0.0
            for a in range(width):
                for b in range(a + 1):
                    n_copies = 1 if a == b else 2
                    for j in range(_LANES):
                        product = gram[a * (a + 1) // 2 + b, j] * steps[a, j] * steps[b, j]
                        squared_changes[j] += n_copies * product
            for j, level in enumerate(levels):
                total_weight, share = gram[0, j], step_size
                if step_size**2 * squared_changes[j] > max_changes[k] ** 2 * total_weight:
                    share = max_changes[k] * np.sqrt(total_weight / squared_changes[j])
                for a in range(width):
                    coefficients[level, k, a] += share * steps[a, j]
