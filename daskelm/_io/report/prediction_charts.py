"""The report's charts of predictions and forecasts against what happened.

A chart's ``points`` have shape (2, n_points), with x in the first row and y in the second. Of
several targets only the first is shown. An axis is limited to the `bulk` of its values, which
leaves out far outliers.

A `Block` is some rows in memory, and its ``base`` holds their *scores*: the model's outputs before
any link function, of shape (n_rows, n_outputs). ``means`` are predictions of that shape. The
*incumbent* is the user's existing model, whose predictions the test rows may carry. A *backtest* is
a forecast from a time in the past. A model that forecasts has an *outlook*, with its time axis and
its backtests' errors.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from matplotlib.axes import Axes
from sklearn.metrics import ConfusionMatrixDisplay

from daskelm._data.rows.block import Block
from daskelm._errors import UserError
from daskelm._fit.explain import charted_predictions, time_column
from daskelm._fit.forecast.future import predictions
from daskelm._io.report.drawing import (
    GREY,
    GUIDE_LINE,
    RED,
    Chart,
    bulk,
    label,
    new_axes,
    target_label,
)
from daskelm._io.report.findings import DrawnSeries
from daskelm._math.arrays import Floats, Ints
from daskelm._model.inference import Interval, on_count_scale
from daskelm._model.model import Model
from daskelm._model.results.explanation import means_along

# More classes leave no room for the labels, or for the counts in the cells.
_MAX_CLASSES = 25
_MAX_CLASSES_WITH_COUNTS = 12
_MAX_SCATTER_POINTS = 3000  # Each point adds to the size of the page.
_N_GROUPS = 10  # Curves of means show the rows by deciles.
_COVERAGE = 0.9
_TRANSLUCENT = 0.25  # This opacity lets lines and other points show through.
_CONSTANT_GUIDE = " A constant gives the dashed line."


def curve_charts(model: Model, curves: dict[str, Floats]) -> Iterator[Chart]:
    """Yield a chart for each of the curves, which are ``points`` by name.

    "lift" has mean targets against mean predictions, and "time" mean residuals against the time.
    With over two classes, "reliability" is about whether the likeliest class is the right one.
    """
    if "mean roc" in curves:
        caption = "For each class against the rest, averaged over the classes."
        yield _roc(curves["mean roc"], caption)
        yield Chart("Precision and recall", caption, _precision_recall(curves["mean precision"]))
    caption = "For a right prediction."
    if model.classes and len(model.classes.labels) == 2 and "roc" in curves:
        caption = f"For the class {model.classes.labels[1]}."
        yield _roc(curves["roc"], caption)
        axes = _precision_recall(curves["precision"])
        # The precision at full recall is the class's share of all rows.
        axes.axhline(curves["precision"][1, -1], **GUIDE_LINE)
        yield Chart("Precision and recall", caption + _CONSTANT_GUIDE, axes)
    if "reliability" in curves:
        axes = _against_diagonal(curves["reliability"], "predicted probability", "observed rate")
        yield Chart("Reliability", f"{caption} Sound probabilities lie on the dashed line.", axes)
    if "lift" in curves:
        yield _means_by_prediction(curves["lift"])
    time = time_column(model)
    if time is not None and "time" in curves and curves["time"].size:
        yield _residuals_over_time(curves["time"], model.columns.name(time))


def _roc(points: Floats, caption: str) -> Chart:
    axes = _against_diagonal(points, "false positive rate", "true positive rate", style="-")
    return Chart("ROC curve", caption + _CONSTANT_GUIDE, axes)


def _precision_recall(points: Floats) -> Axes:
    axes = new_axes(xlabel="recall", ylabel="precision", xlim=(0, 1))
    axes.plot(*points, clip_on=False)
    axes.set_ylim(0)
    return axes


def _means_by_prediction(points: Floats) -> Chart:
    """Draw the mean target against the mean prediction, for groups of rows."""
    low, high = bulk(points.ravel())
    is_shown = ((low <= points) & (points <= high)).all(axis=0)
    caption = "Rows in equal groups. Without bias they lie on the line."
    if n_hidden := np.sum(~is_shown):
        caption += f" {n_hidden} off the chart."
    axes = _against_diagonal(points[:, is_shown], "mean prediction", "mean actual")
    return Chart("Means by prediction", caption, axes)


def _against_diagonal(points: Floats, xlabel: str, ylabel: str, style: str = ".-") -> Axes:
    ends = points[0].min(), points[0].max()
    axes = new_axes(xlabel=xlabel, ylabel=ylabel)
    axes.plot(ends, ends, **GUIDE_LINE)
    axes.plot(*points, style)
    return axes


def _residuals_over_time(points: Floats, time_name: str) -> Chart:
    """Draw mean residuals against the time, which is in seconds since 1970."""
    seconds, residuals = points
    axes = new_axes(xlabel=label(time_name), ylabel="mean residual", ylim=bulk(np.r_[0, residuals]))
    axes.axhline(0, **GUIDE_LINE)
    axes.plot(seconds.astype("M8[s]"), residuals, ".-")
    return Chart("Residuals over time", "Actual minus predicted, averaged over equal groups.", axes)


def sample_charts(model: Model, rows: Block) -> Iterator[Chart]:
    """Yield the charts that need a sample of test rows, whose ``base`` holds their scores."""
    if rows.incumbent is not None:
        yield _double_lift(model, rows)
    if not model.classes:
        # A model with an exposure predicts rates, which are charted as counts.
        rows, means = on_count_scale(model, rows, rows.base)
        yield _scatter(rows.y[:_MAX_SCATTER_POINTS, 0], means[:_MAX_SCATTER_POINTS, 0])
        with suppress(UserError):  # A model of few rows has no intervals.
            yield _coverage(model, rows, means)


def _double_lift(model: Model, rows: Block) -> Chart:
    """Draw mean targets and predictions, for groups by how far the model exceeds the incumbent."""
    predicted = charted_predictions(model, rows.base)
    actual = rows.y[:, 0] > 0 if model.classes else rows.y[:, 0]  # Classes are coded as -1 and 1.
    excess = predicted - rows.incumbent
    if model.loss.has_log_link:
        # With a log link, the ratio of the two predictions matters. The difference over the sum
        # rises with that ratio, and is never infinite.
        excess /= (predicted + rows.incumbent).clip(np.finfo(float).tiny)
    _, actual, predicted, incumbent = means_along(
        excess, rows.weights, actual, predicted, rows.incumbent, n_groups=_N_GROUPS
    )
    groups = np.arange(1, len(actual) + 1)
    axes = new_axes(xlabel="equal groups, by model over incumbent", ylabel="mean", xticks=groups)
    axes.plot(groups, actual, "o-", color=GREY, label="actual")
    axes.plot(groups, predicted, label="model")
    axes.plot(groups, incumbent, color=RED, label="incumbent")
    axes.legend()
    caption = "The better of the two stays nearer to what happened where they disagree."
    return Chart("Lift over the incumbent", caption, axes)


def _scatter(actual: Floats, predicted: Floats) -> Chart:
    xlim = bulk(actual)
    ylim = bulk(predicted)
    axes = new_axes(xlabel="actual", ylabel="predicted", xlim=xlim, ylim=ylim)
    axes.scatter(actual, predicted, marker=".", alpha=_TRANSLUCENT, linewidths=0)
    axes.plot(xlim, xlim, **GUIDE_LINE)
    n_hidden = np.sum((actual != actual.clip(*xlim)) | (predicted != predicted.clip(*ylim)))
    hidden = f", {n_hidden:,} off the chart" if n_hidden else ""
    return Chart("Predicted against actual", f"{len(actual):,} sampled rows{hidden}.", axes)


def _coverage(model: Model, rows: Block, means: Floats) -> Chart:
    """Draw the share of targets inside two intervals, for groups of rows by their prediction."""
    actual = rows.y[:, 0]
    axes = new_axes(xlabel="rows in equal groups, by rising prediction", ylim=(0, 1))
    for coverage in _COVERAGE, 0.5:
        lower, upper = _interval(model, coverage, rows, means)
        is_inside = (lower <= actual) & (actual <= upper)
        _, shares = means_along(means[:, 0], rows.weights, is_inside, n_groups=_N_GROUPS)
        groups = np.arange(1, len(shares) + 1)
        axes.axhline(coverage, **GUIDE_LINE)
        axes.plot(groups, shares, ".-", label=f"{coverage:.0%} interval", clip_on=False)
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.legend()
    caption = "The share of rows inside, and dashed what was promised."
    return Chart("Interval coverage", caption, axes)


def _interval(model: Model, coverage: float, rows: Block, means: Floats) -> Floats:
    """Return the first target's lower and upper bounds, in the shape (2, n_rows)."""
    bounds = Interval.for_coverage(model, coverage)(rows.X, means)
    return bounds.reshape(-1, model.n_outputs, 2)[:, 0].T


def confusion(counts: Ints, classes: list) -> Chart:
    """Draw the counts by actual and predicted class.

    ``counts`` has shape (n_classes + 1, n_classes). Its last row is for classes new to the model.
    """
    caption = "Rows of the data, by actual and predicted class."
    if len(classes) > _MAX_CLASSES:
        caption += f" The {_MAX_CLASSES} commonest classes."
    if n_unknown := counts[-1].sum():
        caption += f" {n_unknown:,} more have a class that the model has not seen."
    shown = np.sort(np.argsort(-counts[:-1].sum(axis=1), kind="stable")[:_MAX_CLASSES])
    names = [label(classes[index]) for index in shown]
    axes = new_axes()
    ConfusionMatrixDisplay(counts[np.ix_(shown, shown)], display_labels=names).plot(
        ax=axes,
        cmap="Blues",
        colorbar=False,
        include_values=len(shown) <= _MAX_CLASSES_WITH_COUNTS,
        values_format=",",
        im_kw={"aspect": "auto", "vmin": 0},
        text_kw={"size": "small"},
    )
    axes.set_xticks(axes.get_xticks(), names, rotation=45, ha="right")
    return Chart("Confusion matrix", caption, axes)


def forecast_charts(model: Model, drawn: Sequence[DrawnSeries]) -> Iterator[Chart]:
    """Yield a chart for each series, and one of the backtests' errors by the distance ahead."""
    outlook = model.outlook
    if outlook is None:
        return
    for series in drawn:
        yield _series_forecast(model, series, "M8[s]" if outlook.axis.is_dated else "float")
    if outlook.by_distance is not None:
        distances, errors, naive_errors = outlook.by_distance
        n_steps = distances / outlook.axis.step_length
        metric = "Accuracy" if model.classes else "RMSE"
        axes = new_axes(xlabel=f"steps of {outlook.axis.in_words(1)}", ylabel=metric)
        axes.plot(n_steps, errors, ".-", label="model")
        axes.plot(n_steps, naive_errors, ".-", color=RED, label="seasonal naive")
        axes.set(xlim=0, ylim=0)  # Both axes start at zero.
        axes.legend()
        yield Chart(f"{metric} by distance ahead", "Over all backtests.", axes)


def _series_forecast(model: Model, series: DrawnSeries, time_dtype: str) -> Chart:
    """Draw one series' ``recent`` targets, with the model's forecast for its rows ``ahead``."""
    name, recent, ahead = series
    axes = new_axes(ylabel=target_label(model))
    axes.plot(recent.time.astype(time_dtype), recent.y[:, 0], color=GREY, linewidth=1)
    interval = ""
    if len(ahead):
        times = ahead.time.astype(time_dtype)
        means = predictions(model, Block(ahead.X, offset=ahead.offset)).reshape(len(ahead), -1)
        axes.plot(times, means[:, 0], ".-")
        with suppress(UserError):  # A model of few rows has no intervals.
            lower, upper = _interval(model, _COVERAGE, ahead, means)
            axes.fill_between(times, lower, upper, alpha=_TRANSLUCENT, linewidth=0)
            interval = f", with its {_COVERAGE:.0%} interval"
    title = f"Forecast for {name}" if name else "Forecast"
    return Chart(title, f"In blue{interval}. What happened is in grey.", axes)
