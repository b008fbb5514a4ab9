"""The fitted hidden layer: rows in, H out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from daskelm._math.arrays import Bools, Floats, Matrix, Stacked, dense, spans, squared_norms
from daskelm._math.encoder import Encoder


class _Activation(NamedTuple):
    """``gain * function(slope * z) + offset``, where ``function`` takes ``out``."""

    function: Callable[..., Floats]
    slope: float = 1.0
    gain: float = 1.0
    offset: float = 0.0


def _relu(z: Floats, out: Floats) -> Floats:
    return np.maximum(z, 0, out=out)


def _bump(z: Floats, out: Floats) -> Floats:
    # Below this, products of two outputs are denormal in float32, which stalls the processor.
    return np.exp(np.maximum(z, -40, out=out), out=out)


ACTIVATIONS = {
    # NumPy's tanh is vectorised, and several times as fast as SciPy's expit.
    "sigmoid": _Activation(np.tanh, slope=0.5, gain=0.5, offset=0.5),
    "tanh": _Activation(np.tanh),
    "relu": _Activation(_relu),
    "fourier": _Activation(np.cos),
    "rbf": _Activation(_bump),
}


@dataclass(frozen=True)
class Neurons:
    """Neurons ``activation(weights @ z + bias - decay * |z|**2)``; only rbf ones have a decay."""

    activation: str
    weights: Matrix
    bias: Floats
    decay: float = 0.0

    def __len__(self) -> int:
        return len(self.bias)

    def __getitem__(self, kept: Bools) -> "Neurons":
        return replace(self, weights=self.weights[kept], bias=self.bias[kept])


@dataclass(frozen=True)
class Layer:
    """H holds the standardised inputs, if ``linear``, and then the neurons."""

    encoder: Encoder
    neurons: Neurons
    linear: bool
    dtype: str

    @property
    def n_linear(self) -> int:
        return self.encoder.width if self.linear else 0

    @property
    def width(self) -> int:
        return self.n_linear + len(self.neurons)

    def __call__(self, X: Matrix) -> Floats:
        H = np.empty((X.shape[0], self.width), self.dtype, order="F")
        self.fill(X, H)
        return H

    def fill(self, X: Matrix, out: Floats, centre: Floats | None = None) -> None:
        """Write ``H - centre`` into ``out``, which is in Fortran order."""
        Z = self.encoder(X)
        split = self.n_linear
        if self.linear:
            out[:, :split] = dense(Z) if centre is None else dense(Z) - centre[:split]
        self._fire(Z, out[:, split:].T, None if centre is None else centre[split:])

    def stacked(self, X: Matrix) -> Stacked:
        """H, with the linear columns of wide sparse input left sparse."""
        if not (self.linear and self.encoder.keeps_sparse):
            return Stacked.of(self(X))
        Z = self.encoder(X)
        outputs = np.empty((len(self.neurons), X.shape[0]), self.dtype)
        self._fire(Z, outputs, None)
        return Stacked.of(outputs.T, sp.csr_array(Z))

    def batches(self, X: Matrix, n_bytes: int) -> Iterator[tuple[slice, Stacked]]:
        """Yield H in runs of rows that take about ``n_bytes``."""
        width = len(self.neurons) + 1
        if not (self.encoder.keeps_sparse and sp.issparse(X)):
            width += self.encoder.width
        for span in spans(X.shape[0], max(n_bytes // (8 * width), 16)):
            yield span, self.stacked(X[span])

    def relevance(self, coef: Floats) -> Floats:
        """Sum ``|output weight * input weight|`` over the neurons, per table column."""
        strength = np.abs(coef).sum(axis=0)
        per_input = abs(self.neurons.weights).T @ strength[self.n_linear :]
        if self.linear:
            per_input = per_input + strength[: self.n_linear]
        return np.bincount(self.encoder.sources, per_input * (self.encoder.gain > 0))

    def _fire(self, Z: Matrix, out: Floats, centre: Floats | None) -> None:
        """Write the neurons' outputs less ``centre``, a neuron per row of ``out``."""
        activation = ACTIVATIONS[self.neurons.activation]
        if sp.issparse(Z) or sp.issparse(self._weights):
            out[:] = dense(self._weights[:, :-1] @ Z.T)
            out += activation.slope * self.neurons.bias[:, None]
        else:
            inputs = np.ones((len(Z), Z.shape[1] + 1), self.dtype)
            inputs[:, :-1] = Z
            np.matmul(self._weights, inputs.T, out=out)
        if self.neurons.decay:
            out -= self.neurons.decay * squared_norms(Z)
        activation.function(out, out=out)
        if activation.gain != 1:
            out *= activation.gain
        if centre is not None:
            out -= (centre - activation.offset).astype(self.dtype)[:, None]
        elif activation.offset:
            out += activation.offset

    @cached_property
    def _weights(self) -> Matrix:
        """The weights with the bias as a last column, sparse only where a gather beats BLAS."""
        weights, bias = self.neurons.weights, self.neurons.bias[:, None]
        if sp.issparse(weights) and 60 * weights.nnz < np.prod(weights.shape):
            joined = sp.hstack([weights, sp.csr_array(bias)], format="csr")
        else:
            joined = np.hstack([dense(weights), bias])
        return (ACTIVATIONS[self.neurons.activation].slope * joined).astype(self.dtype)


@dataclass(frozen=True)
class Predictor:
    """A layer and its read-out, without the neurons that no output uses."""

    layer: Layer
    coef: Floats
    intercept: Floats

    @classmethod
    def of(cls, layer: Layer, coef: Floats, intercept: Floats) -> "Predictor":
        used = np.count_nonzero(coef, axis=0) > 0
        used[: layer.n_linear] = True
        if not used.all():
            layer = replace(layer, neurons=layer.neurons[used[layer.n_linear :]])
        return cls(layer, np.ascontiguousarray(coef[:, used].T), intercept)

    def __call__(self, X: Matrix) -> Floats:
        scores = np.empty((X.shape[0], len(self.intercept)))
        # No product here is large enough to gain from batches that leave the cache.
        for span, H in self.layer.batches(X, 2**22):
            scores[span] = H @ self.coef
        return scores + self.intercept
