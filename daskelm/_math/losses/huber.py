"""Half the squared error up to a threshold, and a straight line beyond it."""

from dataclasses import dataclass

import numpy as np

from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss


@dataclass(frozen=True)
class Huber(Loss):
    """A fit sets the ``threshold`` from its residuals, and ``centre`` to a typical target."""

    threshold: float = 1.0
    centre: float = 0.0
    plain = robust = True

    def __call__(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        residuals = scores - Y
        slopes = residuals.clip(-self.threshold, self.threshold)
        return np.vecdot(slopes, residuals - slopes / 2), slopes

    def curvature(self, scores: Floats, Y: Floats) -> Floats:
        # It fades beyond the threshold. The true zero would leave a far-off fit with no step.
        return self._pull(scores, Y) ** 2

    def remainder(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        return Y - scores, self._pull(scores, Y)

    def null_intercept(self, gradient: Floats) -> Floats:
        return np.full(gradient.shape, self.centre)  # a bounded gradient cannot tell how far it is

    def validation_loss(self, mean: Floats, n_outputs: int) -> Floats:
        return 2 * mean / n_outputs

    @property
    def words(self) -> str:
        return "Huber loss"

    def _pull(self, scores: Floats, Y: Floats) -> Floats:
        """The gradient as a share of that of squared error."""
        return self.threshold / np.maximum(np.abs(scores - Y), self.threshold)
