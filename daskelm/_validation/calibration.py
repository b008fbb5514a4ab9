"""Probabilities from squared-loss scores."""

import numpy as np
from scipy.optimize import minimize_scalar

from daskelm._arrays import Floats
from daskelm._losses.logistic import log_probabilities


def inverse_temperature(scores: Floats, Y: Floats, weights: Floats) -> float:
    """The factor on held-out scores whose softmax has the least cross-entropy.

    One positive factor for all classes never changes which class is the likeliest. The targets
    are softened by one row's worth, as in Platt scaling, so separable scores get a finite one.
    """
    truth = np.hstack([Y < 0, Y > 0]) if Y.shape[1] == 1 else Y > 0
    truth = (len(Y) * truth + 1) / (len(Y) + truth.shape[1])

    def loss(log_factor: float) -> float:
        return -weights @ np.vecdot(truth, log_probabilities(np.exp(log_factor) * scores))

    return float(np.exp(minimize_scalar(loss, bounds=(-4, 6), options={"xatol": 1e-9}).x))
