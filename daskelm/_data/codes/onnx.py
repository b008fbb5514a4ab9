"""Computing the codes of axes inside an exported ONNX graph.

An *axis* turns a column's values into small whole numbers called *codes*: the rank of a value or of
a part of a time, or the number of a category's level. This module mirrors `Axis.encode`, and must
give the same codes. A `Value` is a tensor of the graph, with methods that add nodes to it. ``X``
holds the table's cells as floats, and ``X_in_range`` is a copy of it in which values outside the
training range are replaced by values inside it. Both have shape (n_rows, n_columns).

An axis of ranks has sorted bin ``edges``, and its ``part`` names what is ranked, such as "value" or
"weekday". Of a `Value`, ``mask.choose(a, b)`` is ``np.where(mask, a, b)``, ``indices.pick(table)``
is ``table[indices]``, ``take`` selects columns, and ``apply`` adds the named ONNX operator.
"""

from collections.abc import Sequence

import numpy as np

from daskelm._data.codes.axes import Axis, Identifiers, RemainderAxis
from daskelm._data.columns.calendar import CALENDAR_DAYS, CALENDAR_PARTS, DAY, WEEK
from daskelm._math.onnx_graph import Value, concatenate, count_up_to


def axis_codes(X: Value, X_in_range: Value, axes: Sequence[Axis]) -> Value:
    """Return int64 codes of shape (n_rows, n_axes). The axes that have edges must come first."""

    def column(axis: Axis) -> Value:
        return (X_in_range if axis.reads_X_in_range else X).take([axis.column])

    ranked_axes = [axis for axis in axes if axis.edges is not None]
    codes = []
    if ranked_axes:
        values = concatenate([_part_to_rank(column(axis), axis) for axis in ranked_axes])
        codes.append(_ranks(values, ranked_axes))
    codes += [_level_codes(column(axis), axis) for axis in axes[len(ranked_axes) :]]
    return concatenate(codes).apply("Min", [axis.max_code for axis in axes])


def _level_codes(column: Value, axis: Axis) -> Value:
    """Return the codes of a column of levels or identifiers, with zero for unknown ones.

    ``column`` and the result have shape (n_rows, 1). An `Identifiers` axis looks whole numbers up
    among its sorted ``values``. Any other adds one to a level's index, or to a remainder.
    """
    if isinstance(axis, Identifiers):
        positions = count_up_to(column, axis.values[1:])
        is_known = positions.pick(axis.values).apply("Equal", column)
        return is_known.choose(positions.pick(axis.codes.astype(np.int64)), 0)
    if isinstance(axis, RemainderAxis):
        column = column.modulo(axis.n_codes - 1.0)
    return (column < float(axis.max_code)).choose(column + 1.0, 0.0).astype(np.int64)


def _part_to_rank(column: Value, axis: Axis) -> Value:
    """Return the column itself, or the axis's part of a column of times in seconds since 1970."""
    if axis.part == "value":
        return column
    time_of_day = column.modulo(DAY)
    if axis.part == "time of day":
        return time_of_day
    days = (column - time_of_day) / DAY
    if axis.part == "date":
        return days
    # ONNX has no calendar, so the part is looked up in a table that covers one whole period.
    period = WEEK / DAY if axis.part == "weekday" else float(CALENDAR_DAYS)
    table = CALENDAR_PARTS[axis.part](DAY * np.arange(period)).astype(np.int16)
    is_missing = days.apply("IsNaN")
    parts = is_missing.choose(0.0, days.modulo(period)).astype(np.int64).pick(table)
    return is_missing.choose(days, parts.astype(float))


def _ranks(values: Value, axes: Sequence[Axis]) -> Value:
    """Return how many of its axis's edges lie below each value, or the axis's code for NaN.

    ``values`` and the result have shape (n_rows, n_axes). ONNX has no ``searchsorted``, so this
    writes out one binary search for all axes together.
    """
    # In the table, each axis has an unused entry, its edges, and an infinity. A step beyond the
    # edges lands on that infinity, and so is not taken.
    sections = [np.r_[0, axis.edges, np.inf] for axis in axes]
    sizes = np.array([len(section) for section in sections])
    starts = np.cumsum(sizes) - sizes
    table = values.graph.constant(np.concatenate(sections))
    positions = values.graph.constant(starts)
    last_positions = values.graph.constant(starts + sizes - 1)
    max_edges = int(sizes.max()) - 2
    for bit in reversed(range(max(max_edges.bit_length(), 1))):
        further = (positions + 2**bit).apply("Min", last_positions)
        positions = (further.pick(table) < values).choose(further, positions)
    return values.apply("IsNaN").choose([axis.missing_code for axis in axes], positions - starts)
