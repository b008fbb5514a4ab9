"""From rows to scores."""

from dataclasses import dataclass

import numpy as np

from daskelm._data.columns.inputs import Inputs
from daskelm._errors import UserError
from daskelm._math.arrays import Floats, Matrix, dense, spans
from daskelm._model.support import Support
from daskelm._terms.base import Term, total_scores
from daskelm._terms.dense.layer import BATCH_BYTES
from daskelm._terms.dense.term import dense_of


@dataclass(frozen=True)
class Predictor:
    """The sum of a model's terms, kept near what the training rows support."""

    terms: tuple[Term, ...]
    support: Support | None = None

    @property
    def inputs(self) -> Inputs:
        return dense_of(self.terms).features.layer.inputs

    def __call__(self, X: Matrix) -> Floats:
        support = self.support
        if support is None:
            return self._scores(X)
        beyond = support.unsupported_rows(X)
        scores = self._scores(X) if len(beyond) < X.shape[0] else self._empty(len(beyond))
        for run in spans(len(beyond), BATCH_BYTES // (8 * X.shape[1])):
            scores[beyond[run]] = self._by_stand_ins(dense(X[beyond[run]]), support)
        return self.limited(scores)

    def limited(self, scores: Floats) -> Floats:
        """Hold scores near the targets, in place."""
        if self.support and (limits := self.support.score_limits) is not None:
            np.minimum(np.maximum(scores, limits[0], out=scores), limits[1], out=scores)
        return scores

    def _by_stand_ins(self, X: Floats, support: Support) -> Floats:
        moved, weights = support.substitutes(X)
        scores = self._scores(np.tile(X, (len(moved), 1)), moved.reshape(-1, X.shape[1]))
        return np.einsum("ij,ijk->jk", weights, scores.reshape(*weights.shape, -1))

    def _empty(self, n_rows: int) -> Floats:
        return np.empty((n_rows, len(dense_of(self.terms).readout.intercept)))

    def _scores(self, X: Matrix, values: Floats | None = None) -> Floats:
        scores = total_scores(self.terms, X, values)
        if not np.isfinite(scores).all():
            raise UserError(
                "A row lies so far outside the training range that its score overflows."
            )
        return scores
