"""The weighted mean, variance and range of each column, computed one block of rows at a time."""

from dataclasses import dataclass, fields, replace

import numpy as np
import scipy.sparse as sp

from daskelm._math.arrays import Floats, Matrix
from daskelm._math.kernels.columns import as_floats, moments


@dataclass(frozen=True)
class Moments:
    """Statistics of each column, which skip missing values. ``+`` combines two blocks of rows.

    Every field but the last is an array of shape (n_columns,).

    Attributes
    ----------
    count
        The total weight of the rows in which the column has a value.
    gaps
        The total weight of the rows in which it is missing.
    mean
        The weighted mean.
    squares
        The weighted sum of squared deviations from the mean.
    low, high
        The least and the greatest value, or NaN if there is none.
    min_weight : float
        The smallest weight of any row.
    """

    count: Floats
    gaps: Floats
    mean: Floats
    squares: Floats
    low: Floats
    high: Floats
    min_weight: float

    @classmethod
    def of(cls, X: Matrix, weights: Floats) -> "Moments":
        """Return the statistics of a dense or sparse matrix, with one weight for each row."""
        weights = np.ascontiguousarray(weights, float)
        statistics = (
            _sparse_moments(X, weights) if sp.issparse(X) else moments(as_floats(X), weights)
        )
        count, gaps, mean, squares, low, high = statistics
        return cls(count, gaps, mean, squares, low, high, float(weights.min()))

    def beside(self, other: "Moments") -> "Moments":
        """Return the statistics of these columns, followed by those of the columns in ``other``."""
        names = [field.name for field in fields(self)][:-1]
        return replace(
            self, **{name: np.r_[getattr(self, name), getattr(other, name)] for name in names}
        )

    def __add__(self, other: "Moments") -> "Moments":
        """Combine two blocks by the pairwise update of Chan et al., which avoids cancellation."""
        count = self.count + other.count
        other_share = divide_or_zero(other.count, count)
        difference = other.mean - self.mean
        return Moments(
            count=count,
            gaps=self.gaps + other.gaps,
            mean=self.mean + other_share * difference,
            squares=self.squares + other.squares + self.count * other_share * difference**2,
            low=np.fmin(self.low, other.low),
            high=np.fmax(self.high, other.high),
            min_weight=min(self.min_weight, other.min_weight),
        )

    @property
    def deviation(self) -> Floats:
        """The standard deviation, which is exactly zero if a column varies only by rounding."""
        varies = self.high - self.low > rounding_error(self.mean)
        return np.where(varies, np.sqrt(divide_or_zero(self.squares, self.count)), 0.0)


def _sparse_moments(X: Matrix, weights: Floats) -> tuple[Floats, ...]:
    """Return the first six fields of `Moments`, in their order, for a CSR matrix without NaN."""
    from sklearn.utils.sparsefuncs import mean_variance_axis, min_max_axis

    X = X.astype(float)
    mean, variance, count = mean_variance_axis(X, 0, weights, return_sum_weights=True)
    return count, np.zeros_like(count), mean, count * variance, *min_max_axis(X, 0)


def rounding_error(values: Floats) -> Floats:
    """Return how far rounding alone may move each value: a few units in its last place."""
    return 4 * np.spacing(np.abs(values))


def divide_or_zero(numerators: Floats | float, denominators: Floats) -> Floats:
    """Return the quotients, with zero where the denominator is not positive."""
    return np.divide(
        numerators, denominators, out=np.zeros_like(denominators), where=denominators > 0
    )
