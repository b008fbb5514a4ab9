"""The local clock of a time, and its cycles and parts."""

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

HOUR, DAY = 3600.0, 86_400.0
WEEK, YEAR = 7 * DAY, 365.2425 * DAY
MONTH = YEAR / 12
_CYCLES = {"time of day": DAY, "weekday": WEEK, "time of year": YEAR}
# For forecasts. One wave cannot draw a day with two peaks, or a weekend.
_HARMONICS = {"time of day": (2, 3, 4), "weekday": (2, 3), "time of year": (2,)}
PERIODS = {**_CYCLES, "time of month": MONTH} | {
    f"{name} x{n}": _CYCLES[name] / n for name, own in _HARMONICS.items() for n in own
}
_FEWEST_YEARS = 1.5  # where the trend is fitted apart from the seasons
_FEWEST_MONTHS = 11  # among fewer, the weekday of a day of the month tells which month it is
_LAST_DAYS = 4  # of a month; counting back any further would tell the month's length
_FEWEST_TURNS = 2  # with fewer, a cycle cannot be told from a trend
_NEARLY = 0.99  # a sample misses the very ends, and two calendar years may lack their leap day


def day_of(seconds: Floats) -> Floats:
    return np.floor(seconds / DAY)  # several times as quick as floor division


def _remainder(values: Floats, period: float) -> Floats:
    return values - period * np.floor(values / period)


def _by_day(part: Callable[[np.ndarray], np.ndarray], seconds: Floats) -> Floats:
    """A function of the date, which is worked out once for each if there are few."""
    days, gaps = day_of(seconds), np.isnan(seconds)
    first = np.min(days, where=~gaps, initial=np.inf) if not gaps.all() else 0
    later = np.where(gaps, 0, days - first).astype(np.int64)
    start, count = np.datetime64(int(first), "D"), later.max(initial=0) + 1
    found = part(start + np.arange(count))[later] if count < len(days) else part(start + later)
    return np.where(gaps, np.nan, found)


def _time_of_year(days: np.ndarray) -> np.ndarray:
    """Thirty-one places a month, so that a date has the same one in leap years."""
    months = days.astype("M8[M]")
    return 31 * (months.astype(np.int64) % 12) + (days - months).astype(np.int64)


def _day_of_month(days: np.ndarray, backwards: bool = False) -> np.ndarray:
    places = days - (days.astype("M8[M]") + int(backwards))
    return places.astype(np.int64).clip(-_LAST_DAYS)


PARTS: dict[str, Callable[[Floats], Floats]] = {
    "time of day": lambda seconds: _remainder(seconds, DAY),
    "weekday": lambda seconds: _remainder(day_of(seconds) + 3, 7),  # from Monday
    "time of year": partial(_by_day, _time_of_year),
    "day of month": partial(_by_day, _day_of_month),
    "day from month's end": partial(_by_day, partial(_day_of_month, backwards=True)),
}


def parts_of(cycles: tuple[str, ...]) -> list[str]:
    """Those that tiles read in place of these waves."""
    monthly = ["day of month", "day from month's end"] * ("time of month" in cycles)
    return [name for name in cycles if name in PARTS] + monthly


def supported_cycles(seconds: Floats) -> tuple[str, ...]:
    """The cycles that a sample of times spans twice, in steps that are fine enough to show them."""
    times = np.unique(seconds[~np.isnan(seconds)])
    if len(times) < 2:
        return ()
    span, step = np.ptp(times), np.diff(times).min()
    return tuple(
        name
        for name, period in _CYCLES.items()
        if span + step >= _FEWEST_TURNS * period * _NEARLY
        and step <= period / 2
        and np.ptp(PARTS[name](times)) > 0
    )


def has_month(span: float, step: float) -> bool:
    return span >= _FEWEST_MONTHS * MONTH and step <= WEEK


def forecast_cycles(cycles: tuple[str, ...], span: float, step: float) -> tuple[str, ...]:
    """With the month, and the harmonics that times of that step can show."""
    if span >= _FEWEST_YEARS * YEAR and step <= YEAR / 2 and "time of year" not in cycles:
        cycles = (*cycles, "time of year")
    finer = [f"{name} x{n}" for name in cycles for n in _HARMONICS[name]]
    monthly = ["time of month"] * has_month(span, step)
    return (*cycles, *monthly, *(name for name in finer if PERIODS[name] > 2 * step))


def phases(seconds: Floats, cycle: str) -> Floats:
    """How far round the cycle each time is, in radians."""
    return _remainder(seconds, PERIODS[cycle]) * (2 * np.pi / PERIODS[cycle])


_YEARS = "1900", "2200"  # beyond which a zone keeps its offset
_STEP = 2**19  # seconds, or six days: no zone changes its clocks and back within them
# Many zones share their rules. These are the best known of each kind, and so are tried first.
_USUAL = (
    *("Europe/Berlin", "Europe/London", "Europe/Athens", "Australia/Sydney", "Pacific/Auckland"),
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles"),
)


def zone_of(times: pd.Series) -> str:
    """The name of a typed column's zone, or "" if it has none."""
    zone = getattr(getattr(times.dtype, "pyarrow_dtype", times.dtype), "tz", None)
    return "" if zone is None else pa.timestamp("s", zone).tz


@lru_cache
def changes(zone: str) -> tuple[Floats, Floats]:
    """The instants at which the clocks change, and the offsets before, between and after them."""
    first, last = np.array(_YEARS, "M8[s]").astype(np.int64)
    grid = np.arange(first, last, _STEP)
    offsets = _looked_up(grid, zone)
    changed = np.flatnonzero(np.diff(offsets))
    before, step = grid[changed], _STEP
    while step := step // 2:
        before += step * (_looked_up(before + step, zone) == offsets[changed])
    return before + 1.0, offsets[np.r_[0, changed + 1]].astype(float)


def offsets_at(instants: Floats | float, zone: str) -> Floats:
    """By how many seconds the zone's clocks are ahead of UTC."""
    starts, offsets = changes(zone)
    return offsets[starts.searchsorted(instants, "right")]


def zone_with(instants: Floats, offsets: Floats) -> str:
    """The zone that best explains times which give only their offsets, as text does."""
    distinct, counts = np.unique(offsets, return_counts=True)
    fixed = timezone(timedelta(seconds=distinct[counts.argmax()]))
    best, most = pa.timestamp("s", fixed).tz, counts.max()
    if most == len(offsets):
        return best
    for zone in (*_USUAL, *sorted(name for name in zoneinfo.available_timezones() if "/" in name)):
        if (count := np.sum(_looked_up(instants.astype(np.int64), zone) == offsets)) > most:
            best, most = zone, count
        if most == len(offsets):
            break
    return best


def _looked_up(instants: np.ndarray, zone: str) -> np.ndarray:
    times = pd.DatetimeIndex(instants.astype("M8[s]"), tz="UTC")
    return times.tz_convert(zone).tz_localize(None).to_numpy("M8[s]").astype(np.int64) - instants


_MOST_KEPT = 1000  # times, which place a change of the clocks to a day in three years


@dataclass(frozen=True)
class Clock:
    """The ``moments`` of the times as they are shown, and the ``zones`` that their types name.

    ``stamps`` has a row of an instant and its offset, for some of the times that have one.
    """

    moments: Moments
    zones: tuple[str, ...]
    stamps: Floats

    @classmethod
    def of(cls, seconds: Floats, offsets: Floats, weights: Floats, zone: str = "") -> "Clock":
        moments = Moments.of((seconds + np.nan_to_num(offsets))[:, None], weights)
        zoned = ~np.isnan(seconds + offsets)
        return cls(moments, (zone,), _thinned(np.column_stack([seconds[zoned], offsets[zoned]])))

    def __add__(self, other: "Clock") -> "Clock":
        zones = tuple(sorted({*self.zones, *other.zones}))
        return Clock(
            self.moments + other.moments, zones, _thinned(np.r_[self.stamps, other.stamps])
        )

    @property
    def zone(self) -> str:
        if len(named := list(filter(None, self.zones))) == 1:
            return named[0]
        return zone_with(*self.stamps.T) if len(self.stamps) else ""


def _thinned(stamps: Floats) -> Floats:
    """Spread evenly in time, so that a block counts by its span however often it was added."""
    if len(stamps) <= _MOST_KEPT:
        return stamps
    stamps = stamps[np.argsort(stamps[:, 0], kind="stable")]
    places = np.linspace(stamps[0, 0], stamps[-1, 0], _MOST_KEPT)
    return stamps[np.unique(stamps[:, 0].searchsorted(places))]
