"""Box neurons: soft indicators of the regions in which a target changes.

Small trees are boosted on a sample, and each split gives one box: that of its smaller side. The
trees' values are thrown away, since the read-out fits all boxes at once over all rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np
import scipy.sparse as sp
from sklearn.tree import DecisionTreeRegressor

from daskelm._arrays import Floats, Ints
from daskelm._layer.groups import Neurons

_TREE = {"max_leaf_nodes": 16, "max_depth": 6, "min_samples_leaf": 10, "max_features": 0.5}
_LEARNING_RATE = 0.3
_MOST_ROWS = 12_000  # per tree

# A face is an input and a side, with the threshold that the input must pass on that side.
Faces = dict[tuple[int, int], float]


@dataclass(frozen=True)
class Box:
    faces: Faces
    spread: Floats  # of the rows inside, per input


def grow_boxes(
    U: Floats, Y: Floats, weights: Floats, count: int, rng: np.random.Generator
) -> list[Box]:
    """At most ``count`` boxes, the most useful first."""
    return list(islice(_boosted(U, Y, weights, rng), count))


def _boosted(U: Floats, Y: Floats, weights: Floats, rng: np.random.Generator) -> Iterator[Box]:
    residuals = Y.astype(float)
    while True:
        rows = rng.permutation(len(U))[: min(2 * len(U) // 3, _MOST_ROWS)]
        tree = DecisionTreeRegressor(**_TREE, random_state=int(rng.integers(2**31)))
        tree.fit(U[rows], residuals[rows], weights[rows])
        if tree.get_n_leaves() == 1:
            return
        residuals -= _LEARNING_RATE * tree.predict(U).reshape(Y.shape)
        yield from _boxes_of(tree, U[rows])


def _boxes_of(tree: DecisionTreeRegressor, U: Floats) -> Iterator[Box]:
    nodes, members = tree.tree_, tree.decision_path(U).T.tocsr()
    paths: dict[int, Faces] = {0: {}}
    for node in np.flatnonzero(nodes.children_left >= 0).tolist():
        children = nodes.children_left[node], nodes.children_right[node]
        for child, side in zip(children, (-1, 1), strict=True):
            paths[child] = paths[node] | {(nodes.feature[node], side): nodes.threshold[node]}
        smaller = min(children, key=lambda child: nodes.n_node_samples[child])
        yield Box(paths[smaller], U[members[[smaller]].indices[:256]].std(axis=0))


def box_neurons(boxes: list[Box], inputs: Ints, n_inputs: int, steepness: float) -> list[Neurons]:
    """One group per number of faces. ``inputs`` says where the trees' inputs are among all."""
    groups = []
    by_size = sorted(boxes, key=lambda box: len(box.faces))
    for n_faces, members in groupby(by_size, key=lambda box: len(box.faces)):
        faces = [
            [
                (inputs[j], side * steepness / (box.spread[j] + 0.01), at)
                for (j, side), at in box.faces.items()
            ]
            for box in members
        ]
        column, slope, threshold = np.array(faces, float).T.reshape(3, -1)
        content = slope, column.astype(int), np.arange(len(slope) + 1)
        weights = sp.csr_array(content, shape=(len(slope), n_inputs))
        groups.append(Neurons("sigmoid", weights, -slope * threshold, faces=n_faces))
    return groups
