"""Column statistics that add across blocks."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from daskelm._math.arrays import Floats, Matrix
from daskelm._math.kernels.columns import as_reals, moments


@dataclass(frozen=True)
class Moments:
    """Per column: the weight of its values and gaps, their mean, centred squares and range."""

    count: Floats
    gaps: Floats
    mean: Floats
    squares: Floats
    low: Floats
    high: Floats
    lightest: float  # the least weight of a row

    @classmethod
    def of(cls, X: Matrix, weights: Floats) -> "Moments":
        if sp.issparse(X):
            return cls._of_sparse(X, weights)
        found = moments(as_reals(X), np.ascontiguousarray(weights, float))
        count, gaps, mean, squares, low, high = found
        return cls(count, gaps, mean, squares, low, high, float(weights.min()))

    @classmethod
    def _of_sparse(cls, X: Matrix, weights: Floats) -> "Moments":
        n_columns, total = X.shape[1], weights.sum()
        own = np.repeat(weights, np.diff(X.indptr))
        mean = np.bincount(X.indices, own * X.data, n_columns) / total
        zeros = (total - np.bincount(X.indices, own, n_columns)).clip(0)
        squares = np.bincount(X.indices, own * (X.data - mean[X.indices]) ** 2, n_columns)
        low, high = (edge.toarray().ravel().astype(float) for edge in (X.min(0), X.max(0)))
        count, gaps = np.full(n_columns, total), np.zeros(n_columns)
        return cls(count, gaps, mean, squares + zeros * mean**2, low, high, float(weights.min()))

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        share = _ratio(other.count, count)
        step = other.mean - self.mean
        return Moments(
            count,
            self.gaps + other.gaps,
            self.mean + share * step,
            self.squares + other.squares + self.count * share * step**2,
            np.fmin(self.low, other.low),
            np.fmax(self.high, other.high),
            min(self.lightest, other.lightest),
        )

    @property
    def deviation(self) -> Floats:
        """The standard deviation, exactly zero where a column varies by rounding at most."""
        varies = self.high - self.low > 4 * np.spacing(np.abs(self.mean))
        return np.where(varies, np.sqrt(_ratio(self.squares, self.count)), 0.0)


def _ratio(sums: Floats, weights: Floats) -> Floats:
    return np.divide(sums, weights, out=np.zeros_like(sums), where=weights > 0)
