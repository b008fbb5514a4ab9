"""Time zones, and what the times of a column show of their clock."""

import zoneinfo
from dataclasses import dataclass
from datetime import timedelta, timezone
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa

from daskelm._data.columns.moments import Moments
from daskelm._math.arrays import Floats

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
