"""Turning a table's columns into small whole numbers, called *codes*.

Two parts of a model read codes. *Tiles* cut the codes of a few columns into grids with a weight for
each cell, and *factors* keep an embedding vector for each code. An *axis* is one way to code one
column: by the rank of its value, by its level if it is a category, or by a part of a time such as
the weekday. So one column may have several axes. The model's first part, its *dense layer* of
hidden neurons, reads no codes. A column's *relevance* is its share of that layer's weights.

The matrix ``X`` holds a table's cells as floats. A category is the index of its level, or -1 for
an unknown one, a time is seconds since 1970, and a missing value is NaN.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import ceil

import numpy as np

from daskelm._data.columns.calendar import CALENDAR_PARTS, YEAR, day_number, parts_for_cycles
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Category, Text, Time
from daskelm._data.columns.inputs import round_numbers_between
from daskelm._data.records import require, require_floats, require_indices
from daskelm._math.arrays import Floats, Ints, Matrix, dense
from daskelm._math.kernels.search import find_bins

MAX_TILE_CODES = 2**17  # The 32-bit arithmetic of tiles takes no more codes on one axis.
_MAX_RANKS = 2**14  # More distinct values are thinned to quantiles, far finer than any grid.
MAX_CODED_COLUMNS = 64  # Tiles gain nothing from many weak columns, which the dense layer models.
# For each part that is ranked, the function that computes it from a column.
RANKED_PARTS = {"value": lambda values: values, "date": day_number, **CALENDAR_PARTS}
_USUAL_CALENDAR_PARTS = "time of day", "weekday", "time of year"


@dataclass(frozen=True)
class Axis:
    """One way to read a column as codes.

    Attributes
    ----------
    column
        The column's position in X.
    part
        What is coded. With "level", the code is the index of a category's level plus one, and zero
        is shared by unknown levels and by those beyond ``n_codes``. All other parts are *ranked*:
        "value" is the column itself, "date" is a time's day, and the rest are `CALENDAR_PARTS`.
    n_codes
        The codes of values that are present lie below this number.
    missing_code
        On a ranked axis, the code of a missing value.
    edges : sorted array of shape (n_codes - 1,), or None for levels
        A ranked value's code is the number of edges below it.
    direction
        1 if predictions may only rise along the axis, -1 if they may only fall, and otherwise 0.
        It is known only during a fit, and is not stored.
    """

    column: int
    part: str
    n_codes: int
    missing_code: int = 0
    edges: Floats | None = None
    direction: int = 0

    @classmethod
    def ranked(cls, column: int, part: str, sample: Floats) -> "Axis":
        """Return an axis whose edges lie between the distinct values of ``sample``.

        ``sample``, of shape (n_sampled,), is this ``part`` of the column in some random rows.
        """
        present = np.sort(sample[~np.isnan(sample)])
        distinct = np.unique(present)
        if len(distinct) > _MAX_RANKS:
            distinct = np.unique(present[:: ceil(len(present) / _MAX_RANKS)])
        # Edges have few digits, so they reveal no row's value.
        edges = round_numbers_between(distinct)
        if len(present) == len(sample):  # Values that are missing only later get the median's code.
            missing_code = int(np.searchsorted(edges, present[len(present) // 2]))
        else:  # Far beyond all other codes, missing values mostly get grid cells to themselves.
            missing_code = 2 * len(distinct)
        return cls(column, part, len(distinct), missing_code, edges)

    @property
    def max_code(self) -> int:
        return max(self.n_codes - 1, self.missing_code)

    def encode(self, values: Floats, out: Ints) -> None:
        """Write the codes of a column's ``values`` to ``out``. Both have shape (n_rows,)."""
        if self.edges is None:
            out[:] = np.where(values < self.max_code, values + 1, 0)
        else:
            values = np.ascontiguousarray(RANKED_PARTS[self.part](values), float)
            find_bins(values, self.edges, self.missing_code, out)
        np.minimum(out, self.max_code, out=out)  # Compiled loops index by codes without checks.

    def limited_to(self, n_codes: int) -> "Axis":
        """Return the axis with at most ``n_codes`` codes, which the commonest levels keep.

        A ranked axis is returned as it is.
        """
        return replace(self, n_codes=min(n_codes, self.n_codes)) if self.edges is None else self

    @property
    def reads_X_in_range(self) -> bool:
        """Whether values outside the training range should be replaced by values inside it.

        This is false for a part of the calendar, such as the weekday, which recurs at any later
        time. It is false for levels too, since a new level is not like the nearest known one.
        """
        return self.part not in CALENDAR_PARTS and self.part != "level"


@dataclass(frozen=True, kw_only=True)
class Identifiers(Axis):
    """An axis of levels for a column of whole numbers that name things, such as customers.

    Each of the sorted ``values`` has the code at its position in ``codes``. The codes count from 1
    for the commonest value. All other values get the code 0.
    """

    values: Floats = field(repr=False)
    codes: Ints = field(repr=False)

    @classmethod
    def of(cls, column: int, values: Floats) -> "Identifiers":
        """Return the axis that gives distinct values the codes 1, 2, 3 and so on, in this order."""
        order = np.argsort(values)
        codes = order.astype(np.uint32) + 1
        return cls(column, "level", len(values) + 1, values=values[order], codes=codes)

    @property
    def values_by_code(self) -> Floats:
        return self.values[np.argsort(self.codes)]

    def encode(self, values: Floats, out: Ints) -> None:
        find_bins(np.ascontiguousarray(values, float), self.values[:-1], 0, out)
        out[:] = np.where(self.values.take(out) == values, self.codes.take(out), 0)

    def limited_to(self, n_codes: int) -> "Identifiers":
        return self.of(self.column, self.values_by_code[: n_codes - 1])


class RemainderAxis(Axis):
    """An axis that codes whole numbers by their remainder modulo ``n_codes - 1``.

    Model files of format version 2 code identifiers in this way.
    """

    def encode(self, values: Floats, out: Ints) -> None:
        super().encode(values % (self.n_codes - 1), out)


def encode(axes: Sequence[Axis], X: Matrix, X_in_range: Floats | None = None) -> Ints:
    """Return the codes of the rows of X, of shape (n_axes, n_rows).

    ``X_in_range`` is a copy of X in which values outside the training range are replaced by values
    inside it. If it is given, the axes whose `reads_X_in_range` is true read it in place of X.
    """
    codes = np.empty((len(axes), X.shape[0]), np.uint32)
    for axis, out in zip(axes, codes, strict=True):
        source = X_in_range if X_in_range is not None and axis.reads_X_in_range else X
        axis.encode(column_of(source, axis.column), out)
    return codes


def column_of(X: Matrix, index: int) -> Floats:
    """Return one column of a dense or sparse matrix as a flat float64 array."""
    return np.asarray(
        X[:, index] if isinstance(X, np.ndarray) else dense(X[:, [index]])[:, 0], float
    )


def fit_axes(columns: Columns, X: Matrix, relevance: Floats) -> tuple[Axis, ...]:
    """Return the axes along which X, a sample of the rows, varies.

    ``columns`` has each column's encoder. ``relevance`` has shape (n_columns,), and is from 0 to 1.
    Of a wide table, only some columns get axes: first the categories and times, and then the most
    relevant. Each column with a monotone constraint gets a single axis, and those axes come last.
    """
    priority = relevance.astype(np.float32)  # Rounding errors must not break ties.
    for column, encoder in columns.encoders.items():
        if isinstance(encoder, Category | Time):
            priority[column] += 1
    axes: list[Axis] = []
    for column in np.sort(np.argsort(-priority, kind="stable")[:MAX_CODED_COLUMNS]).tolist():
        if column not in columns.monotone and not isinstance(columns[column], Text):
            axes += _axes_of_column(columns, column, column_of(X, column))
    for column, direction in columns.monotone.items():
        axis = Axis.ranked(column, "value", column_of(X, column))
        axes.append(replace(axis, direction=direction))
    # The code 0 of an axis of levels belongs to no level.
    return tuple(axis for axis in axes if axis.max_code > (1 if axis.edges is None else 0))


def _axes_of_column(columns: Columns, column: int, sample: Floats) -> Iterator[Axis]:
    """Yield the axes of one column, given a sample of its values.

    A *trend* is a column that rises with time, so that its values will not recur in later rows.
    Only its calendar cycles and its *breaks* are of use, if it has any. A break is a time from
    which the inputs have another effect on the target.
    """
    encoder = columns[column]
    if isinstance(encoder, Category):
        yield Axis(column, "level", len(encoder.levels) + 1)
        return
    is_trend = column in columns.trends
    if not is_trend:
        # A flag of a few rows may be constant in the sample, but not in the range of all rows.
        ends = columns.ranges[:, column]
        is_constant = sample.min() == sample.max() and ends[0] < ends[1]
        yield Axis.ranked(column, "value", np.r_[sample, ends] if is_constant else sample)
    if encoder.breaks:
        edges = np.nextafter(encoder.breaks, -np.inf)
        yield Axis(column, "value", len(edges) + 1, len(edges), edges)
    if isinstance(encoder, Time):
        span = np.nanmax(sample, initial=-np.inf) - np.nanmin(sample, initial=np.inf)
        for part in parts_for_cycles(encoder.cycles) if is_trend else _USUAL_CALENDAR_PARTS:
            if part == "time of year" and span <= YEAR and not is_trend:
                part = "date"  # Within a single year, the time of year is only the date.
            yield Axis.ranked(column, part, RANKED_PARTS[part](sample))


def estimated_n_axes(columns: Columns) -> int:
    """Return about how many axes a table will have."""
    n_calendar_parts = [
        max(len(parts_for_cycles(encoder.cycles)), len(_USUAL_CALENDAR_PARTS))
        for encoder in columns.encoders.values()
        if isinstance(encoder, Time)
    ]
    return min(columns.count, MAX_CODED_COLUMNS) + sum(n_calendar_parts[:MAX_CODED_COLUMNS])


def check_axes(axes: Sequence[Axis], n_columns: int) -> None:
    """Raise a ValueError unless axes that were read from a file are sound."""
    require_indices([axis.column for axis in axes], n_columns)
    for axis in axes:
        require_indices([axis.missing_code, axis.n_codes], np.iinfo(np.uint32).max + 1)
        if isinstance(axis, Identifiers):
            require_floats(axis.values, axis.n_codes - 1)
            require(axis.codes.shape == axis.values.shape and (np.diff(axis.values) > 0).all())
            require_indices(axis.codes, axis.n_codes)
        if axis.edges is None:
            require((axis.part == "level" or isinstance(axis, RemainderAxis)) and axis.n_codes > 1)
        else:
            require_floats(axis.edges, max(axis.n_codes - 1, 0))
            require((np.diff(axis.edges) >= 0).all())
