"""From a table's numbers to the compact codes that tilings cut."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.columns.calendar import PARTS, PERIODS, day_of, parts_of
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Category, Encoder, Time
from daskelm._data.columns.inputs import between
from daskelm._math.arrays import Floats, Ints, Matrix, dense
from daskelm._math.kernels.search import rank

_MOST_RANKS = 2**14
MOST_COLUMNS = 64  # tiles gain nothing from many weak columns, which the dense layer carries
_PARTS = {"value": lambda values: values, "date": day_of, **PARTS}


@dataclass(frozen=True)
class Axis:
    """One way to read a column, as codes below ``n_codes``, and ``gap`` for a gap.

    ==========  ===================================================================================
    value       the rank among sampled values: how many ``edges`` lie below it
    date        the same for the day of a time
    level       a category's level plus one, or zero if it is unseen or beyond the codes
    identifier  in older models, a whole number's remainder by ``n_codes - 1``, plus one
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
        edges = between(values)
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
            rank(np.ascontiguousarray(values, float), self.edges, self.gap, out)
        else:
            places = values % (self.n_codes - 1) if self.part == "identifier" else values
            out[:] = np.where(places < self.top, places + 1, 0)
        np.minimum(out, self.top, out=out)  # the kernels rely on it

    def commonest(self, n_codes: int) -> "Axis":
        """With only as many levels as have these codes."""
        return replace(self, n_codes=min(n_codes, self.n_codes)) if self.edges is None else self

    @property
    def takes_stand_ins(self) -> bool:
        """A cycle goes on beyond the training rows, and a new level is not like the nearest."""
        return self.part not in PARTS and self.part != "level"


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
        third = "time of year" if span > PERIODS["time of year"] else "date"
        for part in parts_of(encoder.cycles) if trend else ("time of day", "weekday", third):
            yield Axis.ranked(column, part, _PARTS[part](sample))


def column_of(X: Matrix, index: int) -> Floats:
    return np.asarray(
        X[:, index] if isinstance(X, np.ndarray) else dense(X[:, [index]])[:, 0], float
    )
