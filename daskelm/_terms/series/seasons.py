"""Which seasons the series have, and what public holidays do to them.

A `TimeAxis` numbers times as *steps*, and a *period* is a season's length in steps. A `CellGrid`
lays the series' values out as a matrix, with a row for each series and output, a column for each
step, and NaN where a value is missing. A *history* is two such matrices: of the targets, and of the
targets *adjusted* for the effect of the other inputs, such as a price. A `Coupling` says whether
that effect is added to a series' level, or is *relative* and multiplies it.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.fft import irfft, rfft

from daskelm._data.columns.calendar import DAY, HOUR, WEEK, YEAR
from daskelm._data.columns.moments import divide_or_zero
from daskelm._errors import OptionError, require
from daskelm._math.arrays import Floats, Ints
from daskelm._terms.series.history import OUTLIER_FACTOR, USUAL_SHARE, CellGrid, known_mean
from daskelm._terms.series.mixture import MIN_FACTOR, Coupling
from daskelm._terms.series.time_axis import MAX_PERIOD, MAX_WEEKLY_STEP, MIN_CYCLES, TimeAxis

_MIN_STRENGTH = 0.15  # the share of the variance that a period from the data must explain
_NEARLY_AS_STRONG = 0.85  # Multiples of a period are about as strong as it is.
_NOISE_LEVEL = 4  # standard errors of an autocorrelation


def find_periods(values: Floats, axis: TimeAxis) -> tuple[int, ...]:
    """Return up to two periods: the calendar's shortest, and a longer one from it or the data.

    ``values`` has shape (n_series, n_steps), with NaN where a value is missing.
    """
    # A calendar period is kept even if the series are too short for it, since a fitted model can
    # be updated with further rows.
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
        The holidays that the training rows and the year after them span.
    factors : array of shape (n_series * n_outputs, n_hours * n_holidays + 1)
        The ratio of a series' value on each holiday to what it would have been on another day.
        Where steps are shorter than a day, each hour has its own, and otherwise ``n_hours`` is 1.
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
        later_steps = axis.steps(axis.last_time + np.arange(0, YEAR + DAY, DAY))
        steps = np.r_[axis.first_step : axis.last_step, later_steps]
        names = _names_by_step(region, axis, steps)
        return cls(region, tuple(sorted(set(names) - {""})), np.zeros(0))

    def numbers(self, axis: TimeAxis, steps: Ints) -> Ints:
        """Return each step's column in the ``factors``, which is -1 for any other day."""
        distinct, places = np.unique(steps, return_inverse=True)
        numbers = pd.Index(self.names).get_indexer(_names_by_step(self.region, axis, distinct))
        hours = (axis.times(distinct) // HOUR % _n_hours(axis)).astype(int)
        return np.where(numbers < 0, -1, hours * len(self.names) + numbers)[places]

    def left_out(self, history: Floats, grid: CellGrid) -> Floats:
        """Return a history of this grid with no values on the holidays."""
        return np.where(self.numbers(grid.axis, grid.steps) < 0, history, np.nan)

    def factors_in(self, history: Floats, grid: CellGrid, coupling: Coupling) -> Floats:
        """Return the ``factors`` that a history shows, which may lack the grid's last steps.

        A holiday is compared with the same time a week before and a week after. What the other
        inputs explain, such as a promotion on that day, is no effect of the holiday.
        """
        targets, adjusted = history  # The latter are the targets without the inputs' effect.
        if not self.names:
            return np.ones((len(targets), 1))
        numbers = self.numbers(grid.axis, grid.steps[: targets.shape[1]])
        week, steps = max(round(WEEK / grid.axis.step_length), 1), np.flatnonzero(numbers >= 0)
        usual = np.pad(
            np.where(numbers < 0, adjusted, np.nan), [(0, 0), (week, week)], constant_values=np.nan
        )
        before, after = usual[:, steps], usual[:, steps + 2 * week]
        values = np.array([adjusted[:, steps], np.fmin(before, after), np.fmax(before, after)])
        if not coupling.is_relative:
            # Each value gets what the holiday's inputs add. If that leaves under `MIN_FACTOR` of
            # the series' mean, as on a day when it is closed anyway, the holiday can show nothing.
            added = (targets - adjusted)[:, steps]
            least = MIN_FACTOR * np.abs(known_mean(targets))[:, None]
            is_open = np.abs(known_mean(adjusted)[:, None] + added) >= least
            values += np.where(is_open, added, np.nan)
        is_known = ~np.isnan(values).any(axis=0)
        n_hours = _n_hours(grid.axis)
        by_holiday = np.eye(n_hours * len(self.names))[numbers[steps]]
        shape = -1, grid.n_outputs * n_hours, len(self.names)  # An hour is like a further output.
        actual, low, high = (np.where(is_known, values, 0) @ by_holiday).reshape(
            len(values), *shape
        )
        n_days = (is_known @ by_holiday).reshape(shape) * min(grid.axis.step_length / HOUR, 1)
        effects = _relative_effects(actual, low, high, n_days).reshape(len(targets), -1)
        return np.c_[(1 + effects).clip(0), np.ones(len(targets))]


def _n_hours(axis: TimeAxis) -> int:
    """Return for how many hours of the day a holiday has separate effects."""
    return round(DAY / HOUR) if axis.shortest_step < DAY else 1


def _relative_effects(actual: Floats, low: Floats, high: Floats, n_days: Floats) -> Floats:
    """Return the share by which each holiday raises each series, shrunk towards that of all.

    All arrays have shape (n_series, n_outputs, n_holidays). The first three are a series' sums over
    a holiday's ``n_days``: of its values, and of the lower and the higher of each one's two
    neighbours, the values a week before and a week after.
    """
    signs = np.sign((low + high).sum(axis=2, keepdims=True))
    expected = (signs * (low + high) / 2).clip(0)
    excess = signs * actual - expected
    n_seen = np.count_nonzero(n_days, axis=2, keepdims=True).clip(1)
    mean_expected = expected.sum(axis=2, keepdims=True) / n_seen
    # As in Mantel and Haenszel's pooled ratio, a series is divided by its total over the holiday
    # and both neighbours. Its mean over all holidays is added, lest a total near zero count fully.
    totals = np.abs(actual) + 2 * expected + mean_expected
    common = _common_effects(divide_or_zero(excess, totals), divide_or_zero(expected, totals))
    # A series' own effect is found first over all holidays, and then for each. Both are shrunk as
    # if by one more day without any, and by more if the series' neighbours differ much.
    noise = divide_or_zero((high - low).sum(axis=2, keepdims=True) / n_seen, mean_expected)
    priors = mean_expected * (1 / n_days.clip(1) + (2 * noise) ** 2)
    total_excess = (excess - common * expected).sum(axis=2, keepdims=True)
    total_expected = expected.sum(axis=2, keepdims=True)
    least_prior = priors.min(axis=2, keepdims=True)
    effects = common + divide_or_zero(total_excess, total_expected + least_prior)
    return effects + divide_or_zero(excess - effects * expected, expected + priors)


def _common_effects(excess: Floats, expected: Floats) -> Floats:
    """Return the ratio of the sums over all series, of shape (n_outputs, n_holidays).

    A few series that are unlike the rest hardly move it. A holiday that no series has shown is
    taken to be an average one.
    """
    sizes = expected.sum(axis=0)
    ratios = divide_or_zero(excess.sum(axis=0), sizes)
    # This is one step of Huber's estimator. It clips at a few times a high quantile of the misses.
    misses = excess - ratios * expected
    limits = OUTLIER_FACTOR * np.quantile(np.abs(misses), USUAL_SHARE, axis=0)
    misses = misses.clip(-limits, limits)
    ratios += divide_or_zero(misses.sum(axis=0), sizes)
    # A ratio that may be chance is shrunk to zero, as by James and Stein.
    ratios *= (1 - divide_or_zero(np.sum(misses**2, axis=0), (ratios * sizes) ** 2)).clip(0)
    averages = divide_or_zero(np.vecdot(ratios, sizes), sizes.sum(axis=1))
    return np.where(sizes > 0, ratios, averages[:, None])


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
