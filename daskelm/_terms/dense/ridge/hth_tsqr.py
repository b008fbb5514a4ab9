"""HᵀH and the tall-skinny QR (TSQR): summaries from which least squares is solved without the rows.

H is the hidden layer's output, with a row per row of data, and Y holds the targets. Least squares
needs only HᵀH and HᵀY (equation 6 of van Heeswijk and Miche, 2015), whose size does not depend on
the number of rows. So each `Block` of rows (a Dask task's X, y and weights) is summarised on its
own, and the summaries are then combined with ``+``.

There are three forms of summary. Each describes ``[H Y]``, the two matrices side by side. The first
two do so about its weighted mean, so that a large offset costs no digits.

- `Gram` holds the cross-products themselves. It is the fastest.
- `TSQRFactor` holds the R of a QR decomposition. It is the most accurate, since it does not square
  the condition number.
- `RowSummary` holds the rows. It is the smallest while there are fewer rows than columns.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
import scipy.linalg

from daskelm._data.rows.block import Block
from daskelm._data.split.splitters import can_validate
from daskelm._math.arrays import FLOAT_BYTES, Floats, Ints, Stacked
from daskelm._terms.dense.hidden_layer import Layer

# From this width of H on, a square summary takes 200 MB or more. Solvers then avoid a `TSQRFactor`,
# and prefer a `RowSummary` if the table has few rows.
MAX_SQUARE_WIDTH = 5000
# Each batch of rows costs a sweep over the summary so far. To make that worthwhile, a batch is at
# least this many times as large as the summary, even if that exceeds the block's ``batch_bytes``.
_MIN_GRAM_BATCH_RATIO = 2
_MIN_QR_BATCH_RATIO = 8
_ROUGH_MEAN_ROWS = 64


@dataclass(frozen=True)
class _SquareSummary(ABC):
    """What `Gram` and `TSQRFactor` share: all but their square matrices."""

    n_rows: int
    total_weight: float
    mean: Floats  # of each column of [H Y]
    width: int  # the number of columns of H

    @abstractmethod
    def gram(self) -> "Gram":
        """Return the summary as cross-products."""

    @abstractmethod
    def _mapped(self, linear_map: Callable[[Floats], Floats]) -> Self:
        """Return the summary of ``linear_map([H Y])``. The map acts along the last axis."""

    def recode(self, matrix: Floats, offset: Floats) -> Self:
        """Return the summary of the same rows with the targets ``Y @ matrix + offset``."""

        def recoded(HY: Floats) -> Floats:
            return np.hstack([HY[..., : self.width], HY[..., self.width :] @ matrix])

        summary = self._mapped(recoded)
        summary.mean[self.width :] += offset
        return summary

    def columns(self, kept: Ints) -> Self:
        """Return the summary of only these columns of H, and of all targets."""
        index = np.r_[kept, self.width : len(self.mean)]
        return replace(self._mapped(lambda HY: HY.take(index, axis=-1)), width=len(kept))

    def squared_error(self, coef: Floats, intercept: Floats) -> float:
        """Return a linear model's weighted sum of squared errors, averaged over the outputs."""
        errors = self._mapped(lambda HY: HY[..., : self.width] @ coef.T - HY[..., self.width :])
        centred_squares = errors.gram().products.diagonal().clip(0)
        return np.mean(centred_squares + self.total_weight * (errors.mean + intercept) ** 2)

    def _pool_means(self, other: Self) -> tuple[float, Floats, Floats]:
        """Return the total weight and the mean of two summaries together, and a correction.

        Each summary is centred on its own mean. The correction is one more row, whose products make
        up for the distance between those two means.
        """
        total_weight = self.total_weight + other.total_weight
        share = other.total_weight / total_weight
        difference = other.mean - self.mean
        correction = np.sqrt(self.total_weight * share) * difference
        return total_weight, self.mean + share * difference, correction


@dataclass(frozen=True)
class Gram(_SquareSummary):
    """HᵀH, HᵀY and YᵀY in one matrix: the weighted sums of products of the centred ``[H Y]``."""

    products: Floats

    @classmethod
    def of(cls, block: Block, layer: Layer) -> "Gram":
        """Return the summary of a block of rows. It is in float64 whatever the layer's dtype."""
        shift = _rough_mean(block, layer)
        n_columns = 1 + len(shift)
        sums = np.zeros((n_columns, n_columns))
        for batch in _batches(block, layer, shift, _MIN_GRAM_BATCH_RATIO):
            sums += batch.T @ batch  # NumPy sees the symmetry, and does half the work.

        # The products with the column of ones say how far the true mean is from the shift.
        total_weight = sums[0, 0]
        column_sums = sums[0, 1:]
        correction = column_sums / np.sqrt(total_weight)
        products = np.outer(correction, -correction)
        products += sums[1:, 1:]
        mean = shift + column_sums / total_weight
        return cls(len(block), total_weight, mean, layer.width, products)

    def __add__(self, other: "Summary") -> "Gram":
        other = other.gram()
        total_weight, mean, correction = self._pool_means(other)
        products = np.outer(correction, correction)
        products += self.products
        products += other.products
        return Gram(self.n_rows + other.n_rows, total_weight, mean, self.width, products)

    def gram(self) -> "Gram":
        return self

    def _mapped(self, linear_map: Callable[[Floats], Floats]) -> Self:
        products = linear_map(linear_map(self.products).T)
        return replace(self, mean=linear_map(self.mean), products=products)


@dataclass(frozen=True)
class TSQRFactor(_SquareSummary):
    """The R of a QR decomposition of the centred ``[H Y]``, with rows scaled by ``sqrt(weight)``.

    Adding two of these stacks their factors and decomposes the stack, which is one step in the tree
    of a tall-skinny QR. The products of the same rows' `Gram` are RᵀR.
    """

    factor: Floats

    @classmethod
    def of(cls, block: Block, layer: Layer) -> "TSQRFactor":
        """Return the summary of a block of rows. It is in float64 whatever the layer's dtype."""
        shift = _rough_mean(block, layer)
        R = np.empty((0, 1 + len(shift)), layer.dtype)
        for batch in _batches(block, layer, shift, _MIN_QR_BATCH_RATIO):
            R = _r_factor(R, batch)
        R = R.astype(float)
        # The column of ones came first, and eliminating it has centred the others.
        return cls(
            n_rows=len(block),
            total_weight=R[0, 0] ** 2,
            mean=shift + R[0, 1:] / R[0, 0],
            width=layer.width,
            factor=R[1:, 1:],
        )

    def __add__(self, other: "Summary") -> "TSQRFactor | Gram":
        if not isinstance(other, TSQRFactor):
            return self.gram() + other
        total_weight, mean, correction = self._pool_means(other)
        factor = _r_factor(self.factor, other.factor, correction[None])
        return TSQRFactor(self.n_rows + other.n_rows, total_weight, mean, self.width, factor)

    def gram(self) -> Gram:
        products = self.factor.T @ self.factor
        return Gram(self.n_rows, self.total_weight, self.mean, self.width, products)

    def _mapped(self, linear_map: Callable[[Floats], Floats]) -> Self:
        return replace(self, mean=linear_map(self.mean), factor=_r_factor(linear_map(self.factor)))


@dataclass(frozen=True)
class RowSummary:
    """The rows themselves, neither centred nor scaled. The methods are like those of `Gram`."""

    # This is two matrices side by side. Its ``left`` has any inputs that are sparse, already as
    # float64, and its ``right`` has the neurons' outputs and other dense columns.
    H: Stacked
    Y: Floats
    weights: Floats
    # A layer's neurons may have been trained on a sample of the rows. Such a row's leave-one-out
    # error is too optimistic, so `can_validate` is false for it, and its weight here is zero.
    validation_weights: Floats

    @classmethod
    def of(cls, block: Block, layer: Layer) -> "RowSummary":
        H = layer(block.X, sparse=True)
        H = replace(H, right=H.right.astype(float, copy=False))
        return cls(H, block.y, block.weights, block.weights * can_validate(block))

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
        """Return H and Y, centred and scaled so that their cross-products are covariances."""
        scales = np.sqrt(self.weights / self.total_weight)
        H = self.H.centred(self.mean[: self.width]).scale_rows(scales)
        return H, scales[:, None] * (self.Y - self.mean[self.width :])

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
        HY = np.hstack([H.toarray(), Y])
        products = self.total_weight * (HY.T @ HY)
        return Gram(self.n_rows, self.total_weight, self.mean, self.width, products)

    def recode(self, matrix: Floats, offset: Floats) -> "RowSummary":
        return replace(self, Y=self.Y @ matrix + offset)

    def columns(self, kept: Ints) -> "RowSummary":
        return replace(self, H=self.H.columns(kept))

    def squared_error(self, coef: Floats, intercept: Floats) -> float:
        return float(np.mean(self.weights @ (self.H @ coef.T + intercept - self.Y) ** 2))


Summary: TypeAlias = Gram | TSQRFactor | RowSummary


def _rough_mean(block: Block, layer: Layer) -> Floats:
    """Return the mean of ``[H Y]`` over a few rows. Centring on it keeps the products' digits."""
    some_rows = block[:: max(len(block) // _ROUGH_MEAN_ROWS, 1)]
    # The mean is rounded to the layer's dtype, so that what is subtracted is what is added back.
    mean = layer(some_rows.X).toarray().mean(axis=0, dtype=float).astype(layer.dtype)
    return np.r_[mean, some_rows.y.mean(axis=0)]


def _batches(block: Block, layer: Layer, shift: Floats, min_ratio: int) -> Iterator[Floats]:
    """Yield ``sqrt(weight) * [1, [H Y] - shift]`` for batches of rows, each overwriting the last.

    A batch takes the configured bytes, or ``min_ratio`` times those of a summary if that is more.
    """
    n_columns = 1 + len(shift)
    batch_bytes = max(block.batch_bytes, min_ratio * FLOAT_BYTES * n_columns**2)
    batch_rows = batch_bytes // (n_columns * np.dtype(layer.dtype).itemsize)
    hidden_shift, target_shift = np.split(shift, [layer.width])
    # The layer leaves one spare column before H, and one for each target after it.
    for rows, _, batch in layer.batches(
        block.X, batch_rows, centre=hidden_shift, spare=(1, len(target_shift))
    ):
        batch[:, 0] = 1
        batch[:, 1 + layer.width :] = block.y[rows] - target_shift
        if block.sample_weight is not None:
            batch *= np.sqrt(block.sample_weight[rows]).astype(layer.dtype)[:, None]
        yield batch


def _r_factor(*parts: Floats) -> Floats:
    """Return the R of a QR decomposition of the parts, stacked one below the other."""
    shape = sum(map(len, parts)), parts[0].shape[1]
    stack = np.concatenate(parts, out=np.empty(shape, parts[0].dtype, order="F"))
    if not stack.size:
        return stack
    # scipy.linalg.qr would hold the GIL, from SciPy 1.18 on.
    geqrf, workspace_size = scipy.linalg.get_lapack_funcs(("geqrf", "geqrf_lwork"), (stack,))
    factored = geqrf(stack, lwork=int(workspace_size(*shape)[0]), overwrite_a=True)[0]
    return np.triu(factored[: shape[1]])
