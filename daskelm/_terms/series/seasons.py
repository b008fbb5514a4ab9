"""Which seasons the series have, and what public holidays do to them.

A `TimeAxis` numbers times as *steps*, and a *period* is a season's length in steps. A *history*
holds the series' values, with a row for each series and output, a column for each step of a
`CellGrid`, and NaN where a value is missing.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.fft import irfft, rfft

from daskelm._data.columns.calendar import DAY, WEEK
from daskelm._errors import OptionError, require
from daskelm._math.arrays import Floats, Ints
from daskelm._terms.series.history import CellGrid
from daskelm._terms.series.time_axis import MAX_PERIOD, MAX_WEEKLY_STEP, MIN_CYCLES, TimeAxis

_MIN_STRENGTH = 0.15  # the share of the variance that a period from the data must explain
_NEARLY_AS_STRONG = 0.85  # Multiples of a period are about as strong as it is.
_NOISE_LEVEL = 4  # standard errors of an autocorrelation


def find_periods(values: Floats, axis: TimeAxis) -> tuple[int, ...]:
    """Return up to two periods: the calendar's shortest, and a longer one from it or the data.

    ``values`` has shape (n_series, n_steps), with NaN where a value is missing.
    """
    # A calendar period is kept even if the series are too short for it, since updates extend them.
    periods = axis.calendar_periods
    max_lag = min(int(np.median(np.isfinite(values).sum(axis=1))) // MIN_CYCLES, MAX_PERIOD)
    if max_lag < 2 or not axis.is_regular:
        return tuple(sorted(periods))

    # A lag's strength is its autocorrelation less the mean of those up to it. That mean is zero for
    # a season of that period, and is high for a trend or a random walk.
    products, n_pairs = _lagged_products(values)
    lags = np.arange(1, max_lag + 1)
    correlations = products[lags] / n_pairs[lags].clip(1)
    strengths = np.r_[0, correlations - correlations.cumsum() / lags]

    def correlation_at_multiples(period: int) -> float:
        return products[period::period].sum() / max(n_pairs[period::period].sum(), 1)

    explained = max((strengths[period] for period in periods if period < len(strengths)), default=0)
    needed = max(_MIN_STRENGTH, _NOISE_LEVEL / np.sqrt(np.isfinite(values).sum()))
    if strengths.max() > max(explained, 0) + needed:
        first = int(np.argmax(strengths >= _NEARLY_AS_STRONG * strengths.max()))
        # The peak may lie a little after the first strong lag, but well before twice that lag. The
        # correlation at a candidate's multiples tells the period most exactly.
        candidates = range(first, min(first + (first + 1) // 2, max_lag + 1))
        periods[1:] = [max(candidates, key=correlation_at_multiples)]
    return tuple(sorted(set(periods)))


def _lagged_products(values: Floats) -> tuple[Floats, Floats]:
    """Return for each lag from zero on the sum of ``x[t] * x[t + lag]``, and its number of terms.

    The sums run over all series, and both results have shape (n_steps,).
    """
    is_known, n_steps = ~np.isnan(values), values.shape[1]
    # Each series has its linear trend removed, and is scaled to a variance of one.
    counts = is_known.sum(axis=1, keepdims=True).clip(1)
    steps = np.where(is_known, np.arange(n_steps), np.nan)
    steps, centred = (
        np.nan_to_num(a - np.nansum(a, 1, keepdims=True) / counts) for a in (steps, values)
    )
    centred -= steps * (np.vecdot(steps, centred) / np.vecdot(steps, steps).clip(1))[:, None]
    deviations = np.sqrt((centred**2).sum(axis=1, keepdims=True) / counts)
    centred /= np.where(deviations > 0, deviations, 1)

    def sums_by_lag(rows: Floats) -> Floats:
        return irfft((np.abs(rfft(rows, 2 * n_steps)) ** 2).sum(axis=0))[:n_steps]

    return sums_by_lag(centred), sums_by_lag(is_known.astype(float))


@dataclass(frozen=True)
class Holidays:
    """The public holidays of a ``region``, such as "US" or "DE-BY", and their effects.

    The rest of the model is trained without the holidays. A forecast for a holiday is then
    multiplied by that holiday's factor.

    Attributes
    ----------
    names
        The holidays that the training rows span.
    factors : array of shape (n_series * n_outputs, n_holidays + 1)
        The ratio of a series' value on each holiday to its mean a week before and a week after.
        The last column, of ones, is for any other day.
    """

    region: str
    names: tuple[str, ...]
    factors: Floats

    @classmethod
    def of(cls, region: str, axis: TimeAxis) -> "Holidays":
        """Return the holidays within the axis, with factors for no series yet."""
        if not axis.is_dated or axis.step_length > MAX_WEEKLY_STEP:
            raise OptionError("`holidays` needs dates among the inputs, at most a week apart.")
        names = _names_by_step(region, axis, np.arange(axis.first_step, axis.last_step + 1))
        return cls(region, tuple(sorted(set(names) - {""})), np.zeros(0))

    def numbers(self, axis: TimeAxis, steps: Ints) -> Ints:
        """Return each step's place among the ``names``, or -1 for any other day."""
        distinct, places = np.unique(steps, return_inverse=True)
        return pd.Index(self.names).get_indexer(_names_by_step(self.region, axis, distinct))[places]

    def left_out(self, history: Floats, grid: CellGrid) -> Floats:
        """Return a history of this grid with no values on the holidays."""
        return np.where(self.numbers(grid.axis, grid.steps) < 0, history, np.nan)

    def factors_in(self, values: Floats, grid: CellGrid) -> Floats:
        """Return the ``factors`` that a history of targets shows.

        ``values`` may lack the grid's last steps. Each series' own effect is shrunk towards the
        mean of all series, which counts as one more occurrence of the holiday.
        """
        axis, n_rows = grid.axis, len(values)
        numbers = self.numbers(axis, grid.steps[: values.shape[1]])
        week = max(round(WEEK / axis.step_length), 1)
        usual = np.pad(
            np.where(numbers < 0, values, np.nan), [(0, 0), (week, week)], constant_values=np.nan
        )
        steps = np.flatnonzero(numbers >= 0)
        before, after = usual[:, steps], usual[:, steps + 2 * week]
        expected = (np.fmax(before, after) + np.fmin(before, after)) / 2
        differences = values[:, steps] - expected
        is_known = ~np.isnan(differences)
        by_holiday = np.eye(len(self.names))[numbers[steps]]
        sizes = np.where(is_known, np.abs(expected), 0) @ by_holiday
        effects = np.nan_to_num(differences) @ by_holiday / np.where(sizes > 0, sizes, np.inf)
        counts = (is_known @ by_holiday) * (sizes > 0) * min(axis.step_length / DAY, 1)
        shape = n_rows // grid.n_outputs, grid.n_outputs, len(self.names)
        counts, effects = counts.reshape(shape), effects.reshape(shape)
        common = (counts * effects).sum(axis=0) / counts.sum(axis=0).clip(1)
        effects = ((counts * effects + common) / (counts + 1)).reshape(n_rows, -1)
        return np.c_[(1 + effects).clip(0), np.ones(n_rows)]


def _names_by_step(region: str, axis: TimeAxis, steps: Ints) -> list[str]:
    """Return the name of the holiday at each step, or "".

    With steps of two days or more, a holiday belongs to the step that is nearest to it.
    """
    require("holidays", "`holidays`")
    import holidays

    stamps = pd.to_datetime(axis.times(steps), unit="s")
    country, _, subdivision = region.partition("-")
    years = range(stamps.year.min() - 1, stamps.year.max() + 2)
    try:
        days = holidays.country_holidays(country, subdivision or None, years, language="en_US")
    except NotImplementedError as error:
        raise OptionError(f"`holidays` must be like 'US' or 'DE-BY': {error}.") from None
    if axis.step_length < 2 * DAY:
        return [days.get(date, "") for date in stamps.date]
    dates = sorted(days)
    seconds = np.array(dates, "M8[s]").astype(float)
    by_step = dict(zip(axis.steps(seconds).tolist(), map(days.get, dates), strict=True))
    return [by_step.get(step, "") for step in steps.tolist()]
