"""The levels' part of the scores."""

import numpy as np

from daskelm._math.onnx_graph import Value, count_up_to
from daskelm._terms.levels.series import GAP, SeriesIndex
from daskelm._terms.levels.term import Curves, Levels


def level_scores(X: Value, values: Value, levels: Levels) -> Value:
    """As `Levels` does it. Rows lie along one axis here, and outputs along a second."""
    zeros = _column(X, 0, 0.0).apply("Min", 0.0).apply("Max", 0.0)
    times = (
        zeros + levels.usual if levels.column is None else _column(X, levels.column, levels.usual)
    )
    series, first = _series(X, levels.index, zeros), zeros.astype(np.int64)
    scores = _along(levels.common, first, times) + _along(levels.own, series, times)
    for profiles in levels.seasons:
        season, heights = profiles.season, profiles.heights
        slots = ((times - season.start) / season.width + 0.5).apply("Floor")
        cells = series * season.n_slots + slots.modulo(float(season.n_slots)).astype(np.int64)
        own = cells.pick(heights.reshape(-1, heights.shape[2])).astype(float)
        scores += own * _along(profiles.fade, first, times)
    return scores


def _column(X: Value, column: int, gap: float) -> Value:
    values = X.take(column)
    return values.apply("IsNaN").choose(gap, values)


def _series(X: Value, index: SeriesIndex, zeros: Value) -> Value:
    codes = zeros
    for column, known in zip(index.columns, index.values, strict=True):
        rank, found = _find(_column(X, column, GAP), known)
        codes = found.choose(codes * float(len(known)) + rank.astype(float), np.nan)
    place, found = _find(codes, index.codes)
    return found.choose(place, len(index))


def _find(values: Value, known: np.ndarray) -> tuple[Value, Value]:
    place = count_up_to(values, known[1:])
    return place, place.pick(known).apply("Equal", values)


def _along(curves: Curves, series: Value, times: Value) -> Value:
    knots = curves.knots
    times = times.clip(knots[0], knots[-1])
    before = count_up_to(times, knots[1:-1])
    share = (times - before.pick(knots)) / before.pick(np.diff(knots))
    table = times.graph.constant(curves.heights.reshape(-1, curves.heights.shape[2]))
    cells = series * len(knots) + before
    left, right = (own.pick(table).astype(float) for own in (cells, cells + 1))
    return left + share.expand(1) * (right - left)
