"""Batch intrinsic plasticity: slopes and biases that give each neuron exponential outputs."""

import numpy as np

from daskelm._arrays import Floats

_N_BINS = 250
_CLIP = 1e-3  # exponential targets can leave the activation's range


def plasticity(inputs: Floats, means: Floats) -> tuple[Floats, Floats]:
    """Return BIP(rand)'s slope and bias for sigmoid neurons.

    ``inputs`` has one row of synaptic inputs per neuron, and is sorted in place. Each neuron's
    sorted inputs are regressed on the logits of an exponential distribution with its one of the
    ``means``. The distribution's quantiles stand in for sorted draws from it, one per bin of
    inputs, which leaves a single sort as the cost.
    """
    n_neurons, n_rows = inputs.shape
    inputs.sort(axis=1)
    mean = inputs.mean(axis=1)
    inputs -= mean[:, None]
    edges = np.linspace(0, n_rows, min(n_rows, _N_BINS) + 1).astype(int)
    quantiles = -np.log1p(-(edges[:-1] + edges[1:]) / (2 * n_rows))
    targets = np.outer(means, quantiles).clip(_CLIP, 1 - _CLIP)
    logits = np.log(targets / (1 - targets))
    covariance = np.vecdot(np.add.reduceat(inputs, edges[:-1], axis=1), logits)
    squares = np.vecdot(inputs, inputs)
    slope = np.divide(covariance, squares, out=np.ones(n_neurons), where=squares > 1e-12 * n_rows)
    return slope, logits @ np.diff(edges) / n_rows - slope * mean
