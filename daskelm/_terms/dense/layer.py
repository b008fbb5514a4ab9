"""The fitted hidden layer, which turns rows into H, and what a model keeps of its making."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.inputs import Inputs
from daskelm._data.rows.rows import Rows
from daskelm._data.split.fold_keys import ShapingRows
from daskelm._math.arrays import Bools, Floats, Matrix, Stacked, aligned, squared_norms, take_rows
from daskelm._terms.dense.groups import ColumnGroup, Linear, Neurons, Warp


class Batch(NamedTuple):
    """H for a run of rows. Its dense columns lie within ``padded``, between the spare ones."""

    rows: slice
    H: Stacked
    padded: Floats


@dataclass(frozen=True)
class Layer:
    """H holds the standardised inputs, if ``linear``, and then the groups of neurons.

    The neurons read the standardised inputs too, or what ``warp`` makes of them.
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
        return self.inputs.width if self.linear else 0

    @cached_property
    def n_neurons(self) -> int:
        return sum(map(len, self.neurons))

    @cached_property
    def width(self) -> int:
        return self.n_linear + self.n_neurons

    @property
    def dense_width(self) -> int:
        """The columns of H, less those that can stay sparse."""
        return self.n_neurons if self.inputs.keeps_sparse else self.width

    def batches(
        self,
        X: Matrix,
        most_rows: int,
        *,
        sparse: bool = False,
        centre: Floats | None = None,
        spare: tuple[int, int] = (0, 0),
        values: Floats | None = None,
    ) -> Iterator[Batch]:
        """Yield ``H - centre`` for runs of rows. Each batch overwrites the one before.

        With ``sparse``, the linear columns of wide sparse input are left so, and not centred.
        ``spare`` is how many columns the caller wants for its own use, before and after H.
        ``values`` stand in for X as in `Inputs`.
        """
        sparse = sparse and self.linear and self.inputs.keeps_sparse
        groups, width = (self._groups[1:], self.n_neurons) if sparse else (self._groups, self.width)
        n_columns = width + sum(spare)
        allocate = aligned if X.shape[0] > 1 else np.empty  # aligning takes a lone row's time
        buffer = allocate(min(most_rows, X.shape[0]) * n_columns, self.dtype)
        for rows in _runs(X.shape[0], most_rows):
            n_rows = rows.stop - rows.start
            padded = buffer[: n_rows * n_columns].reshape(n_columns, n_rows)
            columns = padded[spare[0] : spare[0] + width]
            Z = self.inputs(X[rows], take_rows(values, rows))
            U, start = self._neuron_inputs(Z), 0
            for group in groups:
                own = slice(start, start := start + len(group))
                group.fill(Z, U, columns[own], None if centre is None else centre[own])
            yield Batch(rows, Stacked.of(columns.T, sp.csr_array(Z) if sparse else None), padded.T)

    def batch_rows(self, X: Matrix, n_bytes: int) -> int:
        """How many rows of a sparse batch, with their inputs, take ``n_bytes``."""
        stays_sparse = self.inputs.keeps_sparse and sp.issparse(X)
        width = self.n_neurons + 1 + (0 if stays_sparse else self.inputs.width)
        return max(n_bytes // (8 * width), 16)

    def __call__(self, X: Matrix, *, sparse: bool = False) -> Stacked:
        """H as one batch."""
        return next(self.batches(X, X.shape[0], sparse=sparse)).H

    def keeping(self, neurons: Bools) -> "Layer":
        parts = zip(self.neurons, self._by_group(neurons), strict=True)
        return replace(self, neurons=tuple(group[kept] for group, kept in parts if kept.any()))

    def relevance(self, coef: Floats, unit_length: bool) -> Floats:
        """Sum ``|output weight * input weight|`` over the neurons, per table column.

        ``unit_length`` suits neurons that differ far more in steepness than in effect.
        """
        linear, strength = np.split(np.abs(coef).sum(axis=0), [self.n_linear])
        per_input = linear if self.linear else np.zeros(self.inputs.width)
        for group, own in zip(self.neurons, self._by_group(strength), strict=True):
            sizes, shares = abs(group.weights), np.tile(own, group.faces)
            if unit_length:
                shares /= np.sqrt(squared_norms(sizes)).clip(1e-100) * group.faces
            per_input[self.warp.inputs if self.warp else slice(None)] += sizes.T @ shares
        return np.bincount(self.inputs.layout.sources, per_input * (self.inputs.gain > 0))

    def _neuron_inputs(self, Z: Matrix) -> Matrix:
        Z = Z if self.warp is None else self.warp(Z)
        return Z.T.tocsr() if sp.issparse(Z) else np.ascontiguousarray(Z.T, self.dtype)

    def _by_group(self, values: np.ndarray) -> list[np.ndarray]:
        """Cut one value per neuron into those of each group."""
        return np.split(values, np.cumsum([len(group) for group in self.neurons], dtype=int))[:-1]

    @cached_property
    def _groups(self) -> list[ColumnGroup]:
        linear: list[ColumnGroup] = [Linear(self.n_linear)] if self.linear else []
        return [*linear, *(group.compiled(self.dtype) for group in self.neurons)]


def _runs(n_rows: int, most: int) -> Iterator[slice]:
    """Long runs are an odd multiple of 16 rows: columns then align, and spread over the cache."""
    size = most - (most - 16) % 32 if n_rows > most > 128 else most
    return (slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size))


@dataclass(frozen=True)
class Features:
    """``recipe`` says in words how the layer was drawn."""

    layer: Layer
    recipe: str
    shaping_rows: ShapingRows | None = None

    @property
    def columns(self) -> Columns:
        return self.layer.inputs.columns

    def read(self, rows: Rows) -> Rows:
        """Have ``rows`` yield numeric matrices with this layer's columns."""
        return self.columns.matched(rows).apply(self.columns.read)

    def with_columns(self, columns: Columns) -> "Features":
        """Return the layer with columns that know more levels or other ranges."""
        inputs = replace(self.layer.inputs, columns=columns)
        return replace(self, layer=replace(self.layer, inputs=inputs))


BATCH_BYTES = 2**21  # No product in prediction is large enough to gain from leaving the cache.


@dataclass(frozen=True)
class Scorer:
    """A layer and a read-out made ready for prediction. ``coef`` has shape (width, n_outputs)."""

    layer: Layer
    coef: Floats
    intercept: Floats

    @classmethod
    def of(cls, layer: Layer, coef: Floats, intercept: Floats) -> "Scorer":
        """Drop the neurons that no output uses. Here ``coef`` has shape (n_outputs, width)."""
        used = np.count_nonzero(coef, axis=0) > 0
        used[: layer.n_linear] = True
        if not used.all():
            layer = layer.keeping(used[layer.n_linear :])
        # Large weights that cancel would magnify float32's rounding, which varies with the batch.
        layer = replace(layer, dtype="float64")
        return cls(layer, np.ascontiguousarray(coef[:, used].T), intercept)

    def __call__(self, X: Matrix, X_in_range: Floats | None = None) -> Floats:
        scores = np.empty((X.shape[0], len(self.intercept)))
        batch_rows = self.layer.batch_rows(X, BATCH_BYTES)
        for rows, H, _ in self.layer.batches(X, batch_rows, sparse=True, values=X_in_range):
            with np.errstate(over="ignore", invalid="ignore"):  # The predictor refuses the row.
                scores[rows] = H @ self.coef
        return scores + self.intercept
