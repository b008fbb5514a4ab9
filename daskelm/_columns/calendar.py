"""The cycles and parts of a time, which is given in seconds since 1970 in UTC."""

from collections.abc import Callable

import numpy as np

from daskelm._arrays import Floats

DAY = 86_400.0
PERIODS = {"time of day": DAY, "weekday": 7 * DAY, "time of year": 365.2425 * DAY}
_FEWEST_TURNS = 2  # with fewer, a cycle cannot be told from a trend
_NEARLY = 0.99  # a sample misses the very ends, and two calendar years may lack their leap day


def _time_of_year(seconds: Floats) -> Floats:
    """Thirty-one places a month, so that a date has the same one in leap years."""
    days = np.nan_to_num(seconds // DAY).astype("M8[D]")
    months = days.astype("M8[M]")
    places = 31 * (months.astype(np.int64) % 12) + (days - months).astype(np.int64)
    return np.where(np.isnan(seconds), np.nan, places)


PARTS: dict[str, Callable[[Floats], Floats]] = {
    "time of day": lambda seconds: seconds % DAY,
    "weekday": lambda seconds: (seconds // DAY + 3) % 7,  # from Monday
    "time of year": _time_of_year,
}


def supported_cycles(seconds: Floats) -> tuple[str, ...]:
    """The cycles that a sample of times spans twice, in steps that are fine enough to show them."""
    times = np.unique(seconds[~np.isnan(seconds)])
    if len(times) < 2:
        return ()
    span, step = np.ptp(times), np.diff(times).min()
    return tuple(
        name
        for name, period in PERIODS.items()
        if span + step >= _FEWEST_TURNS * period * _NEARLY
        and step <= period / 2
        and np.ptp(PARTS[name](times)) > 0
    )


def phases(seconds: Floats, cycle: str) -> Floats:
    """How far round the cycle each time is, in radians."""
    return seconds % PERIODS[cycle] * (2 * np.pi / PERIODS[cycle])
