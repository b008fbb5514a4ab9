"""Box neurons: soft indicators of the regions in which a target changes.

Small trees are boosted on a sample, and each split gives one box: that of its smaller side. The
trees' values are thrown away, since the read-out fits all boxes at once over all rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np
import scipy.sparse as sp

from daskelm._arrays import Floats, Ints
from daskelm._kernels import shaping
from daskelm._kernels.shaping import INPUT, LEFT, N_BINS, N_NODES, START, STOP
from daskelm._layer.groups import Neurons

_LEARNING_RATE = 0.3
_MOST_ROWS = 12_000  # per tree
_SPREAD_ROWS = 256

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
    U, residuals = np.ascontiguousarray(U, np.float32), np.array(Y, float, order="C")
    bins, inputs = np.array(list(map(_bins, U.T))), np.tile(np.arange(U.shape[1]), (N_NODES, 1))
    while True:
        rows = np.sort(rng.choice(len(U), min(2 * len(U) // 3, _MOST_ROWS), replace=False))
        tried = rng.permuted(inputs, axis=1)[:, : max(U.shape[1] // 2, 1)].copy()
        nodes = shaping.grow(bins, rows, weights, residuals, tried)
        if len(nodes) == 1:
            return
        members = [rows[start:stop] for start, stop in nodes[:, [START, STOP]]]
        thresholds, values = np.zeros(len(nodes)), np.zeros((len(nodes), Y.shape[1]))
        for index, (node, own) in enumerate(zip(nodes, members, strict=True)):
            if left := node[LEFT]:
                below, above = (U[members[child], node[INPUT]] for child in (left, left + 1))
                thresholds[index] = (float(below.max()) + float(above.min())) / 2
            else:
                values[index] = weights[own] @ residuals[own] / weights[own].sum()
        shaping.subtract(U, nodes, thresholds, _LEARNING_RATE * values, residuals)
        yield from _boxes_of(nodes, thresholds, members, U)


def _bins(values: Floats) -> Ints:
    """By quantiles; or each value by itself, if they are few."""
    order = np.argsort(values)
    new = np.r_[False, np.diff(values[order]) > 0]
    if (ranks := np.cumsum(new))[-1] >= N_BINS:
        ranks = np.maximum.accumulate(np.arange(len(new)) * new) * N_BINS // len(new)
    bins = np.empty(len(values), np.uint16)
    bins[order] = ranks
    return bins


def _boxes_of(nodes: Ints, thresholds: Floats, members: list[Ints], U: Floats) -> Iterator[Box]:
    paths: dict[int, Faces] = {0: {}}
    for node in np.flatnonzero(nodes[:, LEFT]).tolist():
        children = nodes[node, LEFT], nodes[node, LEFT] + 1
        for child, side in zip(children, (-1, 1), strict=True):
            paths[child] = paths[node] | {(nodes[node, INPUT], side): thresholds[node]}
        smaller = min(children, key=lambda child: len(members[child]))
        own = members[smaller]
        yield Box(paths[smaller], U[own[:: -(-len(own) // _SPREAD_ROWS)]].std(axis=0))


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
