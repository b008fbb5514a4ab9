"""Taking back what tiles have learned of each training row by heart.

Small tiles follow their own rows, whose errors then look smaller than they are and would hide the
patterns in them. So scores move up their gradient, until the rows fit no better than held-out ones.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import brentq

from daskelm._data.codes.coded import Coded
from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss

_MOST = 4.0  # times a row's error; tiles that hide more leave nothing to go by
_LONGEST = 1.0  # in a logarithm or log-odds, lest one rare event become an outlier


@dataclass(frozen=True)
class Amnesia:
    """``amounts`` are for the models without and with the held-out rows."""

    loss: Loss
    curvature: Floats  # of an average row, with its weight
    amounts: tuple[float, ...] = ()

    def fitted(self, sample: Coded, held: Coded) -> "Amnesia":
        target = self._mean_loss(held, held.dense[0])

        def amount(scores: Floats) -> float:
            def excess(amount: float) -> float:
                return self._mean_loss(sample, self._moved(sample, scores, amount)) - target

            if excess(0.0) >= 0:
                return 0.0
            return brentq(excess, 0.0, _MOST, xtol=1e-8) if excess(_MOST) > 0 else _MOST

        return replace(self, amounts=tuple(map(amount, sample.dense[:2])))

    def __call__(self, rows: Coded) -> Coded:
        scores = [self._moved(rows, *own) for own in zip(rows.dense, self.amounts, strict=False)]
        return replace(rows, dense=np.array([*scores, *rows.dense[len(scores) :]]))

    def _moved(self, rows: Coded, scores: Floats, amount: float) -> Floats:
        weights, longest = rows.weights[:, None], np.inf if self.loss.quadratic else _LONGEST
        gradient = weights * self.loss(scores.T, rows.Y.T)[1]
        curvature = (weights * self.loss.curvature(scores.T, rows.Y.T) + self.curvature) / 2
        return scores + (amount * gradient / curvature).clip(-longest, longest).T

    def _mean_loss(self, rows: Coded, scores: Floats) -> float:
        return float(np.average(self.loss(scores.T, rows.Y.T)[0], weights=rows.weights))
