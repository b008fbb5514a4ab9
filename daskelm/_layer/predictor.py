"""From rows to scores."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from daskelm._arrays import Floats, Matrix, dense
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
        return cls(layer, np.ascontiguousarray(coef[:, used].T), intercept)

    def __call__(self, X: Matrix) -> Floats:
        scores = self._scores(X)
        if not np.isfinite(scores.sum()):
            raise UserError(
                "A row lies so far outside the training range that its score overflows."
            )
        if self.support is None:
            return scores
        if len(beyond := self.support.beyond(X)):
            rows = dense(X[beyond])
            parts = (
                w[:, None] * self._scores(rows, values)
                for values, w in self.support.stand_ins(rows)
            )
            scores[beyond] = sum(parts)
        return self.support.clip(scores)

    def _scores(self, X: Matrix, values: Floats | None = None) -> Floats:
        scores = np.empty((X.shape[0], len(self.intercept)))
        most_rows = self.layer.batch_rows(X, _BATCH_BYTES)
        for rows, H, _ in self.layer.batches(X, most_rows, sparse=True, values=values):
            scores[rows] = H @ self.coef
        if self.tiles is not None:
            scores += self.tiles(X, values)
        return scores + self.intercept
