"""A forecast as a weighted mean of several ways to make one.

The *static* terms are the parts of the model that have no memory of a series. They have learned
what the inputs and the calendar do to all series. A series' *adjusted* targets are its targets
less their effect, or divided by it. A *state* is a forecast of those. A *distance* is a number of
steps ahead. The *ways* to forecast are, in this order:

1. a bank of exponential smoothers of the targets themselves, which knows no inputs;
2. such a bank of the adjusted targets, to which the static terms' effect is added back;
3. the same with each *slow level* of those, an exponential mean with a long half-life;
4. the static terms alone.

Where 3 or 4 lies very far from 2, it is outdated, and 2 takes its place.

Series and outputs are flattened here: output ``k`` of series ``s`` has row ``s * n_outputs + k``.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.optimize import nnls
from scipy.special import expit

from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block
from daskelm._math.arrays import Floats, Ints
from daskelm._terms.series.forecaster import Forecaster
from daskelm._terms.series.smoothers import Bank, States

_LONG_HORIZON = 48  # steps; for a shorter horizon, one slow level is enough
_SLOW_HALF_LIVES = np.array([1 / 16, 1 / 4, 1, 4])  # in horizons
_SLOWEST = _LONG_HORIZON * _SLOW_HALF_LIVES[-1:]
# A single slow level starts anew if it is so many mean absolute errors from a mean of about twenty
# recent values. In a steady series, that is four of that mean's standard deviations.
_RESTART_ERRORS = 1.2
# A slow level is not used if it is so many mean absolute errors from the bank's forecast.
_MAX_SLOW_DISTANCE = 6
_MIN_FACTOR = 0.2  # Dividing a target by a smaller effect would only magnify its noise.
_MIN_RATIO = 1e-6  # stands for a forecast of zero under a logarithm
_MAX_LOG_ODDS = 4.0  # by which a series may differ from the static terms
_HUBER_THRESHOLD = 3.0
_MAX_ERROR = 1e3  # A series that has been constant has errors beyond any scale.
_MIN_ERROR = 1e-4  # It may also have none at all.
_REWEIGHTINGS = 3
_SMALL_SHARE = 0.1  # the quantile that is a small amount, and the least zeros per positive value
# Backtests have few independent errors, so the weights are drawn towards equal ones.
_EVEN_PRIOR = 0.03  # as a share of the squared error
_SUM_TO_ONE = 1e3  # the weight of that constraint as an equation


@dataclass(frozen=True)
class Coupling:
    """How a series' state and the static terms' score make a forecast of the mean target.

    ========  ===============================================================================
    add       ``state + score``
    multiply  ``state * (1 + score)``
    log       ``state * exp(score)``, for a loss with a log link
    logit     ``state + probability(score)``; the log odds move by ``state / curvature``
    ========  ===============================================================================
    """

    kind: Literal["add", "multiply", "log", "logit"]
    curvature: float = 1.0  # under "logit", p * (1 - p) at the classes' mean probabilities
    is_robust: bool = False  # Under Huber's loss, the states ignore outliers too.
    shift: float | None = None  # Some old model files add this to the targets, under "log".

    @property
    def is_relative(self) -> bool:
        return self.kind in ("multiply", "log")

    @property
    def neutral(self) -> float:
        """The state that leaves the static terms' forecast as it is."""
        return 1.0 if self.is_relative else 0.0

    def observed(self, rows: Block, scores: Floats) -> tuple[Floats, Floats]:
        """Return the rows' targets and the effects of their static scores, allowing for offsets."""
        if self.kind in ("add", "multiply"):
            return rows.y - with_offsets(np.zeros(1), rows), self.effects(scores)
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
            return np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
        functions = {"add": np.asarray, "multiply": lambda s: 1 + s, "log": np.exp, "logit": expit}
        return functions[self.kind](scores)

    def adjusted(self, targets: Floats, effects: Floats) -> Floats:
        """Return the state that the targets show, or NaN where they show nothing."""
        if not self.is_relative:
            return targets - effects
        least = _MIN_FACTOR if self.kind == "multiply" else 0
        return targets / np.where(effects > least, effects, np.nan)

    def means(self, states: Floats, effects: Floats) -> Floats:
        return states * effects.clip(0) if self.is_relative else states + effects

    def intercepts(self, states: Floats) -> Floats:
        """Return what the states add to the model's score."""
        if self.kind == "log":
            return np.log(states.clip(_MIN_RATIO))
        if self.kind == "logit":
            return (states / self.curvature).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        return states

    def states(self, intercepts: Floats) -> Floats:
        """Return the states that add these intercepts."""
        return np.exp(intercepts) if self.kind == "log" else intercepts * self.curvature


@dataclass(frozen=True)
class Mixture:
    """The forecasters of some series, and the weights of the ways.

    Attributes
    ----------
    of_targets, of_adjusted
        They follow the targets, and the targets less the static terms' effect. Either may be
        ``None``, and its ways then have no weight.
    weights : array of shape (2, n_ways)
        One step ahead and at the horizon. In between they go by the distance's logarithm.
    is_centred
        Whether the static terms have learned the series' levels too. The last way, which has no
        state at all, may then have weight.
    """

    coupling: Coupling
    of_targets: Forecaster | None
    of_adjusted: Forecaster | None
    weights: Floats
    is_centred: bool

    @classmethod
    def fit(
        cls,
        coupling: Coupling,
        targets: Floats | None,
        adjusted: Floats,
        first_step: int,
        periods: tuple[int, ...],
        horizon: int,
        targets_are_integers: bool = False,
        is_centred: bool = False,
    ) -> "Mixture":
        """Fit the forecasters to arrays of shape (n_series, n_steps).

        Until `weighted` is called, the first way that exists has all the weight.
        """
        has_identity_link = coupling.kind in ("add", "multiply")
        # A series that has been zero or constant may yet change, so its errors need a floor.
        unit = 0.0
        if has_identity_link and targets is not None:
            unit = 1.0 if targets_are_integers else _small_amount(targets)
        elif coupling.kind == "log":
            unit = _small_amount(adjusted)
        bank = Bank(periods, _SLOWEST, _RESTART_ERRORS)
        if horizon >= _LONG_HORIZON:  # Far ahead, a departure from the usual level seldom lasts.
            bank = Bank(periods, horizon * _SLOW_HALF_LIVES)
        weights = np.zeros((2, 3 + len(bank.slow_half_lives)))
        of_adjusted = Forecaster.fit(bank, adjusted, first_step, horizon, unit)
        of_targets = None
        if targets is not None and has_identity_link:
            bank = Bank(periods, np.zeros(0))
            of_targets = Forecaster.fit(bank, targets, first_step, horizon, unit)
        weights[:, 0 if of_targets else 1] = 1
        return cls(coupling, of_targets, of_adjusted, weights, is_centred)

    @property
    def forecasters(self) -> list[Forecaster]:
        return [forecaster for forecaster in (self.of_targets, self.of_adjusted) if forecaster]

    def with_states(self, states: list[States]) -> "Mixture":
        """Return the mixture with other states, one for each of its `forecasters`."""
        remaining = iter(states)
        of_targets, of_adjusted = (
            replace(forecaster, states=next(remaining)) if forecaster else None
            for forecaster in (self.of_targets, self.of_adjusted)
        )
        return replace(self, of_targets=of_targets, of_adjusted=of_adjusted)

    def advance(self, targets: Floats, adjusted: Floats, first_step: int) -> None:
        """Run the states on in place, over arrays of shape (n_series, n_steps)."""
        for forecaster, values in (self.of_targets, targets), (self.of_adjusted, adjusted):
            if forecaster:
                forecaster.bank.advance(forecaster.states, values, first_step)

    def ways(self, series: Ints, steps: Ints) -> Floats:
        """Return an array of shape (n, n_ways). Way 0 forecasts the target, others the state."""
        ways = np.zeros((len(series), self.weights.shape[1]))
        if self.of_targets:
            ways[:, 0] = self.of_targets(series, steps)[0]
        if self.of_adjusted:
            forecasts, errors = (part[:, None] for part in self.of_adjusted(series, steps))
            slow = self.of_adjusted.states.slow[series, 0]  # the levels, without their weights
            slow = np.c_[slow, np.full(len(series), self.coupling.neutral)]
            is_outdated = np.abs(slow - forecasts) > _MAX_SLOW_DISTANCE * errors
            ways[:, 1:] = np.hstack([forecasts, np.where(is_outdated, forecasts, slow)])
        return ways

    def means(self, ways: Floats, effects: Floats) -> Floats:
        """Return each way's forecast of the mean target, given the static terms' ``effects``."""
        return np.column_stack([ways[:, 0], self.coupling.means(ways[:, 1:], effects[:, None])])

    def score_coefficients(
        self, ways: Floats, distances: Floats, holiday_factors: Floats
    ) -> tuple[Floats, Floats]:
        """Return intercepts and slopes, such that a score is ``intercept + slope * static``."""
        weights = self._distance_shares(distances) @ self.weights
        state = holiday_factors * np.vecdot(weights[:, 1:], ways[:, 1:])
        intercepts = holiday_factors * weights[:, 0] * ways[:, 0] + self.coupling.intercepts(state)
        if self.coupling.kind == "add":
            return intercepts, holiday_factors * (1 - weights[:, 0])
        return intercepts, state if self.coupling.kind == "multiply" else np.ones(len(state))

    def error_sizes(self) -> Floats:
        """Return the mean absolute errors and the smoothing rates, each (n_series, 2 banks)."""
        sizes = np.full((2, len(self.forecasters[0].states), 2), np.nan)
        for bank, forecaster in enumerate([self.of_targets, self.of_adjusted]):
            if forecaster:
                sizes[..., bank] = forecaster.error_sizes()
        return sizes

    def mixed(self, sizes: Floats) -> Floats:
        """Average a figure of the two banks, on the last axis, by their ways' weights."""
        share = self.weights[:, 0].mean()
        return np.nan_to_num(sizes) @ np.array([share, 1 - share])

    def with_one_bank(self) -> "Mixture":
        """Return the mixture without the forecaster that has less weight. Call `weighted` next."""
        if self.weights[:, 0].mean() > 0.5:
            return replace(self, of_adjusted=None)
        return replace(self, of_targets=None)

    def weighted(self, errors: Floats, distances: Floats, row_weights: Floats) -> "Mixture":
        """Return the mixture whose weights minimise the mixed error, given each way's.

        The weights are not negative and add up to one, at either distance. The loss is Huber's.
        """
        is_used = np.r_[bool(self.of_targets), [bool(self.of_adjusted)] * (errors.shape[1] - 1)]
        is_used[-1] &= self.is_centred
        errors = errors.clip(-_MAX_ERROR, _MAX_ERROR)
        errors, n_used = errors[:, is_used], is_used.sum()
        shares = self._distance_shares(distances)
        design = (shares[:, :, None] * errors[:, None]).reshape(len(errors), -1)
        sums = _SUM_TO_ONE * np.kron(np.eye(2), np.ones(n_used))
        mixed = np.abs(errors).min(axis=1)
        for _ in range(_REWEIGHTINGS):
            robust = row_weights / np.maximum(np.abs(mixed) / _HUBER_THRESHOLD, 1)
            roots = np.sqrt(robust / (robust @ (mixed**2 + _MIN_ERROR**2)))
            triangle = np.linalg.qr(design * roots[:, None], mode="r")
            equations = np.vstack([triangle, np.sqrt(_EVEN_PRIOR) * np.eye(2 * n_used), sums])
            wanted = np.r_[np.zeros(len(equations) - 2), _SUM_TO_ONE, _SUM_TO_ONE]
            solution = nnls(equations, wanted)[0].reshape(2, -1)
            solution /= solution.sum(axis=1, keepdims=True)
            mixed = design @ solution.ravel()
        weights = np.zeros(self.weights.shape)
        weights[:, is_used] = solution
        return replace(self, weights=weights)

    def _distance_shares(self, distances: Floats) -> Floats:
        horizon = self.forecasters[0].horizon
        far = np.log(distances.clip(1, horizon)) / np.log(max(horizon, 2))
        return np.column_stack([1 - far, far])


def _small_amount(values: Floats) -> float:
    """Return a low quantile of the positive values if many others are zero, or else zero."""
    positive = values[values > 0]
    is_intermittent = np.sum(values == 0) > _SMALL_SHARE * len(positive) > 0
    return float(np.quantile(positive, _SMALL_SHARE)) if is_intermittent else 0.0
