"""Explain each row's score as a sum of contributions, one for each column.

The contributions add up to the difference between the row's score and the *base*, which is the
score of a typical *reference* row. A score is the model's output before any link function, and is a
sum of *terms*. Each term shares out its own part of that difference, and this file adds the shares.

It also allows for what the model does to rows outside its *support*, the region of its training
rows. The model scores *substitutes*, which are copies that are moved inside, and it clips scores to
stay near the training targets.

The user's columns are the *given* ones. X may have further columns that are read from those, and
`Columns.by_given` adds their shares to those of their sources.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskelm._data.columns.encoders import Boolean
from daskelm._math.arrays import Floats, Matrix, dense, spans
from daskelm._model.model import Predictor

# A batch of rows, and its shares for all inputs and outputs, should stay in the CPU's cache.
_MAX_BATCH_ROWS = 256
_MAX_BATCH_SHARES = 2**18


@dataclass(frozen=True)
class Contributions:
    """Computes the columns' contributions to the scores of a predictor."""

    predictor: Predictor

    def __call__(self, X: Matrix, offsets: Floats | None = None) -> Floats:
        """Return an array of shape (n_rows, n_outputs, n_columns + 1) that sums to the scores.

        The last entry is the base, plus any ``offsets``. Those have shape (n_rows,), and are what
        the user wants added to the scores.
        """
        columns = self.predictor.inputs.columns
        n_rows, n_columns = X.shape[0], columns.n_given
        n_outputs = len(self._base)
        contributions = np.empty((n_rows, n_outputs, n_columns + 1))
        contributions[..., -1] = self._base if offsets is None else self._base + offsets[:, None]
        shares_per_row = n_outputs * self.predictor.inputs.width
        for batch in spans(n_rows, min(_MAX_BATCH_SHARES // shares_per_row, _MAX_BATCH_ROWS)):
            rows = dense(X[batch]).astype(float)
            totals = self.predictor(rows) - self._base
            contributions[batch, :, :-1] = _adjusted_to_totals(
                columns.by_given(self._shares(rows)), totals
            )
        return contributions

    @cached_property
    def reference(self) -> Floats:
        """The row with the mean of each number and time, and the commonest of any other value."""
        inputs = self.predictor.inputs
        numeric_columns = inputs.layout.numbers
        # The means are kept standardised, as (value - centre) * gain, and this converts them back.
        means = inputs.centre + inputs.mean / np.where(inputs.gain > 0, inputs.gain, 1)
        row = np.zeros(inputs.columns.count)  # A category's commonest level is read as zero.
        row[numeric_columns] = np.nan_to_num(means[: len(numeric_columns)])
        for column, encoder in inputs.columns.encoders.items():
            if isinstance(encoder, Boolean):
                row[column] = row[column].round()
        if self.predictor.support:
            # The terms are arbitrary in an interval that held no training rows, so a mean that lies
            # in one moves to its nearer end.
            for column, low, high in zip(*self.predictor.support.unsupported, strict=True):
                if low < row[column] < high:
                    row[column] = low if row[column] - low < high - row[column] else high
        return row

    @cached_property
    def _base(self) -> Floats:
        return self.predictor(self.reference[None])[0]

    def _shares(self, X: Floats) -> Floats:
        """Return the shares, which for an unsupported row are the mean of its substitutes'."""
        shares = self._shares_of_terms(X, X)
        support = self.predictor.support
        if support and len(rows := support.unsupported_rows(X)):
            shares[rows] = support.mean_over_substitutes(self._shares_of_terms, X[rows])
        return shares

    def _shares_of_terms(self, X: Floats, X_in_range: Floats) -> Floats:
        """Return all the terms' shares together, of shape (n_rows, n_outputs, n_columns of X).

        ``X_in_range`` has a substitute for each row of X, or is X itself.
        """
        (first, *others), reference = self.predictor.terms, self.reference
        shares = first.contributions(X, X_in_range, reference)
        earlier = first.scores(reference[None])
        for term in others:
            shares = term.added_contributions(shares, earlier, X, X_in_range, reference)
            earlier = term.added_to(earlier, reference[None])
        return shares


def _adjusted_to_totals(shares: Floats, totals: Floats) -> Floats:
    """Return the shares, changed so that they sum to ``totals`` over their last axis.

    Their sums may be off by rounding, or because a score was clipped. The excess is taken from the
    shares that have its sign, in proportion to their size, or from all if those are too small.
    """
    excess = shares.sum(axis=-1, keepdims=True) - totals[..., None]
    same_sign = np.where(np.sign(shares) == np.sign(excess), np.abs(shares), 0)
    suffices = same_sign.sum(axis=-1, keepdims=True) >= np.abs(excess)
    sizes = np.where(suffices, same_sign, np.abs(shares))
    return shares - excess * sizes / sizes.sum(axis=-1, keepdims=True).clip(np.finfo(float).tiny)
