"""The loss's derivatives, as the kernels that work in float32 take them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from daskelm._arrays import Floats, spans
from daskelm._codes.coded import Coded
from daskelm._losses.base import Loss

REACH = 4  # in log odds or logarithms: the furthest that a quadratic approximation draws a row
RUN_ROWS = 2**16  # whose float64 temporaries stay in the cache


@dataclass(frozen=True)
class Slopes:
    """Weighted gradients and curvatures, in units of their typical size at the first scores."""

    rows: Coded
    loss: Loss
    gradient_unit: float
    curvature_unit: float

    @classmethod
    def of(cls, rows: Coded, loss: Loss, scores: Floats) -> "Slopes":
        sums = [(np.abs(g).sum(), c.sum()) for _, g, c in _derivatives(rows, loss, scores)]
        gradient, curvature = np.sum(sums, axis=0) / scores.size
        return cls(rows, loss, gradient or 1.0, curvature or 1.0)

    @property
    def score_unit(self) -> float:
        return self.gradient_unit / self.curvature_unit

    def __call__(self, scores: Floats) -> Floats:
        """A pair for each output and row."""
        pairs = np.empty((*scores.shape, 2), np.float32)
        for run, gradient, curvature in _derivatives(self.rows, self.loss, scores):
            np.divide(gradient, self.gradient_unit, out=pairs[:, run, 0])
            np.divide(curvature, self.curvature_unit, out=pairs[:, run, 1])
        return pairs


def _derivatives(rows: Coded, loss: Loss, scores: Floats) -> Iterator[tuple[slice, Floats, Floats]]:
    for run in spans(len(rows), RUN_ROWS):
        gradient, curvature = loss.derivatives(scores[:, run].T, rows.Y[:, run].T)
        yield run, gradient.T * rows.weights[run], curvature.T * rows.weights[run]
