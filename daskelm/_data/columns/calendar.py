"""Time zones, and the calendar features of a time.

All times are floats in seconds since 1970, with NaN for a missing one. An *instant* counts them in
UTC. A *local* time is what the clocks of some zone show: the instant plus the zone's UTC offset.

Calendar features are computed from local times, and come in two forms. A *cycle*, such as the time
of day, gives the hidden layer a sine and a cosine. A *part*, such as the weekday's number, is a
single value that tiles (the model's piecewise-constant term) can cut into ranges.
"""

import zoneinfo
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta, timezone
from functools import lru_cache, partial

import numpy as np
import pandas as pd
import pyarrow as pa

from daskelm._data.columns.moments import Moments
from daskelm._math.arrays import Floats

HOUR = timedelta(hours=1).total_seconds()
DAY = timedelta(days=1).total_seconds()
WEEK = timedelta(weeks=1).total_seconds()
YEAR = 365.2425 * DAY
MONTH = YEAR / 12

_BASIC_PERIODS = {"time of day": DAY, "weekday": WEEK, "time of year": YEAR}
# One sine wave cannot draw a day with two peaks, or a weekend. So forecasts also get these
# multiples of each frequency, under names such as "weekday x2".
_HARMONICS = {"time of day": (2, 3, 4), "weekday": (2, 3), "time of year": (2,)}
CYCLE_PERIODS = {**_BASIC_PERIODS, "time of month": MONTH} | {
    f"{cycle} x{multiple}": _BASIC_PERIODS[cycle] / multiple
    for cycle, multiples in _HARMONICS.items()
    for multiple in multiples
}
# With less than two periods, a cycle cannot be told from a trend. The allowance is there because a
# sample misses the first and last times, and two calendar years may lack a leap day.
_MIN_PERIODS = 2 * 0.99
_MIN_FORECAST_YEARS = 1.5  # A forecast needs fewer, since it fits its trend apart from the seasons.
# Among fewer months, the weekday and the day of the month together would identify the month.
_MIN_MONTHS = 11
# Counting further back from a month's end would reveal its length, and with it the month.
_MAX_DAYS_FROM_MONTH_END = 4

# Outside these years, a zone is taken to keep its offset.
_FIRST_ZONE_YEAR = "1900"
_LAST_ZONE_YEAR = "2200"
# No zone changes its clocks and changes them back within this many seconds, which is six days.
_ZONE_SEARCH_STEP = 2**19
# Many zones share their rules. These are the best known of each kind, and so are tried first.
_COMMON_ZONES = (
    "Europe/Berlin",
    "Europe/London",
    "Europe/Athens",
    "Australia/Sydney",
    "Pacific/Auckland",
    "America/New_York",
    "America/Chicago",
    "America/Denver",
    "America/Los_Angeles",
)
# This many times, spread over three years, place each change of the clocks to within a day.
_MAX_OFFSET_SAMPLES = 1000


def day_number(seconds: Floats) -> Floats:
    """Return the number of whole days since 1970."""
    return np.floor(seconds / DAY)  # This is several times as fast as floor division.


def _remainder(values: Floats, period: float) -> Floats:
    """Return ``values % period``, without NumPy's slow floor division."""
    return values - period * np.floor(values / period)


def _apply_to_dates(part: Callable[[np.ndarray], np.ndarray], seconds: Floats) -> Floats:
    """Return a function of each time's date, which it is given as ``datetime64[D]``.

    If the times span fewer days than there are rows, it is evaluated just once for each day.
    """
    days = day_number(seconds)
    is_missing = np.isnan(seconds)
    if is_missing.all():
        return days
    first_day = np.nanmin(days)
    start = np.datetime64(int(first_day), "D")
    elapsed = np.where(is_missing, 0, days - first_day).astype(np.int64)
    n_days = elapsed.max() + 1
    values = (
        part(start + np.arange(n_days))[elapsed] if n_days < len(days) else part(start + elapsed)
    )
    return np.where(is_missing, np.nan, values)


def _day_of_year(dates: np.ndarray) -> np.ndarray:
    """Number the days as if every month had 31, so that leap years do not shift them."""
    months = dates.astype("M8[M]")
    return 31 * (months.astype(np.int64) % 12) + (dates - months).astype(np.int64)


def _day_of_month(dates: np.ndarray) -> np.ndarray:
    """Return 0 for the first day of a month, 1 for the second, and so on."""
    return (dates - dates.astype("M8[M]")).astype(np.int64)


def _day_from_month_end(dates: np.ndarray) -> np.ndarray:
    """Return -1 for the last day of a month, -2 for the day before, and so on down to a limit."""
    next_months = dates.astype("M8[M]") + 1
    return (dates - next_months).astype(np.int64).clip(min=-_MAX_DAYS_FROM_MONTH_END)


CALENDAR_PARTS: dict[str, Callable[[Floats], Floats]] = {
    "time of day": lambda seconds: _remainder(seconds, DAY),
    # Monday is 0, and 1970 began on a Thursday.
    "weekday": lambda seconds: _remainder(day_number(seconds) + 3, 7),
    "time of year": partial(_apply_to_dates, _day_of_year),
    "day of month": partial(_apply_to_dates, _day_of_month),
    "day from month's end": partial(_apply_to_dates, _day_from_month_end),
}


def parts_for_cycles(cycles: tuple[str, ...]) -> list[str]:
    """Return the names of the parts that tiles use in place of these cycles."""
    parts = [cycle for cycle in cycles if cycle in CALENDAR_PARTS]
    if "time of month" in cycles:
        parts += ["day of month", "day from month's end"]
    return parts


def supported_cycles(seconds: Floats) -> tuple[str, ...]:
    """Return the cycles that a sample of times spans twice, in steps fine enough to show them."""
    times = np.unique(seconds[~np.isnan(seconds)])
    if len(times) < 2:
        return ()
    step = np.diff(times).min()
    return tuple(
        cycle
        for cycle, period in _BASIC_PERIODS.items()
        if np.ptp(times) + step >= _MIN_PERIODS * period
        and step <= period / 2
        and np.ptp(CALENDAR_PARTS[cycle](times)) > 0
    )


def supports_month_cycle(span: float, step: float) -> bool:
    """Return whether times of this span and spacing, in seconds, can show a monthly pattern."""
    return span >= _MIN_MONTHS * MONTH and step <= WEEK


def forecast_cycles(cycles: tuple[str, ...], span: float, step: float) -> tuple[str, ...]:
    """Return the cycles, plus the year, month and harmonics that a forecast's times can show.

    ``span`` and ``step`` are the length of the series and the spacing of its times, in seconds.
    """
    if span >= _MIN_FORECAST_YEARS * YEAR and step <= YEAR / 2 and "time of year" not in cycles:
        cycles += ("time of year",)
    harmonics = [f"{cycle} x{multiple}" for cycle in cycles for multiple in _HARMONICS[cycle]]
    if supports_month_cycle(span, step):
        cycles += ("time of month",)
    return cycles + tuple(name for name in harmonics if CYCLE_PERIODS[name] > 2 * step)


def phases(seconds: Floats, cycle: str) -> Floats:
    """Return how far round the cycle each time is, in radians."""
    period = CYCLE_PERIODS[cycle]
    return _remainder(seconds, period) * (2 * np.pi / period)


def zone_of(times: pd.Series) -> str:
    """Return the name of the time zone in a column's dtype, or "" if it has none."""
    zone = getattr(getattr(times.dtype, "pyarrow_dtype", times.dtype), "tz", None)
    if zone is None:
        return ""
    if not isinstance(zone, str) and (offset := zone.utcoffset(None)) is not None:
        zone = timezone(offset)  # A fixed offset may have a name that no database knows.
    return pa.timestamp("s", zone).tz


@lru_cache
def clock_changes(zone: str) -> tuple[Floats, Floats]:
    """Return the n instants at which a zone's clocks change, and its n + 1 offsets around them.

    `zoneinfo` does not publish this table, so the changes are found on a grid, and then bisected.
    """
    times = np.arange(_FIRST_ZONE_YEAR, _LAST_ZONE_YEAR, _ZONE_SEARCH_STEP, dtype="M8[s]")
    grid = times.astype(np.int64)
    offsets = _pandas_utc_offsets(grid, zone)
    changed = np.flatnonzero(np.diff(offsets))
    just_before = grid[changed]
    step = _ZONE_SEARCH_STEP
    while step := step // 2:
        unchanged = _pandas_utc_offsets(just_before + step, zone) == offsets[changed]
        just_before[unchanged] += step
    return just_before + 1.0, offsets[np.r_[0, changed + 1]].astype(float)


def utc_offsets_at(instants: Floats | float, zone: str) -> Floats:
    """Return by how many seconds the zone's clocks are ahead of UTC at each instant."""
    changes, offsets = clock_changes(zone)
    return offsets[changes.searchsorted(instants, "right")]


def typed_utc_offsets(column: pd.Series, instants: Floats) -> Floats:
    """Return each row's UTC offset under the zone in a column's dtype, or NaN if it has none."""
    zone = zone_of(column)
    return utc_offsets_at(instants, zone) if zone else np.full(len(instants), np.nan)


def _pandas_utc_offsets(instants: np.ndarray, zone: str) -> np.ndarray:
    """Ask pandas for the UTC offsets at some instants, which must be integers."""
    times = pd.DatetimeIndex(instants.astype("M8[s]"), tz="UTC")
    return times.tz_convert(zone).tz_localize(None).to_numpy("M8[s]").astype(np.int64) - instants


def _infer_zone(instants: Floats, offsets: Floats) -> str:
    """Return the zone that fits the most of these UTC offsets, which are all that text gives.

    A fixed offset such as "+01:00" is returned unless a named zone fits more of them.
    """
    distinct, counts = np.unique(offsets, return_counts=True)
    best_zone = pa.timestamp("s", timezone(timedelta(seconds=distinct[counts.argmax()]))).tz
    best_count = counts.max()
    if best_count == len(offsets):
        return best_zone
    all_zones = sorted(name for name in zoneinfo.available_timezones() if "/" in name)
    for zone in (*_COMMON_ZONES, *all_zones):
        count = np.sum(_pandas_utc_offsets(instants.astype(np.int64), zone) == offsets)
        if count == len(offsets):
            return zone
        if count > best_count:
            best_zone = zone
            best_count = count
    return best_zone


@dataclass(frozen=True)
class TimeSummary:
    """What a column's times show of their range and zone. The summaries of blocks of rows add up.

    Attributes
    ----------
    moments
        The mean, variance and range of the local times.
    zones
        The zones that the blocks' dtypes name, where "" stands for a dtype without one.
    offset_samples : array of shape (n_samples, 2)
        The instant and the UTC offset of some of the times that state an offset.
    """

    moments: Moments
    zones: tuple[str, ...]
    offset_samples: Floats

    @classmethod
    def of(cls, seconds: Floats, offsets: Floats, weights: Floats, zone: str = "") -> "TimeSummary":
        """Summarise times, which are instants if they have an offset, and local where it is NaN."""
        moments = Moments.of((seconds + np.nan_to_num(offsets))[:, None], weights)
        has_offset = ~np.isnan(seconds + offsets)
        samples = np.column_stack([seconds[has_offset], offsets[has_offset]])
        return cls(moments, (zone,), _thin(samples))

    def __add__(self, other: "TimeSummary") -> "TimeSummary":
        return TimeSummary(
            moments=self.moments + other.moments,
            zones=tuple(sorted({*self.zones, *other.zones})),
            offset_samples=_thin(np.r_[self.offset_samples, other.offset_samples]),
        )

    @property
    def zone(self) -> str:
        """The one zone that is named, or else the one that best fits the offsets, or else ""."""
        named = list(filter(None, self.zones))
        if len(named) == 1:
            return named[0]
        return _infer_zone(*self.offset_samples.T) if len(self.offset_samples) else ""


def _thin(samples: Floats) -> Floats:
    """Return a bounded number of the (instant, offset) rows, spread evenly over time.

    A block of rows thus counts by the time that it spans, however often its samples were thinned.
    """
    if len(samples) <= _MAX_OFFSET_SAMPLES:
        return samples
    samples = samples[np.argsort(samples[:, 0], kind="stable")]
    instants = samples[:, 0]
    grid = np.linspace(instants[0], instants[-1], _MAX_OFFSET_SAMPLES)
    return samples[np.unique(instants.searchsorted(grid))]
