"""Charts of forecasts and of seasons."""

import numpy as np

from daskelm._fit.forecast.sketches import Sketch
from daskelm._io.report.drawing import BLUE, GREY, RED, Chart, drawing

_SLOTS = {
    "daily": [f"{hour}:00" for hour in range(24)],
    "weekly": ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"],
    "yearly": ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"],
}
_YEARLY = "The mean prediction if every row lay in that month, without the trend."
_MOST_TICKS = 7


def series(sketch: Sketch, dated: bool, quantity: str) -> Chart:
    what = "Last backtest" if sketch.is_backtest else "Forecast"
    title = f"{what} for {sketch.name}" if sketch.name else what
    (past, actual), (ahead, predicted, *bounds) = sketch.past, sketch.ahead
    if dated:
        past, ahead = past.astype("M8[s]"), ahead.astype("M8[s]")
    band = ", with its 90% interval" * bool(bounds)
    chart = Chart(title, f"In blue{band}. What happened is in grey, roughly.")
    with drawing(chart) as axes:
        axes.plot(past, actual, color=GREY, linewidth=1)
        axes.plot(ahead, predicted, ".-" if len(ahead) < 15 else "-", color=BLUE)
        if bounds:
            axes.fill_between(ahead, bounds[0], bounds[1], color=BLUE, alpha=0.2, linewidth=0)
        axes.set_ylabel(quantity)
    return chart


def by_distance(points: np.ndarray, step: str, metric: str) -> Chart:
    """``points`` has rows of steps ahead, of the model's figures and of the naive forecast's."""
    chart = Chart(f"{metric} by distance ahead", "Over all backtests.")
    with drawing(chart) as axes:
        axes.plot(points[0], points[1], ".-", color=BLUE, label="model")
        axes.plot(points[0], points[2], ".-", color=RED, label="seasonal naive")
        axes.set(xlabel=f"steps of {step}", ylabel=metric, xlim=(0, None))
        axes.set_ylim(0, 1.1 * points[1:].max() or 1)
        axes.legend(frameon=False)
    return chart


def profiles(curves: dict[str, np.ndarray], column: str, quantity: str) -> list[Chart]:
    charts = []
    for name in filter(curves.__contains__, _SLOTS):
        caption = _YEARLY if name == "yearly" else "The mean prediction for the rows of such times."
        charts.append(Chart(f"{name.capitalize()} profile of {column}", caption))
        slots, means = curves[name]
        ticks = slots[:: -(-len(slots) // _MOST_TICKS)].astype(int)
        with drawing(charts[-1]) as axes:
            axes.plot(slots, means, ".-", color=BLUE)
            axes.set_xticks(ticks, [_SLOTS[name][slot] for slot in ticks])
            axes.set_ylabel(quantity)
    return charts
