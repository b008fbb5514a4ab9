"""What the times of a column show of their clock, in a form that adds across blocks."""

from dataclasses import dataclass

import numpy as np

from daskelm._arrays import Floats
from daskelm._columns.moments import Moments
from daskelm._columns.zones import zone_with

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
