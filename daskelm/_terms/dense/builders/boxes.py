"""Box neurons: soft indicators of the regions of the inputs in which the target changes.

Small regression trees are boosted on a sample of rows. Each split of a tree gives one box, which
is the region of its smaller child. The box has a *face* for each threshold on the way to that
child, and its neuron is a sigmoid of the distance to the nearest face. The trees' predictions are
thrown away, since a linear model on the neurons' outputs later fits all boxes together, on all
rows.

U holds the sample's standardised inputs, of shape (n_rows, n_inputs), and the ``sample`` itself has
their targets ``y`` and weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

import numpy as np
import scipy.sparse as sp

from daskelm._data.rows.block import Block
from daskelm._data.rows.runtime import on_threads
from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.shaping import INPUT, LEFT, N_BINS, N_NODES, START, STOP, grow
from daskelm._terms.dense.neurons import Neurons

_LEARNING_RATE = 0.3
_MAX_TREE_ROWS = 12_000
_MAX_DEVIATION_ROWS = 256  # These are enough to measure how the rows in a box are spread.
_MIN_DEVIATION = 0.01  # This keeps a face's slope finite if all rows in its box have one value.

# This maps (input, side) to a threshold. The box lies above it for side 1, and below for side -1.
Faces = dict[tuple[int, int], float]


@dataclass(frozen=True)
class Box:
    """A region of the inputs, and each input's standard deviation among the rows inside it."""

    faces: Faces
    deviations: Floats


def boosted_boxes(U: Floats, sample: Block, rng: np.random.Generator) -> Iterator[Box]:
    """Yield the boxes of one tree after another, until a tree finds no split.

    Each tree is fitted to what the earlier ones leave, so the most useful boxes come first. It is
    grown on a random two thirds of the rows, and each node tries a random half of the inputs.
    """
    n_rows, n_inputs = U.shape
    columns = np.ascontiguousarray(U.T, float)
    bins = np.array(on_threads(bin_numbers, list(columns)))
    residuals = np.array(sample.y, float, order="C")
    weights = sample.weights
    inputs_per_node = np.tile(np.arange(n_inputs), (N_NODES, 1))
    while True:
        rows = np.sort(rng.choice(n_rows, min(2 * n_rows // 3, _MAX_TREE_ROWS), replace=False))
        candidates = rng.permuted(inputs_per_node, axis=1)[:, : max(n_inputs // 2, 1)].copy()
        # The tree is a table with a row per node. Growing it sorts ``rows`` so that a node has
        # ``rows[START:STOP]``. LEFT is the node's left child, and INPUT is the input that it splits
        # on.
        tree = grow(bins, rows, weights, residuals, candidates)
        if len(tree) == 1:
            return

        node_rows = [rows[start:stop] for start, stop in tree[:, [START, STOP]]]
        node_faces: dict[int, Faces] = {0: {}}
        node_masks = {0: np.ones(n_rows, bool)}  # These also cover rows that the tree did not see.
        for node, (left, split_input) in enumerate(tree[:, [LEFT, INPUT]]):
            if not left:  # A leaf has no children, and predicts its rows' mean residual.
                inside = node_rows[node]
                mean = weights[inside] @ residuals[inside] / weights[inside].sum()
                residuals[np.flatnonzero(node_masks[node])] -= _LEARNING_RATE * mean
                continue
            right = left + 1
            values = columns[split_input]
            below, above = values[node_rows[left]], values[node_rows[right]]
            threshold = (below.max() + above.min()) / 2
            node_faces[left] = node_faces[node] | {(split_input, -1): threshold}
            node_faces[right] = node_faces[node] | {(split_input, 1): threshold}
            node_masks[left] = node_masks[node] & (values <= threshold)
            node_masks[right] = node_masks[node] & ~node_masks[left]

            smaller = left if len(below) <= len(above) else right
            stride = ceil(len(node_rows[smaller]) / _MAX_DEVIATION_ROWS)
            yield Box(node_faces[smaller], U[node_rows[smaller][::stride]].std(axis=0))


def bin_numbers(values: Floats) -> Ints:
    """Return each value's bin. Bins are quantiles, or single values if few are distinct."""
    _, bins, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(counts) > N_BINS:
        n_smaller = counts.cumsum() - counts
        bins = n_smaller[bins] * N_BINS // len(values)
    return bins.astype(np.uint16)


def box_neurons(boxes: list[Box], n_inputs: int, steepness: float) -> list[Neurons]:
    """Return the boxes as sigmoid neurons, in one group for each number of faces.

    The layer has ``n_inputs`` inputs, of which the trees read the first ones. ``steepness`` is the
    slope at a face, per standard deviation of the rows inside the box.
    """
    groups = []
    for count in sorted({len(box.faces) for box in boxes}):
        faces = [
            [
                (index, side * steepness / (box.deviations[index] + _MIN_DEVIATION), threshold)
                for (index, side), threshold in box.faces.items()
            ]
            for box in boxes
            if len(box.faces) == count
        ]
        # Transposing puts the first face of every box first, as `Neurons` expects.
        inputs, slopes, thresholds = map(np.ravel, np.array(faces, float).T)
        csr_arrays = slopes, inputs.astype(int), np.arange(len(slopes) + 1)
        weights = sp.csr_array(csr_arrays, shape=(len(slopes), n_inputs))
        groups.append(Neurons("sigmoid", weights, -slopes * thresholds, faces=count))
    return groups
