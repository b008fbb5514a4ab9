"""More codes for an axis: for new levels, and for values beyond the last. Old codes stay."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.codes.axes import Axis, Identifiers, column_of
from daskelm._data.codes.identifiers import Counts
from daskelm._data.columns.calendar import DAY
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.inputs import round_midpoints
from daskelm._math.arrays import Floats, Matrix

_MOVED_ON = 0.02  # the share of new rows beyond a column's end; a few pass any sample's range
_FEWEST_ROWS = 2  # of an identifier with a code of its own, as in a fit


@dataclass(frozen=True)
class Growth:
    """What new rows bring. ``columns`` have the new levels, and still the old ranges.

    Each row of the sample ``X`` stands for its ``shares`` of the earlier rows. ``highs`` are the
    greatest new values, and ``counts`` those of the columns of identifiers.
    """

    columns: Columns
    X: Matrix
    shares: Floats
    highs: Floats
    counts: Mapping[int, Counts]

    def grown(self, axis: Axis, most_codes: int) -> Axis:
        if isinstance(axis, Identifiers):
            return _with_identifiers(axis, self.counts[axis.column], most_codes)
        if axis.part == "level":
            n_codes = len(self.columns.categories[axis.column].levels) + 1
            return replace(axis, n_codes=max(min(n_codes, most_codes), axis.n_codes))
        if axis.part in ("value", "date") and self.has_moved_on(axis.column):
            # A gap's code must stay beyond those of all values.
            return self._extended(axis, axis.gap if axis.gap >= axis.n_codes else most_codes)
        return axis

    def has_moved_on(self, column: int) -> bool:
        beyond = column_of(self.X, column) > self.columns.ranges[1, column]
        steady = column in self.columns.monotone or column in self.columns.trends
        return not steady and self.shares @ beyond >= _MOVED_ON * self.shares.sum()

    def _extended(self, axis: Axis, most_codes: int) -> Axis:
        """With about as many rows to a code as before, so that tiles keep their size."""
        assert axis.edges is not None
        ends = np.array([self.columns.ranges[1, axis.column], self.highs[axis.column]])
        values = column_of(self.X, axis.column)
        if axis.part == "date":
            values, ends = values // DAY, ends // DAY
        beyond = values > ends[0]
        values, count = np.sort(values[beyond]), axis.n_codes * (self.shares @ beyond)
        # Unless they are few, as days are: each of those gets a code.
        if len(np.unique(values)) > 2 * count + 1:
            values = values[np.linspace(0, len(values) - 1, int(count) + 1).astype(int)]
        edges = round_midpoints(np.unique(np.r_[ends, values]))[: max(most_codes - axis.n_codes, 0)]
        edges = edges[edges > axis.edges.max(initial=-np.inf)]
        return replace(axis, n_codes=axis.n_codes + len(edges), edges=np.r_[axis.edges, edges])


def _with_identifiers(axis: Identifiers, counts: Counts, most_codes: int) -> Identifiers:
    new = (counts.rows >= _FEWEST_ROWS) & ~np.isin(counts.values, axis.values)
    commonest = np.argsort(-counts.rows[new], kind="stable")[: max(most_codes - axis.n_codes, 0)]
    values = np.r_[axis.values, counts.values[new][commonest]]
    codes = np.r_[axis.codes, np.arange(axis.n_codes, len(values) + 1, dtype=np.uint32)]
    order = np.argsort(values)
    return replace(axis, n_codes=len(values) + 1, values=values[order], codes=codes[order])
