"""The loss's derivatives, as the kernels that work in float32 take them."""

from dataclasses import dataclass

import numpy as np

from daskelm._arrays import Floats
from daskelm._codes.coded import Coded
from daskelm._losses.base import Loss

REACH = 4  # in log odds or logarithms: the furthest that a quadratic approximation draws a row


@dataclass(frozen=True)
class Slopes:
    """Weighted gradients and curvatures, in units of their typical size at the first scores."""

    rows: Coded
    loss: Loss
    gradient_unit: float
    curvature_unit: float

    @classmethod
    def of(cls, rows: Coded, loss: Loss, scores: Floats) -> "Slopes":
        gradient, curvature = _derivatives(rows, loss, scores)
        return cls(rows, loss, np.abs(gradient).mean() or 1.0, curvature.mean() or 1.0)

    @property
    def score_unit(self) -> float:
        return self.gradient_unit / self.curvature_unit

    def __call__(self, scores: Floats) -> Floats:
        """A pair for each output and row."""
        gradient, curvature = _derivatives(self.rows, self.loss, scores)
        pairs = np.empty((*scores.shape, 2), np.float32)
        np.divide(gradient, self.gradient_unit, out=pairs[..., 0])
        np.divide(curvature, self.curvature_unit, out=pairs[..., 1])
        return pairs


def _derivatives(rows: Coded, loss: Loss, scores: Floats) -> tuple[Floats, Floats]:
    gradient, curvature = loss.derivatives(scores.T, rows.Y.T)
    return gradient.T * rows.weights, curvature.T * rows.weights
