"""How new rows differ from those that a layer was fitted on."""

import warnings
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.levels import UNSEEN
from daskelm._data.rows.block import Sums
from daskelm._errors import DriftWarning
from daskelm._math.arrays import Floats, Matrix

_NOTABLE = 0.02  # of the rows; a few lie beyond any sample's range
_CHANCE = 3  # times the share of new rows that is to be expected beyond a range
_FEWEST_ROWS, _MOST_ROWS = 10, 1000  # for a glance


@dataclass(frozen=True)
class Drift(Sums):
    """Per column, the rows that lie out of range, have an unseen level, or have a gap."""

    n_rows: int
    outside: Floats
    unseen: Floats
    gaps: Floats

    @classmethod
    def of(cls, X: Matrix, columns: Columns, margin: float = 0.0) -> "Drift":
        """``margin`` widens each range by that share of itself on both sides."""
        low, high = columns.ranges.copy()
        # A model that forecasts is made for what lies beyond these.
        low[list(columns.trends)] = high[list(columns.trends)] = np.nan
        room = margin * (high - low) + 4 * np.spacing(np.abs(low))
        low, high, unseen = low - room, high + room, np.zeros(columns.count)
        if sp.issparse(X):
            beyond = (X.data < low[X.indices]) | (X.data > high[X.indices])
            return cls(X.shape[0], np.bincount(X.indices, beyond, columns.count), unseen, unseen)
        for index in columns.categories:
            unseen[index] = np.sum(X[:, index] == UNSEEN)
        return cls(len(X), np.sum((low > X) | (high < X), axis=0), unseen, np.isnan(X).sum(axis=0))

    def lines(self, columns: Columns, n_trained: int) -> list[str]:
        """One for each column in which a notable share of the rows is new to the layer."""
        lines, least = [], min(_NOTABLE + _CHANCE * 2 / max(n_trained, 1), 1)
        for index in np.flatnonzero(self.outside + self.unseen + self.gaps).tolist():
            encoder, (low, high) = columns[index], columns.ranges[:, index]
            outside, unseen, gaps = (
                counts[index] / self.n_rows for counts in (self.outside, self.unseen, self.gaps)
            )
            found = []
            if outside and low == high:
                found.append(f"{_percent(outside)} differ from its constant value in training")
            elif outside >= least:
                found.append(f"{_percent(outside)} lie outside the training range")
            # Levels that were too rare to keep read as unseen ones, so their share is no news.
            if unseen >= _NOTABLE + 1.5 * encoder.forgotten_share:
                found.append(f"{_percent(unseen)} have a level that was unseen or rare in training")
            if gaps and not encoder.had_gaps:
                found.append(f"{_percent(gaps)} have a gap, which training never had")
            lines += [f"Column {columns.name(index)!r}: of the rows, {'; '.join(found)}"] * bool(
                found
            )
        return lines


def warn_of(lines: list[str]) -> None:
    for line in lines:
        warnings.warn(f"{line}.", DriftWarning, stacklevel=3)


def glance(X: Matrix, columns: Columns, n_trained: int) -> None:
    """Warn of drift in some of a block's rows, which costs next to nothing beside their scores."""
    if (n_rows := X.shape[0]) >= _FEWEST_ROWS:
        some = X[:: -(-n_rows // _MOST_ROWS)]
        drift = Drift.of(some, columns)
        # One odd row, or a few among many, is no drift.
        counts = drift.outside, drift.unseen, drift.gaps
        fewest = max(_NOTABLE * drift.n_rows, _CHANCE)
        drift = Drift(drift.n_rows, *(own * (own >= fewest) for own in counts))
        warn_of(drift.lines(columns, n_trained))


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"
