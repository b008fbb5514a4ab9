"""Which columns a model leans on, and what each does to its predictions."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from daskelm._arrays import Floats, Ints, Matrix, dense

_GRID = np.linspace(0.025, 0.975, 16)  # quantiles, so that no outlier stretches a chart
_MOST_LEVELS = 10


@dataclass(frozen=True)
class Effect:
    """Partial dependence: the mean prediction if every row had each of these values."""

    column: int
    values: Floats
    means: Floats


@dataclass(frozen=True)
class Explanation:
    """``importance`` has the columns' shares, largest first, of the loss that shuffling adds."""

    importance: dict[int, float]
    effects: tuple[Effect, ...]
    curves: dict[str, Floats]


def shuffled(X: Matrix, column: int, order: Ints) -> Matrix:
    """A copy of ``X`` with one column in another order."""
    return _with_column(X, column, _column(X, column)[order])


def effect(
    predict: Callable[[Matrix], Floats], X: Matrix, n_rows: int, column: int, is_category: bool
) -> Effect:
    """Over the first ``n_rows``, at the column's quantiles or its commonest levels."""
    values = _column(X, column)
    values = values[values >= 0 if is_category else ~np.isnan(values)]
    if is_category:
        levels, counts = np.unique(values, return_counts=True)
        grid = levels[np.argsort(-counts, kind="stable")[:_MOST_LEVELS]]
    elif len(grid := np.unique(values)) > len(_GRID):
        grid = np.unique(np.quantile(values, _GRID))
    X = X[:n_rows]
    means = [predict(_with_column(X, column, np.full(X.shape[0], v))).mean() for v in grid]
    return Effect(column, grid, np.array(means))


def _column(X: Matrix, column: int) -> Floats:
    return dense(X[:, [column]])[:, 0].astype(float)


def _with_column(X: Matrix, column: int, values: Floats) -> Matrix:
    if sp.issparse(X):
        parts = [X[:, :column], sp.csr_array(values[:, None]), X[:, column + 1 :]]
        return sp.hstack(parts, format="csr")
    X = X.astype(float)
    X[:, column] = values
    return X
