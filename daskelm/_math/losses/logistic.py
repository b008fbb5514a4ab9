"""The log loss, or cross-entropy, and the classes and probabilities that scores stand for.

Two classes have a single column of scores, the log odds of the second class. More classes have a
column each, whose softmax gives the probabilities. Targets ``Y`` have the shape of the scores, and
are +1 in the column of the row's class and -1 elsewhere.
"""

import numpy as np
from scipy.special import expit

from daskelm._math.arrays import Floats, Ints
from daskelm._math.losses.base import Loss

# A class that the training rows lack starts from this probability, since zero has no logarithm.
_MIN_PROBABILITY = 1e-6


def log_probabilities(scores: Floats) -> Floats:
    """Return log-probabilities with a column for each class, even if there are only two."""
    if scores.shape[-1] == 1:
        return -_softplus(np.concatenate([scores, -scores], axis=-1))
    return _softmax(scores)[0]


def _softplus(values: Floats) -> Floats:
    """Return ``log(1 + exp(values))`` without overflow, in half the time of ``np.logaddexp``."""
    return np.maximum(values, 0) + np.log1p(np.exp(-np.abs(values)))


def _softmax(scores: Floats) -> tuple[Floats, Floats]:
    """Return the log-probabilities and the probabilities, along the last axis.

    With each class's scores together in memory, and one exponential for both, this is far quicker
    than SciPy's functions.
    """
    logs = np.array(scores, order="F")
    logs -= logs.max(axis=-1, keepdims=True)
    probabilities = np.exp(logs)
    totals = probabilities.sum(axis=-1, keepdims=True)
    probabilities /= totals
    logs -= np.log(totals)
    return logs, probabilities


def best_class(scores: Floats) -> Ints:
    """Return the index of each row's likeliest class, or for targets that of its true class."""
    return (scores[:, 0] > 0).astype(int) if scores.shape[1] == 1 else scores.argmax(axis=1)


class LogLoss(Loss):
    """The negative logarithm of the true class's probability. `Loss` documents the methods."""

    tasks = ("classification",)
    scores_can_be_clipped = False  # Log odds are not bound to the range of the targets.
    # This caps a validation row's loss. For a class that the training rows lack, that loss would
    # grow with every step of a solver, whatever the penalty.
    max_validation_loss = -np.log(_MIN_PROBABILITY)

    def __call__(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        if scores.shape[-1] == 1:
            margins = Y * scores  # These are the log odds of the true classes.
            return _softplus(-margins)[..., 0], -Y * expit(-margins)
        logs, gradients = _softmax(scores)
        is_true_class = np.asfortranarray(Y > 0)
        logs *= is_true_class
        gradients -= is_true_class
        return -logs.sum(axis=-1), gradients

    def curvature(self, scores: Floats, Y: Floats) -> Floats:
        probabilities = self.inverse_link(scores)
        return probabilities * (1 - probabilities)

    def derivatives(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        probabilities = self.inverse_link(scores)
        return probabilities - (Y > 0), probabilities * (1 - probabilities)

    def is_softmax(self, n_outputs: int) -> bool:
        return n_outputs > 1

    def null_intercept(self, gradient: Floats) -> Floats:
        """Return the scores whose probabilities are the classes' shares of the rows.

        At scores of zero, the mean gradient is ``1 / n_classes`` minus those shares.
        """
        n_outputs = gradient.shape[-1]
        shares = (1 / max(n_outputs, 2) - gradient).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        return np.log(shares / (1 - shares) if n_outputs == 1 else shares)

    def inverse_link(self, scores: Floats) -> Floats:
        return expit(scores) if scores.shape[-1] == 1 else _softmax(scores)[1]

    def residual_targets(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats | float]:
        """Return the targets minus their expected values, and a factor of 1 on the rows' weights.

        They are no longer -1 or 1, and so can be fitted by least squares but not by this loss.
        """
        return Y - (2 * self.inverse_link(scores) - 1), 1.0

    def null_gradient(
        self, base: Floats | None, Y: Floats, weights: Floats
    ) -> tuple[Floats, Floats]:
        """Return the weights unchanged, and the gradients at the scores ``base``, or at zero."""
        return weights, self(np.zeros(Y.shape) if base is None else base, Y)[1]

    def validation_loss(self, mean_loss: Floats, n_outputs: int) -> Floats:
        return mean_loss
