"""Column statistics that add across blocks."""

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
import scipy.sparse as sp

from daskelm._arrays import Floats, Matrix, spans


@dataclass(frozen=True)
class Moments:
    """Per column: the weight of its values and gaps, their mean, centred squares and range."""

    count: Floats
    gaps: Floats
    mean: Floats
    squares: Floats
    low: Floats
    high: Floats

    @classmethod
    def of(cls, X: Matrix) -> "Moments":
        if sp.issparse(X):
            return cls._of_sparse(X)
        runs = spans(len(X), max(2**17 // X.shape[1], 256))
        # A column per row of memory: NumPy reduces along short rows slowly.
        return reduce(add, (cls._of_columns(np.array(X[s].T, float, order="C")) for s in runs))

    @classmethod
    def _of_columns(cls, columns: Floats) -> "Moments":
        low, high = np.fmin.reduce(columns, axis=1), np.fmax.reduce(columns, axis=1)
        missing = np.isnan(columns)
        count = np.full(len(columns), float(columns.shape[1]))
        if incomplete := missing.any():
            columns[missing] = 0
            count -= missing.sum(axis=1)
        mean = columns.sum(axis=1) / np.maximum(count, 1)
        columns -= mean[:, None]
        if incomplete:
            columns[missing] = 0
        return cls(count, columns.shape[1] - count, mean, np.vecdot(columns, columns), low, high)

    @classmethod
    def _of_sparse(cls, X: Matrix) -> "Moments":
        n_rows, n_columns = X.shape
        mean = np.bincount(X.indices, X.data, n_columns) / n_rows
        zeros = n_rows - np.bincount(X.indices, minlength=n_columns)
        stored = np.bincount(X.indices, (X.data - mean[X.indices]) ** 2, n_columns)
        low, high = (edge.toarray().ravel().astype(float) for edge in (X.min(0), X.max(0)))
        return cls(
            np.full(n_columns, float(n_rows)),
            np.zeros(n_columns),
            mean,
            stored + zeros * mean**2,
            low,
            high,
        )

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        share = other.count / np.maximum(count, 1)
        step = other.mean - self.mean
        return Moments(
            count,
            self.gaps + other.gaps,
            self.mean + share * step,
            self.squares + other.squares + self.count * share * step**2,
            np.fmin(self.low, other.low),
            np.fmax(self.high, other.high),
        )

    @property
    def deviation(self) -> Floats:
        """The standard deviation, exactly zero where a column varies by rounding at most."""
        varies = self.high - self.low > 4 * np.spacing(np.abs(self.mean))
        return np.where(varies, np.sqrt(self.squares / np.maximum(self.count, 1)), 0.0)
