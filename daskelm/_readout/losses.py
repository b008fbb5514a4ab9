"""Losses as functions of the scores, which have one column per output on their last axis.

Targets are the same for both: real values, or class codes of -1 and +1. Two classes take a
single column.
"""

import numpy as np
from scipy.special import expit, log_softmax

from daskelm._arrays import Floats


def log_probabilities(scores: Floats) -> Floats:
    """Log-probabilities with a column per class."""
    if scores.shape[-1] == 1:
        return -np.logaddexp(0, np.concatenate([scores, -scores], axis=-1))
    return log_softmax(scores, axis=-1)


def best_class(scores: Floats) -> Floats:
    return (scores[:, 0] > 0).astype(int) if scores.shape[1] == 1 else scores.argmax(axis=1)


def squared_error(scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
    """Each row's loss, and its gradient in the scores."""
    residuals = scores - Y
    return np.vecdot(residuals, residuals) / 2, residuals


def log_loss(scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
    """Each row's cross-entropy, and its gradient in the scores."""
    if scores.shape[-1] == 1:
        margins = -Y * scores
        return np.logaddexp(0, margins)[..., 0], -Y * expit(margins)
    logs = log_softmax(scores, axis=-1)
    return -np.vecdot(logs, (Y + 1) / 2), np.exp(logs) - (Y > 0)


LOSSES = {"squared_error": squared_error, "log_loss": log_loss}
