"""The loss's derivatives for the float32 kernels, and from ridge scores to the loss's scale."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from daskelm._data.codes.coded import Coded, Offset
from daskelm._math.arrays import Floats, spans
from daskelm._math.losses.base import Loss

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


_LEAST_SPREAD = 0.05  # of the targets'; nearly constant scores are not blown up to fit noise
_PRIOR = 0.5  # a unit normal prior on the calibration, which few held-out rows would make too bold


@dataclass(frozen=True)
class Rescaling:
    """From ridge scores to those of the loss: the best constant, plus a share of the rest."""

    constant: Floats
    factor: float
    shift: Floats
    final: bool

    @classmethod
    def fit(cls, rows: Coded, loss: Loss, factor: float, final: bool) -> "Rescaling":
        """Find the constant and the shift on the rows that train this stage."""
        shares = rows.weights / rows.weights.sum()
        constant = loss.null_intercept(shares @ loss(np.zeros(rows.Y.T.shape), rows.Y.T)[1])
        if loss.plain:
            return cls(constant, 1.0, -constant, final)
        dense = rows.dense[int(final)]
        mean = dense @ shares
        shift = _calibrated(rows, loss, constant, factor * (dense.T - mean), bounds=(1, 1))[1:]
        return cls(constant, factor, shift - factor * mean, final)

    def offset(self, blend: float) -> Offset:
        return Offset(blend * self.factor, self.constant + blend * self.shift, self.final)


def score_factor(held: Coded, loss: Loss, transform: Callable[[Floats], Floats]) -> float:
    """The factor that suits held-out rows: the scores of rows that shaped a layer are too good."""
    if loss.plain:
        return 1.0
    centred = held.dense[0].T - held.dense[0].mean(axis=1)
    spread = max(centred.std(), _LEAST_SPREAD * transform(held.Y.T).std()) or 1.0
    constant = Rescaling.fit(held, loss, 0.0, final=False).constant
    return _calibrated(held, loss, constant, centred / spread, bounds=(0, None))[0] / spread


def _calibrated(
    rows: Coded, loss: Loss, constant: Floats, scores: Floats, bounds: tuple[float, float | None]
) -> Floats:
    """The factor, within ``bounds``, and then the shifts that make the best of some scores."""
    weights = rows.weights / rows.weights.mean()

    def objective(point: Floats) -> tuple[float, Floats]:
        losses, slopes = loss(constant + point[0] * scores + point[1:], rows.Y.T)
        gradient = np.r_[weights @ np.vecdot(slopes, scores), weights @ slopes]
        return weights @ losses + _PRIOR * point @ point, gradient + 2 * _PRIOR * point

    start, free = np.r_[bounds[0], np.zeros(len(constant))], [(None, None)] * len(constant)
    precise = {"ftol": 0, "gtol": 1e-9 * len(rows)}
    return minimize(objective, start, jac=True, bounds=[bounds, *free], options=precise).x
