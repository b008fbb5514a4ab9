"""The targets to which a hidden layer is shaped and a ridge start is fitted.

Both go by squared error, whatever the loss. So they get working targets, for which squared error
gives about what the loss would: without any offsets, on the scale of the link function, with
outliers pulled in for Huber's loss, and without the effects of monotone columns.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.columns.columns import Columns
from daskelm._data.offsets import without_base
from daskelm._data.rows.block import Block
from daskelm._data.rows.runtime import one_core
from daskelm._math.arrays import Floats, Matrix, dense
from daskelm._math.losses.base import Loss
from daskelm._math.losses.regression import Huber
from daskelm._terms.dense.hidden_layer import Layer, Scorer
from daskelm._terms.stage import n_curve_pieces

TRIAL_ROWS = 10_000  # for the small fits that come before the real one
MAX_TRIAL_INPUTS = 300  # With more linear columns, those would no longer be quick.
MAX_LEVERAGE = 0.99  # Otherwise a row that a fit nearly interpolates would get a huge score.
# These limit the layers of those in this file.
_MAX_NEURONS = 300
_MAX_LINEAR_COLUMNS = 500


@dataclass(frozen=True)
class WorkingTargets:
    """Replaces the targets and weights of a block of numbers by working ones.

    ``loss`` is the fit's loss, with Huber's threshold set. ``transform`` takes targets to about
    the scale of the scores, such as a shifted logarithm for a log link.
    """

    loss: Loss
    transform: Callable[[Floats], Floats]
    pilot: "Pilot | None" = None
    main_effects: "MainEffects | None" = None

    @classmethod
    def fit(
        cls, sample: Block, loss: Loss, columns: Columns, trial_layer: Callable[[Columns], Layer]
    ) -> "WorkingTargets":
        """Fit them on a random sample. ``trial_layer`` gives a hidden layer for some columns."""
        residuals = without_base(sample, loss)
        targets = cls(loss, loss.ridge_transform(residuals.y, residuals.weights))

        def small_layer(columns: Columns) -> Layer:
            layer = trial_layer(columns).with_first_neurons(_MAX_NEURONS)
            return replace(layer, linear=0 < layer.n_linear <= _MAX_LINEAR_COLUMNS, dtype="float64")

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

    def for_shaping(self, block: Block) -> Block:
        """Return the rows for shaping a layer, which needs no link function's scale."""
        if self.pilot or self.main_effects:
            return self(block)
        return without_base(block, self.loss)


# Each round moves the pilot by up to a threshold, and shrinks the threshold as the fit improves.
_PILOT_ROUNDS = 20
_PILOT_ALPHAS = np.logspace(-6, 1, 8)
# Real errors have long tails that a fit should follow, so this share lies within the threshold.
_SHARE_WITHIN_THRESHOLD = 0.95
_MAX_MEDIANS_IN_THRESHOLD = 8  # for tables in which more than the other 5% are outliers
_CLIP_THRESHOLDS = 4  # The pilot is rough, and a target that is nearer than this may be right.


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
        scores = np.full(y.shape, centre)
        for _ in range(_PILOT_ROUNDS):
            threshold = _threshold(np.abs(y - scores)[:, 0], shares)
            clipped = y.clip(scores - threshold, scores + threshold)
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
    """Return Huber's threshold for these absolute errors."""
    # Where most targets are one value, errors of zero tell nothing about the others.
    nonzero = errors > 0
    if not nonzero.any():
        return 1.0
    median = _quantile(errors[nonzero], 0.5, shares[nonzero])
    upper = _quantile(errors[nonzero], _SHARE_WITHIN_THRESHOLD, shares[nonzero])
    return min(upper, _MAX_MEDIANS_IN_THRESHOLD * median)


def _quantile(values: Floats, level: float, weights: Floats) -> float:
    return float(np.quantile(values, level, weights=weights, method="inverted_cdf"))


# Penalties on the summed error. The layer's is stronger, so shared effects go to the curves.
_CURVE_PENALTY = 0.1
_LAYER_PENALTY = 30.0


@dataclass(frozen=True)
class MainEffects:
    """A rough piecewise linear effect of each monotone column.

    The hidden layer may not read those columns. Left alone, it would take their effect for noise,
    or rebuild it from correlated columns and fail in any row where the correlation does. Other
    terms later learn these effects anew, under the constraint.

    ``knots`` are by column, and ``rises``, of shape (n_pieces, 1), are those of all pieces.
    """

    knots: dict[int, Floats]
    rises: Floats

    @classmethod
    def fit(cls, sample: Block, layer: Layer) -> "MainEffects":
        """Fit them by ridge, together with a ``layer`` of the other columns."""
        n_knots = n_curve_pieces(len(sample))  # This gives one piece fewer.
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
    """Return how far each piece has risen, from -1/2 to 1/2. A missing value is half way."""
    ramps = [
        ((dense(X[:, [column]]) - edges[:-1]) / np.diff(edges)).clip(0, 1) - 0.5
        for column, edges in knots.items()
    ]
    return np.nan_to_num(np.hstack(ramps))
