"""The codes of axes as tensors of an ONNX graph."""

from collections.abc import Sequence

import numpy as np

from daskelm._data.codes.axes import Axis, Identifiers, RemainderAxis
from daskelm._data.columns.calendar import CALENDAR_PARTS, DAY
from daskelm._math.onnx_graph import Value, concatenate, count_up_to

_CALENDAR_DAYS = 146_097  # 400 years, after which dates repeat


def axis_codes(X: Value, values: Value, axes: Sequence[Axis]) -> Value:
    """A column per axis. The ranked ones must come first."""
    ranked = [axis for axis in axes if axis.edges is not None]
    parts = [_ranks(concatenate([_part(X, values, a) for a in ranked]), ranked)] if ranked else []
    for axis in axes[len(ranked) :]:
        parts.append(_level((values if axis.takes_stand_ins else X).take([axis.column]), axis))
    return concatenate(parts).apply("Min", [axis.top for axis in axes])


def _level(places: Value, axis: Axis) -> Value:
    if isinstance(axis, Identifiers):
        index = count_up_to(places, axis.values[1:])
        known = index.pick(axis.values).apply("Equal", places)
        return known.choose(index.pick(axis.codes.astype(np.int64)), 0)
    places = places.modulo(axis.n_codes - 1.0) if isinstance(axis, RemainderAxis) else places
    return (places < float(axis.top)).choose(places + 1.0, 0.0).astype(np.int64)


def _part(X: Value, values: Value, axis: Axis) -> Value:
    column = (values if axis.takes_stand_ins else X).take([axis.column])
    if axis.part == "value":
        return column
    time_of_day = column.modulo(DAY)
    if axis.part == "time of day":
        return time_of_day
    days = (column - time_of_day) / DAY
    if axis.part == "date":
        return days
    period = 7 if axis.part == "weekday" else _CALENDAR_DAYS
    table = CALENDAR_PARTS[axis.part](DAY * np.arange(period)).astype(np.int16)
    places = _without_gaps(days.modulo(float(period))).astype(np.int64).pick(table)
    return days.apply("IsNaN").choose(days, places.astype(float))


def _ranks(values: Value, axes: Sequence[Axis]) -> Value:
    """How many edges lie below each value, by a binary search that is written out."""
    edges = [np.asarray(axis.edges) for axis in axes]
    sizes = np.array([len(own) for own in edges])
    # A step beyond an axis's edges lands on the infinity that follows them.
    table = values.graph.constant(np.concatenate([np.r_[0, own, np.inf] for own in edges]))
    starts = np.cumsum(sizes + 2) - sizes - 2
    place, ends = values.graph.constant(starts), values.graph.constant(starts + sizes + 1)
    for bit in reversed(range(max(int(sizes.max()).bit_length(), 1))):
        ahead = (place + 2**bit).apply("Min", ends)
        place = (ahead.pick(table) < values).choose(ahead, place)
    return values.apply("IsNaN").choose([axis.gap for axis in axes], place - starts)


def _without_gaps(values: Value) -> Value:
    return values.apply("IsNaN").choose(0.0, values)
