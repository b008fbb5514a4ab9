"""Input weights: one unit-length row per neuron."""

from itertools import combinations, product
from math import comb

import numpy as np
import scipy.sparse as sp

from daskelm._arrays import Floats, Matrix

_SIGNS = {"binary": (1.0,), "ternary": (1.0, -1.0)}


def draw_weights(scheme: str, n_neurons: int, n_inputs: int, rng: np.random.Generator) -> Matrix:
    """Draw weights of shape (n_neurons, n_inputs); binary and ternary ones are sparse."""
    if scheme in _SIGNS:
        return _sparsest_first(_SIGNS[scheme], n_neurons, n_inputs, rng)
    if scheme == "triples":  # ternary weights on three inputs each
        return _level(_SIGNS["ternary"], min(3, n_inputs), n_neurons, n_inputs, rng)
    shape = (n_neurons, n_inputs)
    weights = rng.standard_normal(shape) if scheme == "gaussian" else rng.uniform(-1, 1, shape)
    weights /= np.sqrt(np.vecdot(weights, weights))[:, None]
    return weights


def _sparsest_first(
    signs: tuple[float, ...], n_neurons: int, n_inputs: int, rng: np.random.Generator
) -> Matrix:
    levels: list[Matrix] = []
    left = n_neurons
    while left and len(levels) < n_inputs:
        levels.append(_level(signs, len(levels) + 1, left, n_inputs, rng))
        left -= levels[-1].shape[0]
    weights = sp.vstack(levels, format="csr")
    copies = [weights]
    for _ in range((n_neurons - 1) // weights.shape[0]):
        copies.append(sp.csr_array(weights @ _rotation(n_inputs, rng)))
    return sp.vstack(copies, format="csr")[:n_neurons]


def _level(
    signs: tuple[float, ...], size: int, wanted: int, n_inputs: int, rng: np.random.Generator
) -> Matrix:
    """Up to ``wanted`` different vectors with ``size`` non-zeros, in random order."""
    available = comb(n_inputs, size) * len(signs) ** size
    if available <= 2 * wanted:
        level = list(product(combinations(range(n_inputs), size), product(signs, repeat=size)))
        chosen = [level[i] for i in rng.permutation(available)[:wanted]]
    else:
        # Too many to list. At least half of all draws are new, so rejection is quick.
        drawn: dict[tuple, None] = {}
        while len(drawn) < wanted:
            if 2 * size**2 > n_inputs:  # draws with replacement would mostly collide
                subsets = np.sort(rng.random((wanted, n_inputs)).argsort()[:, :size])
            else:
                subsets = np.sort(rng.integers(n_inputs, size=(wanted, size)))
                subsets = subsets[(np.diff(subsets) > 0).all(axis=1)]
            pairs = zip(subsets.tolist(), rng.choice(signs, subsets.shape).tolist(), strict=True)
            drawn.update({(tuple(subset), tuple(sign)): None for subset, sign in pairs})
        chosen = list(drawn)[:wanted]
    inputs, values = (np.ravel(part) for part in zip(*chosen, strict=True))
    starts = np.arange(len(chosen) + 1) * size
    return sp.csr_array((values / np.sqrt(size), inputs, starts), shape=(len(chosen), n_inputs))


def _rotation(n_inputs: int, rng: np.random.Generator) -> Floats:
    """A uniformly random orthogonal matrix."""
    q, r = np.linalg.qr(rng.standard_normal((n_inputs, n_inputs)))
    return q * np.sign(np.diag(r))
