"""Compute a model's scores for rows that have been read as numbers.

A row's *score* is the sum of the scores of the model's terms, before any offset is added and before
the loss's inverse link makes a prediction of it. The model's *support* says where its training rows
lay. A row outside it gets the weighted mean score of some *substitutes*, which are copies of the
row that are moved inside. Scores are also clipped to stay near the training targets.
"""

from dataclasses import dataclass

import numpy as np

from daskelm._data.columns.inputs import Inputs
from daskelm._errors import UserError
from daskelm._math.arrays import FLOAT_BYTES, Floats, Matrix, dense, spans
from daskelm._model.support import Support
from daskelm._terms.base import Term, total_scores
from daskelm._terms.dense.hidden_layer import BATCH_BYTES
from daskelm._terms.dense.term import dense_of


@dataclass(frozen=True)
class Predictor:
    """The part of a model that computes scores, which is small enough to send to every task."""

    terms: tuple[Term, ...]
    support: Support | None = None

    @property
    def inputs(self) -> Inputs:
        """The map from columns to the standardised inputs of the hidden layer."""
        return dense_of(self.terms).features.layer.inputs

    def __call__(self, X: Matrix) -> Floats:
        """Return the scores, of shape (n_rows, n_outputs)."""
        if self.support is None:
            return self._scores(X)
        n_rows, n_columns = X.shape
        unsupported = self.support.unsupported_rows(X)
        if len(unsupported) < n_rows:
            scores = self._scores(X)
        else:  # Every score would be overwritten below.
            scores = np.empty((n_rows, len(dense_of(self.terms).readout.intercept)))
        for batch in spans(len(unsupported), BATCH_BYTES // (FLOAT_BYTES * n_columns)):
            rows = unsupported[batch]
            scores[rows] = self._scores_of_substitutes(dense(X[rows]), self.support)
        return self.clipped(scores)

    def clipped(self, scores: Floats) -> Floats:
        """Clip the scores to the support's limits, in place, and return them."""
        if self.support and self.support.score_limits is not None:
            low, high = self.support.score_limits
            # For a single row, these two calls are quicker than `np.clip`.
            np.minimum(np.maximum(scores, low, out=scores), high, out=scores)
        return scores

    def _scores_of_substitutes(self, X: Floats, support: Support) -> Floats:
        """Return for each row the weighted mean score of its substitutes."""
        substitutes, weights = support.substitutes(X)
        copies = np.tile(X, (len(substitutes), 1))
        scores = self._scores(copies, X_in_range=substitutes.reshape(copies.shape))
        return np.einsum("ij,ijk->jk", weights, scores.reshape(*weights.shape, -1))

    def _scores(self, X: Matrix, X_in_range: Floats | None = None) -> Floats:
        """Return the sum of the terms' scores, or raise an error if it is not finite."""
        scores = total_scores(self.terms, X, X_in_range)
        if not np.isfinite(scores).all():
            raise UserError(
                "A row lies so far outside the training range that its score overflows."
            )
        return scores
