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
from functools import cache, partial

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
CALENDAR_DAYS = 146_097  # These are 400 years, after which the Gregorian calendar repeats.

_BASIC_PERIODS = {"time of day": DAY, "weekday": WEEK, "time of year": YEAR}
# One sine wave cannot draw a day with two peaks, or a weekend. So forecasts also get these
# multiples of each frequency, under names such as "weekday x2".
_HARMONICS = {"time of day": (2, 3, 4), "weekday": (2, 3), "time of year": (2,)}
CYCLE_PERIODS = {**_BASIC_PERIODS, "time of month": MONTH} | {
    f"{cycle} x{multiple}": _BASIC_PERIODS[cycle] / multiple
    for cycle, multiples in _HARMONICS.items()
    for multiple in multiples
}
# With less than two periods, a cycle cannot be told from a trend. A little less is allowed, since
# a sample misses the first and last times, and two calendar years may lack a leap day.
_MIN_PERIODS = 2 * 0.99
# A forecast needs fewer than two years, since it fits its trend apart from the seasons.
_MIN_FORECAST_YEARS = 1.5
# Among fewer months, the weekday and the day of the month together would identify the month.
_MIN_MONTHS = 11
# Counting further back from a month's end would reveal its length, and with it the month.
_MAX_DAYS_FROM_MONTH_END = 4

# Outside these years, a zone is taken to keep its offset.
_FIRST_ZONE_YEAR = "1900"
_LAST_ZONE_YEAR = "2200"
# No zone changes its clocks and changes them back within this many seconds, which is six days.
_ZONE_SEARCH_STEP = 2**19
# Many zones share their rules. These are the best known for each set of rules, and are tried first.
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


@cache
def _calendar() -> dict[str, pd.Index]:
    """Return a look-up table for each part of a date, by the part's name.

    Entry i is for day i since 1970, through 400 years. A last entry, NaN, is for a missing time.
    """
    dates = pd.DatetimeIndex(np.append(np.arange(CALENDAR_DAYS), np.nan).astype("M8[D]"))
    day = dates.day - 1
    return {
        "weekday": dates.day_of_week,  # Monday is 0.
        # Days are numbered as if every month had 31, so that leap years do not shift them.
        "time of year": 31 * (dates.month - 1) + day,
        "day of month": day,
        # The last day of a month is -1, the day before it -2, and so on down to a limit.
        "day from month's end": np.maximum(day - dates.days_in_month, -_MAX_DAYS_FROM_MONTH_END),
    }


def _part_of_date(part: str, seconds: Floats) -> Floats:
    """Return a part of each time's date. Looking it up is far quicker than computing it."""
    days = _remainder(day_number(seconds), CALENDAR_DAYS)
    entries = np.fmin(days, CALENDAR_DAYS).astype(int)  # NaN gets the last entry.
    return _calendar()[part].to_numpy().take(entries, mode="clip")


CALENDAR_PARTS: dict[str, Callable[[Floats], Floats]] = {
    "time of day": partial(_remainder, period=DAY)
} | {
    part: partial(_part_of_date, part)
    for part in ("weekday", "time of year", "day of month", "day from month's end")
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


@cache
def clock_changes(zone: str) -> tuple[Floats, Floats]:
    """Return the n instants at which a zone's clocks change, and its n + 1 offsets around them.

    `zoneinfo` does not publish this table, so the changes are found on a grid, and then bisected.
    """
    times = np.arange(_FIRST_ZONE_YEAR, _LAST_ZONE_YEAR, _ZONE_SEARCH_STEP, dtype="M8[s]")
    grid = times.astype(float)
    offsets = _pandas_utc_offsets(grid, zone)
    changed = np.flatnonzero(np.diff(offsets))
    just_before = grid[changed]
    step = _ZONE_SEARCH_STEP
    while step := step // 2:
        unchanged = _pandas_utc_offsets(just_before + step, zone) == offsets[changed]
        just_before[unchanged] += step
    return just_before + 1, offsets[np.r_[0, changed + 1]]


def utc_offsets_at(instants: Floats | float, zone: str) -> Floats:
    """Return by how many seconds the zone's clocks are ahead of UTC at each instant."""
    changes, offsets = clock_changes(zone)
    return offsets[changes.searchsorted(instants, "right")]


def typed_utc_offsets(column: pd.Series, instants: Floats) -> Floats:
    """Return each row's UTC offset under the zone in a column's dtype, or NaN if it has none."""
    zone = zone_of(column)
    return utc_offsets_at(instants, zone) if zone else np.full(len(instants), np.nan)


def _pandas_utc_offsets(instants: Floats, zone: str) -> Floats:
    """Ask pandas for the UTC offsets at some instants."""
    utc = pd.DatetimeIndex(instants.astype("M8[s]"))
    local = utc.tz_localize("UTC").tz_convert(zone).tz_localize(None)
    return (local - utc).total_seconds().to_numpy()


def _infer_zone(instants: Floats, offsets: Floats) -> str:
    """Return the zone that has the given UTC offset at the most of these instants.

    Times that are written as text state only their offsets, and no zone. A fixed offset such as
    "+01:00" is returned unless a named zone fits more of them.
    """
    commonest_offset = timedelta(seconds=pd.Series(offsets).mode()[0])
    fixed_zone = pa.timestamp("s", timezone(commonest_offset)).tz
    named_zones = sorted(name for name in zoneinfo.available_timezones() if "/" in name)
    fitting_shares = {}
    for zone in (fixed_zone, *_COMMON_ZONES, *named_zones):
        fitting_shares[zone] = np.mean(_pandas_utc_offsets(instants, zone) == offsets)
        if fitting_shares[zone] == 1:
            break
    return max(fitting_shares, key=fitting_shares.__getitem__)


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
        """Summarise times with their UTC offsets and sample weights, all of shape (n_rows,).

        A time is local where its offset is NaN, and otherwise an instant. ``zone`` is the zone in
        the column's dtype, if any.
        """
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

    When summaries are added, each thus keeps samples in proportion to the time that it spans,
    however often it was thinned before.
    """
    if len(samples) <= _MAX_OFFSET_SAMPLES:
        return samples
    samples = samples[np.argsort(samples[:, 0], kind="stable")]
    instants = samples[:, 0]
    grid = np.linspace(instants[0], instants[-1], _MAX_OFFSET_SAMPLES)
    return samples[np.unique(instants.searchsorted(grid))]
