"""A forecast as a weighted mean of several ways to make one.

The *static* terms are the parts of the model that have no memory of a series. They have learned
what the inputs and the calendar do to all series. Their *score* is their output before the inverse
link function, and their *effect* is what that adds to a series' level, or multiplies it by. A
series' *adjusted* targets are its targets less that effect, or divided by it. A *state* is a
forecast of the adjusted targets. A *distance* is a number of time steps ahead. The *ways* to
forecast are, in this order:

1. a *bank* (an ensemble) of exponential smoothers of the targets themselves, which knows no inputs;
2. such a bank of the adjusted targets, to which the static terms' effect is added back;
3. likewise each *slow level*, an exponential mean of the adjusted targets with a long half-life;
4. the static terms alone.

Where 3 or 4 lies very far from 2, it is outdated, and 2 takes its place. A `Forecaster` holds one
bank with its slow levels, for all series.

Series and outputs are flattened here: output ``k`` of series ``s`` has row ``s * n_outputs + k``.
A *history* has shape (2, n_rows, n_steps): the targets and the adjusted targets, or NaN if unknown.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.optimize import nnls
from scipy.special import expit, logit, softmax

from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block
from daskelm._math.arrays import Bools, Floats, Ints
from daskelm._terms.series.forecaster import Forecaster
from daskelm._terms.series.smoothers import Bank

TARGETS, ADJUSTED = 0, 1  # These are the parts of a history, and the ways that follow them.
_LONG_HORIZON = 48  # steps; for a shorter horizon, one slow level is enough
_SLOW_HALF_LIVES = 4.0 ** np.arange(-2, 2)  # in horizons
# A single slow level starts anew if it is so many mean absolute errors from a mean of about twenty
# recent values. In a steady series, that is four of that mean's standard deviations.
_RESTART_ERRORS = 1.2
# A slow level is not used if it is so many mean absolute errors from the bank's forecast.
_MAX_SLOW_DISTANCE = 6
MIN_FACTOR = 0.2  # Dividing a target by a smaller effect would only magnify its noise.
_MIN_RATIO = 1e-6  # stands for a forecast of zero under a logarithm
_MAX_LOG_ODDS = 4.0  # by which a series may differ from the static terms
_HUBER_THRESHOLD = 3.0
_MAX_ERROR = 1e3  # A series that has been constant has errors beyond any scale.
_MIN_ERROR = 1e-4  # Such a series may also have no error at all.
_REWEIGHTINGS = 3
# Backtests have few independent errors, so the weights are drawn towards equal ones.
_EVEN_PRIOR = 0.03  # as a share of the squared error
_SUM_TO_ONE = 1e3  # the weight of the equations which say that the ways' weights add up to one


@dataclass(frozen=True)
class Coupling:
    """How a series' state and the static terms' score make a forecast of the mean target.

    ========  ===============================================================================
    add       ``state + score``
    multiply  ``state * (1 + score)``
    log       ``state * exp(score)``, for a loss with a log link
    logit     ``state + probability(score)``; the log odds move as those of the ``shares`` do
    ========  ===============================================================================
    """

    kind: Literal["add", "multiply", "log", "logit"]
    shares: tuple[float, ...] = ()  # under "logit", each output's mean probability
    is_robust: bool = False  # Under Huber's loss, the states ignore outliers too.
    shift: float | None = None  # Some old model files add this to the targets, under "log".
    least_score: float | None = None  # Under "log", rows of a lower static score show no state.

    @property
    def is_relative(self) -> bool:
        return self.kind in ("multiply", "log")

    @property
    def has_identity_link(self) -> bool:
        return self.kind in ("add", "multiply")

    @property
    def neutral(self) -> float:
        """The state that leaves the static terms' forecast as it is."""
        return 1.0 if self.is_relative else 0.0

    def observed(self, rows: Block, scores: Floats) -> tuple[Floats, Floats]:
        """Return the rows' targets and the effects of their static scores, allowing for offsets."""
        if self.has_identity_link:
            return rows.y - with_offsets(np.zeros(1), rows), self.effects(scores)
        # Classes are coded as -1 and 1.
        targets = (rows.y + 1) / 2 if self.kind == "logit" else rows.y
        if self.shift is not None:
            targets = targets.clip(0) + self.shift
        return targets, self.effects(with_offsets(scores, rows))

    def normalised(self, targets: Floats, states: Floats) -> Floats:
        """Return the targets less the states, or over them, which the static terms are to learn."""
        if not self.is_relative:
            return targets - states
        ratios = targets / np.where(states > 0, states, 1)
        return ratios - 1 if self.kind == "multiply" else ratios

    def effects(self, scores: Floats) -> Floats:
        """Return the static terms' effect on the mean, of shape (n_rows, n_outputs)."""
        if self.kind == "logit" and scores.shape[1] > 1:
            return softmax(scores, axis=1)
        functions = {"add": np.asarray, "multiply": lambda s: 1 + s, "log": np.exp, "logit": expit}
        return functions[self.kind](scores)

    def adjusted(self, targets: Floats, effects: Floats) -> Floats:
        """Return the state that the targets show, or NaN where they show nothing."""
        if not self.is_relative:
            return targets - effects
        least = MIN_FACTOR if self.kind == "multiply" else 0
        return targets / np.where(effects > least, effects, np.nan)

    def means(self, states: Floats, effects: Floats) -> Floats:
        """Return the forecasts of the mean target that these states and effects make."""
        return states * effects.clip(0) if self.is_relative else states + effects

    def intercepts(self, states: Floats) -> Floats:
        """Return what the states add to the model's score."""
        if self.kind == "log":
            return np.log(states.clip(_MIN_RATIO))
        if self.kind == "logit":
            shares, least = np.array(self.shares), np.exp(-_MAX_LOG_ODDS)
            log_odds = np.log((1 + states / shares).clip(least))
            if len(shares) == 1:  # The other class has no score of its own.
                log_odds -= np.log((1 - states / (1 - shares)).clip(least))
            return log_odds.clip(max=_MAX_LOG_ODDS)
        return states

    def states(self, intercepts: Floats) -> Floats:
        """Invert `intercepts`. In both, the last axis runs over the outputs."""
        if self.kind == "logit":
            shares = np.array(self.shares)
            if len(shares) == 1:
                return expit(logit(shares) + intercepts) - shares
            return shares * np.expm1(intercepts)
        return np.exp(intercepts) if self.kind == "log" else intercepts


@dataclass(frozen=True)
class Mixture:
    """The forecasters of some series, and the weights of the ways.

    Attributes
    ----------
    forecasters
        The forecaster of the `TARGETS`, that of the `ADJUSTED` targets, or both, under those keys.
        The ways that an absent forecaster would supply have no weight.
    weights : array of shape (2, n_ways)
        The ways' weights one step ahead and at the horizon. In between, they are interpolated in
        the distance's logarithm.
    """

    coupling: Coupling
    forecasters: dict[int, Forecaster]
    weights: Floats
    n_outputs: int

    @classmethod
    def fit(
        cls,
        coupling: Coupling,
        followed: dict[int, Floats],
        first_step: int,
        periods: tuple[int, ...],
        horizon: int,
        unit: float,
        n_outputs: int,
    ) -> "Mixture":
        """Fit a `Forecaster` to each part of a history that is in ``followed``.

        ``followed`` maps `TARGETS` or `ADJUSTED` to values of shape (n_rows, n_steps), which begin
        at ``first_step``. ``periods`` are the seasons' lengths in steps. ``unit`` is a small change
        of a value, which sets a floor under the expected errors. Until `weighted` is called, the
        first way that exists has all the weight.
        """
        slow_bank = Bank(periods, _LONG_HORIZON * _SLOW_HALF_LIVES[-1:], _RESTART_ERRORS)
        if horizon >= _LONG_HORIZON:  # Far ahead, a departure from the usual level seldom lasts.
            slow_bank = Bank(periods, horizon * _SLOW_HALF_LIVES)
        banks = Bank(periods, np.zeros(0)), slow_bank
        forecasters = {
            way: Forecaster.fit(banks[way], values, first_step, horizon, unit)
            for way, values in followed.items()
        }
        weights = np.zeros((2, 3 + len(slow_bank.slow_half_lives)))
        weights[:, min(followed)] = 1
        return cls(coupling, forecasters, weights, n_outputs)

    @property
    def first(self) -> Forecaster:
        """The first forecaster. Any other has the same series, periods and horizon."""
        return self.forecasters[min(self.forecasters)]

    def ways(self, series: Ints, steps: Ints) -> Floats:
        """Return the ways' forecasts on a new last axis, for series and steps that broadcast.

        The first way forecasts the target, and the others the state. The first is NaN for a series
        that is too young for it.
        """
        series, steps = np.broadcast_arrays(series, steps)
        ways = np.full((*series.shape, self.weights.shape[1]), self.coupling.neutral)
        if forecaster := self.forecasters.get(ADJUSTED):
            ways[..., ADJUSTED], errors = forecaster(series, steps)
            ways[..., ADJUSTED + 1 : -1] = forecaster.states.slow[series, 0]
            if (lacks_level := self._lacks_level[series]).any():
                means, _ = self._moments_of_levels(series[lacks_level])
                ways[lacks_level, ADJUSTED:-1] = means[:, None]
            of_bank = ways[..., ADJUSTED, None]
            is_outdated = np.abs(ways - of_bank) > _MAX_SLOW_DISTANCE * errors[..., None]
            ways = np.where(is_outdated, of_bank, ways)
        if forecaster := self.forecasters.get(TARGETS):
            ways[..., TARGETS], _ = forecaster(series, steps)
            # A series without a whole cycle has no season of its own. If most series have shown the
            # static terms one, the second way takes the first one's weight.
            n_values, period = forecaster.states.n_values, max(forecaster.bank.periods, default=1)
            if ADJUSTED in self.forecasters and np.mean(n_values > period) > 0.5:
                ways[n_values[series] < period, TARGETS] = np.nan
        return ways

    def score_coefficients(
        self, ways: Floats, distances: Floats, holiday_factors: Floats
    ) -> tuple[Floats, Floats]:
        """Return intercepts and slopes, such that a score is ``intercept + slope * static``.

        The arguments and the results broadcast, but for the last axis of the `ways`.
        """
        weights = self._distance_shares(distances) @ self.weights
        # Where the first way is NaN, the second gets its weight.
        passed_on = np.where(np.isnan(ways[..., TARGETS]), weights[..., TARGETS], 0)
        state = np.vecdot(weights[..., ADJUSTED:], ways[..., ADJUSTED:])
        state = holiday_factors * (state + passed_on * ways[..., ADJUSTED])
        of_targets = holiday_factors * (weights[..., TARGETS] - passed_on)
        intercepts = of_targets * np.nan_to_num(ways[..., TARGETS])
        intercepts = intercepts + self.coupling.intercepts(state)
        if self.coupling.kind == "add":
            return intercepts, holiday_factors - of_targets
        return intercepts, state if self.coupling.kind == "multiply" else np.ones(1)

    def error_sizes(self) -> Floats:
        """Return the mean absolute errors and the smoothing rates, in shape (2, n_rows, 2).

        The last axis runs over the two banks, with NaN for one that is absent.
        """
        sizes = np.full((2, len(self.first.states), 2), np.nan)
        for way, forecaster in self.forecasters.items():
            sizes[..., way] = forecaster.error_sizes()
        if len(rows := np.flatnonzero(self._lacks_level)):
            # Such a series may lie far from the average, even if all the others are alike.
            means, deviations = self._moments_of_levels(rows)
            sizes[0, rows] = (deviations + np.abs(means) / 2)[:, None]
        return sizes

    @property
    def _lacks_level(self) -> Bools:
        """Which series the inputs have always switched off, as before a launch.

        Such a series has no adjusted targets, and is taken to be an average one. If no series has
        any, there is no average, and none counts.
        """
        if ADJUSTED not in self.forecasters:
            return np.zeros(len(self.first.states), bool)
        has_level = self.forecasters[ADJUSTED].states.n_values > 0
        return ~has_level & has_level.any()

    def _moments_of_levels(self, rows: Ints) -> tuple[Floats, Floats]:
        """Return the mean and the standard deviation of the known levels of each row's output."""
        levels = np.ma.array(
            self.forecasters[ADJUSTED].states.slow[:, 0, 0], mask=self._lacks_level
        )
        levels, outputs = levels.reshape(-1, self.n_outputs), rows % self.n_outputs
        return levels.mean(axis=0).filled(0)[outputs], levels.std(axis=0).filled(0)[outputs]

    def mixed(self, sizes: Floats) -> Floats:
        """Average a figure of the two banks, on the last axis, by their ways' weights."""
        share = self.weights[:, TARGETS].mean()
        return np.nan_to_num(sizes) @ [share, 1 - share]

    def with_one_bank(self) -> "Mixture":
        """Return the mixture without the forecaster that has less weight. Call `weighted` next."""
        way = TARGETS if self.weights[:, TARGETS].mean() > 0.5 else ADJUSTED
        return replace(self, forecasters={way: self.forecasters[way]})

    def weighted(
        self,
        errors: Floats,
        distances: Floats,
        row_weights: Floats,
        penalties: Floats,
        static_has_levels: bool,
    ) -> "Mixture":
        """Return the mixture whose weights minimise Huber's loss of the mixed error.

        ``errors``, of shape (n_forecasts, n_outputs, n_ways), come from backtests. ``distances``
        and ``row_weights`` have shape (n_forecasts,). The near weights and the far ones are not
        negative, and each add up to one. The last way, which has no state at all, gets weight only
        if ``static_has_levels``: if the static terms have learned the series' levels too.

        There are two ``penalties``, as shares of the squared error: on the square of the first
        way's weight, and on that of all the other ways' together.
        """
        _, n_outputs, n_ways = errors.shape
        is_used = np.full(n_ways, ADJUSTED in self.forecasters)
        is_used[TARGETS] = TARGETS in self.forecasters
        is_used[-1] &= static_has_levels
        errors, n_used = errors[..., is_used].clip(-_MAX_ERROR, _MAX_ERROR), is_used.sum()
        design = np.einsum("id,iow->iodw", self._distance_shares(distances), errors)
        design, row_weights = design.reshape(-1, 2 * n_used), row_weights.repeat(n_outputs)
        is_first = np.flatnonzero(is_used) == TARGETS
        penalised = np.kron(np.eye(2), np.sqrt(penalties)[:, None] * [is_first, ~is_first])
        prior = np.vstack([np.sqrt(_EVEN_PRIOR) * np.eye(2 * n_used), penalised])
        sums = _SUM_TO_ONE * np.eye(2).repeat(n_used, axis=1)
        wanted = np.r_[np.zeros(len(prior) + len(design)), _SUM_TO_ONE, _SUM_TO_ONE]
        mixed = np.abs(errors).min(axis=-1).ravel()
        for _ in range(_REWEIGHTINGS):
            robust = row_weights / np.maximum(np.abs(mixed) / _HUBER_THRESHOLD, 1)
            roots = np.sqrt(robust / (robust @ (mixed**2 + _MIN_ERROR**2)))
            solution, _ = nnls(np.vstack([design * roots[:, None], prior, sums]), wanted)
            mixed = design @ solution
        weights = np.zeros(self.weights.shape)
        weights[:, is_used] = solution.reshape(2, -1)
        return replace(self, weights=weights / weights.sum(axis=1, keepdims=True))

    def _distance_shares(self, distances: Floats) -> Floats:
        """Return on a new last axis the shares of the near weights and of the far ones."""
        horizon = self.first.horizon
        far = np.log(distances.clip(1, horizon)) / np.log(max(horizon, 2))
        return np.stack([1 - far, far], axis=-1)
