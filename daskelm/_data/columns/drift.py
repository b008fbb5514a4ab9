"""Detect data drift: new rows that are unlike the ones that a model was trained on.

Three things are counted in each column: values outside the training range, levels of a category
that the model does not know, and gaps (missing values). The rows must already have been read as a
matrix by `Columns.read`, in which an unknown level is `UNSEEN` and a gap is NaN. `Columns` has each
column's encoder and training range. A *block* is a batch of rows that one task works on.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.inputs import INPUT_MARGIN
from daskelm._data.columns.levels import UNSEEN
from daskelm._data.columns.moments import rounding_error
from daskelm._data.rows.block import Sums
from daskelm._errors import DriftWarning
from daskelm._math.arrays import Floats, Matrix

MIN_DRIFT_SHARE = 0.02  # A smaller share of the rows is no news: any sample has a few odd ones.
# By chance alone, 2 / n of new rows lie outside the range of n training rows, and the levels that
# were too rare to keep recur at their rate in training, which is an encoder's ``forgotten_share``.
# Drift must exceed these rates by these factors.
_RANGE_CHANCE_FACTOR = 3
_UNSEEN_CHANCE_FACTOR = 1.5
# The check that comes with every prediction needs enough rows to tell, and must stay cheap.
_MIN_SAMPLED_ROWS = 10
_MAX_SAMPLED_ROWS = 1000
_MIN_DRIFTED_ROWS = 3  # One or two odd rows are no drift, however small the batch.


@dataclass(frozen=True)
class Drift(Sums):
    """Counts of unusual rows among ``n_rows``. The counts of several blocks of rows add up.

    Attributes
    ----------
    outside, unseen, gaps : arrays of shape (n_columns,)
        How many rows lie outside the training range, have an unknown level (or, in free text, no
        known word), and have a gap.
    misplaced_times
        For a forecast, a message from each block whose rows are not dated as in training.
    """

    n_rows: int
    outside: Floats
    unseen: Floats
    gaps: Floats
    misplaced_times: tuple[str, ...] = ()

    @classmethod
    def of(cls, X: Matrix, columns: Columns, margin: float = 0.0) -> "Drift":
        """Count the unusual rows. ``margin`` widens both ends of a range by that share of it."""
        low, high = columns.ranges
        tolerance = margin * (high - low) + rounding_error(low)
        # A trend, such as the time in a forecast, is meant to leave its range. But one that is an
        # input is followed only within a margin.
        for column, is_input in columns.trends.items():
            tolerance[column] = INPUT_MARGIN * (high - low)[column] if is_input else np.inf
        low = low - tolerance
        high = high + tolerance
        unseen = np.zeros(columns.count)
        if sp.issparse(X):  # A sparse matrix has neither categories nor gaps.
            is_outside = (X.data < low[X.indices]) | (X.data > high[X.indices])
            outside = np.bincount(X.indices, is_outside, columns.count)
            return cls(X.shape[0], outside, unseen, gaps=np.zeros(columns.count))
        for column in columns.categories:
            unseen[column] = np.sum(X[:, column] == UNSEEN)
        # The last columns of X are the scores of a bag-of-words model for each column of free text.
        first = columns.count - sum(words.n_outputs for words in columns.words)
        for words in columns.words:  # A text without a known word has scores of zero.
            if words.column not in columns.categories:
                unseen[words.column] = np.sum(X[:, first] == 0)
            first += words.n_outputs
        outside = np.sum((low > X) | (high < X), axis=0)
        return cls(len(X), outside, unseen, gaps=np.isnan(X).sum(axis=0))

    def lines(self, columns: Columns, n_trained: int) -> list[str]:
        """Return the messages of `by_column`, and the first of the `misplaced_times`."""
        return [*self.by_column(columns, n_trained).values(), *self.misplaced_times[:1]]

    def by_column(self, columns: Columns, n_trained: int, min_rows: float = 0) -> dict[int, str]:
        """Return a message for each column that has drifted from ``n_trained`` training rows.

        A count of fewer than ``min_rows`` unusual rows is ignored.
        """
        min_outside = min(MIN_DRIFT_SHARE + _RANGE_CHANCE_FACTOR * 2 / max(n_trained, 1), 1)
        counts = np.array([self.outside, self.unseen, self.gaps])
        shares = np.where(counts < min_rows, 0, counts) / max(self.n_rows, 1)
        messages = {}
        for column in np.flatnonzero(shares.any(axis=0)).tolist():
            encoder = columns[column]
            low, high = columns.ranges[:, column]
            outside, unseen, gaps = shares[:, column]
            signs = []
            if outside and low == high:
                signs.append(f"{_percent(outside)} differ from its constant value in training")
            elif outside >= min_outside:
                signs.append(f"{_percent(outside)} lie outside the training range")
            if encoder.kind == "text":  # Many texts may have been empty in training too.
                if unseen == 1 and self.n_rows >= _MIN_SAMPLED_ROWS:
                    signs.append("none has a word that the model knows")
            elif unseen >= MIN_DRIFT_SHARE + _UNSEEN_CHANCE_FACTOR * encoder.forgotten_share:
                signs.append(f"{_percent(unseen)} have a level that was unseen or rare in training")
            if gaps and not encoder.had_gaps:
                signs.append(f"{_percent(gaps)} have a gap, which training never had")
            if signs:
                messages[column] = (
                    f"Column {columns.name(column)!r}: of the rows, {'; '.join(signs)}"
                )
        return messages


def warn_of_drift(messages: list[str]) -> None:
    """Issue a `DriftWarning` for each of the messages from `Drift.lines`."""
    for message in messages:
        warnings.warn(f"{message}.", DriftWarning, stacklevel=2)


@dataclass(frozen=True)
class DriftCheck:
    """Warns of drift in the blocks of one call to predict, and only once for each column.

    ``n_trained`` is the number of training rows. For a forecast, ``misplaced_times`` takes X and
    returns any message about the rows' times. ``_first_blocks`` holds, for each column that has
    been warned of, the `Drift` of the block that gave the warning.
    """

    columns: Columns
    n_trained: int
    misplaced_times: Callable[[Matrix], str | None] | None = None
    _first_blocks: dict[int, object] = field(default_factory=dict)

    def __call__(self, X: Matrix) -> None:
        """Check a random sample of rows, which costs little beside predicting."""
        n_rows = X.shape[0]
        if n_rows < _MIN_SAMPLED_ROWS:
            return
        if n_rows > _MAX_SAMPLED_ROWS:
            X = X[np.random.default_rng(0).choice(n_rows, _MAX_SAMPLED_ROWS, replace=False)]
        drift = Drift.of(X, self.columns)
        min_rows = max(MIN_DRIFT_SHARE * drift.n_rows, _MIN_DRIFTED_ROWS)
        messages = drift.by_column(self.columns, self.n_trained, min_rows)
        if self.misplaced_times and (message := self.misplaced_times(X)):
            messages[self.columns.count] = message
        for column, message in messages.items():
            # setdefault is atomic, so two threads cannot both warn of one column.
            if self._first_blocks.setdefault(column, drift) is drift:
                warn_of_drift([message])


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"
