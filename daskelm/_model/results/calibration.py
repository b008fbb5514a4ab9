"""Turn a classifier's scores into probabilities.

A classifier under squared loss is fitted to class *codes*: 1 for a row's class and -1 for the
others, with a single output if there are two classes. Its scores rank the classes well, but are no
probabilities. A `Calibration` maps them to logits by an increasing, piecewise linear curve, which
is fitted to validation rows. Under log loss the scores are logits already, and the curve is the
identity.

The curve's straight *pieces* meet at its *knots*, and a piece's *rise* is by how much the logit
grows over it. A score's *outcome* is whether it is the score of its row's true class.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import brentq, minimize, root
from scipy.special import expit, logit

from daskelm._math.arrays import Floats, Ints
from daskelm._math.losses import make_loss
from daskelm._math.losses.logistic import best_class, log_probabilities
from daskelm._model.results.metric_sums import MIN_PROBABILITY

# Each piece of the curve needs this many rows of the rarer outcome. Asking for more would make the
# pieces longer, and the curve would miss the bend where a rare class begins.
_ROWS_PER_PIECE = 10
_MAX_PIECES = 10
_N_QUANTILES = 100  # This many quantiles stand for each outcome's scores, when knots are chosen.
_KNOT_DECIMALS = 4  # Rounding joins knots that only noise would tell apart.
_NATURAL_SLOPE = 2.0  # A score of 2 * probability - 1 has a logit of this slope at zero.
_MAX_BLENDED_KNOTS = 32  # Without a limit, each `Calibration.blend` would add knots.
# The curve is fitted to at most this many scores, unless that leaves fewer than `_MIN_ROWS` rows.
# They are ample for its few pieces, and keep a fit with many classes quick.
_MAX_SCORES = 40_000
_MIN_ROWS = 300
# `_at_true_prevalence` moves a class's share by at most this many standard errors, and this factor.
_CHANCE_STANDARD_ERRORS = 3
_MAX_REWEIGHTING = 2

# Each piece's rise in log odds has a gamma prior, with this mode and with the shape 1 + strength.
# It keeps the rise above zero, and finite where the classes are separable.
_PRIOR_RISE = 3.0
_PRIOR_STRENGTH = 0.5

# Below this share of the rows, the noise of a class's scores outweighs its probability.
_RARE_SHARE = 0.02
_MAX_RARE_CLASS_SLOPE = 1e4
# A curve that is fitted to no rows has knots at these probabilities, and at their complements.
_DEFAULT_KNOT_PROBABILITIES = np.array([0.0, 0.05, 0.2])


@dataclass(frozen=True)
class Calibration:
    """An increasing, piecewise linear map from scores to logits.

    All classes share the curve, and for two classes it takes 0 to 0. So the class with the best
    score is always the likeliest.

    Attributes
    ----------
    knots, logits : arrays of shape (n_pieces + 1,)
        The ends of the pieces, and the curve's values there. The outer pieces go on for ever.
    rare_class_slopes : array of shape (n_classes,)
        A class's logit is lowered by its slope times its *shortfall*, the distance by which its
        score lies below the mean score of all classes. A class with a shortfall is never the best,
        so this changes no predicted label. The slope is zero for all but rare classes.
    """

    knots: Floats
    logits: Floats
    rare_class_slopes: Floats | None = None

    @classmethod
    def linear(cls) -> "Calibration":
        """Return the identity, for scores that are logits."""
        return cls(np.array([0.0, 1.0]), np.array([0.0, 1.0]))

    @classmethod
    def without_validation(cls, n_outputs: int) -> "Calibration":
        """Return the curve to use without validation rows.

        It reads a score as the expected class code, ``2 * probability - 1``. That is only rough
        near -1 and 1, so the probabilities at the knots are clipped short of certainty.
        """
        low = _DEFAULT_KNOT_PROBABILITIES
        probabilities = np.r_[low, 0.5, 1 - low[::-1]]
        clipped = probabilities.clip(_RARE_SHARE, 1 - _RARE_SHARE)
        return cls(2 * probabilities - 1, logit(clipped) if n_outputs == 1 else np.log(clipped))

    @classmethod
    def fit(cls, scores: Floats, Y: Floats, weights: Floats) -> "Calibration":
        """Return the curve of least cross-entropy, for validation rows in random order.

        ``scores`` and the class codes ``Y`` have shape (n_rows, n_outputs).
        """
        n_outputs = Y.shape[1]
        kept = np.flatnonzero(weights > 0)[: max(_MAX_SCORES // n_outputs, _MIN_ROWS)]
        scores, Y = scores[kept], Y[kept]
        true_class = best_class(Y)
        if len(np.unique(true_class)) < 2:
            return cls.without_validation(n_outputs)
        knots = _choose_knots(scores, is_true_class=Y > 0)
        weights = weights[kept] / weights[kept].mean()
        if n_outputs == 1:
            weights = _at_true_prevalence(scores[:, 0], true_class, weights)
        return cls(knots, _basis(knots, knots) @ _best_rises(_basis(scores, knots), Y, weights))

    @classmethod
    def blend(cls, parts: Sequence["Calibration"], weights: Sequence[float]) -> "Calibration":
        """Return the calibration whose logits are the weighted mean of those of the parts.

        It serves a model whose scores may lie far beyond a part's knots. A narrow outer piece may
        be very steep, so there each curve goes on with `_NATURAL_SLOPE` instead.
        """
        knots = np.unique(np.concatenate([part.knots for part in parts]))
        knots = knots[np.linspace(0, len(knots) - 1, _MAX_BLENDED_KNOTS).round().astype(int)]
        knots = np.union1d(knots, [-2.0, 0.0, 2.0])  # The outer ones lie beyond any usual score.
        shares = np.divide(weights, sum(weights))
        slopes = [
            share * part.rare_class_slopes
            for part, share in zip(parts, shares, strict=True)
            if part.rare_class_slopes is not None
        ]
        within = [knots.clip(part.knots[0], part.knots[-1]) for part in parts]
        logits = shares @ [
            part.curve(scores) + _NATURAL_SLOPE * (knots - scores)
            for part, scores in zip(parts, within, strict=True)
        ]
        return cls(knots, logits, np.sum(slopes, axis=0) if slopes else None)

    def with_rare_class_slopes(
        self, class_shares: Floats, scores: Floats, true_class: Ints, weights: Floats
    ) -> "Calibration":
        """Return the calibration with slopes that keep rare classes from being overstated.

        The probability that a class gets from the rows of other classes must not add up to more
        than its share of all rows. True probabilities obey that, and it can be checked even on
        validation rows that lack the class.

        ``class_shares`` has shape (n_classes,). The other arguments are the validation rows'
        scores, of shape (n_rows, n_outputs), the indices of their classes, and their weights.
        """
        log_odds = logit(self.probabilities(scores).clip(max=1 - MIN_PROBABILITY))
        shortfalls = _shortfalls(scores)

        def excess(slope: float, index: int) -> float:
            # Rows without a shortfall are left out, since no slope would change them.
            rows = (true_class != index) & (shortfalls[:, index] > 0)
            probabilities = expit(log_odds[rows, index] - slope * shortfalls[rows, index])
            return weights[rows] @ probabilities / weights.sum() - class_shares[index]

        slopes = np.zeros(len(class_shares))
        for index in np.flatnonzero((class_shares < _RARE_SHARE) & (class_shares > 0)).tolist():
            if excess(0, index) > 0 > excess(_MAX_RARE_CLASS_SLOPE, index):
                slopes[index] = brentq(excess, 0, _MAX_RARE_CLASS_SLOPE, args=(index,))
        return replace(self, rare_class_slopes=slopes) if slopes.any() else self

    def __call__(self, scores: Floats) -> Floats:
        """Return the logits, with the shape of the scores."""
        if self.rare_class_slopes is None:
            return self.curve(scores)
        reductions = self.rare_class_slopes * _shortfalls(scores)
        # A single logit is that of the second class minus that of the first.
        return self.curve(scores) - (np.diff(reductions) if scores.shape[1] == 1 else reductions)

    @property
    def curve_slopes(self) -> Floats:
        """The slope of each piece."""
        return np.diff(self.logits) / np.diff(self.knots)

    def curve(self, scores: Floats) -> Floats:
        """Return the logits before those of rare classes are lowered."""
        piece = np.searchsorted(self.knots[1:-1], scores)
        return self.logits[piece] + self.curve_slopes[piece] * (scores - self.knots[piece])

    def log_probabilities(self, scores: Floats) -> Floats:
        """Return the logarithms of `probabilities`."""
        return log_probabilities(self(scores))

    def probabilities(self, scores: Floats) -> Floats:
        """Return probabilities of shape (n_rows, n_classes)."""
        return np.exp(self.log_probabilities(scores))


def _shortfalls(scores: Floats) -> Floats:
    """Return how far each class's score lies below its row's mean, as (n_rows, n_classes)."""
    if scores.shape[1] == 1:  # The two classes have the scores -score and score.
        return np.hstack([scores, -scores]).clip(0)
    return (scores.mean(axis=1, keepdims=True) - scores).clip(0)


def _choose_knots(scores: Floats, is_true_class: np.ndarray) -> Floats:
    """Return quantiles of the scores, in which true and false classes count alike however rare."""
    outcomes = scores[is_true_class], scores[~is_true_class]
    n_pieces = np.clip(min(map(len, outcomes)) // _ROWS_PER_PIECE, 1, _MAX_PIECES)
    levels = (np.arange(_N_QUANTILES) + 0.5) / _N_QUANTILES
    balanced = [np.quantile(outcome, levels) for outcome in outcomes]
    knots = np.unique(np.quantile(balanced, np.linspace(0, 1, n_pieces + 1)).round(_KNOT_DECIMALS))
    if not knots[0] < 0 < knots[-1]:
        # With a rare class, all scores may lie below zero. The way to zero then needs a piece.
        knots = np.union1d(knots, [0.0])
    return knots if len(knots) > 1 else np.array([-1.0, 1.0])


def _at_true_prevalence(scores: Floats, true_class: Ints, weights: Floats) -> Floats:
    """Return weights under which the two classes are as common as among all training rows.

    The validation rows hold few of a rare class. Their mean score estimates that class's share
    better, since the scores were fitted to all rows. The two estimates may differ by more than
    chance explains. The excess is taken to be a real change, and is not corrected.
    """
    sample_shares = np.bincount(true_class, weights) / weights.sum()
    share = (1 + np.average(scores, weights=weights)) / 2
    tolerance = _CHANCE_STANDARD_ERRORS * np.sqrt(sample_shares.prod() / len(true_class))
    shares = np.array([1 - share, share]).clip(sample_shares - tolerance, sample_shares + tolerance)
    factors = (shares / sample_shares).clip(1 / _MAX_REWEIGHTING, _MAX_REWEIGHTING)
    return weights * factors[true_class]


def _basis(scores: Floats, knots: Floats) -> Floats:
    """Return, on a new last axis, the signed share of each piece between zero and each score.

    The curve's value is the sum of these shares, each times the rise of its piece.
    """
    lows = np.r_[-np.inf, knots[1:-1]]
    highs = np.r_[knots[1:-1], np.inf]
    return (scores[..., None].clip(lows, highs) - np.clip(0, lows, highs)) / np.diff(knots)


def _best_rises(basis: Floats, Y: Floats, weights: Floats) -> Floats:
    """Return the rise of each piece that minimises the cross-entropy plus the prior's penalty.

    ``basis`` has shape (n_rows, n_outputs, n_pieces). The search is over the rises' logarithms.
    """
    loss = make_loss("log_loss")
    basis = basis.reshape(Y.size, -1)

    def objective(log_rises: Floats) -> tuple[float, Floats]:
        rises = np.exp(log_rises)
        losses, gradients = loss((basis @ rises).reshape(Y.shape), Y)
        penalty = _PRIOR_STRENGTH * np.sum(rises / _PRIOR_RISE - log_rises)
        gradient = np.ravel(weights[:, None] * gradients) @ basis + _PRIOR_STRENGTH / _PRIOR_RISE
        return weights @ losses + penalty, rises * gradient - _PRIOR_STRENGTH

    near_best = minimize(objective, np.zeros(basis.shape[1]), jac=True, method="L-BFGS-B").x
    # A minimum is found to half the digits at most, and the gradient's zero to all of them.
    return np.exp(root(lambda log_rises: objective(log_rises)[1], near_best).x)
