"""Drawing neurons and scaling them to a sample of standardised inputs."""

import numpy as np
import scipy.sparse as sp

from daskelm._arrays import Bools, Floats, Matrix, dense, spans, squared_norms
from daskelm._builders.plasticity import plasticity
from daskelm._builders.weights import draw_weights
from daskelm._layer.groups import Neurons
from daskelm._layer.options import INVERTIBLE
from daskelm._rows.runtime import on_threads


def draw_neurons(
    Z: Matrix,
    varies: Bools,
    n_neurons: int,
    scheme: str,
    activation: str,
    scale: str | float,
    rng: np.random.Generator,
) -> Neurons:
    """Draw neurons over the inputs that vary, given a sample ``Z`` of them."""
    if activation == "rbf":
        return _bumps(Z, n_neurons, scale, rng)
    varies = varies if varies.any() else ~varies
    weights = draw_weights(scheme, n_neurons, int(varies.sum()), rng)
    if not varies.all():
        weights = weights @ sp.eye_array(len(varies), format="csr")[varies]
    return scale_neurons(Z, weights, activation, scale, rng)


def scale_neurons(
    Z: Matrix, weights: Matrix, activation: str, scale: str | float, rng: np.random.Generator
) -> Neurons:
    """Give directions their slopes and biases."""
    runs, stretch = list(spans(weights.shape[0], 128)), 1
    if isinstance(scale, str) and activation in INVERTIBLE:
        means = rng.random(weights.shape[0])
        parts = on_threads(lambda run: plasticity(_project(weights[run], Z), means[run]), runs)
        stretch = 2 if activation == "tanh" else 1  # tanh(z / 2) is the sigmoid over (-1, 1)
    else:
        parts = [_slopes_and_biases(_project(weights[r], Z), activation, scale, rng) for r in runs]
    slope, bias = (np.concatenate(own) / stretch for own in zip(*parts, strict=True))
    return Neurons(activation, sp.diags_array(slope) @ weights, bias)


def _project(weights: Matrix, Z: Matrix) -> Floats:
    if not sp.issparse(Z):
        weights = dense(weights)
    return np.ascontiguousarray(dense(weights @ Z.T))


def _slopes_and_biases(
    inputs: Floats, activation: str, scale: str | float, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    n_neurons, n_rows = inputs.shape
    if not isinstance(scale, str):
        slope = np.full(n_neurons, scale)
    else:
        spread = inputs.std(axis=1)
        slope = 1 / np.where(spread > 1e-6, spread, 1)
        if activation == "fourier":
            slope *= np.exp(rng.uniform(np.log(0.3), np.log(3), n_neurons))
    if activation == "fourier":
        return slope, rng.uniform(0, 2 * np.pi, n_neurons) - slope * inputs.mean(axis=1)
    # Each neuron turns at a random quantile of its inputs, so none is idle or linear throughout.
    inputs.sort(axis=1)
    pair = np.take_along_axis(inputs, rng.integers(n_rows, size=(n_neurons, 2)), axis=1)
    return slope, -slope * (pair[:, 0] + rng.uniform(0, 0.2, n_neurons) * np.diff(pair)[:, 0])


def _bumps(Z: Matrix, n_neurons: int, scale: str | float, rng: np.random.Generator) -> Neurons:
    """Gaussian neurons ``exp(-scale**2 * |z - centre|**2)``, centred on sampled rows."""
    n_rows = Z.shape[0]
    if n_neurons <= n_rows:
        centres = Z[:n_neurons]
    else:
        # Once every row is a centre, further ones lie between two rows.
        ends = rng.integers(n_rows, size=(2, n_neurons))
        ends[:, :n_rows] = np.arange(n_rows)
        share = rng.random(n_neurons)
        centres = sp.diags_array(share) @ Z[ends[0]] + sp.diags_array(1 - share) @ Z[ends[1]]
    if isinstance(scale, str):
        variance = squared_norms(Z).mean() - np.sum(Z.mean(axis=0) ** 2)
        decay = 1 / variance if variance > 1e-12 else 1.0
    else:
        decay = scale**2
    return Neurons("rbf", 2 * decay * centres, -decay * squared_norms(centres), float(decay))
