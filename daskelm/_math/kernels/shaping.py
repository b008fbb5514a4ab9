"""The compiled loops that shape a layer: growing a regression tree, and a step of Adam."""

import numpy as np
from numba import types

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import given, inlined, on_demand

N_BINS = 1024  # per input; a box's face is no sharper than that
N_LEAVES, _MOST_DEPTH, _FEWEST_ROWS = 16, 6, 10
N_NODES = 2 * N_LEAVES - 1
# The columns of a tree's table. A node's rows are ``rows[START:STOP]``; a leaf has no ``LEFT``
# child, and the right one follows the left.
START, STOP, LEFT, INPUT, _BIN, _DEPTH = range(6)
_D, _F, _N = types.float64, types.float32, types.int64


@inlined
def _best_split(
    bins: Ints, rows: Ints, weights: Floats, sums: Floats, inputs: Ints, histogram: Floats
) -> tuple[float, int, int]:
    """The greatest fall in squared error, with its input and the last bin on its left.

    ``sums`` are the weighted residuals. ``histogram`` is all zeros, before and after.
    """
    best, n_outputs = (0.0, 0, 0), sums.shape[1]
    whole, left, weight = np.zeros(n_outputs), np.zeros(n_outputs), 0.0
    for row in rows:
        weight += weights[row]
        for k in range(n_outputs):
            whole[k] += sums[row, k]
    for j in inputs:
        for row in rows:
            own = bins[j, row]
            histogram[own, 0] += 1
            histogram[own, 1] += weights[row]
            for k in range(n_outputs):
                histogram[own, 2 + k] += sums[row, k]
        left[:] = count = share = 0.0
        for own in range(N_BINS):
            if not histogram[own, 0]:
                continue
            count, share = count + histogram[own, 0], share + histogram[own, 1] / weight
            histogram[own, 0] = histogram[own, 1] = excess = 0.0
            for k in range(n_outputs):
                left[k] += histogram[own, 2 + k]
                histogram[own, 2 + k] = 0
                excess += (left[k] - share * whole[k]) ** 2
            spread = weight * share * (1 - share)
            both_sides = min(count, len(rows) - count) >= _FEWEST_ROWS and 1e-9 < share < 1 - 1e-9
            if both_sides and excess > best[0] * spread:
                best = excess / spread, j, own
    return best


@on_demand((given(types.uint16, 2), _N[::1], given(_D), given(_D, 2), given(_N, 2)))
def grow(bins: Ints, rows: Ints, weights: Floats, residuals: Floats, inputs: Ints) -> Ints:
    """A tree's table, splitting the best leaf first. Each node tries its row of ``inputs``."""
    nodes, falls = np.zeros((N_NODES, 6), np.int64), np.zeros(N_NODES)
    sums, histogram = residuals * weights.reshape(-1, 1), np.zeros((N_BINS, 2 + residuals.shape[1]))
    nodes[0, STOP], n_judged, n_nodes = len(rows), 0, 1
    while n_nodes < N_NODES:
        for index in range(n_judged, n_nodes):
            node = nodes[index]
            if node[_DEPTH] < _MOST_DEPTH and node[STOP] - node[START] >= 2 * _FEWEST_ROWS:
                own = rows[node[START] : node[STOP]]
                found = _best_split(bins, own, weights, sums, inputs[index], histogram)
                falls[index], node[INPUT], node[_BIN] = found
        n_judged, best = n_nodes, np.argmax(falls)
        if falls[best] <= 1e-12:
            break
        node, falls[best] = nodes[best], 0
        own = rows[node[START] : node[STOP]]
        goes_left = bins[node[INPUT]][own] <= node[_BIN]
        own[:] = np.concatenate((own[goes_left], own[~goes_left]))
        node[LEFT], middle = n_nodes, node[START] + goes_left.sum()
        nodes[n_nodes, START], nodes[n_nodes, STOP] = node[START], middle
        nodes[n_nodes + 1, START], nodes[n_nodes + 1, STOP] = middle, node[STOP]
        nodes[n_nodes : n_nodes + 2, _DEPTH] = node[_DEPTH] + 1
        n_nodes += 2
    return nodes[:n_nodes]


@on_demand((given(_F, 2), given(_N, 2), given(_D), given(_D, 2), _D[:, ::1]))
def subtract(U: Floats, nodes: Ints, thresholds: Floats, values: Floats, residuals: Floats) -> None:
    """Take its leaf's value from each row's residuals."""
    for row in range(len(U)):
        index = 0
        while nodes[index, LEFT]:
            index = nodes[index, LEFT] + (U[row, nodes[index, INPUT]] > thresholds[index])
        for k in range(values.shape[1]):
            residuals[row, k] -= values[index, k]


@on_demand((_F[::1], given(_F), _F[::1], _F[::1], _F, _F, _F, _F))
def adam(
    values: Floats,
    slopes: Floats,
    means: Floats,
    squares: Floats,
    rate: float,
    mean_rate: float,
    square_rate: float,
    correction: float,
) -> None:
    for i in range(len(values)):
        means[i] += mean_rate * (slopes[i] - means[i])
        squares[i] += square_rate * (slopes[i] * slopes[i] - squares[i])
        values[i] -= rate * means[i] / (np.sqrt(squares[i] * correction) + np.float32(1e-6))
