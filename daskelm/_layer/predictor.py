"""From rows to scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from daskelm._arrays import Floats, Matrix, dense, spans
from daskelm._errors import UserError
from daskelm._layer.layer import Layer
from daskelm._layer.support import Support

_BATCH_BYTES = 2**21  # no product here is large enough to gain from leaving the cache


@dataclass(frozen=True)
class Predictor:
    """A layer and its read-out, without the neurons that no output uses."""

    layer: Layer
    coef: Floats
    intercept: Floats
    tiles: Callable[[Matrix, Floats | None], Floats] | None = None  # their part of the scores
    support: Support | None = None

    @classmethod
    def of(cls, layer: Layer, coef: Floats, intercept: Floats) -> "Predictor":
        used = np.count_nonzero(coef, axis=0) > 0
        used[: layer.n_linear] = True
        if not used.all():
            layer = layer.keeping(used[layer.n_linear :])
        # Large weights that cancel would magnify float32's rounding, which varies with the batch.
        layer = replace(layer, dtype="float64")
        return cls(layer, np.ascontiguousarray(coef[:, used].T), intercept)

    def __call__(self, X: Matrix) -> Floats:
        support = self.support
        if support is None:
            return self._scores(X)
        beyond = support.beyond(X)
        scores = self._scores(X) if len(beyond) < X.shape[0] else self._empty(len(beyond))
        for run in spans(len(beyond), _BATCH_BYTES // (8 * X.shape[1])):
            scores[beyond[run]] = self._by_stand_ins(dense(X[beyond[run]]), support)
        if (limits := support.score_limits) is not None:
            np.minimum(np.maximum(scores, limits[0], out=scores), limits[1], out=scores)
        return scores

    def _by_stand_ins(self, X: Floats, support: Support) -> Floats:
        moved, weights = support.stand_ins(X)
        scores = self._scores(np.tile(X, (len(moved), 1)), moved.reshape(-1, X.shape[1]))
        return np.einsum("ij,ijk->jk", weights, scores.reshape(*weights.shape, -1))

    def _empty(self, n_rows: int) -> Floats:
        return np.empty((n_rows, len(self.intercept)))

    def _scores(self, X: Matrix, values: Floats | None = None) -> Floats:
        scores = self._empty(X.shape[0])
        most_rows = self.layer.batch_rows(X, _BATCH_BYTES)
        for rows, H, _ in self.layer.batches(X, most_rows, sparse=True, values=values):
            with np.errstate(over="ignore", invalid="ignore"):  # refused below
                scores[rows] = H @ self.coef
        if self.tiles is not None:
            scores += self.tiles(X, values)
        if not np.isfinite(scores).all():
            raise UserError(
                "A row lies so far outside the training range that its score overflows."
            )
        return scores + self.intercept
