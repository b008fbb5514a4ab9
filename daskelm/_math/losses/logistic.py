"""Cross-entropy, and the probabilities that scores stand for."""

import numpy as np
from scipy.special import expit, log_softmax, softmax

from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss

_RAREST = 1e-6  # a class that a fold lacks starts from this share, since zero has no logarithm


def log_probabilities(scores: Floats) -> Floats:
    """Log-probabilities with a column per class."""
    if scores.shape[-1] == 1:
        return -np.logaddexp(0, np.concatenate([scores, -scores], axis=-1))
    return log_softmax(scores, axis=-1)


def best_class(scores: Floats) -> Floats:
    return (scores[:, 0] > 0).astype(int) if scores.shape[1] == 1 else scores.argmax(axis=1)


class LogLoss(Loss):
    tasks = ("classification",)
    has_limits = False
    # The loss of a class that a split never trains on grows with every step, whatever the penalty.
    worst_held_out = -np.log(_RAREST)

    def __call__(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        if scores.shape[-1] == 1:
            margins = -Y * scores
            return np.logaddexp(0, margins)[..., 0], -Y * expit(margins)
        logs = log_softmax(scores, axis=-1)
        return -np.vecdot(logs, (Y + 1) / 2), np.exp(logs) - (Y > 0)

    def curvature(self, scores: Floats, Y: Floats) -> Floats:
        chances = self.inverse_link(scores)
        return chances * (1 - chances)

    def derivatives(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        chances = self.inverse_link(scores)
        return chances - (Y > 0), chances * (1 - chances)

    def is_softmax(self, n_outputs: int) -> bool:
        return n_outputs > 1

    def null_intercept(self, gradient: Floats) -> Floats:
        n_outputs = gradient.shape[-1]
        shares = (1 / max(n_outputs, 2) - gradient).clip(_RAREST, 1 - _RAREST)
        return np.log(shares / (1 - shares) if n_outputs == 1 else shares)

    def inverse_link(self, scores: Floats) -> Floats:
        return expit(scores) if scores.shape[-1] == 1 else softmax(scores, axis=-1)

    def residual_targets(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats | float]:
        """Return the class codes less those that the scores expect, which only ridge can fit."""
        return Y - (2 * self.inverse_link(scores) - 1), 1.0

    def null_gradient(
        self, base: Floats | None, Y: Floats, weights: Floats
    ) -> tuple[Floats, Floats]:
        return weights, self(np.zeros(Y.shape) if base is None else base, Y)[1]

    def validation_loss(self, mean: Floats, n_outputs: int) -> Floats:
        return mean
