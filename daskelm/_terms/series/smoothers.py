"""A bank of exponential smoothers for each series, averaged by their recent errors on it.

A smoother follows a level and a damped trend (Holt's method) of the values less a season. A *rate*
is a smoothing parameter, and a *kind* of season is a period, a rate, and whether it multiplies or
adds. The bank has a smoother for every combination of a level rate, a trend rate and a kind of
season. So a closed shop, a jump and a steady trend each find one that suits them, and no parameter
has to be fitted. Smoothers with the same kind of season share one estimate of it, which keeps a
series' state small.

Time is counted in whole *steps*. In shapes, ``n_rates`` counts the pairs of a level rate and a
trend rate. Nothing here passes from one series to another. A model of several outputs has a series
for each.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from numba import types

from daskelm._math.arrays import Bools, Floats, Ints
from daskelm._math.kernels.compiling import kernel, readonly

LEVEL_RATES = (0.03, 0.1, 0.3, 0.6, 1.0)
TREND_RATES = (0.0, 0.03, 0.15)  # as shares of the level's change
_LEVEL_RATE, _TREND_RATE = np.array(list(product(LEVEL_RATES, TREND_RATES))).T.copy()
# For each period, the seasons' rates and whether they multiply the level or add to it.
_SEASON_KINDS = ((0.1, False), (0.1, True), (0.35, True))
_TREND_DAMPING = 0.97
# A season is measured from the level of a smoother of its own, which has this rate.
_REFERENCE_RATE = 0.15
_MIN_FACTOR = 0.05  # of a season that multiplies; its inverse is the greatest
MAX_ZERO_SHARE = 0.05  # With more values at or below zero, ratios to the level mean little.
# Errors are averaged over about so many cycles, plus so many steps.
_ERROR_CYCLES, _ERROR_STEPS = 6, 30
_WEIGHT_POWER = 8  # A smoother with 10% more error than the best gets about half its weight.
_MIN_RELATIVE_ERROR = 1e-9  # of the level, so that a constant series has a scale too
# A value is wild if it lies beyond the range of the earlier values by this many times their range,
# or their largest magnitude if that is more. It is skipped, unless the value before it was skipped
# too: then the series has moved.
_WILD_RANGES = 4.0
_VALUES_BEFORE_WILD = 10
# A value moves a level by at most so many of its smoother's mean absolute errors, so that a bulk
# order is no new level. The value after such a surprise is free to confirm it, but a jump is
# never taken for a trend.
_MAX_CHANGE = 3
# These index the smoothers without a trend at the second and the third level rate. A slow level
# (see `Bank`) that is far from the level of the first is outdated, and restarts at that of the
# second.
_WATCHING, _RESTARTING = len(TREND_RATES), 2 * len(TREND_RATES)
_MAX_FLOAT64_SERIES = 5000

# These are the columns of `States.counters`. `_LAST_STEP` is the step of the last value that was
# used, and `_LAST_SEEN` that of the last value, used or skipped. `_ERROR_WEIGHT` is the total
# weight in the running mean of the errors. `_WAS_SURPRISED` is 1 if `_MAX_CHANGE` limited what
# the last value did.
_N_COUNTERS = 9
(
    _N_VALUES,
    _FIRST_STEP,
    _LAST_STEP,
    _ERROR_WEIGHT,
    _N_NOT_POSITIVE,
    _LOW,
    _HIGH,
    _LAST_SEEN,
    _WAS_SURPRISED,
) = range(_N_COUNTERS)


def table_dtype(n_series: int) -> type:
    """Return the type of the floats that a model keeps for each of so many series."""
    return np.float32 if n_series > _MAX_FLOAT64_SERIES else np.float64


@dataclass(frozen=True)
class Bank:
    """The design of a bank: which kinds of season its smoothers have. The first kind is no season.

    ``periods`` are the numbers of steps in the cycles. Beside the smoothers, each series has *slow
    levels* for steady series and far forecasts: exponential means with the ``slow_half_lives``, in
    steps. A slow level starts anew once it is ``restart_errors`` times the usual error from the
    recent values, or never if that is zero.
    """

    periods: tuple[int, ...]
    slow_half_lives: Floats
    restart_errors: float = 0.0

    @property
    def kinds(self) -> tuple[Ints, Floats, Bools]:
        """For each kind of season: its period, its rate, and whether it multiplies."""
        kinds = [(1, 0.0, False)] + [(p, *kind) for p in self.periods for kind in _SEASON_KINDS]
        periods, rates, multiplies = zip(*kinds, strict=True)
        return np.array(periods), np.array(rates), np.array(multiplies)

    @property
    def n_families(self) -> int:
        """The number of columns of `BankForecasts.families`."""
        return len(self.kinds[0]) + len(LEVEL_RATES) + len(TREND_RATES)

    def new_states(self, n_series: int) -> "States":
        periods = self.kinds[0]
        return States(
            smoothers=np.zeros((n_series, 3, len(periods), len(_LEVEL_RATE))),
            references=np.zeros((n_series, len(periods))),
            seasons=np.full((n_series, periods.sum()), np.nan),
            slow=np.zeros((n_series, 2, len(self.slow_half_lives))),
            counters=np.zeros((n_series, _N_COUNTERS)),
        )

    def advance(self, states: "States", values: Floats, first_step: int) -> None:
        """Advance the states in place, over ``values`` of shape (n_series, n_steps).

        ``first_step`` is the step of the first column, and NaN is a missing value. A series ignores
        the steps that it has passed already.
        """
        slow_decays = 0.5 ** (1 / self.slow_half_lives)
        values = np.ascontiguousarray(values, float)
        _advance(
            values,
            first_step,
            *self.kinds,
            slow_decays,
            self.restart_errors,
            *vars(states).values(),
        )

    def forecasts(self, states: "States", series: Ints, steps: Ints) -> "BankForecasts":
        """Return the forecasts for pairs of a series and a step after its last one."""
        periods, _, multiplies = self.kinds
        distinct, series = np.unique(series, return_inverse=True)
        states = states[distinct]
        counters = states.counters[series]
        weights, error, rate = (part[series] for part in self.weights(states))

        distances = np.maximum(steps - counters[:, _LAST_STEP], 1)
        damped = _TREND_DAMPING * (1 - _TREND_DAMPING**distances) / (1 - _TREND_DAMPING)
        members = states.smoothers[series, 1] * damped[:, None, None]
        members += states.smoothers[series, 0]
        slots = periods.cumsum() - periods + steps[:, None] % periods
        has_season = self._has_season(counters)
        seasons = np.where(has_season, np.nan_to_num(states.seasons[series[:, None], slots]), 0)
        members *= np.where(multiplies, np.maximum(1 + seasons, _MIN_FACTOR), 1)[..., None]
        members += np.where(multiplies, 0, seasons)[..., None]
        floors = states.floors[series]
        np.maximum(members, floors[:, None, None], out=members)

        average = np.einsum("ijk,ijk->i", weights, members)
        members = np.where(self._is_usable(counters)[..., None], members, average[:, None, None])
        by_rates = members.mean(axis=1).reshape(-1, len(LEVEL_RATES), len(TREND_RATES))
        return BankForecasts(
            average=average,
            families=np.hstack(
                [members.mean(axis=2), by_rates.mean(axis=2), by_rates.mean(axis=1)]
            ),
            error=error * np.sqrt(1 + (distances - 1) * rate**2),
            rate=rate,
            distances=distances,
            floors=floors,
        )

    def weights(self, states: "States") -> tuple[Floats, Floats, Floats]:
        """Return the smoothers' weights, of shape (n_series, n_kinds, n_rates), and two means.

        Both means use these weights, and have shape (n_series,). The first is of the absolute
        errors one step ahead, and the second of the level rates, which tells how fast a series
        wanders.
        """
        level_size = np.abs(states.smoothers[:, 0, 0]).mean(axis=1)
        floor = _MIN_RELATIVE_ERROR * level_size + np.finfo(np.float32).tiny
        errors = states.smoothers[:, 2] + floor[:, None, None]
        usable_errors = np.where(self._is_usable(states.counters)[..., None], errors, np.inf)
        weights = (usable_errors.min(axis=(1, 2), keepdims=True) / usable_errors) ** _WEIGHT_POWER
        weights /= weights.sum(axis=(1, 2), keepdims=True)
        return weights, np.einsum("ijk,ijk->i", weights, errors), weights.sum(axis=1) @ _LEVEL_RATE

    def _has_season(self, counters: Floats) -> Bools:
        """Return for each series and kind whether its first cycle is over."""
        ages = counters[:, _LAST_STEP] - counters[:, _FIRST_STEP]
        return ages[:, None] >= self.kinds[0]

    def _is_usable(self, counters: Floats) -> Bools:
        """Return for each series and kind whether its smoothers may be given weight."""
        periods, _, multiplies = self.kinds
        has_zeros = counters[:, _N_NOT_POSITIVE] > MAX_ZERO_SHARE * counters[:, _N_VALUES]
        return (self._has_season(counters) | (periods == 1)) & ~(multiplies & has_zeros[:, None])


@dataclass(frozen=True)
class States:
    """The state of each series, as of its own last step. The first axis runs over the series.

    Attributes
    ----------
    smoothers : array of shape (n_series, 3, n_kinds, n_rates)
        Each smoother's level, its trend per step, and its recent mean absolute error.
    references : array of shape (n_series, n_kinds)
        The level from which each season is measured.
    seasons : array of shape (n_series, the sum of the kinds' periods)
        What each step of a cycle adds, or its factor less one. NaN if it has had no value.
    slow : array of shape (n_series, 2, n_half_lives)
        The slow levels, and the weight of the values behind each.
    counters : array of shape (n_series, 9)
        The number of values, their range, the first and last steps, and the like.
    """

    smoothers: Floats
    references: Floats
    seasons: Floats
    slow: Floats
    counters: Floats

    def __len__(self) -> int:
        return len(self.counters)

    def __getitem__(self, series: Ints | slice) -> "States":
        return States(*(array[series].astype(float) for array in vars(self).values()))

    @classmethod
    def concatenate(cls, parts: Sequence["States"]) -> "States":
        by_field = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, by_field))

    def compact(self, n_series: int) -> "States":
        """Return the states for storing, partly in float32 if the model's ``n_series`` is large."""
        dtype = table_dtype(n_series)
        return replace(
            self, smoothers=self.smoothers.astype(dtype), seasons=self.seasons.astype(dtype)
        )

    @property
    def n_values(self) -> Floats:
        return self.counters[:, _N_VALUES]

    def steps_behind(self, step: int) -> Ints:
        """Return by how many steps each series' last value precedes this step, if it has one."""
        return np.where(self.n_values > 0, step - self.counters[:, _LAST_STEP], 0).astype(int)

    @property
    def was_surprised(self) -> Bools:
        """Whether the last value was so unexpected that it has only partly moved the levels."""
        return self.counters[:, _WAS_SURPRISED] > 0

    @property
    def has_varied(self) -> Bools:
        return self.counters[:, _HIGH] > self.counters[:, _LOW]

    @property
    def floors(self) -> Floats:
        """What no forecast goes below: zero for a series that has never been negative."""
        return np.where(self.counters[:, _LOW] >= 0, 0, -np.inf)


@dataclass(frozen=True)
class BankForecasts:
    """The bank's forecasts for some pairs of a series and a step. Arrays have a row for each pair.

    Attributes
    ----------
    average
        The smoothers' weighted average.
    families
        The plain averages of the smoothers that share a kind of season, a level rate or a trend
        rate, in a column each.
    error
        The mean absolute error to expect of the average, at this distance.
    rate
        The smoothers' weighted level rate, which tells how fast the series wanders.
    distances
        The steps since the series' last value.
    floors
        The least that a forecast may be.
    """

    average: Floats
    families: Floats
    error: Floats
    rate: Floats
    distances: Floats
    floors: Floats


_F64 = types.float64


@kernel(
    (
        readonly(_F64, 2),
        types.int64,
        readonly(types.int64),
        readonly(_F64),
        readonly(types.boolean),
        readonly(_F64),
        _F64,
        _F64[:, :, :, ::1],
        _F64[:, ::1],
        _F64[:, ::1],
        _F64[:, :, ::1],
        _F64[:, ::1],
    )
)
def _advance(
    values: Floats,
    first_step: int,
    periods: Ints,
    season_rates: Floats,
    multiplies: Bools,
    slow_decays: Floats,
    restart_errors: float,
    smoothers: Floats,
    references: Floats,
    seasons: Floats,
    slow: Floats,
    counters: Floats,
) -> None:
    """Do `Bank.advance` on the arrays of `Bank.kinds` and of `States`, compiled by Numba."""
    season_starts = np.cumsum(periods) - periods
    for series in range(len(values)):
        counter = counters[series]
        levels, trends, errors = smoothers[series, 0], smoothers[series, 1], smoothers[series, 2]
        slow_levels, slow_weights = slow[series, 0], slow[series, 1]
        for step, value in enumerate(values[series], first_step):
            if np.isnan(value) or (counter[_N_VALUES] and step <= counter[_LAST_SEEN]):
                continue
            low, high = counter[_LOW], counter[_HIGH]
            reach = _WILD_RANGES * max(high - low, abs(high), abs(low))
            may_be_wild = counter[_N_VALUES] >= _VALUES_BEFORE_WILD and reach > 0
            is_wild = may_be_wild and not low - reach <= value <= high + reach
            was_skipped = counter[_LAST_SEEN] > counter[_LAST_STEP]
            counter[_LAST_SEEN] = step
            if is_wild and not was_skipped:
                if value > high:  # If such peaks recur, they soon count.
                    counter[_HIGH] = high + reach
                continue

            if not counter[_N_VALUES]:
                levels[:] = value
                counter[_FIRST_STEP], counter[_LAST_STEP], low, high = step, step - 1, value, value
            gap, age = step - counter[_LAST_STEP], step - counter[_FIRST_STEP]
            previous_age = age - gap
            counter[_LAST_STEP] = step
            counter[_LOW], counter[_HIGH] = min(low, value), max(high, value)
            counter[_N_VALUES] += 1
            if value <= 0:
                counter[_N_NOT_POSITIVE] += 1
            n_values = counter[_N_VALUES]

            for index, decay in enumerate(slow_decays):
                distance = abs(slow_levels[index] - levels[0, _WATCHING])
                is_outdated = distance > restart_errors * errors[0, _WATCHING] > 0
                if is_outdated and n_values > _VALUES_BEFORE_WILD:
                    slow_levels[index] = levels[0, _RESTARTING]
                    slow_weights[index] = 1 / _LEVEL_RATE[_RESTARTING]
                slow_weights[index] = slow_weights[index] * decay**gap + 1
                slow_levels[index] += (value - slow_levels[index]) / slow_weights[index]

            # Errors start anew when a season joins, so that all are averages over the same steps.
            longest = 1
            for period in periods:
                if period <= age:
                    longest = max(longest, period)
            if previous_age < longest:
                counter[_ERROR_WEIGHT] = 0
            memory = _ERROR_CYCLES * longest + _ERROR_STEPS
            counter[_ERROR_WEIGHT] = counter[_ERROR_WEIGHT] * (1 - 1 / memory) + 1
            error_rate = 1 / counter[_ERROR_WEIGHT]
            is_unconfirmed = not (was_skipped or counter[_WAS_SURPRISED])
            counter[_WAS_SURPRISED] = 0
            trend_left = _TREND_DAMPING**gap
            trend_steps = _TREND_DAMPING * (1 - trend_left) / (1 - _TREND_DAMPING)

            for kind, period in enumerate(periods):
                cycle = seasons[series, season_starts[kind] : season_starts[kind] + period]
                phase, reference = step % period, references[series, kind]
                if period > 1 and age < period:  # The first cycle only sets the season.
                    references[series, kind] += (value - reference) / n_values
                    levels[kind], cycle[phase] = references[series, kind], value
                    continue
                if period > 1 and previous_age < period:
                    if multiplies[kind]:
                        cycle[:] = cycle / reference - 1 if reference > 0 else 0 * cycle
                    else:
                        cycle -= reference
                season = 0.0 if np.isnan(cycle[phase]) else cycle[phase]
                factor = max(1 + season, _MIN_FACTOR) if multiplies[kind] else 1.0
                adjusted = value / factor if multiplies[kind] else value - season

                for rate in range(len(_LEVEL_RATE)):
                    expected = levels[kind, rate] + trend_steps * trends[kind, rate]
                    error = adjusted - expected
                    errors[kind, rate] += error_rate * (abs(error) * factor - errors[kind, rate])
                    change = _LEVEL_RATE[rate] * error
                    limit = _MAX_CHANGE * errors[kind, rate] / factor
                    clipped_change = min(max(change, -limit), limit)
                    if is_unconfirmed and clipped_change != change:
                        change, counter[_WAS_SURPRISED] = clipped_change, 1
                    levels[kind, rate] = expected + change
                    if _TREND_RATE[rate] > 0:  # A young trend is the mean of all changes.
                        trend_rate = max(_TREND_RATE[rate], 1 / (n_values + 1))
                        trends[kind, rate] *= trend_left
                        trends[kind, rate] += trend_rate * clipped_change

                if period > 1:
                    reference += _REFERENCE_RATE * (adjusted - reference)
                    references[series, kind] = reference
                    if not multiplies[kind]:
                        observed = value - reference
                    elif reference > 0:
                        observed = min(max(value / reference, 0.0), 1 / _MIN_FACTOR) - 1
                    else:
                        observed = season
                    # A young season is the mean of all its cycles.
                    season_rate = max(season_rates[kind], 1 / (age // period + 1))
                    cycle[phase] = season + season_rate * (observed - season)
