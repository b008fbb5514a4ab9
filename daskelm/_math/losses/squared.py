"""Half the squared error."""

import numpy as np

from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss


class SquaredError(Loss):
    tasks = ("regression", "classification")
    quadratic = plain = True

    def __call__(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        residuals = scores - Y
        return np.vecdot(residuals, residuals) / 2, residuals

    def curvature(self, scores: Floats, Y: Floats) -> Floats:
        return np.ones_like(scores[..., :1])  # one column serves all outputs

    def derivatives(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        return scores - Y, self.curvature(scores, Y)

    def validation_loss(self, mean: Floats, n_outputs: int) -> Floats:
        return 2 * mean / n_outputs

    def metric(self, validation_loss: Floats) -> tuple[str, Floats]:
        return "RMSE", np.sqrt(validation_loss)
