"""Which columns a model leans on, what each does, and where its predictions hold or fail."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from daskelm._math.arrays import Floats, Ints, Matrix, dense
from daskelm._model.results.figures import Histogram, Ranking, histogram_size

_POINTS = 100  # along a ROC or precision-recall curve
_FEWEST_ROWS = 20  # behind a point that is a mean
_PERIODS = 40
# Shares of the rows, by rising probability. A rare class shows only in the last few.
_RELIABILITY_CUTS = np.r_[0.1:0.95:0.1, 0.95, 0.98, 0.995]


def ranking_curves(chances: Floats, happened: Floats, weights: Floats) -> dict[str, Floats]:
    """ROC, precision-recall and reliability curves of an event, each as rows of x and y."""
    sums = weights * np.array([1 - happened, happened])
    if not sums.any(axis=1).all():
        return {}
    ranking = Ranking.of(Histogram.of(histogram_size(1), chances, sums))
    way = ranking.recall + ranking.false_alarms
    shown = np.unique(np.searchsorted(way, np.linspace(0, 2, _POINTS)).clip(max=len(way) - 1))
    groups = _groups(chances, _RELIABILITY_CUTS)
    return {
        "roc": np.array([np.r_[0, ranking.false_alarms[shown]], np.r_[0, ranking.recall[shown]]]),
        "precision": np.array([ranking.recall[shown], ranking.precision[shown]]),
        "reliability": _means(groups, weights, chances, happened),
    }


def means_along(
    values: Floats, weights: Floats, *others: Floats, n_groups: int = _PERIODS
) -> Floats:
    """The mean of ``values`` and of each of the ``others``, in equal groups by ``values``."""
    known = ~np.isnan(values)
    if not known.any():
        return np.empty((1 + len(others), 0))
    groups = _groups(values[known], np.arange(1, n_groups) / n_groups)
    return _means(groups, weights[known], *(part[known] for part in (values, *others)))


def _groups(values: Floats, shares: Floats) -> Ints:
    """Cut at those quantiles that leave enough rows on both sides."""
    ordered, cuts, start = np.sort(values), [], 0
    for cut in np.quantile(ordered, shares, method="lower"):
        end = int(np.searchsorted(ordered, cut, "right"))
        if min(end - start, len(values) - end) >= _FEWEST_ROWS:
            cuts.append(cut)
            start = end
    return np.searchsorted(cuts, values)


def _means(groups: Ints, weights: Floats, *columns: Floats) -> Floats:
    totals = np.bincount(groups, weights)
    return np.array([np.bincount(groups, weights * column) / totals for column in columns])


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
