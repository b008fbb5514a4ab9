"""Trials: small fits to a sample of the rows, which come before the real fit and guide it.

Two of them, `Pilot` and `MainEffects`, serve the *working targets*, on which least squares gives
about the fit that the real loss would. Two steps minimise squared error, whatever the loss:
*shaping* a hidden layer, which adapts its neurons to a sample's targets, and the ridge regression
on which the model's further terms are built. Their working targets are without any offsets, on the
scale of the link function, with outliers pulled in for Huber's loss, and without the effects of
columns that have a monotone constraint.

A `Block` holds some rows' X, y and weights, and any offsets as its ``base``. H is a layer's output,
whose *linear columns* are the standardised inputs themselves.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.columns.columns import Columns
from daskelm._data.offsets import without_base
from daskelm._data.rows.block import Block
from daskelm._data.rows.runtime import one_core
from daskelm._data.table import TrainingTable
from daskelm._math.arrays import Floats, Matrix, dense
from daskelm._math.losses.base import Loss
from daskelm._math.losses.regression import Huber
from daskelm._terms.dense.builders import RandomBuilder
from daskelm._terms.dense.hidden_layer import Layer, Scorer
from daskelm._terms.dense.options import LayerOptions
from daskelm._terms.stage import n_curve_pieces

TRIAL_ROWS = 10_000
# An adaptive layer begins as a random one, whose scaler does not depend on how the rows were cut
# into blocks. What a trial finds then does not either.
_TRIAL_LAYER = LayerOptions(n_neurons=200, weights="adaptive")
MAX_TRIAL_INPUTS = 300  # With more linear columns, a trial would no longer be quick.
MAX_LEVERAGE = 0.99  # Otherwise a row that a fit nearly interpolates would get a huge score.
_LAYER_PENALTY = 30.0  # This is the ridge penalty on the summed squared error of a trial's layer.


def trial_layer(table: TrainingTable, columns: Columns, seed: int) -> Layer:
    """Return a small random layer for a scanned table, which reads it by these columns."""
    return RandomBuilder(_TRIAL_LAYER, seed).build(table.scan, columns, None).layer


class SmallELM:
    """Ridge on a small random layer, for the first of a table's examples, with these weights."""

    def __init__(self, table: TrainingTable, weights: Floats, seed: int) -> None:
        columns = replace(table.columns, monotone={})
        layer = trial_layer(table, columns, seed)
        self._layer = replace(layer, linear=layer.n_linear <= MAX_TRIAL_INPUTS)
        self._shares = weights / weights.sum()
        H = self._layer(table.numeric_examples.X[: len(weights)]).toarray()
        self._means = self._shares @ H
        self._H = H - self._means
        weighted = self._H.T * (weights / weights.mean())
        with one_core():  # This matrix turns any targets into their ridge coefficients.
            gram = weighted @ self._H + _LAYER_PENALTY * np.eye(self._layer.width)
            self._to_coef = np.linalg.inv(gram) @ weighted
        self._leverages = np.vecdot(self._H, self._to_coef.T)[:, None]

    def scorer(self, y: Floats) -> Scorer:
        """Return the model of these targets, of shape (n_rows, n_outputs)."""
        coef = self._to_coef @ y
        return Scorer(self._layer, coef, self._shares @ y - self._means @ coef)

    def residuals(self, y: Floats) -> Floats:
        """Return the leave-one-out residuals of these targets."""
        y = y - self._shares @ y
        return (y - self._H @ (self._to_coef @ y)) / (1 - self._leverages)


@dataclass(frozen=True)
class WorkingTargets:
    """Replaces the targets and weights of a block of numbers by working ones.

    ``loss`` is the fit's loss, with Huber's threshold set. ``transform`` takes targets to about
    the scale of the scores, such as a shifted logarithm for a log link. There is a ``pilot`` only
    under Huber's loss, and ``main_effects`` only if some columns are monotone.
    """

    loss: Loss
    transform: Callable[[Floats], Floats]
    pilot: "Pilot | None" = None
    main_effects: "MainEffects | None" = None

    @classmethod
    def fit(
        cls, sample: Block, loss: Loss, columns: Columns, make_layer: Callable[[Columns], Layer]
    ) -> "WorkingTargets":
        """Fit the transform to a random sample. ``make_layer`` builds a layer on given columns."""
        residuals = without_base(sample, loss)
        targets = cls(loss, loss.ridge_transform(residuals.y, residuals.weights))

        def small_layer(columns: Columns) -> Layer:
            layer = make_layer(columns).with_first_neurons(_TRIAL_LAYER.n_neurons)
            return replace(layer, linear=0 < layer.n_linear <= MAX_TRIAL_INPUTS, dtype="float64")

        sample = sample.weighted()[:TRIAL_ROWS]
        with one_core():
            if isinstance(loss, Huber):
                pilot = Pilot.fit(targets(sample), small_layer(replace(columns, monotone={})))
                loss = replace(loss, threshold=pilot.threshold, centre=pilot.centre)
                targets = replace(targets, loss=loss, pilot=pilot)
            if columns.monotone:
                main_effects = MainEffects.fit(targets(sample), small_layer(columns))
                targets = replace(targets, main_effects=main_effects)
        return targets

    def __call__(self, block: Block) -> Block:
        block = without_base(block, self.loss)
        y = self.pilot.clipped_targets(block) if self.pilot else self.transform(block.y)
        if self.main_effects:
            y = y - self.main_effects(block.X)
        return replace(block, y=y)


# A round clips the residuals at Huber's threshold, and so moves the pilot's scores by about that
# much at most. The threshold shrinks as the fit improves.
_PILOT_ROUNDS = 40
_PILOT_ALPHAS = np.logspace(-6, 1, 8)
# Real errors have long tails that a fit should follow, so the threshold covers this share of them.
_SHARE_WITHIN_THRESHOLD = 0.95
# The threshold is at most this many median errors, in case over 5% of the rows are outliers.
_MAX_MEDIANS_IN_THRESHOLD = 8
# Targets are clipped this many thresholds from the pilot's score. The pilot is rough, so a nearer
# target may be right.
_CLIP_THRESHOLDS = 4


@dataclass(frozen=True)
class Pilot:
    """A small robust fit, which sets Huber's ``threshold``. ``centre`` is the median target."""

    scorer: Scorer
    threshold: float
    centre: float

    @classmethod
    def fit(cls, sample: Block, layer: Layer) -> "Pilot":
        """Fit ridge repeatedly, to targets that are clipped around their leave-one-out scores."""
        y = sample.y
        shares = sample.weights / sample.weights.sum()
        H = layer(sample.X).toarray()
        column_means = shares @ H
        H = H - column_means

        # One eigendecomposition serves all penalties and all rounds.
        variances, eigenvectors = np.linalg.eigh((H.T * shares) @ H)
        components = H @ eigenvectors
        filters = 1 / (variances.clip(0)[:, None] + _PILOT_ALPHAS)
        leverages = shares[:, None] * (1 + components**2 @ filters)
        leverages = leverages.clip(max=MAX_LEVERAGE)

        centre = _quantile(y[:, 0], 0.5, shares)
        scores = previous = np.full(y.shape, centre)
        for n_rounds in range(_PILOT_ROUNDS):
            threshold = _threshold(np.abs(y - scores)[:, 0], shares)
            # Without Nesterov's momentum, a rare but large effect would take hundreds of rounds.
            # It carries a score only towards its target, or rows of high leverage would swing.
            ahead = scores + n_rounds / (n_rounds + 2) * (scores - previous)
            ahead = ahead.clip(np.minimum(scores, y), np.maximum(scores, y))
            clipped, previous = y.clip(ahead - threshold, ahead + threshold), scores
            mean = shares @ clipped
            coef = filters * (components.T @ (shares[:, None] * (clipped - mean)))
            errors = (clipped - mean - components @ coef) / (1 - leverages)
            best = (shares @ errors**2).argmin()
            scores = clipped - errors[:, [best]]
        weights = eigenvectors @ coef[:, [best]]
        return cls(Scorer(layer, weights, mean - column_means @ weights), threshold, centre)

    def clipped_targets(self, block: Block) -> Floats:
        scores = self.scorer(block.X)
        reach = _CLIP_THRESHOLDS * self.threshold
        return block.y.clip(scores - reach, scores + reach)


def _threshold(errors: Floats, shares: Floats) -> float:
    """Return Huber's threshold for the rows' absolute errors and their shares of the weight."""
    # Where most targets are one value, errors of zero tell nothing about the others.
    nonzero = errors > 0
    if not nonzero.any():
        return 1.0
    median = _quantile(errors[nonzero], 0.5, shares[nonzero])
    upper = _quantile(errors[nonzero], _SHARE_WITHIN_THRESHOLD, shares[nonzero])
    return min(upper, _MAX_MEDIANS_IN_THRESHOLD * median)


def _quantile(values: Floats, level: float, weights: Floats) -> float:
    return float(np.quantile(values, level, weights=weights, method="inverted_cdf"))


# The monotone columns' curves get a weaker penalty than the layer, so an effect that either could
# fit goes to them.
_CURVE_PENALTY = 0.1


@dataclass(frozen=True)
class MainEffects:
    """A rough piecewise linear effect of each monotone column.

    The hidden layer may not read those columns. Left alone, it would take their effect for noise,
    or rebuild it from correlated columns and fail in any row that breaks the correlation. Other
    terms later learn these effects anew, under the constraint.

    ``knots`` maps each column's position to its sorted knots, and a *piece* lies between two
    neighbouring knots. ``rises``, of shape (n_pieces, 1), says how much the effect grows over each
    piece, for one column after another.
    """

    knots: dict[int, Floats]
    rises: Floats

    @classmethod
    def fit(cls, sample: Block, layer: Layer) -> "MainEffects":
        """Fit the effects by ridge, together with a ``layer`` that reads the other columns."""
        n_knots = n_curve_pieces(len(sample))  # The curves thus get one piece fewer than that.
        knots = {}
        for column in layer.inputs.columns.monotone:
            values = dense(sample.X[:, [column]]).astype(float)
            values = values[~np.isnan(values)]
            if len(values):
                values = np.unique(np.quantile(values, np.linspace(0, 1, n_knots)))
            knots[column] = values
        ramps = _ramps(sample.X, knots)
        n_pieces = ramps.shape[1]

        H = np.hstack([ramps, layer(sample.X).toarray()])
        weights = sample.weights / sample.weights.mean()
        H -= weights @ H / len(H)
        penalties = np.repeat([_CURVE_PENALTY, _LAYER_PENALTY], [n_pieces, layer.width])
        weighted = H.T * weights
        coef = np.linalg.solve(weighted @ H + np.diag(penalties), weighted @ sample.y)
        return cls(knots, coef[:n_pieces])

    def __call__(self, X: Matrix) -> Floats:
        return _ramps(X, self.knots) @ self.rises


def _ramps(X: Matrix, knots: dict[int, Floats]) -> Floats:
    """Return where each row lies along each piece, with shape (n_rows, n_pieces).

    An entry is -1/2 up to the piece's start, 1/2 from its end on, and 0 for a missing value.
    """
    ramps = [
        ((dense(X[:, [column]]) - edges[:-1]) / np.diff(edges)).clip(0, 1) - 0.5
        for column, edges in knots.items()
    ]
    return np.nan_to_num(np.hstack(ramps))
