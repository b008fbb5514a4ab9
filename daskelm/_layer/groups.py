"""The groups of columns that make up H."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import scipy.sparse as sp

from daskelm._arrays import Bools, Floats, Matrix, dense, spans, squared_norms
from daskelm._layer.activations import ACTIVATIONS

_GATHER_COST = 60  # a sparse product's time per weight, in those of a dense one


class ColumnGroup(Protocol):
    def __len__(self) -> int: ...

    def fill(self, Z: Matrix, U: Matrix, out: Floats, centre: Floats | None) -> None:
        """Write these columns of H less ``centre``, as the rows of ``out``.

        ``Z`` has a row of standardised inputs per row of data. ``U`` is what the neurons read,
        transposed, above a row of ones.
        """


@dataclass(frozen=True)
class Linear:
    """The standardised inputs themselves."""

    width: int

    def __len__(self) -> int:
        return self.width

    def fill(self, Z: Matrix, U: Matrix, out: Floats, centre: Floats | None) -> None:
        np.subtract(dense(Z), 0 if centre is None else centre, out=out.T)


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

    def compiled(self, dtype: str) -> "CompiledNeurons":
        weights, bias = self.weights, self.bias[:, None]
        if sp.issparse(weights) and _GATHER_COST * weights.nnz < np.prod(weights.shape):
            joined = sp.hstack([weights, sp.csr_array(bias)], format="csr")
        else:
            joined = np.hstack([dense(weights), bias])
        joined = (ACTIVATIONS[self.activation].slope * joined).astype(dtype)
        faces = [joined[face] for face in spans(len(bias), len(self))]
        return CompiledNeurons(self.activation, faces, self.decay)


@dataclass(frozen=True)
class CompiledNeurons:
    """Per face, the weights with the bias as a last column; sparse if a gather beats BLAS."""

    activation: str
    faces: list[Matrix]
    decay: float

    def __len__(self) -> int:
        return self.faces[0].shape[0]

    def fill(self, Z: Matrix, U: Matrix, out: Floats, centre: Floats | None) -> None:
        faces = self.faces
        if sp.issparse(U) or sp.issparse(faces[0]):
            out[:] = dense(faces[0] @ U)
        else:
            np.matmul(faces[0], U, out=out)
        for face in faces[1:]:
            np.minimum(out, dense(face @ U), out=out)
        if self.decay:
            out -= self.decay * squared_norms(U[:-1].T)
        activation = ACTIVATIONS[self.activation]
        activation.function(out, out=out)
        if activation.gain != 1:
            out *= activation.gain
        if centre is not None:
            out -= (centre - activation.offset).astype(out.dtype)[:, None]
        elif activation.offset:
            out += activation.offset
