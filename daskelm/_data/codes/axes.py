"""From a table's numbers to the compact codes that tilings cut."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from daskelm._data.columns.calendar import (
    CALENDAR_PARTS,
    CYCLE_PERIODS,
    day_number,
    parts_for_cycles,
)
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Category, Encoder, Time
from daskelm._data.columns.inputs import round_midpoints
from daskelm._data.records import require, require_floats, require_indices
from daskelm._math.arrays import Floats, Ints, Matrix, dense
from daskelm._math.kernels.search import find_bins

MOST_CODES = 2**17  # along an axis of tiles, whose 32-bit arithmetic takes no more
_MOST_RANKS = 2**14
MOST_COLUMNS = 64  # tiles gain nothing from many weak columns, which the dense layer carries
_PARTS = {"value": lambda values: values, "date": day_number, **CALENDAR_PARTS}


@dataclass(frozen=True)
class Axis:
    """One way to read a column, as codes below ``n_codes``, and ``gap`` for a gap.

    ==========  ===================================================================================
    value       the rank among sampled values: how many ``edges`` lie below it
    date        the same for the day of a time
    level       a category's level plus one, or zero if it is unseen or beyond the codes
    ==========  ===================================================================================

    Any other ``part`` is one of the calendar, and is ranked like a value.
    """

    column: int
    part: str
    n_codes: int
    gap: int = 0
    edges: Floats | None = None
    direction: int = 0  # in which weights must go along it; known only during a fit

    @classmethod
    def ranked(cls, column: int, part: str, sample: Floats) -> "Axis":
        present = np.sort(sample[~np.isnan(sample)])
        values = np.unique(present[:: -(-len(present) // _MOST_RANKS) or 1])
        edges = round_midpoints(values)
        # Known gaps lie far from every value. A gap that the sample never had counts as the median.
        if len(present) == len(sample):
            gap = int(np.searchsorted(edges, present[len(present) // 2]))
        else:
            gap = 2 * len(values)
        return cls(column, part, len(values), gap, edges)

    @property
    def top(self) -> int:
        return max(self.n_codes - 1, self.gap)

    def encode(self, values: Floats, out: Ints) -> None:
        if self.edges is not None:
            values = _PARTS[self.part](values)
            find_bins(np.ascontiguousarray(values, float), self.edges, self.gap, out)
        else:
            out[:] = np.where(values < self.top, values + 1, 0)
        np.minimum(out, self.top, out=out)  # the kernels rely on it

    def commonest(self, n_codes: int) -> "Axis":
        """With only as many levels as have these codes."""
        return replace(self, n_codes=min(n_codes, self.n_codes)) if self.edges is None else self

    @property
    def takes_stand_ins(self) -> bool:
        """A cycle goes on beyond the training rows, and a new level is not like the nearest."""
        return self.part not in CALENDAR_PARTS and self.part != "level"


@dataclass(frozen=True, kw_only=True)
class Identifiers(Axis):
    """Each of the sorted ``values`` has one of the ``codes``, which start from the commonest."""

    values: Floats = field(repr=False)
    codes: Ints = field(repr=False)

    def encode(self, values: Floats, out: Ints) -> None:
        places = np.searchsorted(self.values[:-1], values)
        out[:] = np.where(self.values[places] == values, self.codes[places], 0)

    def commonest(self, n_codes: int) -> "Identifiers":
        kept, n_codes = self.codes < n_codes, min(n_codes, self.n_codes)
        return replace(self, n_codes=n_codes, values=self.values[kept], codes=self.codes[kept])


class RemainderAxis(Axis):
    """Codes whole numbers by their remainder, as models of format 2 do with identifiers."""

    def encode(self, values: Floats, out: Ints) -> None:
        super().encode(values % (self.n_codes - 1), out)


def encode(axes: Sequence[Axis], X: Matrix, values: Floats | None = None) -> Ints:
    """The codes, a row per axis. ``values`` stand in for X, where an axis takes them."""
    codes = np.empty((len(axes), X.shape[0]), np.uint32)
    for axis, out in zip(axes, codes, strict=True):
        source = values if values is not None and axis.takes_stand_ins else X
        axis.encode(column_of(source, axis.column), out)
    return codes


def fit_axes(columns: Columns, X: Matrix, relevance: Floats) -> tuple[Axis, ...]:
    """The axes that vary in a sample of rows.

    Of a wide table, the categories and times come first, and then the most relevant columns. The
    values of trends will not recur, so only their cycles are of use.
    """
    rich = [i for i, encoder in columns.encoders.items() if isinstance(encoder, Category | Time)]
    priority = relevance.astype(np.float32) + np.isin(np.arange(columns.count), rich)
    chosen = np.sort(np.argsort(-priority, kind="stable")[:MOST_COLUMNS]).tolist()
    chosen = [i for i in chosen if i not in columns.monotone]
    axes = (a for i in chosen for a in _axes(i, columns[i], column_of(X, i), i in columns.trends))
    ordered = (
        replace(Axis.ranked(i, "value", column_of(X, i)), direction=direction)
        for i, direction in columns.monotone.items()
    )
    return tuple(axis for axis in (*axes, *ordered) if axis.top > (axis.edges is None))


def _axes(column: int, encoder: Encoder, sample: Floats, trend: bool) -> Iterator[Axis]:
    if isinstance(encoder, Category):
        yield Axis(column, "level", len(encoder.levels) + 1)
        return
    if not trend:
        yield Axis.ranked(column, "value", sample)
    if isinstance(encoder, Time):
        # Within a single year, the time of year is only the date.
        span = np.nanmax(sample, initial=-np.inf) - np.nanmin(sample, initial=np.inf)
        third = "time of year" if span > CYCLE_PERIODS["time of year"] else "date"
        for part in (
            parts_for_cycles(encoder.cycles) if trend else ("time of day", "weekday", third)
        ):
            yield Axis.ranked(column, part, _PARTS[part](sample))


def column_of(X: Matrix, index: int) -> Floats:
    return np.asarray(
        X[:, index] if isinstance(X, np.ndarray) else dense(X[:, [index]])[:, 0], float
    )


def estimated_n_axes(columns: Columns) -> int:
    """Return about how many axes a table will have."""
    times = [kind for kind in columns.encoders.values() if isinstance(kind, Time)][:MOST_COLUMNS]
    n_calendar_parts = sum(max(len(parts_for_cycles(time.cycles)), 3) for time in times)
    return min(columns.count, MOST_COLUMNS) + n_calendar_parts


def check_axes(axes: Sequence[Axis], n_columns: int) -> None:
    """Raise a ValueError unless axes that were read from a file are sound."""
    require_indices([axis.column for axis in axes], n_columns)
    for axis in axes:
        require_indices([axis.gap, axis.n_codes], 2**32)
        if isinstance(axis, Identifiers):
            require_floats(axis.values, axis.n_codes - 1)
            require(axis.codes.shape == axis.values.shape and (np.diff(axis.values) > 0).all())
            require_indices(axis.codes, axis.n_codes)
        if axis.edges is None:
            require((axis.part == "level" or isinstance(axis, RemainderAxis)) and axis.n_codes > 1)
        else:
            require_floats(axis.edges, max(axis.n_codes - 1, 0))
            require((np.diff(axis.edges) >= 0).all())
