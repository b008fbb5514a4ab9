"""Forecasts of series from their own past: a bank of smoothers, and one correction for all series.

A *bank* is an ensemble of exponential smoothers, which run over each series' values at numbered
time *steps*. A series' *state* is all that its smoothers remember. A *family* is the smoothers that
share a kind of season or a smoothing rate. An *origin* is the first step that a forecast has not
seen, and a *distance* is a number of steps ahead.

The correction is a small Extreme Learning Machine. Its training examples are past forecasts, each
of one series from one origin to one later step. Its inputs are how the families differed from the
bank's average, and its target is that average's error. Both are in units of the series' own recent
error, so series of any size count alike. It learns, for instance, how far to trust a trend.
"""

from dataclasses import dataclass

import numpy as np

from daskelm._math.arrays import Floats, Ints, spans
from daskelm._terms.series.smoothers import Bank, BankForecasts, States

_N_NEURONS = 100
_MAX_INPUT = 4.0  # in units of the expected error
_MAX_EXAMPLES = 30_000
_MAX_ORIGINS = 40
# Origins lie within this many horizons, or this many of the longest season, of the last step.
_HORIZONS_BACK, _CYCLES_BACK = 12, 8
_HALF_LIVES = 4  # by which the weight of an origin's examples falls, from the last to the first
_MIN_VALUES = 4  # of a series, before its forecasts are examples
_HUBER_THRESHOLD = 1.5
MAX_ERROR = 10.0  # in units of the expected error; a larger one counts as no larger
# The ridge penalty per example, and a further one that is worth so many independent forecasts.
_PENALTY, _PRIOR_FORECASTS = 0.003, 30
BATCH_ROWS = 4096


@dataclass(frozen=True)
class Forecaster:
    """The states of some series, and the correction of their forecasts up to ``horizon`` steps.

    Attributes
    ----------
    hidden : array of shape (n_inputs + 1, n_neurons)
        The correction's random weights, and in the last row its biases.
    readout : array of shape (n_features,)
        The correction's linear weights on the columns that `features` returns.
    unit
        A small change of a value: one for whole numbers, a small amount for other values of
        which many are zero, and otherwise zero. It sets a floor under the expected errors.
    """

    bank: Bank
    states: States
    horizon: int
    hidden: Floats
    readout: Floats
    unit: float

    @classmethod
    def fit(
        cls, bank: Bank, values: Floats, first_step: int, horizon: int, unit: float
    ) -> "Forecaster":
        """Run the bank over ``values``, of shape (n_series, n_steps), and fit the correction.

        ``first_step`` is the step of the first column. NaN is a missing value.
        """
        rng = np.random.default_rng(0)
        n_inputs = bank.n_families + 3  # with the distance, the level rate and the signal to noise
        hidden = rng.normal(size=(n_inputs + 1, _N_NEURONS))
        hidden[:-1] /= 2
        states, readout = bank.new_states(len(values)), np.zeros(bank.n_families + _N_NEURONS + 2)
        forecaster = cls(bank, states, horizon, hidden, readout, unit)

        n_steps = values.shape[1]
        reach = max(_HORIZONS_BACK * horizon, _CYCLES_BACK * max(bank.periods, default=1))
        origins = np.linspace(max(n_steps - reach, 0), n_steps - 1, _MAX_ORIGINS).astype(int)
        origins = np.unique(origins)
        features, errors, ages, n_forecasts, n_steps_seen = [], [], [], 0, 0
        for origin in origins.tolist():
            bank.advance(states, values[:, n_steps_seen:origin], first_step + n_steps_seen)
            n_steps_seen = origin
            later = values[:, origin : origin + horizon]
            is_ready = (states.n_values >= _MIN_VALUES) & states.has_varied
            is_ready &= ~states.was_surprised  # Its errors would be taken for those of all jumps.
            pairs = np.argwhere(~np.isnan(later) & is_ready[:, None])
            series, ahead = pairs[rng.permutation(len(pairs))[: _MAX_EXAMPLES // len(origins)]].T
            if len(series):
                forecasts, scales = forecaster.uncorrected(series, first_step + origin + ahead)
                features.append(forecaster.features(forecasts, scales))
                errors.append((later[series, ahead] - forecasts.average) / scales)
                ages.append(np.full(len(series), (n_steps - origin) / (n_steps - origins[0])))
                n_forecasts += len(np.unique(series))
        bank.advance(states, values[:, n_steps_seen:], first_step + n_steps_seen)
        if features:
            penalty = _PENALTY + _PRIOR_FORECASTS / n_forecasts
            recency = 0.5 ** (_HALF_LIVES * np.concatenate(ages))
            readout[:] = _readout(np.vstack(features), np.concatenate(errors), recency, penalty)
        return forecaster

    def __call__(self, series: Ints, steps: Ints) -> Floats:
        """Return the forecasts for pairs of a series and a later step, and their usual errors.

        ``series`` are rows of the ``states``. The arguments and both results all have one shape.
        """
        corrected, errors = results = np.empty((2, series.size))
        for rows in spans(series.size, BATCH_ROWS):
            forecasts, errors[rows] = self.uncorrected(series.flat[rows], steps.flat[rows])
            correction = errors[rows] * (self.features(forecasts, errors[rows]) @ self.readout)
            corrected[rows] = np.maximum(forecasts.average + correction, forecasts.floors)
        return results.reshape(2, *series.shape)

    def states_at(self, series: Ints) -> States:
        """Return a copy of some series' states. A negative number gives that of a new series."""
        states, fresh = self.states[series.clip(0)], self.bank.new_states(1)
        for name, array in vars(states).items():
            array[series < 0] = getattr(fresh, name)
        return states

    def error_sizes(self) -> tuple[Floats, Floats]:
        """Return each series' usual error one step ahead, and its mean level smoothing rate."""
        errors, rates = np.empty((2, len(self.states)))
        for rows in spans(len(self.states), BATCH_ROWS):
            _, errors[rows], rates[rows] = self.bank.weights(self.states[rows])
        return errors + self._least_errors(self.states.n_values), rates

    def uncorrected(self, series: Ints, steps: Ints) -> tuple[BankForecasts, Floats]:
        """Return the bank's forecasts, and the size of the error to expect of each."""
        forecasts = self.bank.forecasts(self.states, series, steps)
        return forecasts, forecasts.error + self._least_errors(self.states.n_values[series])

    def _least_errors(self, n_values: Floats) -> Floats:
        """Return the error of a series that has been constant, and may yet change by a unit."""
        return self.unit / (n_values + 1)

    def features(self, forecasts: BankForecasts, scales: Floats) -> Floats:
        """Return the read-out's inputs, of shape (n_forecasts, n_families + n_neurons + 2).

        ``scales`` are the forecasts' expected errors. The last two columns serve to fit the bias.
        """
        differences = (forecasts.families - forecasts.average[:, None]) / scales[:, None]
        differences = differences.clip(-_MAX_INPUT, _MAX_INPUT)
        signal_to_noise = np.abs(forecasts.average) / scales
        distances = np.log(forecasts.distances.clip(max=self.horizon)) / np.log(self.horizon + 1)
        # Each of the inputs spans about -1 to 1.
        inputs = np.column_stack(
            [
                np.arcsinh(differences),
                2 * distances - 1,
                2 * forecasts.rate - 1,
                np.log1p(signal_to_noise) / 2 - 1,
                np.ones(len(scales)),
            ]
        )
        H = np.tanh(inputs.astype(np.float32) @ self.hidden.astype(np.float32)) / 2
        # Where counts are small, a series' recent error is largely chance. The bias is measured in
        # units of that error, so this column lets it differ for such series.
        unit_share = self.unit / (self.unit + scales)
        return np.column_stack([differences, H, np.ones(len(H)), unit_share])


def _readout(features: Floats, errors: Floats, recency: Floats, penalty: float) -> Floats:
    """Return the ridge weights that predict the errors, with a mean residual near zero.

    Large errors are weighted down as in Huber's loss, which aims nearer the median than the mean.
    The last two features then take up the bias, so that totals come out right. ``recency`` has
    each example's weight.
    """
    weights = recency / np.maximum(np.abs(errors) / _HUBER_THRESHOLD, 1)
    (robust,) = ridge(features[:, :-2], errors, weights, penalty)
    remaining = (errors - features[:, :-2] @ robust).clip(-MAX_ERROR, MAX_ERROR)
    (bias,) = ridge(features[:, -2:], remaining, recency, penalty)
    return np.r_[robust, bias]


def ridge(features: Floats, targets: Floats, weights: Floats, *penalties: float) -> list[Floats]:
    """Return for each penalty on the mean squared error the weights of a small ridge regression."""
    weighted = features.T * (weights / weights.sum())
    gram, products = weighted @ features, weighted @ targets
    return [np.linalg.solve(gram + penalty * np.eye(len(gram)), products) for penalty in penalties]
