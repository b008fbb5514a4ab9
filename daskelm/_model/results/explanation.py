"""What a model keeps for the charts of its report, and functions that compute such curves.

A *curve* is an array with a column for each point. Its first row holds the x values, and each
further row a series of y values.
"""

from dataclasses import dataclass

import numpy as np

from daskelm._math.arrays import Bools, Floats, Ints
from daskelm._model.results.metric_sums import Histogram, Ranking, bins_per_histogram

_MAX_RANKING_POINTS = 100  # of a ROC or precision-recall curve
_MIN_GROUP_ROWS = 20  # A mean of fewer rows would be mostly noise.
# A reliability curve groups the rows by the deciles of their probability. It cuts the top tenth
# finer, since a rare class shows only there.
_RELIABILITY_LEVELS = np.r_[np.linspace(0, 1, 11)[1:-1], 0.95, 0.98, 0.995]


@dataclass(frozen=True)
class Effect:
    """A column's partial dependence: the mean prediction if all rows had each of these values.

    ``column`` is an index into X. ``values`` has shape (n_points,), and for a category holds the
    numbers of its levels. ``means`` has that shape too, or a column for each of
    `Explanation.classes`.
    """

    column: int
    values: Floats
    means: Floats


@dataclass(frozen=True)
class Explanation:
    """Which columns a model relies on, what they do, and where its predictions hold or fail.

    Attributes
    ----------
    importance
        By the column's index, and largest first, how much shuffling that column raises the loss.
        These are shares, which add up to one.
    effects
        The partial dependence on the most important columns.
    curves
        Curves over the validation rows, by name.
    classes
        With more than two classes, the index of the class in each column of `Effect.means`.
    """

    importance: dict[int, float]
    effects: tuple[Effect, ...]
    curves: dict[str, Floats]
    classes: tuple[int, ...] = ()


def ranking_curves(probabilities: Floats, happened: Bools, weights: Floats) -> dict[str, Floats]:
    """Return the ROC, precision-recall and reliability curves of an event's probabilities.

    All arguments have shape (n_rows,). There are no curves if the event happened in every row, or
    in no row.
    """
    outcome_weights = weights * np.array([~happened, happened])
    if not outcome_weights.any(axis=1).all():
        return {}
    ranking = Ranking.of(Histogram.of(bins_per_histogram(1), probabilities, outcome_weights))
    # The points are spread evenly along the ROC curve, over which this distance runs from 0 to 2.
    distance = ranking.recall + ranking.false_positive_rate
    points = np.searchsorted(distance, np.linspace(0, 2, _MAX_RANKING_POINTS))
    points = np.unique(points.clip(max=len(distance) - 1))
    recall = ranking.recall[points]
    return {
        "roc": np.array([np.r_[0, ranking.false_positive_rate[points]], np.r_[0, recall]]),
        "precision": np.array([recall, ranking.precision[points]]),
        "reliability": _group_means(
            np.array([probabilities, happened]), weights, _RELIABILITY_LEVELS
        ),
    }


def mean_ranking_curves(probabilities: Floats, classes: Ints, weights: Floats) -> dict[str, Floats]:
    """Return the means over the classes of each one's curves against the rest.

    ``probabilities`` has shape (n_rows, n_classes), and ``classes`` has the index of each row's
    true class. The curves' areas are the AUC and the average precision that the metrics report.
    """
    # These false positive rates are densest near zero, where a ROC curve rises most.
    rates = np.linspace(0, 1, _MAX_RANKING_POINTS) ** 2
    recalls = np.linspace(0, 1, _MAX_RANKING_POINTS)
    rocs, precisions = [], []
    for index in np.unique(classes):
        if curves := ranking_curves(probabilities[:, index], classes == index, weights):
            rocs.append(np.interp(rates, *curves["roc"]))
            recall, precision = curves["precision"]
            precisions.append(precision[np.searchsorted(recall[:-1], recalls)])
    if not rocs:
        return {}
    return {
        "mean roc": np.array([np.r_[0, rates], np.r_[0, np.mean(rocs, axis=0)]]),
        "mean precision": np.array([recalls, np.mean(precisions, axis=0)]),
    }


def means_along(x: Floats, weights: Floats, *series: np.ndarray, n_groups: int) -> Floats:
    """Return the curve of the weighted means of ``x`` and each series, in equal groups by ``x``."""
    is_known = ~np.isnan(x)
    curve = np.array([x, *series], float)[:, is_known]
    if not is_known.any():
        return curve
    return _group_means(curve, weights[is_known], np.arange(1, n_groups) / n_groups)


def _group_means(curve: Floats, weights: Floats, levels: Floats) -> Floats:
    """Return the curve with its points averaged in groups, cut at these quantiles of its x values.

    A cut is skipped if it would leave too few points on either side.
    """
    x = curve[0]
    sorted_x = np.sort(x)
    cuts = []
    start = 0
    for cut in np.quantile(sorted_x, levels, method="lower"):
        end = int(np.searchsorted(sorted_x, cut, "right"))
        if min(end - start, len(x) - end) >= _MIN_GROUP_ROWS:
            cuts.append(cut)
            start = end
    groups = np.searchsorted(cuts, x)
    sums = np.array([np.bincount(groups, weights * values) for values in curve])
    return sums / np.bincount(groups, weights)
