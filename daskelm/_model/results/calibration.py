"""Probabilities from squared-loss scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from daskelm._math.arrays import Floats, Ints
from daskelm._math.losses.logistic import best_class, log_probabilities

_ROWS_PER_PIECE = 10  # of the rarer outcome; longer pieces miss the bend where a rare class begins
_MOST_PIECES = 10
_MOST_SCORES, _FEWEST_ROWS = 40_000, 300  # ample for so few pieces, and quick with many classes
_MOST_KNOTS = 32  # of a blend, so that updates do not grow a model
# A gamma prior on each piece's rise in log odds. It keeps the rise above zero, and finite where
# the classes are separable.
_PRIOR_STRENGTH, _PRIOR_RISE = 0.5, 3.0
_RARE = 0.02  # a share below which the noise of squared-loss scores outweighs a class's own
_STEEPEST_DROP = 1e4
_MOST_STEPS, _CONVERGED = 100, 1e-10  # Newton's method takes about ten


@dataclass(frozen=True)
class Calibration:
    """A rising, piecewise linear map from scores to logits. Its outer pieces go on for ever.

    All classes share it, and for two classes it takes 0 to 0. So the class with the best score
    is always the likeliest. A rare class's logit falls further, by its one of the ``drops`` for
    each unit that its score lies below the mean of all classes' scores, where it is never the best.
    """

    knots: Floats
    logits: Floats
    drops: Floats | None = None

    @classmethod
    def linear(cls, slope: float = 1.0) -> "Calibration":
        return cls(np.array([0.0, 1.0]), np.array([0.0, slope]))

    @classmethod
    def nominal(cls, n_outputs: int) -> "Calibration":
        """With no rows to go by: a score estimates ``2 * probability - 1``, roughly at the ends."""
        chances = np.array([0.0, 0.05, 0.2, 0.5, 0.8, 0.95, 1.0])
        held = chances.clip(0.02, 0.98)
        return cls(2 * chances - 1, np.log(held / (1 - held) if n_outputs == 1 else held))

    @classmethod
    def fit(cls, scores: Floats, Y: Floats, weights: Floats, n_rows: int) -> "Calibration":
        """The map of least cross-entropy, for held-out scores of a sample of ``n_rows``."""
        n_outputs = Y.shape[1]
        kept = np.flatnonzero(weights > 0)[: max(_MOST_SCORES // n_outputs, _FEWEST_ROWS)]
        scores, truth, weights = scores[kept], best_class(Y[kept]), weights[kept]
        if len(np.unique(truth)) < 2:
            return cls.nominal(n_outputs)
        knots, weights = _knots(scores, truth), weights / weights.mean()
        if n_outputs == 1:
            scores = np.hstack([np.zeros_like(scores), scores])
        rises = _best_rises(_ramps(scores.T, knots), truth, weights)
        return cls(knots, rises @ _ramps(knots, knots))

    @classmethod
    def blend(cls, maps: Sequence["Calibration"], weights: Sequence[float]) -> "Calibration":
        """The weighted mean of the logits."""
        knots = np.unique(np.concatenate([own.knots for own in maps]))
        knots = knots[np.linspace(0, len(knots) - 1, _MOST_KNOTS).round().astype(int)]
        knots = np.union1d(knots, [0.0])
        shares = np.divide(weights, sum(weights))
        pairs = zip(maps, shares, strict=True)
        drops = [share * own.drops for own, share in pairs if own.drops is not None]
        logits = shares @ np.array([own.curve(knots) for own in maps])
        return cls(knots, logits, np.sum(drops, axis=0) if drops else None)

    def within(self, shares: Floats, scores: Floats, truth: Ints, weights: Floats) -> "Calibration":
        """With drops such that no rare class gets more than its share from the others' rows.

        True probabilities never do, and that can be checked on a sample which lacks the class.
        """
        logs, below = self.log_probabilities(scores), _below_mean(scores)
        drops, weights = np.zeros(len(shares)), weights / weights.sum()
        for index in np.flatnonzero((shares < _RARE) & (shares > 0)):
            odds = logs[:, index] - np.log1p(-np.exp(logs[:, index]).clip(max=1 - 1e-12))
            # Where the class may be the best, no drop applies.
            others = weights * (truth != index) * (below[:, index] > 0)
            known = odds, below[:, index], others, shares[index]
            if _excess(0, *known) > 0 > _excess(_STEEPEST_DROP, *known):
                drops[index] = brentq(_excess, 0, _STEEPEST_DROP, known)
        return replace(self, drops=drops) if drops.any() else self

    def __call__(self, scores: Floats) -> Floats:
        if self.drops is None:
            return self.curve(scores)
        falls = self.drops * _below_mean(scores)
        return self.curve(scores) - (np.diff(falls) if scores.shape[1] == 1 else falls)

    def curve(self, scores: Floats) -> Floats:
        slopes = np.diff(self.logits) / np.diff(self.knots)
        piece = np.searchsorted(self.knots[1:-1], scores)
        return self.logits[piece] + slopes[piece] * (scores - self.knots[piece])

    def log_probabilities(self, scores: Floats) -> Floats:
        return log_probabilities(self(scores))


def _below_mean(scores: Floats) -> Floats:
    """A column per class."""
    if scores.shape[1] == 1:
        return np.hstack([scores, -scores]).clip(0)
    return (scores.mean(axis=1, keepdims=True) - scores).clip(0)


def _excess(drop: float, odds: Floats, below: Floats, weights: Floats, share: float) -> float:
    return float(weights @ expit(odds - drop * below) - share)


def _knots(scores: Floats, truth: np.ndarray) -> Floats:
    """Quantiles in which the scores of right and of wrong answers count alike, however rare."""
    if scores.shape[1] == 1:
        right, wrong = scores[truth == 1, 0], scores[truth == 0, 0]
    else:
        own = truth[:, None] == np.arange(scores.shape[1])
        right, wrong = scores[own], scores[~own]
    n_pieces = np.clip(min(len(right), len(wrong)) // _ROWS_PER_PIECE, 1, _MOST_PIECES)
    levels = np.linspace(0.005, 0.995, 100)
    both = np.concatenate([np.quantile(right, levels), np.quantile(wrong, levels)])
    # Rounding joins knots that only noise would tell apart.
    knots = np.unique(np.quantile(both, np.linspace(0, 1, n_pieces + 1)).round(4))
    # Scores of a rare class may all lie below zero. The way there must then be a piece of its own.
    knots = knots if knots[0] < 0 < knots[-1] else np.union1d(knots, [0.0])
    return knots if len(knots) > 1 else np.array([-1.0, 1.0])


def _ramps(scores: Floats, knots: Floats) -> Floats:
    """On a new first axis, how far each piece has risen between zero and each score."""
    low, high = np.r_[-np.inf, knots[1:-1]], np.r_[knots[1:-1], np.inf]
    pieces = zip(low, high, np.diff(knots), strict=True)
    return np.array([(scores.clip(a, b) - np.clip(0, a, b)) / width for a, b, width in pieces])


def _best_rises(ramps: Floats, truth: np.ndarray, weights: Floats) -> Floats:
    """Newton's method on a convex objective. ``ramps`` has axes of pieces, classes and rows."""
    ramps = ramps - ramps[:, truth, np.arange(len(truth))][:, None]  # the true class's logit is 0
    flat = ramps.reshape(len(ramps), -1)

    def objective(rises: Floats) -> tuple[float, Floats]:
        logits = (rises @ flat).reshape(-1, len(truth))
        odds = np.exp(logits - (top := logits.max(axis=0)))
        prior = _PRIOR_STRENGTH * np.sum(rises / _PRIOR_RISE - np.log(rises))
        return weights @ (top + np.log(total := odds.sum(axis=0))) + prior, odds / total

    rises = np.ones(len(ramps))
    value, chances = objective(rises)
    for _ in range(_MOST_STEPS):
        terms = ramps * chances
        means = terms.sum(axis=1)
        gradient = means @ weights + _PRIOR_STRENGTH * (1 / _PRIOR_RISE - 1 / rises)
        hessian = (terms * weights).reshape(flat.shape) @ flat.T - (means * weights) @ means.T
        step = np.linalg.solve(hessian + np.diag(_PRIOR_STRENGTH / rises**2), gradient)
        step /= max(1, np.max(step / rises) / 0.9)  # no rise may reach zero
        if gradient @ step < _CONVERGED:
            return rises - step
        while (trial := objective(rises - step))[0] > value and gradient @ step > _CONVERGED:
            step /= 2
        rises, (value, chances) = rises - step, trial
    return rises
