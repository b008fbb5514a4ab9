"""Charts of forecasts."""

import numpy as np

from daskelm._fit.forecast.sketches import Sketch
from daskelm._io.report.drawing import BLUE, GREY, RED, Chart, drawing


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
