"""Small tables that show where predictions hold and where they fail. None holds a single row."""

import numpy as np

from daskelm._arrays import Floats, Ints
from daskelm._validation.figures import Ranking
from daskelm._validation.histogram import Histogram, histogram_size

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
