"""Choosing the inputs of a wide table that are worth giving to neurons.

Among thousands of inputs, a network that is trained on a sample fits the noise of the many before
it finds the few that matter. So each input is first tested alone. The test compares bins of the
input, and so sees any curve. It is made for the targets' squares too, since an input that acts
only in a product changes their spread, if not their mean.

Z, of shape (n_rows, n_inputs), holds standardised inputs, and Y the targets.
"""

import numpy as np
import scipy.sparse as sp
from scipy.special import ndtri

from daskelm._math.arrays import Bools, Floats, Ints, Matrix, dense
from daskelm._terms.dense.neurons import MAX_DENSE_INPUTS

# So many always stay, since two inputs may decide a class together though neither does alone.
_MIN_INPUTS = 256
_N_BINS = 8
_EDGES = ndtri(np.arange(_N_BINS) / _N_BINS)  # These lower edges give a normal input equal bins.
_SURE_SCORE = 4.0  # standard deviations; noise gets there for about one input in 500


def screened_inputs(Z: Matrix, Y: Floats, is_usable: Bools) -> Ints:
    """Return the usable inputs, or of many those on which the targets depend most surely."""
    inputs = np.flatnonzero(is_usable)
    if len(inputs) <= _MIN_INPUTS:
        return inputs
    if sp.issparse(Z):  # Its inputs are mostly zero or one, and a covariance tells all about those.
        covariances = dense(Z.T @ (Y - Y.mean(axis=0, dtype=float)))[inputs]
        scores, n_kept = np.linalg.norm(covariances, axis=1), MAX_DENSE_INPUTS
    else:
        scores = dependence_scores(Z, Y)[inputs]
        n_kept = int(np.clip(np.sum(scores > _SURE_SCORE), _MIN_INPUTS, MAX_DENSE_INPUTS))
    # In float32, equal scores stay equal whatever their rounding, and keep their order.
    return np.sort(inputs[np.argsort(-scores.astype(np.float32), kind="stable")[:n_kept]])


def dependence_scores(Z: Floats, Y: Floats) -> Floats:
    """Return by how many standard deviations each input's bins differ more than chance allows.

    This is a one-way analysis of variance, for the targets or their squares, whichever is larger.
    """
    Y = Y - Y.mean(axis=0, dtype=float)
    responses = np.hstack([Y, Y**2 - np.mean(Y**2, axis=0)])
    deviations = responses.std(axis=0)
    responses /= np.where(deviations, deviations, 1)
    responses = np.column_stack([np.ones(len(Y)), responses])  # The ones will count the rows.

    sums_above_edges = np.stack([np.greater(Z, edge).T @ responses for edge in _EDGES])
    sums = -np.diff(sums_above_edges, axis=0, append=0)
    counts, sums = sums[..., :1], sums[..., 1:]  # (n_bins, n_inputs, n_responses)
    chi_squares = np.sum(sums**2 / counts.clip(min=1), axis=0)
    degrees_of_freedom = (np.count_nonzero(counts, axis=0) - 1).clip(min=1)
    scores = (chi_squares - degrees_of_freedom) / np.sqrt(2 * degrees_of_freedom)
    return scores.reshape(len(scores), 2, -1).sum(axis=2).max(axis=1) / np.sqrt(Y.shape[1])
