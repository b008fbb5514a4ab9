"""What a forecasting model keeps beside its weights: its series, and the size of their errors.

A *series* is the rows that share their values in some columns, such as a shop and an item. A
`TimeAxis` numbers times as *steps*, and a *distance* is how far ahead a forecast looks. The model's
*terms* are the parts that compute its predictions. One of them, a `SeriesForecast`, follows each
series with exponential smoothers. *Backtests* are forecasts of the training rows from earlier
times.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from daskelm._data.codes.axes import column_of
from daskelm._data.columns.calendar import DAY, WEEK, day_number
from daskelm._math.arrays import Floats, Ints, Matrix
from daskelm._terms.series.index import Catalogue, SeriesIndex, groups_of, weekday_bits
from daskelm._terms.series.term import SeriesForecast
from daskelm._terms.series.time_axis import TimeAxis

_MAX_GROUPED_KEYS = 4
_MIN_VALUES_FOR_A_SCALE = 3
# Timestamps that scatter around midnight put only half of the rows on another day, and must pass.
_MOST_ROWS = 0.75
_LONG_WEEKEND = 3 * DAY  # by which a monthly timestamp may move to a business day


@dataclass(frozen=True)
class SeriesErrors:
    """How large each series' errors are. After the known series comes a row for any new one.

    Attributes
    ----------
    index
        Maps a row of X to the number of its series, which is its row in these arrays.
    naive : array of shape (n_series + 1, n_outputs)
        The mean absolute error of the seasonal naive forecast in training, which MASE divides by.
    scales : array of shape (n_series + 1, n_outputs)
        The usual error one step ahead, which is the unit of the residuals that the model keeps.
        It is ``None``, as are ``rates`` and ``lags``, if series get no error sizes of their own.
    rates : array of shape (n_series + 1,)
        The smoothers' level rate. The higher it is, the faster errors grow with the distance.
    lags : array of shape (n_series + 1,)
        How many steps before the end of training each series ended. Its errors grow from there.
    """

    index: SeriesIndex
    naive: Floats
    scales: Floats | None = None
    rates: Floats | None = None
    lags: Ints | None = None

    @classmethod
    def of(cls, index: SeriesIndex, naive: Floats) -> "SeriesErrors":
        """Return errors without scales. ``naive`` has a value for each series and output."""
        return cls(index, np.pad(naive.reshape(len(index), -1), [(0, 1), (0, 0)]))

    def with_scales_of(self, term: SeriesForecast) -> "SeriesErrors":
        """Return the errors with the sizes that the term's smoothers have seen."""
        assert term.posterior  # This holds the smoothers, which a model keeps for its updates.
        mixture = term.posterior.mixture
        scales, rates = mixture.mixed(mixture.error_sizes()).reshape(2, len(self.index), -1)
        # One or two values show no error. Such a series' error is taken to be at least the share of
        # its level that is usual among the other series.
        states = mixture.first.states
        is_young = states.n_values.reshape(scales.shape) < _MIN_VALUES_FOR_A_SCALE
        # These are the farthest forecasts. If they are equal for all series, only one is stored.
        forecasts = np.broadcast_to(term.intercepts.heights[: len(scales), -1], scales.shape)
        levels = np.abs(forecasts)
        is_known = ~is_young & (levels > 0)
        if is_known.any():
            usual_share = np.median(scales[is_known] / levels[is_known])
            scales = np.where(is_young, np.maximum(scales, usual_share * levels), scales)
        # A new series is as far from the mean forecast as the known ones are.
        scales = np.vstack([scales, np.hypot(scales.mean(axis=0), forecasts.std(axis=0))])
        return replace(self, scales=scales, rates=np.r_[rates[:, 0], 0], lags=term.lags)


def groupings(within: Ints, keys: Floats) -> Iterator[tuple[frozenset[int], Ints]]:
    """Yield subsets of the columns of ``keys``, each with the rows' group numbers under it.

    ``keys``, of shape (n_rows, n_keys), has the columns that name a series and then the time. The
    rows of a group agree in the subset's columns and in ``within``, of shape (n_rows,), and have a
    part of their errors in common. The last subset has one key more, the row's own number, and so
    stands for the part that no two rows share.
    """
    n_rows, n_keys = keys.shape
    subsets = [(), (n_keys - 1,), tuple(range(n_keys - 1)), tuple(range(n_keys))]
    if n_keys <= _MAX_GROUPED_KEYS:
        subsets = [s for size in range(n_keys + 1) for s in combinations(range(n_keys), size)]
    for subset in subsets:
        yield frozenset(subset), groups_of(within, keys[:, subset])
    yield frozenset(range(n_keys + 1)), np.arange(n_rows)


@dataclass(frozen=True)
class ErrorGrowth:
    """How errors grow with the distance ahead.

    Their variance rises in a straight line, by ``per_step`` for all series. It is also multiplied
    by the growth in variance of an exponential smoother with the series' own rate, raised to
    ``rate_power``.

    Models from files of format 3 have no scale for each series. Their errors are multiplied by
    ``(abs(prediction) / small) ** size_power`` wherever that ratio is above one.
    """

    per_step: float = 0.0
    rate_power: float = 0.0
    size_power: float = 0.0
    small: float = 1.0

    def __call__(self, distances: Floats, rates: Floats | float) -> Floats:
        """Return the factor on each row's error for its distance, which is in steps."""
        of_smoother = 1 + (distances - 1).clip(0) * rates**2
        return np.sqrt((1 + self.per_step * distances.clip(0)) * of_smoother**self.rate_power)


@dataclass(frozen=True)
class Outlook:
    """All that `forecast` and a forecast's intervals need, beside the model's terms.

    Attributes
    ----------
    series
        The columns that name a series.
    catalogue
        The series and their fixed attributes, or ``None`` if it is unknown which still run.
    naive_period
        The steps in the season that the seasonal naive forecast repeats.
    has_repeated_steps
        Whether series often have several rows at one step.
    has_weights
        Whether the training rows had sample weights, which a new fit for a backtest then needs.
    error_shares
        The shares of the errors' variance that belong to each of the `groupings`.
    by_distance : array of shape (3, n_points)
        Distances ahead in units of time, the model's RMSE or accuracy in the backtests at each, and
        the same for the naive forecast.
    """

    axis: TimeAxis
    series: tuple[int, ...]
    catalogue: Catalogue | None
    naive_period: int = 1
    has_repeated_steps: bool = False
    errors: SeriesErrors | None = None
    growth: ErrorGrowth = field(default_factory=ErrorGrowth)
    error_shares: Floats | None = None
    by_distance: Floats | None = None
    has_weights: bool = False

    def misplaced_times(self, X: Matrix) -> str | None:
        """Return a message if most rows are dated otherwise than the steps of training were.

        A row counts for the nearest step. For a month's last day, that may be the next month.
        """
        axis = self.axis
        if axis.column is None or not (axis.is_dated and axis.is_regular and self.catalogue):
            return None
        times = column_of(X, axis.column)
        times = times[~np.isnan(times)]
        nearest = axis.times(axis.steps(times))
        dates, nearest_dates = day_number(np.array([times, nearest])).astype("M8[D]")
        if axis.days:  # The steps fall on fixed days of the month.
            is_off = dates.astype("M8[M]") != nearest_dates.astype("M8[M]")
            is_off |= np.abs(times - nearest) > _LONG_WEEKEND
        elif axis.step_length >= WEEK:  # Each series may have a weekday of its own.
            is_off = weekday_bits(times) & np.bitwise_or.reduce(self.catalogue.weekdays) == 0
        else:
            is_across_midnight = (dates != nearest_dates) & (np.abs(times - nearest) <= DAY / 2)
            is_off = is_across_midnight & (axis.shortest_step >= DAY)
        if is_off.sum() <= _MOST_ROWS * len(times):
            return None
        row = is_off.argmax()
        return (
            f"The times are not dated like the model's steps of {axis.in_words(1)}, so that a row "
            f"of {dates[row]} counts for {nearest_dates[row]}"
        )

    def error_sizes(self, X: Matrix, means: Floats) -> tuple[Floats, Floats]:
        """Return the rows' usual errors, and the factors by which those grow with their distance.

        ``means``, the predictions, and the errors have shape (n_rows, n_outputs). The factors have
        shape (n_rows,). A row without a time is taken to lie half a horizon ahead.
        """
        axis, errors, growth = self.axis, self.errors, self.growth
        distances = np.full(X.shape[0], axis.horizon / 2)
        if axis.column is not None:
            ahead = column_of(X, axis.column) - axis.last_time
            distances = np.where(np.isnan(ahead), distances, ahead / axis.step_length)
        if errors is None or errors.scales is None or errors.rates is None or errors.lags is None:
            for_size = np.maximum(np.abs(means[:, 0]) / growth.small, 1) ** growth.size_power
            return np.ones(means.shape), growth(distances, 0.0) * for_size
        series = errors.index(X)
        return errors.scales[series], growth(distances + errors.lags[series], errors.rates[series])
