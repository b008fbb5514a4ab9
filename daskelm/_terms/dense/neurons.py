"""The neurons of a hidden layer, and the warp that their inputs may first go through.

A neuron computes ``activation(weights @ u + bias)`` (van Heeswijk and Miche, 2015, equation 1).
Here u is a row of standardised inputs, or such a row after a `Warp` has shortened the inputs' heavy
tails. `Neurons` holds a group of neurons with one activation, and computes their outputs. A
*kernel* is a loop that numba has compiled.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from daskelm._math.arrays import Bools, Floats, Ints, Matrix, dense, squared_norms
from daskelm._math.kernels.columns import warp
from daskelm._math.kernels.neurons import ACTIVATIONS, activate, sparse_neurons

# Neurons that are learned from the targets have dense weights on at most this many inputs.
MAX_DENSE_INPUTS = 1024

_MIN_HEAVY_KURTOSIS = 6.1  # This is just over twice that of a normal distribution.
# Before asinh, an input is scaled to this interquartile range, within which asinh is nearly linear.
_SCALED_QUARTILE_RANGE = 0.9
# An input that has one value in most rows has no interquartile range. So that range counts as at
# least a tenth of a normal distribution's, plus a little for an input that is constant.
_MIN_QUARTILE_RANGE_PER_DEVIATION = 0.135
_MIN_QUARTILE_RANGE = 1e-3
_LINEAR_GAIN = 1e-6  # This keeps an input so near zero that asinh leaves its shape as it is.

# The kernel for sparse weights takes this many times as long per weight as a dense product does.
_SPARSE_WEIGHT_COST = 6
# With at most this many weights per neuron, that kernel is used whatever their density.
_MAX_WEIGHTS_ALWAYS_SPARSE = 4


def has_heavy_tails(Z: Floats) -> Bools:
    """Return which columns of a sample have over twice the kurtosis of a normal distribution."""
    squares = (Z - Z.mean(axis=0)) ** 2
    return np.mean(squares**2, axis=0) > _MIN_HEAVY_KURTOSIS * np.mean(squares, axis=0) ** 2


@dataclass(frozen=True)
class Warp:
    """The transform ``(asinh((z - median) * gain) - mean) / deviation`` of some inputs z.

    It is nearly linear between an input's quartiles and logarithmic far outside them, and its
    result is standardised. ``inputs`` lists the positions of the inputs that it reads, and the
    other arrays have an entry for each of those inputs.
    """

    inputs: Ints
    median: Floats
    gain: Floats
    mean: Floats
    deviation: Floats

    @classmethod
    def fit(cls, Z: Matrix, inputs: Ints, is_warped: Bools | bool = True) -> "Warp":
        """Return the warp of these ``inputs``, fitted to a sample Z of standardised rows.

        ``is_warped`` has a flag for each input, or one for all. An input whose flag is false is
        only standardised again.
        """
        values = dense(Z[:, inputs])
        lower, median, upper = np.quantile(values, [0.25, 0.5, 0.75], axis=0)
        min_range = _MIN_QUARTILE_RANGE_PER_DEVIATION * values.std(axis=0) + _MIN_QUARTILE_RANGE
        gain = _SCALED_QUARTILE_RANGE / np.maximum(upper - lower, min_range)
        gain = np.where(is_warped, gain, _LINEAR_GAIN)
        warped = np.arcsinh((values - median) * gain)
        # An infinite deviation turns an input that is constant in the sample into zeros.
        deviation = np.where(np.ptp(values, axis=0) > 0, warped.std(axis=0), np.inf)
        return cls(inputs, median, gain, warped.mean(axis=0), deviation)

    def __call__(self, Z: Matrix) -> Floats:
        """Return the warped inputs, of shape (n_rows, len(inputs))."""
        inputs = self.inputs.astype(np.int64)
        if not isinstance(Z, np.ndarray):
            Z = dense(Z[:, inputs])
            inputs = np.arange(len(inputs))
        parameters = np.array([self.median, self.gain, self.mean, self.deviation], float).T.copy()
        warped = np.empty((len(inputs), len(Z)))
        warp(np.ascontiguousarray(Z.T, float), inputs, parameters, warped)
        return warped.T

    def __getitem__(self, kept: Ints | slice) -> "Warp":
        """Return the warp of only some inputs, given by their positions within ``inputs``."""
        return Warp(*(array[kept] for array in vars(self).values()))


@dataclass(frozen=True)
class Neurons:
    """A group of neurons that compute ``activation(weights @ u + bias - decay * |u|**2)``.

    Attributes
    ----------
    activation
        The name of the activation function.
    weights : array or sparse array of shape (faces * n_neurons, n_inputs)
    bias : array of shape (faces * n_neurons,)
    decay
        Zero, except for radial basis functions ("rbf"). Their activation is the exponential, and
        the decay makes its argument a multiple of the squared distance from a centre.
    faces
        How many hyperplanes each neuron has. With several, the neuron activates the least of their
        values, so that a sigmoid is near 1 only inside the box that has them as its faces. The
        arrays hold the first face of every neuron, then the second of every neuron, and so on.
        Only the kernel `sparse_neurons` computes several faces, and it needs dense inputs.
    """

    activation: str
    weights: Matrix
    bias: Floats
    decay: float = 0.0
    faces: int = 1

    def __post_init__(self) -> None:
        # The kernels check no index, so the arrays of a damaged file must not get that far.
        if self.bias.shape != self.weights.shape[:1] or len(self.bias) % self.faces:
            raise ValueError("The biases do not fit their weights.")

    def __len__(self) -> int:
        return len(self.bias) // self.faces

    def __getitem__(self, is_kept: Bools) -> "Neurons":
        is_kept = np.tile(is_kept, self.faces)
        return replace(self, weights=self.weights[is_kept], bias=self.bias[is_kept])

    def compiled(self, dtype: str) -> "Neurons":
        """Return the group in this dtype, with sparse or dense weights, whichever is quicker."""
        weights = sp.csr_array(self.weights, dtype=dtype)
        n_planes, n_inputs = weights.shape
        max_sparse_weights = max(n_inputs / _SPARSE_WEIGHT_COST, _MAX_WEIGHTS_ALWAYS_SPARSE)
        if weights.nnz > max_sparse_weights * n_planes and self.faces == 1:
            weights = weights.toarray()
        return replace(self, weights=weights, bias=self.bias.astype(dtype))

    def write_outputs(self, U: Matrix, out: Floats, centre: Floats) -> None:
        """Write each neuron's outputs, minus its ``centre``, to its row of ``out``.

        The inputs U have shape (n_inputs, n_rows), and ``out`` has shape (n_neurons, n_rows). The
        group must have been `compiled` for the dtype of ``out``.
        """
        activation = ACTIVATIONS.index(self.activation)
        centre = centre.astype(out.dtype)
        if isinstance(U, np.ndarray) and isinstance(self.weights, np.ndarray):
            np.matmul(self.weights, U, out=out)
        elif isinstance(U, np.ndarray) and not self.decay:
            sparse_neurons(U, *self._csr_arrays, self.bias, activation, centre, out)
            return
        else:
            out[:] = dense(self.weights @ U)
        if self.decay:
            out -= self.decay * squared_norms(U.T)
        activate(self.bias, activation, centre, out)

    @cached_property
    def _csr_arrays(self) -> tuple[Ints, Ints, Floats]:
        """The ``indptr``, ``indices`` and ``data`` of sparse weights, for `sparse_neurons`.

        That kernel needs two or more entries in each row, so shorter rows are padded with zeros.
        """
        csr = self.weights
        n_zeros = (2 - np.diff(csr.indptr)).clip(0)
        row_ends = np.repeat(csr.indptr[1:], n_zeros)
        indptr = csr.indptr + np.r_[0, n_zeros.cumsum()]
        indices = np.insert(csr.indices, row_ends, 0)
        return indptr.astype(np.uint32), indices.astype(np.uint32), np.insert(csr.data, row_ends, 0)
