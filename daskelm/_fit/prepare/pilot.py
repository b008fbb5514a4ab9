"""A small robust fit to the sample, which tells Huber's loss how large a usual residual is."""

from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.rows.block import Block
from daskelm._math.arrays import Floats
from daskelm._terms.base import Dense
from daskelm._terms.dense.layer import Layer

_MOST_ROWS, _MOST_NEURONS, _MOST_LINEAR = 10_000, 300, 500
_ROUNDS = 20  # each moves the fit by up to a threshold, and shrinks that as the fit improves
_ALPHAS = np.logspace(-6, 1, 8)
# The threshold holds this share of the residuals, since real errors have long tails that a fit
# should follow. Where more targets than the rest are wild, this many median residuals bound it.
_HELD, _MEDIANS = 0.95, 8
_REACH = 4  # thresholds; the pilot is rough, and a nearer target may well be right


@dataclass(frozen=True)
class Pilot:
    scores: Dense
    threshold: float
    centre: float

    @classmethod
    def fit(cls, sample: Block, layer: Layer) -> "Pilot":
        """Ridge, again and again, on targets that are pulled in towards their left-out scores."""
        sample = sample.weighted()[:_MOST_ROWS]
        layer = layer.keeping(np.arange(layer.n_neurons) < _MOST_NEURONS)
        layer = replace(layer, linear=0 < layer.n_linear <= _MOST_LINEAR, dtype="float64")
        y, shares, H = sample.y, sample.weights / sample.weights.sum(), layer(sample.X).toarray()
        H = H - (mean := shares @ H)
        variances, axes = np.linalg.eigh((H.T * shares) @ H)
        P, filters = H @ axes, 1 / (variances.clip(0)[:, None] + _ALPHAS)
        leverages = (shares[:, None] * (1 + P**2 @ filters)).clip(max=0.99)
        centre = _quantile(y[:, 0], 0.5, shares)
        scores = np.full(y.shape, centre)
        for _ in range(_ROUNDS):
            threshold = _threshold(np.abs(y - scores)[:, 0], shares)
            pulled = y.clip(scores - threshold, scores + threshold)
            level = shares @ pulled
            coef = filters * (P.T @ (shares[:, None] * (pulled - level)))
            errors = (pulled - level - P @ coef) / (1 - leverages)
            best = (shares @ errors**2).argmin()
            scores = pulled - errors[:, [best]]
        weights = axes @ coef[:, [best]]
        return cls(Dense(layer, weights, level - mean @ weights), threshold, centre)

    def tame(self, block: Block) -> Block:
        """Add targets for the steps that go by squared error: shaping a layer, and a start."""
        scores, reach = self.scores(block.X), _REACH * self.threshold
        return replace(block, working_target=block.y.clip(scores - reach, scores + reach))


def _threshold(sizes: Floats, shares: Floats) -> float:
    # Where most targets are one value, residuals of zero tell nothing about the others.
    if not (some := sizes > 0).any():
        return 1.0
    median, held = (_quantile(sizes[some], level, shares[some]) for level in (0.5, _HELD))
    return min(held, _MEDIANS * median)


def _quantile(values: Floats, level: float, weights: Floats) -> float:
    return float(np.quantile(values, level, weights=weights, method="inverted_cdf"))
