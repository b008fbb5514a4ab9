"""Everything that squared loss needs to know about some rows, in three forms that add.

All describe ``[H Y]`` about its weighted mean. `Gram` is the fastest, `Triangle` the most
accurate, and `RowSummary` the smallest while there are fewer rows than columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np
import scipy.linalg

from daskelm._data.rows.block import Block
from daskelm._data.split.fold_keys import may_judge
from daskelm._math.arrays import Floats, Ints, Stacked
from daskelm._math.kernels import lapack
from daskelm._terms.dense.layer import Layer


@dataclass(frozen=True)
class Gram:
    """Weighted, centred cross-products of ``[H Y]``; the first ``width`` columns are H."""

    n_rows: int
    total_weight: float
    mean: Floats
    width: int
    products: Floats

    @classmethod
    def of(cls, block: Block, layer: Layer) -> "Gram":
        shift = _rough_mean(block, layer)
        n_columns = len(shift) + 1
        sums = np.zeros((n_columns, n_columns))
        min_rows = 800 if layer.dtype == "float64" else 4 * n_columns
        max_rows = block.batch_bytes // (n_columns * np.dtype(layer.dtype).itemsize)
        for batch in _batches(block, layer, shift, max(max_rows, min_rows)):
            if batch.dtype == np.float64:
                lapack.add_products(batch.T, sums)
            else:
                batch_sums = np.zeros(sums.shape, batch.dtype)
                lapack.add_products(batch.T, batch_sums)
                sums += batch_sums
        sums += np.tril(sums, -1).T
        weight, first = sums[0, 0], sums[0, 1:]
        products = np.outer(first / np.sqrt(weight), -first / np.sqrt(weight))
        products += sums[1:, 1:]
        return cls(len(block), weight, shift + first / weight, layer.width, products)

    def __add__(self, other: "Summary") -> "Gram":
        other = other.gram()
        weight, mean, gap = _pool(self, other)
        products = np.outer(gap, gap)
        products += self.products
        products += other.products
        return Gram(self.n_rows + other.n_rows, weight, mean, self.width, products)

    def gram(self) -> "Gram":
        return self

    def recode(self, matrix: Floats, offset: Floats) -> "Gram":
        """The summary of ``[H, Y @ matrix + offset]``."""
        half = _recode(self.products, self.width, matrix, 0).T
        mean = _recode(self.mean, self.width, matrix, offset)
        return replace(self, mean=mean, products=_recode(half, self.width, matrix, 0))

    def columns(self, kept: Ints) -> "Gram":
        index = np.r_[kept, self.width : len(self.mean)]
        products = self.products[np.ix_(index, index)]
        return replace(self, mean=self.mean[index], width=len(kept), products=products)

    def squared_error(self, coef: Floats, intercept: Floats) -> float:
        """The weighted sum of a read-out's squared errors on these rows, averaged over outputs."""
        combination = np.hstack([coef, -np.eye(len(coef))])
        bias = combination @ self.mean + intercept
        spread = np.vecdot(combination @ self.products, combination).clip(0)
        return float(np.mean(spread + self.total_weight * bias**2))


@dataclass(frozen=True)
class Triangle:
    """The R factor of the weighted, centred ``[H Y]``: a node of a tall-skinny QR tree."""

    n_rows: int
    total_weight: float
    mean: Floats
    width: int
    factor: Floats

    @classmethod
    def of(cls, block: Block, layer: Layer) -> "Triangle":
        shift = _rough_mean(block, layer)
        R = np.empty((0, len(shift) + 1), layer.dtype)
        # Each batch factors R again, so it gets its rows even beyond the configured bytes.
        most_rows = max(block.batch_bytes // (8 * R.shape[1]), 8 * len(shift))
        for batch in _batches(block, layer, shift, most_rows):
            R = _triangle(R, batch)
        # Eliminating the column of ones centred the others.
        R = R.astype(float)
        return cls(len(block), R[0, 0] ** 2, shift + R[0, 1:] / R[0, 0], layer.width, R[1:, 1:])

    def __add__(self, other: "Summary") -> "Triangle | Gram":
        if not isinstance(other, Triangle):
            return self.gram() + other
        weight, mean, gap = _pool(self, other)
        factor = _triangle(self.factor, other.factor, gap[None])
        return Triangle(self.n_rows + other.n_rows, weight, mean, self.width, factor)

    def gram(self) -> Gram:
        return Gram(
            self.n_rows, self.total_weight, self.mean, self.width, self.factor.T @ self.factor
        )

    def recode(self, matrix: Floats, offset: Floats) -> "Triangle":
        mean = _recode(self.mean, self.width, matrix, offset)
        return replace(self, mean=mean, factor=_recode(self.factor, self.width, matrix, 0))

    def columns(self, kept: Ints) -> "Triangle":
        index = np.r_[kept, self.width : len(self.mean)]
        factor = _triangle(self.factor[:, index])
        return replace(self, mean=self.mean[index], width=len(kept), factor=factor)


@dataclass(frozen=True)
class RowSummary:
    """The rows themselves, which take less room than their Gram matrix while they are few."""

    H: Stacked
    Y: Floats
    weights: Floats
    validation_weights: Floats

    @classmethod
    def of(cls, block: Block, layer: Layer) -> "RowSummary":
        H = layer(block.X, sparse=True)
        H = replace(H, right=H.right.astype(float, copy=False))
        return cls(H, block.y, block.weights, block.weights * may_judge(block))

    @property
    def n_rows(self) -> int:
        return len(self.Y)

    @property
    def width(self) -> int:
        return self.H.shape[1]

    @property
    def total_weight(self) -> float:
        return float(self.weights.sum())

    @cached_property
    def mean(self) -> Floats:
        return np.r_[self.H.transposed_dot(self.weights), self.weights @ self.Y] / self.total_weight

    def centred(self) -> tuple[Stacked, Floats]:
        """H and Y, centred and scaled so that their cross-products are weighted means."""
        root = np.sqrt(self.weights / self.total_weight)
        H = self.H.centred(self.mean[: self.width]).scale_rows(root)
        return H, root[:, None] * (self.Y - self.mean[self.width :])

    def __add__(self, other: "Summary") -> "RowSummary | Gram":
        if not isinstance(other, RowSummary):
            return self.gram() + other
        return RowSummary(
            Stacked.concatenate([self.H, other.H]),
            np.concatenate([self.Y, other.Y]),
            np.concatenate([self.weights, other.weights]),
            np.concatenate([self.validation_weights, other.validation_weights]),
        )

    def gram(self) -> Gram:
        H, Y = self.centred()
        both = np.hstack([H.toarray(), Y])
        return Gram(
            self.n_rows,
            self.total_weight,
            self.mean,
            self.width,
            self.total_weight * (both.T @ both),
        )

    def recode(self, matrix: Floats, offset: Floats) -> "RowSummary":
        return replace(self, Y=self.Y @ matrix + offset)

    def columns(self, kept: Ints) -> "RowSummary":
        return replace(self, H=self.H.columns(kept))

    def squared_error(self, coef: Floats, intercept: Floats) -> float:
        return float(np.mean(self.weights @ (self.H @ coef.T + intercept - self.Y) ** 2))


Summary: TypeAlias = Gram | Triangle | RowSummary


def _rough_mean(block: Block, layer: Layer) -> Floats:
    """A point near the mean of ``[H Y]``: products about it lose no digits to an offset."""
    probe = block[:: max(len(block) // 64, 1)]
    # Rounded to the block's precision, so that what is subtracted is what is added back.
    mean = layer(probe.X).toarray().mean(axis=0, dtype=float).astype(layer.dtype)
    return np.r_[mean, probe.y.mean(axis=0)]


def _batches(block: Block, layer: Layer, shift: Floats, most_rows: int) -> Iterator[Floats]:
    """Yield ``sqrt(weight) * [1, [H Y] - shift]`` for runs of rows, all in one buffer."""
    width, n_outputs = layer.width, block.y.shape[1]
    for span, _, batch in layer.batches(
        block.X, most_rows, centre=shift[:width], spare=(1, n_outputs)
    ):
        batch[:, 0] = 1
        batch[:, width + 1 :] = block.y[span] - shift[width:]
        if block.sample_weight is not None:
            batch *= np.sqrt(block.sample_weight[span]).astype(layer.dtype)[:, None]
        yield batch


def _pool(first: Gram | Triangle, second: Gram | Triangle) -> tuple[float, Floats, Floats]:
    """The joint weight and mean, and the row that accounts for the distance between the means."""
    weight = first.total_weight + second.total_weight
    step, share = second.mean - first.mean, second.total_weight / weight
    return weight, first.mean + share * step, np.sqrt(first.total_weight * share) * step


def _triangle(*parts: Floats) -> Floats:
    """The R factor of the parts, stacked."""
    shape = sum(map(len, parts)), parts[0].shape[1]
    stack = np.concatenate(parts, out=np.empty(shape, parts[0].dtype, order="F"))
    if not stack.size:
        return stack
    # Not scipy.linalg.qr, which holds the GIL from SciPy 1.18 on.
    geqrf, workspace = scipy.linalg.get_lapack_funcs(("geqrf", "geqrf_lwork"), (stack,))
    factored = geqrf(stack, lwork=int(workspace(*shape)[0]), overwrite_a=True)[0]
    return np.triu(factored[: shape[1]])


def _recode(values: Floats, width: int, matrix: Floats, offset: Floats | float) -> Floats:
    return np.concatenate([values[..., :width], values[..., width:] @ matrix + offset], axis=-1)
