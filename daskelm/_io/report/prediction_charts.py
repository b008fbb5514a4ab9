"""The report's charts of predictions and forecasts against what happened.

Each function returns one `Chart`. Its ``points`` have a column for each point, with x in the first
row and y in the second. For a classifier, the ``event`` says in words what is predicted. The
*incumbent* is the user's existing model. A *backtest* is a forecast from a time in the past.
"""

import numpy as np

from daskelm._io.report.drawing import BLUE, GREY, GUIDE_LINE, RED, Chart, bulk, drawing, label
from daskelm._io.report.series import DrawnSeries

# More classes leave no room for the labels, or for the counts in the cells.
_MAX_CLASSES = 25
_MAX_CLASSES_WITH_COUNTS = 12
_MAX_STEPS_WITH_MARKERS = 14  # More markers would merge into a thick line.
_TRANSLUCENT = 0.25  # This opacity lets lines and other points show through.


def roc(points: np.ndarray, event: str) -> Chart:
    """Draw the true positive rate against the false positive rate."""
    chart = Chart("ROC curve", f"For {event}. A constant gives the dashed line.")
    with drawing(chart) as axes:
        axes.plot([0, 1], [0, 1], **GUIDE_LINE)
        axes.plot(*points, color=BLUE)
        axes.set(xlabel="false positive rate", ylabel="true positive rate")
    return chart


def precision_recall(points: np.ndarray, event: str, has_guide: bool = True) -> Chart:
    """Draw precision against recall. The last precision is the rate of the event among all rows."""
    chart = Chart("Precision and recall", f"For {event}.")
    with drawing(chart) as axes:
        if has_guide:
            chart.caption += " A constant gives the dashed line."
            axes.axhline(points[1, -1], **GUIDE_LINE)
        axes.plot(*points, color=BLUE, clip_on=False)
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, None))
    return chart


def reliability(points: np.ndarray, event: str) -> Chart:
    """Draw the event's rate against its mean predicted probability, for groups of rows."""
    chart = Chart("Reliability", f"For {event}. Sound probabilities lie on the dashed line.")
    return _against_diagonal(chart, points, "predicted probability", "observed rate")


def means_by_prediction(points: np.ndarray) -> Chart:
    """Draw the mean target against the mean prediction, for groups of rows."""
    chart = Chart("Means by prediction", "Rows in equal groups. Without bias they lie on the line.")
    low, high = bulk(points.ravel())
    is_shown = ((low <= points) & (points <= high)).all(axis=0)
    if n_hidden := np.sum(~is_shown):
        chart.caption += f" {n_hidden} off the chart."
    return _against_diagonal(chart, points[:, is_shown], "mean prediction", "mean actual")


def _against_diagonal(chart: Chart, points: np.ndarray, xlabel: str, ylabel: str) -> Chart:
    ends = points[0].min(), points[0].max()
    with drawing(chart) as axes:
        axes.plot(ends, ends, **GUIDE_LINE)
        axes.plot(*points, ".-", color=BLUE)
        axes.set(xlabel=xlabel, ylabel=ylabel)
    return chart


def double_lift(means: np.ndarray) -> Chart:
    """Draw mean targets and predictions, for groups by how far the model exceeds the incumbent."""
    _, actual, model, incumbent = means
    groups = np.arange(1, len(actual) + 1)
    caption = "The better of the two stays nearer to what happened where they disagree."
    chart = Chart("Lift over the incumbent", caption)
    with drawing(chart) as axes:
        axes.plot(groups, actual, "o-", color=GREY, label="actual")
        axes.plot(groups, model, color=BLUE, label="model")
        axes.plot(groups, incumbent, color=RED, label="incumbent")
        axes.set(xlabel="equal groups, by model over incumbent", ylabel="mean", xticks=groups)
        axes.legend(frameon=False)
    return chart


def residuals_over_time(points: np.ndarray, time_name: str) -> Chart:
    """Draw mean residuals against the time, which is in seconds since 1970."""
    seconds, residuals = points
    chart = Chart("Residuals over time", "Actual minus predicted, averaged over equal groups.")
    with drawing(chart) as axes:
        axes.axhline(0, **GUIDE_LINE)
        axes.plot(seconds.astype("M8[s]"), residuals, ".-", color=BLUE)
        axes.set(xlabel=label(time_name), ylabel="mean residual", ylim=bulk(np.r_[0, residuals]))
    return chart


def coverage(curves: dict[float, np.ndarray]) -> Chart:
    """Draw the share of targets inside the intervals, given points for two nominal coverages."""
    chart = Chart("Interval coverage", "The share of rows inside, and dashed what was promised.")
    with drawing(chart) as axes:
        for (nominal, (_, shares)), colour in zip(curves.items(), (RED, BLUE), strict=True):
            axes.axhline(nominal, **GUIDE_LINE)
            groups = np.arange(1, len(shares) + 1)
            name = f"{nominal:.0%} interval"
            axes.plot(groups, shares, ".-", color=colour, label=name, clip_on=False)
        axes.set(xlabel="rows in equal groups, by rising prediction", ylim=(0, 1))
        axes.yaxis.set_major_formatter("{x:.0%}")
        axes.legend(frameon=False)
    return chart


def scatter(pairs: np.ndarray) -> Chart:
    """Draw predicted against actual values, from pairs (actual, predicted) in the rows."""
    actual, predicted = pairs.T
    xlim = bulk(actual)
    ylim = bulk(predicted)
    n_hidden = np.sum((actual != actual.clip(*xlim)) | (predicted != predicted.clip(*ylim)))
    hidden = f", {n_hidden:,} off the chart" if n_hidden else ""
    chart = Chart("Predicted against actual", f"{len(pairs):,} sampled rows{hidden}.")
    with drawing(chart) as axes:
        axes.scatter(actual, predicted, s=6, alpha=_TRANSLUCENT, color=BLUE, linewidths=0)
        axes.plot(xlim, xlim, **GUIDE_LINE)
        axes.set(xlabel="actual", ylabel="predicted", xlim=xlim, ylim=ylim)
    return chart


def confusion(counts: np.ndarray, classes: list) -> Chart:
    """Draw the counts by actual and predicted class. Their last row is for unknown classes."""
    chart = Chart("Confusion matrix", "Rows of the data, by actual and predicted class.")
    if len(classes) > _MAX_CLASSES:
        chart.caption += f" The {_MAX_CLASSES} commonest classes."
    if n_unknown := counts[-1].sum():
        chart.caption += f" {n_unknown:,} more have a class that the model has not seen."
    shown = np.sort(np.argsort(-counts[:-1].sum(axis=1), kind="stable")[:_MAX_CLASSES])
    counts = counts[np.ix_(shown, shown)]
    names = [label(classes[index]) for index in shown]
    ticks = np.arange(len(shown))
    with drawing(chart) as axes:
        axes.pcolormesh(ticks, ticks, counts, cmap="Blues", vmin=0)
        axes.set_xticks(ticks, names, rotation=45, ha="right")
        axes.set_yticks(ticks, names)
        axes.set(xlabel="predicted", ylabel="actual")
        axes.invert_yaxis()
        if len(shown) <= _MAX_CLASSES_WITH_COUNTS:
            for (row, column), count in np.ndenumerate(counts):
                colour = "white" if count > counts.max() / 2 else "black"
                text = f"{count:,}"
                axes.text(column, row, text, ha="center", va="center", color=colour, size="small")
    return chart


def series_forecast(series: DrawnSeries, has_dates: bool, quantity: str) -> Chart:
    """Draw one series' targets, with the model's forecast for the times after its training."""
    title = f"Forecast for {series.name}" if series.name else "Forecast"
    past_times, actual = series.actual
    times, predicted, *bounds = series.forecast
    if has_dates:
        past_times = past_times.astype("M8[s]")
        times = times.astype("M8[s]")
    interval = ", with its 90% interval" if bounds else ""
    chart = Chart(title, f"In blue{interval}. What happened is in grey.")
    with drawing(chart) as axes:
        axes.plot(past_times, actual, color=GREY, linewidth=1)
        style = ".-" if len(times) <= _MAX_STEPS_WITH_MARKERS else "-"
        axes.plot(times, predicted, style, color=BLUE)
        if bounds:
            lower, upper = bounds
            axes.fill_between(times, lower, upper, color=BLUE, alpha=_TRANSLUCENT, linewidth=0)
        axes.set_ylabel(quantity)
    return chart


def metric_by_distance(points: np.ndarray, step: str, metric: str) -> Chart:
    """Draw the backtests' metric against the steps ahead. A third row has the naive forecast's."""
    n_steps, model, naive = points
    chart = Chart(f"{metric} by distance ahead", "Over all backtests.")
    with drawing(chart) as axes:
        axes.plot(n_steps, model, ".-", color=BLUE, label="model")
        axes.plot(n_steps, naive, ".-", color=RED, label="seasonal naive")
        axes.set(xlabel=f"steps of {step}", ylabel=metric, xlim=(0, None), ylim=(0, None))
        axes.legend(frameon=False)
    return chart
