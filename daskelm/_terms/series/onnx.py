"""The series' forecasts as parts of an ONNX graph.

A forecast's *score* for a row is ``intercept + slope * (the rest of the model's score)``. Both are
looked up by the row's series and its *step*, the number of its time. They are stored as `Curves`:
for each series, the ``heights`` of a piecewise linear function at its ``knots``.

A `Value` is a tensor of the graph. ``mask.choose(a, b)`` is ``np.where(mask, a, b)``,
``indices.pick(table)`` is ``table[indices]``, and ``count_up_to(values, edges)`` counts the edges
at or below each value. Series, times and steps have shape (n_rows,).
"""

from typing import TYPE_CHECKING

import numpy as np

from daskelm._math.onnx_graph import Value, count_up_to
from daskelm._terms.series.index import MISSING_NAME, SeriesIndex

if TYPE_CHECKING:
    from daskelm._terms.series.format_3 import Levels
    from daskelm._terms.series.term import Curves, SeriesForecast


def series_lines(X: Value, term: "SeriesForecast") -> tuple[Value, Value]:
    """Return each row's intercepts and slopes, both of shape (n_rows, n_outputs).

    This finds their places in the tables as `SeriesForecast.places_of` does.
    """
    axis = term.axis
    times = _column(X, axis.column, axis.time_of(term.usual_step))
    # Time runs in cycles, such as weeks. Each has some slots, which begin at these boundaries.
    boundaries = axis.boundaries
    elapsed = times - float(axis.anchor + boundaries[0])
    cycles = (elapsed / float(axis.cycle)).apply("Floor")
    slots = count_up_to(elapsed - cycles * float(axis.cycle), boundaries[1:] - boundaries[0])
    steps = cycles * float(len(boundaries)) + slots.astype(float)
    series, last = _series(X, term.index), float(axis.last_step)
    # A series that ended `lags` steps early has a second row in the tables for the steps it missed.
    shifted = steps + series.pick(term.lags.astype(float))
    is_behind = steps.apply("LessOrEqual", last).apply("And", shifted.apply("Greater", last))
    rows = is_behind.choose(series.pick(term.second_rows), series)
    steps, repeating = is_behind.choose(shifted, steps), float(term.first_repeating_step)
    # Beyond the end of the tables, their last period repeats.
    steps = steps.apply("Min", (steps - repeating).modulo(float(term.period)) + repeating)
    return _heights(term.intercepts, rows, steps), _heights(term.slopes, rows, steps)


def level_scores(X: Value, levels: "Levels") -> Value:
    """Return what `Levels.scores` does, for a model from a file of format 3.

    That is a common curve, plus each series' own curve, plus its seasons times their amplitudes.
    """
    series, times = _series(X, levels.index), _column(X, levels.column, levels.usual_time)
    scores = _heights(levels.common, series, times) + _heights(levels.by_series, series, times)
    for season, heights, fade in (vars(profiles).values() for profiles in levels.seasons):
        slots = ((times - season.start) / season.width + 0.5).apply("Floor")
        cells = series * season.n_slots + slots.modulo(float(season.n_slots)).astype(np.int64)
        profile = cells.pick(heights.reshape(-1, heights.shape[2])).astype(float)
        scores += profile * _heights(fade, series, times)
    return scores


def _column(X: Value, column: int | None, if_missing: float) -> Value:
    """Return a column of X with ``if_missing`` for NaN, or in all rows if ``column`` is None."""
    values = X.take(column or 0)
    values = values.apply("IsNaN").choose(if_missing, values)
    return values.clip(if_missing, if_missing) if column is None else values


def _series(X: Value, index: SeriesIndex) -> Value:
    """Return each row's series number. An unknown series gets the number after the last.

    A series' *code* has a digit for each column that names it: the rank of its value there.
    """
    codes = _column(X, None, 0.0)
    for column, known in zip(index.columns, index.values, strict=True):
        rank, is_known = _search(_column(X, column, MISSING_NAME), known)
        codes = is_known.choose(codes * float(len(known)) + rank.astype(float), np.nan)
    place, is_known = _search(codes, index.codes)
    return is_known.choose(place, len(index))


def _search(values: Value, known: np.ndarray) -> tuple[Value, Value]:
    """Return each value's position among the sorted ``known`` ones, and whether it is there."""
    place = count_up_to(values, known[1:])
    return place, place.pick(known).apply("Equal", values)


def _heights(curves: "Curves", series: Value, points: Value) -> Value:
    """Interpolate each row's series' curve at its point. A single curve serves all series."""
    knots = curves.knots.astype(float)
    points = points.clip(knots[0], knots[-1])
    before = count_up_to(points, knots[1:-1])
    share = (points - before.pick(knots)) / before.pick(np.diff(knots))
    table = points.graph.constant(curves.heights.reshape(-1, curves.heights.shape[2]))
    cells = series * len(knots) + before if len(curves.heights) > 1 else before
    left, right = (places.pick(table).astype(float) for places in (cells, cells + 1))
    return left + share.expand(1) * (right - left)
