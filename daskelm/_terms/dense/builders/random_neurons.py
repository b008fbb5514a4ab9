"""Random neurons: binary and ternary weights, and batch intrinsic plasticity.

Sections here are those of paper 1, van Heeswijk and Miche (2015). Binary weights are 0 or 1, and
ternary weights are -1, 0 or 1, before they are normalised.

A neuron computes ``activation(slope * (weights @ z) + bias)`` for a row z of standardised inputs.
It is made in two steps, neither of which looks at the targets.

1. `draw_weights` gives it a direction of unit length: binary (section 3.2), ternary (section 3.3),
   Gaussian or uniform.
2. `scale_neurons` gives it a slope and a bias, from its *projections* ``weights @ z`` on a sample Z
   of rows. The paper calls those its synaptic inputs. For a sigmoid or tanh, this step is by
   default `batch_intrinsic_plasticity` (BIP, section 2.5.2).

Radial basis functions have a centre in place of a direction, and are made in one step.

A seed must always give the same layer, so the order of the random draws here must not change.
"""

from itertools import combinations, product
from math import comb

import numpy as np
import scipy.sparse as sp

from daskelm._math.arrays import Bools, Floats, Matrix, dense, spans, squared_norms
from daskelm._terms.dense.neurons import Neurons
from daskelm._terms.dense.options import INVERTIBLE_ACTIVATIONS

_SIGNS = {"binary": (1.0,), "ternary": (1.0, -1.0)}  # These are the non-zero weights.
# In this scheme for wide tables, every neuron has three inputs. Ternary weights in the paper's
# order would be used up on single inputs there.
THREE_INPUT_TERNARY = "three-input ternary"

_MAX_NEURONS_AT_ONCE = 128  # Their projections of the whole sample are held in memory.
_MIN_VARIANCE = 1e-12  # Values that vary less than this are taken to be constant.
_MAX_BIP_BINS = 250
_BIP_MARGIN = 1e-3  # Exponential targets can exceed 1, so they are kept this far inside (0, 1).
_FOURIER_FREQUENCIES = 0.3, 3  # This range is in radians per standard deviation of a projection.
# A neuron's bend, where its activation's argument is zero, lies at one sampled row, moved by up to
# this share of the way towards another. Neurons on an input with few distinct values would
# otherwise be copies of each other.
_MAX_BEND_SHIFT = 0.2


def draw_neurons(
    Z: Matrix,
    is_usable: Bools,
    n_neurons: int,
    scheme: str,
    activation: str,
    scale: str | float,
    rng: np.random.Generator,
) -> Neurons:
    """Return random neurons that suit the sample Z, with weights only on the usable inputs.

    Z has shape (n_rows, n_inputs), and the mask ``is_usable`` has shape (n_inputs,). If no input is
    usable, the neurons read all of them. ``scheme`` is as in `draw_weights`, and ``scale`` as in
    `scale_neurons`.
    """
    if activation == "rbf":
        return _radial_basis_functions(Z, n_neurons, scale, rng)
    if not is_usable.any():
        is_usable = ~is_usable
    weights = draw_weights(scheme, n_neurons, int(is_usable.sum()), rng)
    if not is_usable.all():
        weights = weights @ sp.eye_array(len(is_usable), format="csr")[is_usable]
    return scale_neurons(Z, weights, activation, scale, rng)


def draw_weights(scheme: str, n_neurons: int, n_inputs: int, rng: np.random.Generator) -> Matrix:
    """Return weights of shape (n_neurons, n_inputs), with rows of unit length.

    The ``scheme`` is "binary", "ternary" or `THREE_INPUT_TERNARY`, which give a sparse array, or
    "gaussian" or "uniform".
    """
    if scheme in _SIGNS:
        return binary_ternary_weights(_SIGNS[scheme], n_neurons, n_inputs, rng)
    if scheme == THREE_INPUT_TERNARY:
        return _distinct_weights(_SIGNS["ternary"], min(3, n_inputs), n_neurons, n_inputs, rng)
    shape = (n_neurons, n_inputs)
    weights = rng.standard_normal(shape) if scheme == "gaussian" else rng.uniform(-1, 1, shape)
    weights /= np.sqrt(np.vecdot(weights, weights))[:, None]
    return weights


def binary_ternary_weights(
    signs: tuple[float, ...], n_neurons: int, n_inputs: int, rng: np.random.Generator
) -> Matrix:
    """Return binary or ternary weights, the sparsest first (paper 1, algorithm 4).

    All vectors with one non-zero entry come first, then all with two, and so on. Those entries have
    the given ``signs``. If the vectors run out, randomly rotated copies of them follow.
    """
    by_sparsity = []
    n_missing = n_neurons
    for n_nonzero in range(1, n_inputs + 1):
        by_sparsity.append(_distinct_weights(signs, n_nonzero, n_missing, n_inputs, rng))
        n_missing -= by_sparsity[-1].shape[0]
        if not n_missing:
            break
    weights = sp.vstack(by_sparsity, format="csr")
    n_copies = (n_neurons - 1) // weights.shape[0]
    copies = [sp.csr_array(weights @ _random_rotation(n_inputs, rng)) for _ in range(n_copies)]
    return sp.vstack([weights, *copies], format="csr")[:n_neurons]


def _distinct_weights(
    signs: tuple[float, ...], n_nonzero: int, n_wanted: int, n_inputs: int, rng: np.random.Generator
) -> Matrix:
    """Return up to ``n_wanted`` distinct unit vectors with ``n_nonzero`` non-zeros, shuffled."""
    # Until the end, a vector is a pair of tuples: its inputs, and their signs.
    n_possible = comb(n_inputs, n_nonzero) * len(signs) ** n_nonzero
    if n_possible <= 2 * n_wanted:
        possible = list(
            product(combinations(range(n_inputs), n_nonzero), product(signs, repeat=n_nonzero))
        )
        vectors = [possible[index] for index in rng.permutation(n_possible)[:n_wanted]]
    else:
        # There are too many to list. At least half of all draws are new, so rejection is quick.
        drawn: dict[tuple, None] = {}  # This serves as a set that keeps its order.
        while len(drawn) < n_wanted:
            if 2 * n_nonzero**2 > n_inputs:  # Most draws with replacement would repeat an input.
                subsets = np.sort(rng.random((n_wanted, n_inputs)).argsort()[:, :n_nonzero])
            else:
                subsets = np.sort(rng.integers(n_inputs, size=(n_wanted, n_nonzero)))
                subsets = subsets[(np.diff(subsets) > 0).all(axis=1)]
            pairs = zip(subsets.tolist(), rng.choice(signs, subsets.shape).tolist(), strict=True)
            drawn.update({(tuple(subset), tuple(sign)): None for subset, sign in pairs})
        vectors = list(drawn)[:n_wanted]
    indices, data = map(np.ravel, zip(*vectors, strict=True))
    indptr = np.arange(len(vectors) + 1) * n_nonzero
    return sp.csr_array((data / np.sqrt(n_nonzero), indices, indptr), (len(vectors), n_inputs))


def _random_rotation(n_inputs: int, rng: np.random.Generator) -> Floats:
    """Return a uniformly random orthogonal matrix."""
    q, r = np.linalg.qr(rng.standard_normal((n_inputs, n_inputs)))
    return q * np.sign(np.diag(r))


def scale_neurons(
    Z: Matrix, weights: Matrix, activation: str, scale: str | float, rng: np.random.Generator
) -> Neurons:
    """Return neurons in the directions of ``weights``, with slopes and biases that suit Z.

    ``scale`` is the slope of all neurons, or "auto" or "bip" to find each one's slope from Z.
    """
    scalings = []
    for batch in spans(weights.shape[0], _MAX_NEURONS_AT_ONCE):
        directions = weights[batch] if sp.issparse(Z) else dense(weights[batch])
        projections = np.ascontiguousarray(dense(directions @ Z.T))
        scalings.append(_slopes_and_biases(projections, activation, scale, rng))
    slopes, biases = np.hstack(scalings)
    return Neurons(activation, sp.diags_array(slopes) @ weights, biases)


def _slopes_and_biases(
    projections: Floats, activation: str, scale: str | float, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Return the neurons' slopes and biases, for ``projections`` of shape (n_neurons, n_rows)."""
    n_neurons, n_rows = len(projections), projections.shape[1]
    if isinstance(scale, str) and activation in INVERTIBLE_ACTIVATIONS:
        # A random mean for each neuron makes this the paper's BIP(rand).
        slopes, biases = batch_intrinsic_plasticity(projections, rng.random(n_neurons))
        # tanh(x / 2) is sigmoid(x), stretched to run from -1 to 1.
        return (slopes / 2, biases / 2) if activation == "tanh" else (slopes, biases)
    if isinstance(scale, str):
        variances = projections.var(axis=1)
        slopes = 1 / np.sqrt(np.where(variances > _MIN_VARIANCE, variances, 1))
        if activation == "fourier":
            low, high = np.log(_FOURIER_FREQUENCIES)
            slopes *= np.exp(rng.uniform(low, high, n_neurons))
    else:
        slopes = np.full(n_neurons, scale)
    if activation == "fourier":
        phases = rng.uniform(0, 2 * np.pi, n_neurons)
        return slopes, phases - slopes * projections.mean(axis=1)

    # Each neuron bends at a random quantile of its projections, so none is flat or linear for all.
    projections.sort(axis=1)
    ranks = rng.integers(n_rows, size=(n_neurons, 2))
    first, second = np.take_along_axis(projections, ranks, axis=1).T
    bends = first + rng.uniform(0, _MAX_BEND_SHIFT, n_neurons) * (second - first)
    return slopes, -slopes * bends


def batch_intrinsic_plasticity(projections: Floats, means: Floats) -> tuple[Floats, Floats]:
    """Return the slopes and biases with which sigmoid neurons' outputs are roughly exponential.

    This is section 2.5.2 of paper 1. ``projections`` has shape (n_neurons, n_rows), and is
    overwritten. Each neuron's targets are sorted values of an exponential distribution, whose mean
    is its entry in ``means``. Their logits are regressed on its sorted projections.

    The paper draws and sorts a target for each row. Here all rows in a bin of sorted projections
    share the distribution's quantile at the middle of that bin, so only one sort is needed.
    """
    n_neurons, n_rows = projections.shape
    projections.sort(axis=1)
    centres = projections.mean(axis=1)
    projections -= centres[:, None]

    edges = np.linspace(0, n_rows, min(n_rows, _MAX_BIP_BINS) + 1).astype(int)
    quantiles = -np.log1p(-(edges[:-1] + edges[1:]) / (2 * n_rows))
    targets = np.outer(means, quantiles).clip(_BIP_MARGIN, 1 - _BIP_MARGIN)
    logits = np.log(targets / (1 - targets))

    products = np.vecdot(np.add.reduceat(projections, edges[:-1], axis=1), logits)
    squares = np.vecdot(projections, projections)
    varies = squares > _MIN_VARIANCE * n_rows
    slopes = np.divide(products, squares, out=np.ones(n_neurons), where=varies)
    return slopes, logits @ np.diff(edges) / n_rows - slopes * centres


def _radial_basis_functions(
    Z: Matrix, n_neurons: int, scale: str | float, rng: np.random.Generator
) -> Neurons:
    """Return the Gaussian neurons ``exp(-scale**2 * |z - centre|**2)``, centred on rows of Z.

    If ``scale`` is "auto", its square is the reciprocal of the inputs' total variance.
    """
    n_rows = Z.shape[0]
    if n_neurons <= n_rows:
        centres = Z[:n_neurons]
    else:
        # Once every row is a centre, each further one lies between two random rows.
        first, second = rng.integers(n_rows, size=(2, n_neurons))
        first[:n_rows] = second[:n_rows] = np.arange(n_rows)
        shares = rng.random(n_neurons)
        centres = sp.diags_array(shares) @ Z[first] + sp.diags_array(1 - shares) @ Z[second]
    if isinstance(scale, str):
        variance = squared_norms(Z).mean() - np.sum(Z.mean(axis=0) ** 2)
        decay = 1 / variance if variance > _MIN_VARIANCE else 1.0
    else:
        decay = scale**2
    # Expanding the squared distance gives the weights, the bias and the term in |z|**2.
    return Neurons("rbf", 2 * decay * centres, -decay * squared_norms(centres), float(decay))
