"""The fitted hidden layer: rows in, H out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from daskelm._arrays import Bools, Floats, Matrix, Stacked, dense, spans, squared_norms
from daskelm._columns.encoder import Encoder
from daskelm._layer.warp import Warp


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
    """Neurons ``activation(weights @ z + bias - decay * |z|**2)``; only rbf ones have a decay.

    With several ``faces`` a neuron has that many rows of weights, ``len(self)`` apart, and takes
    the least of their values: a sigmoid then fires inside a box.
    """

    activation: str
    weights: Matrix
    bias: Floats
    decay: float = 0.0
    faces: int = 1

    def __len__(self) -> int:
        return len(self.bias) // self.faces

    def __getitem__(self, kept: Bools) -> "Neurons":
        kept = np.tile(kept, self.faces)
        return replace(self, weights=self.weights[kept], bias=self.bias[kept])

    def compiled(self, dtype: str) -> list[Matrix]:
        """Per face, the weights with the bias as a last column; sparse if a gather beats BLAS."""
        weights, bias = self.weights, self.bias[:, None]
        if sp.issparse(weights) and 60 * weights.nnz < np.prod(weights.shape):
            joined = sp.hstack([weights, sp.csr_array(bias)], format="csr")
        else:
            joined = np.hstack([dense(weights), bias])
        joined = (ACTIVATIONS[self.activation].slope * joined).astype(dtype)
        return [joined[face] for face in spans(len(bias), len(self))]

    def fire(self, faces: list[Matrix], inputs: Matrix, out: Floats, centre: Floats | None) -> None:
        """Write the outputs less ``centre``. Inputs, ending in ones, and outputs are a row each."""
        if sp.issparse(inputs) or sp.issparse(faces[0]):
            out[:] = dense(faces[0] @ inputs)
        else:
            np.matmul(faces[0], inputs, out=out)
        for face in faces[1:]:
            np.minimum(out, dense(face @ inputs), out=out)
        if self.decay:
            out -= self.decay * squared_norms(inputs[:-1].T)
        activation = ACTIVATIONS[self.activation]
        activation.function(out, out=out)
        if activation.gain != 1:
            out *= activation.gain
        if centre is not None:
            out -= (centre - activation.offset).astype(out.dtype)[:, None]
        elif activation.offset:
            out += activation.offset


@dataclass(frozen=True)
class Layer:
    """H holds the standardised inputs, if ``linear``, and then the groups of neurons.

    The neurons read the standardised inputs too, or what ``warp`` makes of them.
    """

    encoder: Encoder
    groups: tuple[Neurons, ...]
    linear: bool
    dtype: str
    warp: Warp | None = None

    @property
    def n_linear(self) -> int:
        return self.encoder.width if self.linear else 0

    @property
    def n_neurons(self) -> int:
        return sum(map(len, self.groups))

    @property
    def width(self) -> int:
        return self.n_linear + self.n_neurons

    def __call__(self, X: Matrix) -> Floats:
        H = np.empty((X.shape[0], self.width), self.dtype, order="F")
        self.fill(X, H)
        return H

    def fill(self, X: Matrix, out: Floats, centre: Floats | None = None) -> None:
        """Write ``H - centre`` into ``out``, which is in Fortran order."""
        Z = self.encoder(X)
        split = self.n_linear
        if self.linear:
            np.subtract(dense(Z), 0 if centre is None else centre[:split], out=out[:, :split])
        self._fire(Z, out[:, split:].T, None if centre is None else centre[split:])

    def stacked(self, X: Matrix) -> Stacked:
        """H, with the linear columns of wide sparse input left sparse."""
        if not (self.linear and self.encoder.keeps_sparse):
            return Stacked.of(self(X))
        Z = self.encoder(X)
        outputs = np.empty((self.n_neurons, X.shape[0]), self.dtype)
        self._fire(Z, outputs, None)
        return Stacked.of(outputs.T, sp.csr_array(Z))

    def batches(self, X: Matrix, n_bytes: int) -> Iterator[tuple[slice, Stacked]]:
        """Yield H in runs of rows that take about ``n_bytes``."""
        width = self.n_neurons + 1
        if not (self.encoder.keeps_sparse and sp.issparse(X)):
            width += self.encoder.width
        for span in spans(X.shape[0], max(n_bytes // (8 * width), 16)):
            yield span, self.stacked(X[span])

    def keeping(self, neurons: Bools) -> "Layer":
        groups = (group[neurons[own]] for group, own, _ in self._parts if neurons[own].any())
        return replace(self, groups=tuple(groups))

    def relevance(self, coef: Floats, unit_length: bool) -> Floats:
        """Sum ``|output weight * input weight|`` over the neurons, per table column.

        ``unit_length`` suits neurons that differ far more in steepness than in effect.
        """
        linear, strength = np.split(np.abs(coef).sum(axis=0), [self.n_linear])
        per_input = linear if self.linear else np.zeros(self.encoder.width)
        for group, own, _ in self._parts:
            sizes, shares = abs(group.weights), np.tile(strength[own], group.faces)
            if unit_length:
                shares /= np.sqrt(squared_norms(sizes)).clip(1e-100) * group.faces
            per_input[self.warp.inputs if self.warp else slice(None)] += sizes.T @ shares
        return np.bincount(self.encoder.sources, per_input * (self.encoder.gain > 0))

    def _fire(self, Z: Matrix, out: Floats, centre: Floats | None) -> None:
        Z = Z if self.warp is None else self.warp(Z)
        if sp.issparse(Z):
            inputs = sp.vstack([Z.T.tocsr(), sp.csr_array(np.ones((1, Z.shape[0])))], format="csr")
        else:
            inputs = np.empty((Z.shape[1] + 1, len(Z)), self.dtype)
            inputs[:-1], inputs[-1] = Z.T, 1
        for group, own, faces in self._parts:
            group.fire(faces, inputs, out[own], None if centre is None else centre[own])

    @cached_property
    def _parts(self) -> list[tuple[Neurons, slice, list[Matrix]]]:
        """Each group, its place among the neurons, and its compiled weights."""
        ends = np.cumsum([len(group) for group in self.groups], dtype=int).tolist()
        return [
            (group, slice(end - len(group), end), group.compiled(self.dtype))
            for group, end in zip(self.groups, ends, strict=True)
        ]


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
            layer = layer.keeping(used[layer.n_linear :])
        return cls(layer, np.ascontiguousarray(coef[:, used].T), intercept)

    def __call__(self, X: Matrix) -> Floats:
        scores = np.empty((X.shape[0], len(self.intercept)))
        # No product here is large enough to gain from batches that leave the cache.
        for span, H in self.layer.batches(X, 2**21):
            scores[span] = H @ self.coef
        return scores + self.intercept
