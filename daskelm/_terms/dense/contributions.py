"""The dense part's change between a reference row and others, shared out among the columns.

The shares are integrated gradients along the straight path between what the neurons read. They
need no quadrature: a neuron is a function of one sum at a time, whose terms change in proportion.
"""

import numpy as np
import scipy.sparse as sp

from daskelm._math.arrays import Floats, dense
from daskelm._math.kernels.neurons import ACTIVATIONS, activate
from daskelm._terms.dense.groups import Neurons
from daskelm._terms.dense.layer import Scorer

_SHORTEST = 1e-7  # change of a neuron's sum, over which its slope is still more than rounding


def dense_shares(part: Scorer, X: Floats, values: Floats, reference: Floats) -> Floats:
    """With axes of rows, outputs and columns. ``values`` stand in for X as in `Inputs`."""
    layer, inputs = part.layer, part.layer.inputs
    Z, Z0 = inputs(X, values), inputs(reference[None])
    shares = np.zeros((len(X), part.coef.shape[1], inputs.width))
    if layer.linear:
        shares += (Z - Z0)[:, None] * part.coef[: layer.n_linear].T
    U, U0 = (layer.warp(Z), layer.warp(Z0)) if layer.warp else (Z, Z0)
    read, start = layer.warp.inputs if layer.warp else slice(None), layer.n_linear
    for group in layer.neurons:
        slopes = _mean_slopes(group, U, U0)
        for output, coef in enumerate(part.coef[start : (start := start + len(group))].T):
            pulls = slopes * np.tile(coef, group.faces)[:, None]
            own = (group.weights.T @ pulls).T * (U - U0)
            if group.decay:
                own -= group.decay * pulls.sum(axis=0)[:, None] * (U**2 - U0**2)
            shares[:, output, read] += own
    sources = sp.eye_array(inputs.columns.count, format="csr")[inputs.layout.sources]
    return (shares.reshape(-1, inputs.width) @ sources).reshape(*shares.shape[:2], -1)


def _mean_slopes(group: Neurons, U: Floats, U0: Floats) -> Floats:
    """For each face and row, the neuron's change while that face leads, per change of its sum."""
    shape = group.faces, len(group), -1
    first = (dense(group.weights @ U0.T) + group.bias[:, None]).reshape(shape)
    rise = dense(group.weights @ (U - U0).T).reshape(shape)
    if group.decay:
        first -= group.decay * np.sum(U0**2)
        rise -= group.decay * np.sum(U**2 - U0**2, axis=1)
    enters, leaves = _leading(first, rise)
    rise = np.where(np.abs(rise) < _SHORTEST, _SHORTEST, rise)
    before, after = (_activated(group, first + share * rise) for share in (enters, leaves))
    return (after - before) / rise.reshape(after.shape)


def _leading(first: Floats, rise: Floats) -> tuple[Floats, Floats]:
    """The stretch of the path, from 0 to 1, on which each face has the least sum."""
    enters, leaves = np.zeros(rise.shape), np.ones(rise.shape)
    for a in range(len(rise)):
        for b in range(a):
            lead, closing = first[b] - first[a], rise[a] - rise[b]
            with np.errstate(all="ignore"):  # parallel faces meet at an infinity
                meet = np.where(lead == 0, 0.0, lead / np.where(closing == 0, 0.0, closing))
            for face, ends in (a, closing >= 0), (b, closing < 0):
                np.minimum(leaves[face], meet, out=leaves[face], where=ends)
                np.maximum(enters[face], meet, out=enters[face], where=~ends)
    enters = enters.clip(max=1)
    return enters, np.maximum(leaves, enters)


def _activated(group: Neurons, sums: Floats) -> Floats:
    out = np.ascontiguousarray(sums.reshape(len(group.bias), -1))
    activate(np.zeros(len(out)), ACTIVATIONS.index(group.activation), np.zeros(len(out)), out)
    return out
