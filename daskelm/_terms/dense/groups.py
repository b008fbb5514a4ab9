"""The groups of columns that make up H, and the transform that pulls in the inputs' tails."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import scipy.sparse as sp

from daskelm._math.arrays import Bools, Floats, Ints, Matrix, dense, spans, squared_norms
from daskelm._math.kernels.columns import warp
from daskelm._math.kernels.neurons import ACTIVATIONS, activate, sparse_neurons


def heavy_tailed(Z: Floats) -> Bools:
    """Which columns of a sample have over twice the kurtosis of a normal distribution."""
    squares = (Z - Z.mean(axis=0)) ** 2
    return np.mean(squares**2, axis=0) > 6.1 * np.mean(squares, axis=0) ** 2


@dataclass(frozen=True)
class Warp:
    """``asinh`` of some inputs about their medians, standardised again.

    It is nearly linear between the quartiles, and logarithmic far outside them.
    """

    inputs: Ints
    median: Floats
    gain: Floats
    mean: Floats
    deviation: Floats

    @classmethod
    def fit(cls, Z: Matrix, inputs: Ints, bent: Bools | bool = True) -> "Warp":
        """Learn from a sample of standardised rows. Inputs that are not ``bent`` stay linear."""
        values = dense(Z[:, inputs])
        low, median, high = np.quantile(values, [0.25, 0.5, 0.75], axis=0)
        # The floor serves inputs that have one value in most rows.
        gain = 0.9 / np.maximum(high - low, 0.135 * values.std(axis=0) + 1e-3)
        gain = np.where(bent, gain, 1e-6)
        warped = np.arcsinh((values - median) * gain)
        deviation = warped.std(axis=0)
        return cls(
            inputs,
            median,
            gain,
            warped.mean(axis=0),
            np.where(np.ptp(values, axis=0) > 0, deviation, np.inf),
        )

    def __call__(self, Z: Matrix) -> Floats:
        inputs, U = self.inputs.astype(np.int64), np.empty((len(self.inputs), Z.shape[0]))
        if not isinstance(Z, np.ndarray):
            Z, inputs = dense(Z[:, inputs]), np.arange(len(inputs))
        table = np.array([self.median, self.gain, self.mean, self.deviation], float).T.copy()
        warp(np.ascontiguousarray(Z.T, float), inputs, table, U)
        return U.T

    def __getitem__(self, kept: Ints) -> "Warp":
        return Warp(*(part[kept] for part in vars(self).values()))


_GATHER_COST = 6  # the kernel's time per weight, in those of a dense product


class ColumnGroup(Protocol):
    def __len__(self) -> int: ...

    def fill(self, Z: Matrix, U: Matrix, out: Floats, centre: Floats | None) -> None:
        """Write these columns of H less ``centre``, as the rows of ``out``.

        ``Z`` has a row of standardised inputs per row of data. ``U`` is what the neurons read,
        transposed.
        """


@dataclass(frozen=True)
class Linear:
    """The standardised inputs themselves."""

    width: int

    def __len__(self) -> int:
        return self.width

    def fill(self, Z: Matrix, U: Matrix, out: Floats, centre: Floats | None) -> None:
        np.subtract(dense(Z).T, 0.0 if centre is None else centre[:, None], out=out)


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

    def __post_init__(self) -> None:
        """The kernel checks no index, so a file's numbers must not lead outside the arrays."""
        if self.bias.shape != self.weights.shape[:1] or len(self.bias) % self.faces:
            raise ValueError("The biases do not fit their weights.")

    def __len__(self) -> int:
        return len(self.bias) // self.faces

    def __getitem__(self, kept: Bools) -> "Neurons":
        kept = np.tile(kept, self.faces)
        return replace(self, weights=self.weights[kept], bias=self.bias[kept])

    def compiled(self, dtype: str) -> "CompiledNeurons":
        rows = sp.csr_array(self.weights)
        few = _GATHER_COST * rows.nnz < np.prod(rows.shape) or rows.nnz <= 4 * rows.shape[0]
        weights = rows.astype(dtype) if few else np.asarray(dense(self.weights), dtype)
        return CompiledNeurons(
            ACTIVATIONS.index(self.activation),
            [weights[face] for face in spans(len(self.bias), len(self))],
            _in_pairs(weights) if few and not self.decay else None,
            self.bias.astype(dtype),
            self.decay,
        )


@dataclass(frozen=True)
class CompiledNeurons:
    """Each face's weights; and all of them as the kernel gathers them, if that beats a product."""

    activation: int
    faces: list[Matrix]
    gathered: tuple[Ints, Ints, Floats] | None
    bias: Floats
    decay: float

    def __len__(self) -> int:
        return self.faces[0].shape[0]

    def fill(self, Z: Matrix, U: Matrix, out: Floats, centre: Floats | None) -> None:
        centre = np.zeros(len(out), out.dtype) if centre is None else centre.astype(out.dtype)
        if self.gathered and isinstance(U, np.ndarray):
            sparse_neurons(U, *self.gathered, self.bias, self.activation, centre, out)
            return
        (first, *others), biases = self.faces, self.bias.reshape(len(self.faces), -1)
        if sp.issparse(U) or sp.issparse(first):
            out[:] = dense(first @ U)
        else:
            np.matmul(first, U, out=out)
        for face, bias in zip(others, biases[1:] - biases[0], strict=True):
            np.minimum(out, dense(face @ U) + bias[:, None], out=out)
        if self.decay:
            out -= self.decay * squared_norms(U.T)
        activate(biases[0], self.activation, centre, out)


def _in_pairs(weights: sp.csr_array) -> tuple[Ints, Ints, Floats]:
    """CSR's three arrays, with zeros added to rows of under two weights."""
    counts = np.diff(weights.indptr)
    starts = np.r_[0, np.cumsum(counts.clip(2))]
    inputs, values = np.zeros(starts[-1], np.uint32), np.zeros(starts[-1], weights.dtype)
    places = np.arange(weights.nnz) + np.repeat(starts[:-1] - weights.indptr[:-1], counts)
    inputs[places], values[places] = weights.indices, weights.data
    return starts.astype(np.uint32), inputs, values
