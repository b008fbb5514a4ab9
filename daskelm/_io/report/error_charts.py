"""Charts of predictions against what happened."""

from typing import Any

import numpy as np

from daskelm._io.report.drawing import BLUE, GREY, RED, Chart, bulk, drawing, label

_MOST_CLASSES = 25
_GUIDE: dict[str, Any] = {"color": GREY, "linestyle": "--", "linewidth": 1}


def roc(points: np.ndarray, event: str) -> Chart:
    chart = Chart("ROC curve", f"For {event}. A constant gives the dashed line.")
    with drawing(chart) as axes:
        axes.plot([0, 1], [0, 1], **_GUIDE)
        axes.plot(*points, color=BLUE)
        axes.set(xlabel="false positive rate", ylabel="true positive rate")
    return chart


def precision(points: np.ndarray, event: str) -> Chart:
    chart = Chart("Precision and recall", f"For {event}. A constant gives the dashed line.")
    with drawing(chart) as axes:
        axes.axhline(points[1, -1], **_GUIDE)
        axes.plot(*points, color=BLUE)
        axes.set(xlabel="recall", ylabel="precision", xlim=(-0.02, 1.02), ylim=(0, None))
    return chart


def reliability(points: np.ndarray, event: str) -> Chart:
    chart = Chart("Reliability", f"For {event}. Sound probabilities lie on the dashed line.")
    return _against_diagonal(chart, points, "predicted probability", "observed rate")


def lift(points: np.ndarray) -> Chart:
    chart = Chart("Means by prediction", "Rows in equal groups. Without bias they lie on the line.")
    low, high = bulk(points.ravel())
    near = ((low <= points) & (points <= high)).all(axis=0)
    chart.caption += f" {np.sum(~near)} off the chart." * (not near.all())
    return _against_diagonal(chart, points[:, near], "mean prediction", "mean actual")


def double_lift(points: np.ndarray) -> Chart:
    caption = "The better of the two stays nearer to what happened where they disagree."
    chart, places = Chart("Lift over the incumbent", caption), np.arange(1, points.shape[1] + 1)
    lines = zip(points[1:], ("actual", "model", "incumbent"), (GREY, BLUE, RED), strict=True)
    with drawing(chart) as axes:
        for means, name, colour in lines:
            axes.plot(places, means, "o-" if name == "actual" else "-", color=colour, label=name)
        axes.set(xlabel="equal groups, by model over incumbent", ylabel="mean", xticks=places)
        axes.legend(frameon=False)
    return chart


def _against_diagonal(chart: Chart, points: np.ndarray, x: str, y: str) -> Chart:
    with drawing(chart) as axes:
        axes.plot(*2 * [[points[0].min(), points[0].max()]], **_GUIDE)
        axes.plot(*points, "o-", color=BLUE, markersize=4)
        axes.set(xlabel=x, ylabel=y)
    return chart


def over_time(points: np.ndarray, column: str) -> Chart:
    chart = Chart("Residuals over time", "Actual minus predicted, averaged over equal groups.")
    with drawing(chart) as axes:
        axes.axhline(0, **_GUIDE)
        axes.plot(points[0].astype("M8[s]"), points[1], ".-", color=BLUE)
        axes.set(xlabel=label(column), ylabel="mean residual", ylim=bulk(np.r_[0, points[1]]))
    return chart


def coverage(found: dict[float, np.ndarray]) -> Chart:
    chart = Chart("Interval coverage", "The share of rows inside, and dashed what was promised.")
    with drawing(chart) as axes:
        for (nominal, points), colour in zip(found.items(), (RED, BLUE), strict=True):
            axes.axhline(nominal, **_GUIDE)
            places = np.arange(1, points.shape[1] + 1)
            axes.plot(places, points[1], ".-", color=colour, label=f"{nominal:.0%} interval")
        axes.set(xlabel="rows in equal groups, by rising prediction", ylim=(0, 1.02))
        axes.yaxis.set_major_formatter("{x:.0%}")
        axes.legend(frameon=False)
    return chart


def scatter(pairs: np.ndarray) -> Chart:
    limits = np.array([bulk(values) for values in pairs.T])
    n_outside = np.sum(((pairs < limits[:, 0]) | (pairs > limits[:, 1])).any(axis=1))
    caption = f"{len(pairs):,} sampled rows" + f", {n_outside:,} off the chart" * bool(n_outside)
    chart = Chart("Predicted against actual", f"{caption}.")
    with drawing(chart) as axes:
        axes.scatter(pairs[:, 0], pairs[:, 1], s=6, alpha=0.3, color=BLUE, linewidths=0)
        axes.plot(limits[0], limits[0], **_GUIDE)
        axes.set(xlabel="actual", ylabel="predicted", xlim=limits[0], ylim=limits[1])
    return chart


def confusion(counts: np.ndarray, labels: list) -> Chart:
    chart = Chart("Confusion matrix", "Rows of the data, by actual and predicted class.")
    shown = np.sort(np.argsort(-counts[:-1].sum(axis=1), kind="stable")[:_MOST_CLASSES])
    chart.caption += f" The {_MOST_CLASSES} commonest classes." * (len(labels) > _MOST_CLASSES)
    if unknown := counts[-1].sum():
        chart.caption += f" {unknown:,} more have a class that the model has not seen."
    counts, names = counts[np.ix_(shown, shown)], [label(labels[index]) for index in shown]
    with drawing(chart) as axes:
        axes.pcolormesh(*2 * [np.arange(len(shown))], counts, cmap="Blues", vmin=0)
        axes.set_xticks(range(len(shown)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(shown)), names)
        axes.set(xlabel="predicted", ylabel="actual")
        axes.invert_yaxis()
        for (row, column), count in np.ndenumerate(counts if len(shown) <= 12 else counts[:0]):
            colour = "white" if count > counts.max() / 2 else "black"
            axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour, size=8)
    return chart
