"""The compiled loops with which an adaptive hidden layer learns its neurons from a sample of rows.

Some of those neurons come from the splits of small boosted regression trees, and some from a small
network that is trained by Adam. This file grows one tree, and has the parts of a training step for
which NumPy is slow. `kernel` compiles a function with numba for the given argument types, and
`inlined` marks a helper of such a function.
"""

import numpy as np
from numba import float32, float64, int64, uint16

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import FLOAT_TYPES, inlined, kernel, readonly

N_BINS = 1024  # Each input is binned beforehand, and a tree can split only between its bins.
_MAX_LEAVES = 16
_MAX_DEPTH = 6
_MIN_LEAF_ROWS = 10
N_NODES = 2 * _MAX_LEAVES - 1  # in a tree that has grown fully
# A smaller share of the weight on one side of a split, or a smaller gain, may be mere rounding.
_MIN_SHARE = 1e-9
_MIN_GAIN = 1e-12
_ADAM_EPSILON = np.float32(1e-6)

# A tree is a table of integers with a row per node, the root first. These are its columns:
# - START and STOP: the node's training rows are ``rows[START:STOP]``.
# - LEFT: the index of the left child, which the right child follows; zero for a leaf.
# - INPUT and _BIN: rows go left if that input lies in that bin or a lower one.
# - _DEPTH: the number of splits above the node.
START, STOP, LEFT, INPUT, _BIN, _DEPTH = range(6)
_N_NODE_COLUMNS = _DEPTH + 1
# A histogram has a row per bin. Its columns are the number of rows, their weight, and from _SUMS
# on their sum of weighted residuals for each output.
_COUNT, _WEIGHT, _SUMS = range(3)


@inlined
def _best_split(
    bins: Ints,
    rows: Ints,
    weights: Floats,
    weighted_residuals: Floats,
    candidates: Ints,
    histogram: Floats,
) -> tuple[float, int, int]:
    """Return the best split of a node's rows among the candidate inputs, as (gain, input, bin).

    The gain is the fall in weighted squared error, and is zero if no split is allowed.
    ``histogram`` is workspace, which is all zeros before and after.
    """
    n_outputs = weighted_residuals.shape[1]
    node_sums, left_sums = np.zeros((2, n_outputs))
    node_weight = 0.0
    for row in rows:
        node_weight += weights[row]
        for k in range(n_outputs):
            node_sums[k] += weighted_residuals[row, k]

    best_gain = 0.0
    best_input = best_bin = 0
    for candidate in candidates:
        for row in rows:
            bin_index = bins[candidate, row]
            histogram[bin_index, _COUNT] += 1
            histogram[bin_index, _WEIGHT] += weights[row]
            for k in range(n_outputs):
                histogram[bin_index, _SUMS + k] += weighted_residuals[row, k]

        left_sums[:] = left_count = left_share = 0.0
        for bin_index in range(N_BINS):
            if not histogram[bin_index, _COUNT]:
                continue
            left_count += histogram[bin_index, _COUNT]
            left_share += histogram[bin_index, _WEIGHT] / node_weight
            histogram[bin_index, _COUNT] = histogram[bin_index, _WEIGHT] = 0.0
            numerator = 0.0  # of the gain
            for k in range(n_outputs):
                left_sums[k] += histogram[bin_index, _SUMS + k]
                histogram[bin_index, _SUMS + k] = 0
                numerator += (left_sums[k] - left_share * node_sums[k]) ** 2
            denominator = node_weight * left_share * (1 - left_share)
            is_allowed = (
                min(left_count, len(rows) - left_count) >= _MIN_LEAF_ROWS
                and _MIN_SHARE < left_share < 1 - _MIN_SHARE
            )
            if is_allowed and numerator > best_gain * denominator:
                best_gain = numerator / denominator
                best_input, best_bin = candidate, bin_index
    return best_gain, best_input, best_bin


@kernel(
    (readonly(uint16, 2), int64[::1], readonly(float64), readonly(float64, 2), readonly(int64, 2))
)
def grow(bins: Ints, rows: Ints, weights: Floats, residuals: Floats, candidates: Ints) -> Ints:
    """Return the table of a regression tree that always splits the leaf with most to gain.

    ``bins`` has shape (n_inputs, n_rows) and ``residuals`` has shape (n_rows, n_outputs). ``rows``
    lists the rows to train on, and is reordered so that each node's rows lie together. Node ``i``
    may split on the inputs in ``candidates[i]``. ``weights`` has each row's sample weight.
    """
    nodes = np.zeros((N_NODES, _N_NODE_COLUMNS), np.int64)
    nodes[0, STOP] = len(rows)
    gains = np.zeros(N_NODES)
    weighted_residuals = residuals * weights.reshape(-1, 1)
    histogram = np.zeros((N_BINS, _SUMS + residuals.shape[1]))
    n_nodes = 1
    n_searched = 0
    while n_nodes < N_NODES:
        for index in range(n_searched, n_nodes):
            node = nodes[index]
            node_rows = rows[node[START] : node[STOP]]
            if node[_DEPTH] < _MAX_DEPTH and len(node_rows) >= 2 * _MIN_LEAF_ROWS:
                gains[index], node[INPUT], node[_BIN] = _best_split(
                    bins, node_rows, weights, weighted_residuals, candidates[index], histogram
                )
        n_searched = n_nodes

        best = np.argmax(gains)
        if gains[best] <= _MIN_GAIN:
            break
        gains[best] = 0
        node = nodes[best]
        node_rows = rows[node[START] : node[STOP]]
        goes_left = bins[node[INPUT]][node_rows] <= node[_BIN]
        node_rows[:] = np.concatenate((node_rows[goes_left], node_rows[~goes_left]))

        left, right = nodes[n_nodes], nodes[n_nodes + 1]
        left[START] = node[START]
        left[STOP] = right[START] = node[START] + goes_left.sum()
        right[STOP] = node[STOP]
        left[_DEPTH] = right[_DEPTH] = node[_DEPTH] + 1
        node[LEFT] = n_nodes
        n_nodes += 2
    return nodes[:n_nodes]


@kernel(*((dtype[:, ::1], readonly(dtype)) for dtype in FLOAT_TYPES))
def relu(sums: Floats, bias: Floats) -> None:
    """Add each neuron's bias to its column of ``sums``, and set negative results to zero."""
    zero = sums.dtype.type(0)
    for i in range(len(sums)):
        for j in range(len(bias)):
            sums[i, j] = max(sums[i, j] + bias[j], zero)


@kernel(*((dtype[:, ::1], readonly(dtype, 2)) for dtype in FLOAT_TYPES))
def relu_backward(errors: Floats, outputs: Floats) -> None:
    """Zero the back-propagated ``errors`` wherever a ReLU's output, and so its slope, is zero."""
    for i in range(len(errors)):
        for j in range(errors.shape[1]):
            errors[i, j] *= outputs[i, j] > 0


@kernel((float32[::1], readonly(float32), float32[::1], float32[::1], *[float32] * 4))
def adam(
    parameters: Floats,
    gradient: Floats,
    means: Floats,
    squares: Floats,
    learning_rate: float,
    mean_rate: float,
    square_rate: float,
    bias_correction: float,
) -> None:
    """Take one step of Adam in place, on flat arrays.

    ``means`` and ``squares`` are the moving averages of the gradient and of its square. Their rates
    are Adam's ``1 - beta1`` and ``1 - beta2``, and ``bias_correction`` multiplies the squares.
    """
    for i in range(len(parameters)):
        means[i] += mean_rate * (gradient[i] - means[i])
        squares[i] += square_rate * (gradient[i] * gradient[i] - squares[i])
        root_mean_square = np.sqrt(squares[i] * bias_correction)
        parameters[i] -= learning_rate * means[i] / (root_mean_square + _ADAM_EPSILON)
