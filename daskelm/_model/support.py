"""Keep a model from extrapolating wildly beyond its *support*, the region of its training rows.

Two things are done.

A row whose time lies outside the training range, or whose value lies in a *hole* (a wide interval
of a column that held no training rows), is not scored as it is. It is replaced by a few
*substitutes*, copies in which that value is moved into the support, and their scores are averaged.

Predictions are also clipped to the range of the training targets, plus a margin. The margin never
crosses a *hard bound*: an end of the range that many targets equal exactly, as with zero sales or
five stars, or else zero if no target was negative. What is clipped is the *score*, the model's
output before any link function.

Ranges and bounds are arrays of shape (2, n), whose first row has the lows and second the highs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from daskelm._data.codes.axes import column_of
from daskelm._data.columns.encoders import Time
from daskelm._data.columns.inputs import round_inwards, round_outwards
from daskelm._data.offsets import with_base, without_base
from daskelm._data.rows.block import Block
from daskelm._data.table import TrainingTable
from daskelm._math.arrays import Bools, Floats, Ints, Matrix, dense
from daskelm._math.losses.base import Loss
from daskelm._terms.dense.hidden_layer import Layer

# Neurons fit chance fluctuations in the last days of training, and are arbitrary after those days.
# So the substitutes for a later time are spread over a window at the end of the training range.
# The window is this many times as long as the time's distance from that range.
_WINDOW_PER_DISTANCE = 8.0
N_SUBSTITUTES = 8
# These arrays have the substitutes on their first axis. They give each one's position in that
# window, from 0 to 1. A hole has a window on either side, so they also give the side, which is 0
# below the hole and 1 above it, and the position there.
_INDEX = np.arange(N_SUBSTITUTES, dtype=float)[:, None, None]
_WINDOW_POSITIONS = (_INDEX + 0.5) / N_SUBSTITUTES
_HOLE_SIDES = _INDEX % 2
_HOLE_WINDOW_POSITIONS = (_INDEX // 2 + 0.5) / (N_SUBSTITUTES // 2)

# A hole must be wide, both as a share of the column's range and in median steps between values.
_MIN_HOLE_SHARE = 0.1
_MIN_HOLE_STEPS = 4
# It must also have sampled rows on both sides, since the gaps in a thin tail are no holes.
_MIN_SIDE_SHARE = 0.02
_MIN_SIDE_ROWS = 25
_MAX_COLUMNS_WITH_HOLES = 250  # Among more columns, no one of them sways a neuron much.

_TARGET_MARGIN = 0.25  # A prediction may go this share of the targets' range beyond that range.
# An end of the range is a hard bound if more targets equal it than the tail of a rounded
# measurement would explain. Those targets must have this share of the weight, and this many
# distinct rows. A small sample needs one row in `_SAMPLE_ROWS_PER_BOUND_ROW`, and at least two.
_MIN_BOUND_SHARE = 0.005
_MIN_BOUND_ROWS = 5
_SAMPLE_ROWS_PER_BOUND_ROW = 20
# The logarithm of a limit moves inwards by this, so that rounding cannot take a prediction past it.
_LOG_ROUNDING = 1e-12


@dataclass(frozen=True)
class Support:
    """Where a model's training rows lay. The supports of two sets of rows add up.

    Attributes
    ----------
    times
        The indices of the columns that hold times.
    time_ranges : array of shape (2, n_times)
        The first and last training time in each of those.
    target_ranges : array of shape (2, n_outputs)
        The range of the targets, or ``None`` if predictions are not clipped, as for classes.
    hard_bounds : array of shape (2, n_outputs)
        The values that no target can go beyond, which are infinite where there is no such bound.
        It is ``None`` if ``target_ranges`` is.
    holes
        The column, the low end and the high end of each hole.
    log_link
        Whether scores are the logarithms of predictions.
    shift
        If this is set, scores are ``log(prediction + shift)``. Only some forecasts that were saved
        in format 3 have it.
    """

    times: tuple[int, ...]
    time_ranges: Floats
    target_ranges: Floats | None = None
    hard_bounds: Floats | None = None
    holes: tuple[tuple[int, float, float], ...] = ()
    log_link: bool = False
    shift: float | None = None

    def of_new_rows(self, X: Matrix, Y: Floats) -> "Support":
        """Return the support which, added to this one, makes it include these rows."""
        times = dense(X[:, list(self.times)]) if self.times else np.empty((1, 0))
        holes = tuple(hole for hole in self.holes if not _in_hole(X, *hole).any())
        support = replace(self, time_ranges=column_ranges(times), holes=holes)
        if self.target_ranges is None:
            return support
        ranges = column_ranges(self.target_ranges, Y)
        ranges = _rounded(ranges, keep=ranges == self.target_ranges)
        bounds = _bounds_by_sign(column_ranges(self.hard_bounds, Y))
        return replace(support, target_ranges=ranges, hard_bounds=bounds)

    def __add__(self, other: "Support") -> "Support":
        """Return the support of both sets of rows, which has only the holes that they share."""
        ranges = bounds = None
        if self.target_ranges is not None and other.target_ranges is not None:
            ranges = column_ranges(self.target_ranges, other.target_ranges)
            # An end stays a hard bound unless the other rows go beyond it.
            is_hard = (ranges == self.hard_bounds) | (ranges == other.hard_bounds)
            by_sign = _bounds_by_sign(column_ranges(self.hard_bounds, other.hard_bounds))
            bounds = np.where(is_hard, ranges, by_sign)
        return replace(
            self,
            time_ranges=column_ranges(self.time_ranges, other.time_ranges),
            target_ranges=ranges,
            hard_bounds=bounds,
            holes=tuple(hole for hole in self.holes if hole in other.holes),
        )

    def with_room_for_trend(self, Y: Floats) -> "Support":
        """Return the support that lets predictions go beyond Y's range by that range's width."""
        if self.target_ranges is None:
            return self
        ranges = column_ranges(Y)
        room = _widened(ranges, 1, self.hard_bounds).clip(*_bounds_by_sign(ranges))
        return replace(self, target_ranges=column_ranges(self.target_ranges, room))

    @cached_property
    def unsupported(self) -> tuple[Ints, Floats, Floats]:
        """The columns, low ends and high ends of all open intervals that held no training rows."""
        intervals = list(self.holes)
        for column, first, last in zip(self.times, *self.time_ranges, strict=True):
            intervals += [(column, -np.inf, first), (column, last, np.inf)]
        columns, low, high = np.array(intervals, float).reshape(-1, 3).T
        return columns.astype(int), low, high

    def unsupported_rows(self, X: Matrix) -> Ints:
        """Return the indices of the rows that lie in a hole, or outside a time column's range."""
        columns, low, high = self.unsupported
        if not len(columns):
            return np.empty(0, int)
        values = dense(X[:, columns])
        return np.flatnonzero(((values > low) & (values < high)).any(axis=1))

    def mean_over_substitutes(self, function: Callable[..., Floats], X: Floats) -> Floats:
        """Return for each unsupported row the weighted mean of ``function(X, X_in_range)``.

        ``X_in_range`` holds the substitutes. The function must give a result for each of its rows.
        """
        X = X.astype(float)
        holes = tuple(hole for hole in self.holes if _in_hole(X, *hole).any())
        moved_columns, weights = replace(self, holes=holes).substitutes(X, np.where)
        copies = np.tile(X, (N_SUBSTITUTES, 1))
        X_in_range = copies.copy()
        for column, values in moved_columns.items():
            X_in_range[:, column] = values.ravel()
        results = function(copies, X_in_range)
        means = np.sum(results.reshape(N_SUBSTITUTES, len(X), -1) * weights, axis=0)
        return means.reshape(-1, *results.shape[1:])

    def substitutes(self, X: Any, where: Callable[..., Any]) -> tuple[dict[int, Any], Any]:
        """Return the substitutes' values in each column that may move, and the scores' weights.

        Both broadcast to the shape (N_SUBSTITUTES, n_rows, 1). For a row in a hole, the weights
        interpolate linearly between its two sides. If the row lies in further holes, it moves to
        the nearer side of those.

        ``X`` is a NumPy array or a tensor of an ONNX graph, and ``where`` is `np.where` or its
        counterpart there. So only operations that both have are used, and all numbers are floats.
        """
        moved = {}
        for column, first, last in zip(self.times, *self.time_ranges, strict=True):
            times = X.take([column], axis=1)
            nearest = times.clip(first, last)
            window = (_WINDOW_PER_DISTANCE * (nearest - times)).clip(first - last, last - first)
            is_outside = (times < first) | (times > last)
            moved[column] = where(is_outside, nearest + _WINDOW_POSITIONS * window, times)

        weights = 1 / N_SUBSTITUTES
        in_earlier_hole = False
        for column, low, high in self.holes:
            values = X.take([column], axis=1)
            is_inside = (values > low) & (values < high)
            distance = (values - low).clip(0.0, high - values)  # to the nearer end of the hole
            window = (_WINDOW_PER_DISTANCE * distance).clip(0.0, self._room(column, low, high))
            # This runs from 0 at the middle of the lower window to 1 at that of the upper one.
            upper_share = (values - low + window / 2.0) / (high - low + window)
            goes_above = where(in_earlier_hole, upper_share, _HOLE_SIDES) > 0.5
            depths = _HOLE_WINDOW_POSITIONS * window
            beside = where(goes_above, high + depths, low - depths)
            moved[column] = where(is_inside, beside, moved.get(column, values))
            side_weights = 2.0 * where(goes_above, upper_share, 1.0 - upper_share)
            weights = where(in_earlier_hole, weights, where(is_inside, side_weights, 1.0) * weights)
            in_earlier_hole = is_inside | in_earlier_hole
        return moved, weights

    def _room(self, column: int, low: float, high: float) -> float:
        """Return how far from a hole its substitutes may lie. It is zero except for times."""
        if column not in self.times:
            return 0.0
        first, last = self.time_ranges[:, self.times.index(column)]
        return min(low - first, last - high)

    @property
    def limits_of_bounds(self) -> Floats | None:
        """The limits of prediction intervals: the targets' range, widened by its own width."""
        if self.target_ranges is None:
            return None
        return _widened(self.target_ranges, 1, self.hard_bounds)

    @cached_property
    def score_limits(self) -> Floats | None:
        """The lowest and highest score that each output may have, if scores are clipped."""
        if self.target_ranges is None:
            return None
        limits = _widened(self.target_ranges, _TARGET_MARGIN, self.hard_bounds)
        if self.log_link:
            # Errors are relative here, so a margin that reaches zero would be no limit at all.
            limits[0] = np.maximum(limits[0], self.target_ranges[0] / 2)
            logs = np.log(limits, out=np.full(limits.shape, -np.inf), where=limits > 0)
            logs[1, limits[1] <= 0] = np.inf  # A positive mean cannot be held to targets of zero.
            limits = logs + np.array([[_LOG_ROUNDING], [-_LOG_ROUNDING]])
        return limits if self.shift is None else np.log(limits + self.shift)


def support_of(
    table: TrainingTable, layer: Layer, loss: Loss, follows_trend: bool = False
) -> Support | None:
    """Return the support of a table, or ``None`` if the hidden layer does not clip its inputs.

    A layer does not if it has the explicit settings of the published methods, which it must follow.
    ``table.scan`` has the statistics and random samples from the first pass over the rows.

    A *trend* is a column whose values will not recur, such as the time in a forecast. If one serves
    as a linear input, or if the model ``follows_trend`` by other means, the targets' range is
    widened by its own width at each end.
    """
    scan = table.scan
    columns = table.columns
    if not (scan and scan.moments) or layer.inputs.limits is None:
        return None
    times = [
        column
        for column, encoder in columns.encoders.items()
        if isinstance(encoder, Time) and column not in columns.trends
    ]
    support = Support(tuple(times), columns.ranges[:, times], holes=_holes(table, layer))
    if not loss.scores_can_be_clipped or scan.targets is None:
        return support

    sample = table.examples.block
    ranges = np.array([scan.targets.low, scan.targets.high])
    if sample.offset is not None:
        # The user's offsets are added to the clipped scores. So they are taken out of the targets,
        # and the limits hold for what the model adds to them.
        sample = without_base(with_base(sample), loss)
        ranges = column_ranges(sample.y)
    is_hard = _are_hard_bounds(ranges, sample)
    ranges = _rounded(ranges, keep=is_hard)
    bounds = np.where(is_hard, ranges, _bounds_by_sign(ranges))
    if follows_trend or any(columns.trends.values()):
        ranges = _widened(ranges, 1, bounds)
    return replace(support, target_ranges=ranges, hard_bounds=bounds, log_link=loss.has_log_link)


def column_ranges(*matrices: Matrix) -> Floats:
    """Return each column's least and greatest value over all the dense matrices, ignoring NaN."""
    values = np.vstack(matrices)
    return np.array([np.fmin.reduce(values), np.fmax.reduce(values)], float)


def _widened(ranges: Floats, share: float, hard_bounds: Matrix) -> Floats:
    """Move each end outwards by this share of its range's width, but not beyond a hard bound."""
    return (ranges + np.outer([-share, share], ranges[1] - ranges[0])).clip(*hard_bounds)


def _are_hard_bounds(ranges: Floats, sample: Block) -> Bools:
    """Return for each end of the ranges whether many of the sample's targets equal it."""
    at_end = ranges[:, None] == sample.y
    min_rows = np.clip(len(sample) // _SAMPLE_ROWS_PER_BOUND_ROW, 2, _MIN_BOUND_ROWS)
    has_weight = sample.weights @ at_end >= _MIN_BOUND_SHARE * sample.weights.sum()
    return has_weight & (at_end.sum(axis=1) >= min_rows)


def _bounds_by_sign(ranges: Floats) -> Floats:
    """Return hard bounds that are infinite, but for zero below a range that is not negative."""
    lower = np.where(ranges[0] >= 0, 0, -np.inf)
    return np.array([lower, np.full(len(lower), np.inf)])


def _rounded(ranges: Floats, keep: Bools) -> Floats:
    """Round the ends outwards, except those to ``keep``, so that none reveals a row's target."""
    return np.where(keep, ranges, round_outwards(ranges))


def _holes(table: TrainingTable, layer: Layer) -> tuple[tuple[int, float, float], ...]:
    """Return the holes in a sample of the numeric columns, less trends and monotone ones."""
    columns = table.columns
    assert table.scan and table.scan.inputs
    if columns.count > _MAX_COLUMNS_WITH_HOLES:
        return ()
    X = dense(columns.read(Block(table.scan.inputs.X)).X).astype(float)
    searched = set(layer.inputs.layout.numbers.tolist()) - {*columns.trends, *columns.monotone}
    return tuple(
        (column, *ends) for column in sorted(searched) for ends in _hole_ends(X[:, column])
    )


def _hole_ends(values: Floats) -> list[tuple[float, float]]:
    """Return the low and the high end of each hole in a sample of one column."""
    values = np.sort(values[~np.isnan(values)])
    n_side_rows = max(round(_MIN_SIDE_SHARE * len(values)), _MIN_SIDE_ROWS)
    inner = values[n_side_rows - 1 : len(values) - n_side_rows + 1]
    steps = np.diff(inner)
    if not steps.any():
        return []
    min_width = max(_MIN_HOLE_SHARE * np.ptp(inner), _MIN_HOLE_STEPS * np.median(steps[steps > 0]))
    holes = []
    for last in n_side_rows - 1 + np.flatnonzero(steps > min_width):
        below, above = values[last::-1], values[last + 1 :]
        low, high = below[0] + _tail_length(below), above[0] - _tail_length(above)
        if low < high:
            holes.append(round_inwards(low, high))
    return holes


def _tail_length(values: Floats) -> float:
    """Return how far other rows may go beyond the first of a cluster's values, sorted inwards.

    That is as far as its outermost values are spread, unless they end at a sharp edge: there they
    lie about as close together as the next ones.
    """
    outer, inner = values[:_MIN_SIDE_ROWS], values[_MIN_SIDE_ROWS - 1 :][:_MIN_SIDE_ROWS]
    return float(np.ptp(outer)) if np.ptp(outer) > 2 * np.ptp(inner) else 0.0


def _in_hole(X: Matrix, column: int, low: float, high: float) -> Bools:
    values = column_of(X, column)
    return (values > low) & (values < high)
