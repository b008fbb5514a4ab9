"""Giving an axis more codes when a fitted model is updated with new rows.

An *axis* turns a column's values into small whole numbers called *codes*, by which the model looks
up weights in tables. Its ``part`` says what it codes: a category's "level", the quantile bin of a
number's "value" or of a time's "date", or a part of the calendar. `RANKED_PARTS` has for each
binned part the function that takes it from a column.

New levels, new *identifiers* (whole numbers that name users or the like), and values above the
training range get new codes after the old ones. Every old code keeps its meaning, and so its
weights. Levels and identifiers that are still unseen share the code 0. Bins are numbered upwards
from 0, so none can be added below the training range.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.codes.axes import RANKED_PARTS, Axis, Identifiers, column_of
from daskelm._data.codes.identifiers import Counts
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.drift import MIN_DRIFT_SHARE
from daskelm._data.columns.inputs import round_numbers_between
from daskelm._math.arrays import Floats, Matrix


@dataclass(frozen=True)
class Growth:
    """What an update's rows hold that may need new codes.

    Attributes
    ----------
    columns
        The model's columns. Their categories have the new levels already, but their ``ranges``, of
        shape (2, n_columns), still hold the least and greatest values of the old rows.
    X : matrix of shape (n_sampled, n_columns)
        A random sample of the new rows, as numbers.
    shares : array of shape (n_sampled,)
        The number of new rows that each sampled row stands for, divided by the number of old rows.
    maxima : array of shape (n_columns,)
        The greatest value of each column among all new rows.
    counts
        For each column of identifiers, how often its values occur among all new rows.
    """

    columns: Columns
    X: Matrix
    shares: Floats
    maxima: Floats
    counts: Mapping[int, Counts]

    def grown(self, axis: Axis, max_codes: int) -> Axis:
        """Return the axis with codes for the new values, up to ``max_codes`` codes in all."""
        max_codes = max(max_codes, axis.n_codes)
        if isinstance(axis, Identifiers):
            recurring = self.counts[axis.column].recurring()
            new_values = recurring[~np.isin(recurring, axis.values)]
            values = np.r_[axis.values_by_code, new_values]
            return Identifiers.of(axis.column, values[: max_codes - 1])
        if axis.part == "level":
            n_codes = len(self.columns.categories[axis.column].levels) + 1
            return replace(axis, n_codes=min(n_codes, max_codes))
        if axis.part in ("value", "date") and self.exceeds_range(axis.column):
            # If missing values have a code of their own, it must stay beyond all other codes.
            if axis.missing_code >= axis.n_codes:
                max_codes = min(max_codes, axis.missing_code)
            return self._with_higher_edges(axis, max_codes)
        return axis

    def exceeds_range(self, column: int) -> bool:
        """Return whether enough new values lie above a column's old range to need new bins.

        This is never so for a column with a monotone constraint, or for a *trend*, which is a
        column that follows the time so that its values will not recur.
        """
        if column in self.columns.monotone or column in self.columns.trends:
            return False
        is_above = column_of(self.X, column) > self.columns.ranges[1, column]
        return self.shares @ is_above >= MIN_DRIFT_SHARE * self.shares.sum()

    def _with_higher_edges(self, axis: Axis, max_codes: int) -> Axis:
        """Return an axis of quantile bins with further bin edges above its old range.

        A new bin gets about as many rows as an old one has, so that the model's tables, whose
        cells span a fixed number of codes, get about as many rows in each cell as before.
        """
        assert axis.edges is not None
        part_of = RANKED_PARTS[axis.part]
        old_and_new_max = part_of(
            np.r_[self.columns.ranges[1, axis.column], self.maxima[axis.column]]
        )
        values = part_of(column_of(self.X, axis.column))
        is_above = values > old_and_new_max[0]
        values = np.sort(values[is_above])
        n_new_codes = axis.n_codes * (self.shares @ is_above)
        # If the distinct values are few, as days are, each gets a code. Many are cut at quantiles.
        if len(np.unique(values)) > 2 * n_new_codes + 1:
            values = values[np.linspace(0, len(values) - 1, int(n_new_codes) + 1).astype(int)]
        edges = round_numbers_between(np.union1d(old_and_new_max, values))
        edges = edges[: max_codes - axis.n_codes]
        edges = edges[edges > axis.edges.max(initial=-np.inf)]
        return replace(axis, n_codes=axis.n_codes + len(edges), edges=np.r_[axis.edges, edges])
