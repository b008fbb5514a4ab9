"""The fitted hidden layer of an Extreme Learning Machine, which turns rows into a matrix H.

Sections and equations here are those of paper 1, van Heeswijk and Miche (2015).

H has a row for each row of data and a column for each neuron (section 2.2, equation 4).
Before those columns it may have *linear* ones, which are the inputs themselves (section 3.4). The
steps from a table to H are::

    X  the table's columns, as numbers
    Z  the inputs: X standardised, with indicators for categories and for missing values
    U  what the neurons read: Z itself, or Z warped to shorten its heavy tails
    H  the columns of Z, and then the neurons' outputs

H is never held whole. It is made in batches of rows, as a `Stacked` matrix, whose linear columns
can stay sparse. A model's scores are a linear function of H, which is called the *read-out*.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.inputs import Inputs
from daskelm._data.rows.rows import Rows
from daskelm._data.split.roles import ShapingRows
from daskelm._math.arrays import (
    FLOAT_BYTES,
    Bools,
    Floats,
    Matrix,
    Stacked,
    dense,
    spans,
    squared_norms,
    take_rows,
)
from daskelm._terms.dense.neurons import Neurons, Warp

# A batch of this size stays in the CPU's cache, and prediction would gain nothing from more rows.
BATCH_BYTES = 2**21
BATCH_ROWS = 1024  # This suits work on H whose speed and memory are not critical.
_MIN_BATCH_ROWS = 16


class Batch(NamedTuple):
    """H for a slice of ``rows``.

    ``padded`` is H's dense columns, in the same memory, with any uninitialised columns before and
    after them that the caller of `Layer.batches` asked for as ``spare``.
    """

    rows: slice
    H: Stacked
    padded: Floats


@dataclass(frozen=True)
class Layer:
    """A hidden layer, which is a function from X to H.

    Attributes
    ----------
    inputs
        The scaler that turns X into Z.
    neurons
        The groups of neurons, in the order of their columns in H.
    linear
        Whether H begins with the columns of Z.
    dtype
        The dtype of H, "float32" or "float64".
    warp
        The transform from Z to U, or ``None`` if the neurons read Z.
    """

    inputs: Inputs
    neurons: tuple[Neurons, ...]
    linear: bool
    dtype: str
    warp: Warp | None = None

    def __post_init__(self) -> None:
        n_inputs = len(self.warp.inputs) if self.warp else self.inputs.width
        if any(group.weights.shape[1] != n_inputs for group in self.neurons):
            raise ValueError("The neurons do not fit their inputs.")

    @property
    def n_linear(self) -> int:
        """The number of linear columns of H."""
        return self.inputs.width if self.linear else 0

    @cached_property
    def n_neurons(self) -> int:
        return sum(map(len, self.neurons))

    @cached_property
    def width(self) -> int:
        """The number of columns of H."""
        return self.n_linear + self.n_neurons

    @property
    def dense_width(self) -> int:
        """The number of columns of H, not counting linear ones that can stay sparse."""
        return self.n_neurons if self.inputs.keeps_sparse else self.width

    @property
    def neuron_inputs(self) -> np.ndarray | slice:
        """The index of the columns of Z that U is made from."""
        return self.warp.inputs if self.warp else slice(None)

    def batches(
        self,
        X: Matrix,
        max_rows: int,
        *,
        sparse: bool = False,
        centre: Floats | None = None,
        spare: tuple[int, int] = (0, 0),
        X_in_range: Floats | None = None,
    ) -> Iterator[Batch]:
        """Yield H in batches of up to ``max_rows`` rows. Each batch overwrites the one before.

        Parameters
        ----------
        sparse
            Whether the linear columns of wide, sparse data may stay sparse.
        centre
            A value to subtract from each dense column of H.
        spare
            How many columns `Batch.padded` gets before H and after it, for the caller to fill.
        X_in_range
            A copy of X in which values outside the training range are replaced. If it is given,
            the numeric inputs are read from it, and only derived ones, such as weekdays, from X.
        """
        sparse = sparse and self.linear and self.inputs.keeps_sparse
        n_dense_linear = 0 if sparse else self.n_linear
        width = n_dense_linear + self.n_neurons
        if centre is None:
            centre = np.zeros(width)
        padded_width = width + sum(spare)
        buffer = np.empty(min(max_rows, X.shape[0]) * padded_width, self.dtype)

        for rows in spans(X.shape[0], max_rows):
            Z = self.inputs(X[rows], take_rows(X_in_range, rows))
            # The kernels work on one column at a time, so these matrices are all transposed.
            padded = buffer[: Z.shape[0] * padded_width].reshape(padded_width, Z.shape[0])
            columns = padded[spare[0] : spare[0] + width]
            U: Matrix = self.warp(Z) if self.warp else Z
            U = U.T.tocsr() if sp.issparse(U) else np.ascontiguousarray(U.T, self.dtype)

            if n_dense_linear:
                np.subtract(dense(Z).T, centre[:n_dense_linear, None], out=columns[:n_dense_linear])
            start = n_dense_linear
            for group in self._compiled_neurons:
                stop = start + len(group)
                group.write_outputs(U, columns[start:stop], centre[start:stop])
                start = stop
            yield Batch(rows, Stacked.of(columns.T, sp.csr_array(Z) if sparse else None), padded.T)

    def batch_rows(self, X: Matrix, n_bytes: int) -> int:
        """Return how many rows of H and Z fit into ``n_bytes`` in ``batches(sparse=True)``."""
        stays_sparse = self.inputs.keeps_sparse and sp.issparse(X)
        n_values = self.n_neurons + 1 + (0 if stays_sparse else self.inputs.width)
        return max(n_bytes // (FLOAT_BYTES * n_values), _MIN_BATCH_ROWS)

    def __call__(self, X: Matrix, *, sparse: bool = False) -> Stacked:
        """Return H for all rows of X at once."""
        return next(self.batches(X, X.shape[0], sparse=sparse)).H

    def with_neurons(self, is_kept: Bools) -> "Layer":
        """Return the layer with only the neurons that a mask of shape (n_neurons,) selects."""
        groups = (group[mask] for group, mask in self.by_group(is_kept) if mask.any())
        return replace(self, neurons=tuple(groups))

    def with_first_neurons(self, count: int) -> "Layer":
        """Return the layer without the neurons after the first ``count``."""
        return self.with_neurons(np.arange(self.n_neurons) < count)

    def by_group(self, per_neuron: np.ndarray) -> Iterator[tuple[Neurons, np.ndarray]]:
        """Yield each group of neurons with its part of an array that has a row per neuron."""
        for group in self.neurons:
            yield group, per_neuron[: len(group)]
            per_neuron = per_neuron[len(group) :]

    def relevance(self, coef: Floats, unit_length: bool) -> Floats:
        """Return the relevance of each column of X (paper 1, section 4.3.2).

        That is the sum of ``|output weight * input weight|`` over all neurons, where the output
        weights ``coef`` have shape (n_outputs, width). With ``unit_length``, each neuron's input
        weights are normalised first. That suits neurons that differ far more in steepness than in
        effect.
        """
        of_linear, of_neurons = np.split(np.abs(coef).sum(axis=0), [self.n_linear])
        per_input = of_linear if self.linear else np.zeros(self.inputs.width)
        for group, output_weights in self.by_group(of_neurons):
            # A neuron may have several rows of input weights, its faces, which share its output
            # weight.
            per_face = np.tile(output_weights, group.faces)
            if unit_length:
                lengths = np.sqrt(squared_norms(group.weights))
                per_face /= np.where(lengths, lengths, 1) * group.faces
            per_input[self.neuron_inputs] += per_face @ abs(group.weights)
        # An input's gain is its scale factor, and its source is the column of X that it comes from.
        is_used = self.inputs.gain > 0
        return np.bincount(self.inputs.layout.sources, per_input * is_used)

    @cached_property
    def _compiled_neurons(self) -> list[Neurons]:
        """The groups with their weights in H's dtype, and sparse or dense as is quicker."""
        return [group.compiled(self.dtype) for group in self.neurons]


@dataclass(frozen=True)
class Features:
    """A hidden layer, with what a model remembers of how it was built.

    ``description`` names its neurons for the model's summary, as in "ternary sigmoid". If the
    neurons were adapted to the targets of some rows, ``shaping_rows`` has those rows' hashes. Their
    errors would be too small, so they must not serve as validation rows.
    """

    layer: Layer
    description: str
    shaping_rows: ShapingRows | None = None

    @property
    def columns(self) -> Columns:
        """The table's columns that the layer reads."""
        return self.layer.inputs.columns

    def read(self, rows: Rows) -> Rows:
        """Return the rows with their columns matched to the layer's, and read as numbers."""
        return self.columns.matched(rows).apply(self.columns.read)

    def with_columns(self, columns: Columns) -> "Features":
        """Return the same layer with columns that know more categories or other ranges."""
        inputs = replace(self.layer.inputs, columns=columns)
        return replace(self, layer=replace(self.layer, inputs=inputs))


@dataclass(frozen=True)
class Scorer:
    """A layer and its read-out, ready to compute the scores ``H @ coef + intercept``.

    ``coef`` has shape (width, n_outputs).
    """

    layer: Layer
    coef: Floats
    intercept: Floats

    @classmethod
    def of(cls, layer: Layer, coef: Floats, intercept: Floats) -> "Scorer":
        """Return the scorer for ``coef`` of shape (n_outputs, width), without unused neurons."""
        is_used = np.count_nonzero(coef, axis=0) > 0
        is_used[: layer.n_linear] = True
        if not is_used.all():
            layer = layer.with_neurons(is_used[layer.n_linear :])
        # Large weights that cancel would magnify float32's rounding, which varies with the batch.
        layer = replace(layer, dtype="float64")
        return cls(layer, np.ascontiguousarray(coef[:, is_used].T), intercept)

    def __call__(self, X: Matrix, X_in_range: Floats | None = None) -> Floats:
        """Return the scores, of shape (n_rows, n_outputs). See `Layer.batches` for X_in_range."""
        scores = np.empty((X.shape[0], len(self.intercept)))
        batch_rows = self.layer.batch_rows(X, BATCH_BYTES)
        for rows, H, _ in self.layer.batches(X, batch_rows, sparse=True, X_in_range=X_in_range):
            # NumPy need not warn, since a row whose score is not finite is refused later.
            with np.errstate(over="ignore", invalid="ignore"):
                scores[rows] = H @ self.coef
        return scores + self.intercept
